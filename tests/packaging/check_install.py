"""What a stranger gets: ckpt from a wheel and from a git URL, with no extras, beside a CPU build of torch.

`make test-install` runs this. It installs packages, so it is named such that `make test` passes it by. On Linux pip
must be able to find torch's `+cpu` build, for instance through PIP_EXTRA_INDEX_URL.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

CHECKOUT = Path(__file__).parents[2]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
TORCH = "2.13.0"
USERS_OWN = ("storage", "strategies", "tools")

# Nothing is compiled when it is installed, so the first import must be allowed to keep its bytecode.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def run(*command, cwd=None, status=0, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def new_venv(folder):
    """Returns its python, and its site-packages."""
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python", Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def install(python, *requirements):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)


class Dependencies(NamedTuple):
    packages: Path
    torchrun: Path


class User(NamedTuple):
    """Somebody who has installed ckpt, and works in a folder with modules of their own."""

    bin: Path
    packages: Path
    home: Path

    def run(self, program, *arguments, status=0):
        return run(self.bin / program, *arguments, cwd=self.home, status=status, PYTHONPATH=str(self.home))


@pytest.fixture(scope="module")
def scratch():
    """In memory where that has room and may hold programs: a disk is slow to write and delete torch's many files."""
    memory = os.statvfs("/dev/shm") if sys.platform == "linux" and os.path.isdir("/dev/shm") else None
    fits = memory and memory.f_bavail * memory.f_frsize > 2 << 30 and not memory.f_flag & os.ST_NOEXEC
    with tempfile.TemporaryDirectory(prefix="ckpt-install-", dir="/dev/shm" if fits else None) as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def dependencies(scratch):
    """Installed once for both ways of installing ckpt, since torch takes most of the time."""
    python, packages = new_venv(scratch / "dependencies")
    build = "+cpu" if sys.platform == "linux" else ""
    install(python, f"torch=={TORCH}{build}", *PROJECT["dependencies"])
    return Dependencies(packages, python.with_name("torchrun"))


def built_wheel(scratch):
    """From the sdist, as `build` does by default. The sources are copied, so that no earlier build leaks in."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).stdout
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(CHECKOUT / name):
            (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, scratch / "source" / name, follow_symlinks=False)
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", scratch / "source")
    (wheel,) = (scratch / "dist").glob("*.whl")
    return wheel


@pytest.fixture(scope="module", params=["wheel", "git"])
def user(request, scratch, dependencies):
    python, packages = new_venv(scratch / request.param)
    (packages / "dependencies.pth").write_text(f"{dependencies.packages}\n")
    install(python, built_wheel(scratch) if request.param == "wheel" else f"git+{CHECKOUT.as_uri()}")
    home = scratch / f"{request.param}-home"
    home.mkdir()
    shutil.copy(CHECKOUT / "examples" / "train.py", home)
    for name in USERS_OWN:
        (home / f"{name}.py").write_text(f"raise SystemExit('imported the {name}.py of the user')\n")
    return User(python.parent, packages, home)


def test_any_torch_from_2_8_on_is_admitted_and_the_one_under_test_stays(dependencies):
    (admitted,) = (r.specifier for r in map(Requirement, PROJECT["dependencies"]) if r.name == "torch")
    assert all(admitted.contains(version, prereleases=True) for version in ("2.8.0a0+nv", "2.13.0a0", "3.0"))
    (installed,) = dependencies.packages.glob("torch-*.dist-info")
    version = Version(installed.stem.removeprefix("torch-"))
    assert version.base_version == TORCH
    assert version.local in ("cpu", None)
    assert not list(dependencies.packages.glob("nvidia*"))


def test_one_import_name_is_installed_with_its_types_and_nothing_else(user):
    names = {path.name for path in user.packages.iterdir() if not path.name.startswith("ckpt_parallel-")}
    assert names == {"ckpt", "dependencies.pth"}
    assert (user.packages / "ckpt" / "py.typed").is_file()
    assert all((user.packages / "ckpt" / name / "__init__.py").is_file() for name in USERS_OWN)


def test_the_example_trains_and_ckpt_inspect_reads_its_run(user, dependencies):
    launch = [dependencies.torchrun, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    user.run("python", *launch, "train.py", "--root=run", "--steps=2", "--every=1", "--device=cpu")

    assert json.loads(user.run("ckpt-inspect", "list", "run", "--json").stdout)["resume"] == 2
    steps = json.loads(user.run("ckpt-inspect", "verify", "run", "--json").stdout)["steps"]
    assert [step["state"] for step in steps] == ["good", "good"]


WITHOUT_EXTRAS = """
import importlib, json, pkgutil, torch, ckpt
from ckpt.interop.megatron import SaveStrategy

# These build on a class of the package that they serve, and are reached only through the names tried below, or once
# the program has imported that package.
NEED_THEIR_HOST = (
    "ckpt.storage.s3", "ckpt.storage.gcs", "ckpt.storage.azure", "ckpt.storage.objects.",
    "ckpt.interop.datasets.", "ckpt.interop.deepspeed.", "ckpt.interop.lightning.",
    "ckpt.interop.torchtitan.manager", "ckpt.interop.huggingface.trainer", "ckpt.interop.huggingface.accelerator",
    "ckpt.interop.huggingface.prepared", "ckpt.interop.vllm.transfer",
)
for module in pkgutil.walk_packages(ckpt.__path__, "ckpt.", lambda name: None):
    if not module.name.startswith(NEED_THEIR_HOST) and not module.name.endswith("__main__"):
        importlib.import_module(module.name)

def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ckpt.CheckpointError as error:
        return str(error)

state = {"w": torch.arange(4)}
for backend in ("safetensors", "zarr", "torch_dist"):
    ckpt.save(state, backend, backend=backend)
    assert ckpt.read(backend)["w"].tolist() == [0, 1, 2, 3]
print(json.dumps({
    "s3": refusal(ckpt.storage.open_storage, "s3://bucket/run"),
    "gcs": refusal(ckpt.storage.open_storage, "gs://bucket/run"),
    "azure": refusal(ckpt.storage.open_storage, "az://container/run"),
    "zarr": refusal(ckpt.save, state, "compressed", backend="zarr-zstd"),
    "megatron": refusal(SaveStrategy),
    "trainer": refusal(getattr, ckpt.interop.huggingface, "Trainer"),
    "accelerate": refusal(getattr, ckpt.interop.huggingface, "Accelerator"),
    "lightning": refusal(getattr, ckpt.interop.lightning, "DDPStrategy"),
    "torchtitan": refusal(getattr, ckpt.interop.torchtitan, "CheckpointManager"),
}))
"""


def test_the_backends_need_no_extra_and_a_missing_extra_gives_its_install_command(user):
    refusals = json.loads(user.run("python", "-c", WITHOUT_EXTRAS).stdout)

    assert refusals.keys() <= PROJECT["optional-dependencies"].keys()
    for extra, message in refusals.items():
        assert f"pip install '.[{extra}]'" in str(message)
