"""All code in the manual is run by some test, and its links lead somewhere."""

import ast
import importlib
import re
from pathlib import Path

from tests.docs import reference
from tests.docs.given import TESTED
from tests.support.pages import PAGES, ROOT, is_runnable, prose, snippets

RUN_ELSEWHERE = {
    "docs/extending.md": "tests/strategies/test_extending.py",
    **{
        f"docs/{host}.md": "tests/hosts/test_host_docs.py"
        for host in ("trainer", "accelerate", "lightning", "deepspeed")
    },
    "docs/vllm.md": "tests/interop/vllm/engine/test_following.py",
    "docs/torchtitan.md": "tests/hosts/test_torchtitan.py",
}
NOT_RUN = {
    "make demo": "tests/test_examples.py runs the demo",
    "make test": "it is this suite",
    "make bench": "it takes 35 minutes",
    ".venv/bin/python -m benchmarks.chart": "it needs the results of `make bench`",
    "pip install": "tests/packaging/check_install.py installs ckpt as a user does",
    "torchrun ": "the tutorial's test runs its own, and the other pages name the reader's script",
    "python -m verl.trainer.main_ppo": "it needs GPUs",
    "VLLM_SERVER_DEV_MODE=1 vllm serve": "tests/interop/vllm/engine/test_following.py starts such a server",
    "#!/bin/bash\n#SBATCH": "it needs a Slurm cluster",
    "apiVersion: batch/v1": "it needs a Kubernetes cluster",
}


def test_no_code_is_passed_over_in_silence():
    for file in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"tests.docs.{file.stem}")
    passed_over = [
        f"{name}:{line}"
        for name in PAGES
        for language, line, text in snippets(name)
        if not (name in TESTED | set(RUN_ELSEWHERE) if is_runnable(language, text) else text.startswith(tuple(NOT_RUN)))
    ]
    assert passed_over == []
    assert all(name in (ROOT / test).read_text() for name, test in RUN_ELSEWHERE.items())


def anchors(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for name in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(name)):
            file, _, anchor = link.partition("#")
            target = (ROOT / name).parent / file if file else ROOT / name
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {link}")
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    assert [name for name in PAGES[1:] if f"]({name})" not in prose("README.md")] == []


def test_the_api_reference_is_what_the_docstrings_give():
    assert reference.PAGE.read_text() == reference.text(), "run: python -m tests.docs.reference"


def test_troubleshooting_quotes_real_messages():
    files = [file for folder in ("ckpt", "storage", "strategies", "tools") for file in (ROOT / folder).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r"^### `(.*)`$", prose("docs/troubleshooting.md"), re.MULTILINE)
    assert quoted and [words for words in quoted if words not in strings] == []
