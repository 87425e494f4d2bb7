"""The manual's pages: their code, and a way to run it."""

import contextlib
import io
import re
import shlex
from pathlib import Path

from ckpt.tools.main import main

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{file.name}" for file in (ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def prose(page):
    return _FENCE.sub("", (ROOT / page).read_text())


def snippets(page):
    """(language, line number, text) of each block that names a language. In a shell block, each line is one."""
    text, found = (ROOT / page).read_text(), []
    for fence in _FENCE.finditer(text):
        line = text.count("\n", 0, fence.start(3)) + 1
        rows = [row.removeprefix(fence[1]) for row in fence[3].splitlines()]
        if fence[2] == "sh":
            commands = [(line + index, shlex.join(shlex.split(row, comments=True))) for index, row in enumerate(rows)]
            found += [("sh", number, command) for number, command in commands if command]
        elif fence[2]:
            found.append((fence[2], line, "\n".join(rows)))
    return found


def is_runnable(language, text):
    return language == "python" or (language == "sh" and text.startswith("ckpt-inspect "))


class Page:
    """Runs a page's snippets, each picked by a phrase in it, and knows which are left.

    They run as written, except that a bucket, an endpoint or a node's disk becomes one that the test owns.
    """

    def __init__(self, name, bucket=None, endpoint=None):
        self.name, self.bucket, self.endpoint = name, bucket, endpoint
        self._snippets = [snippet for snippet in snippets(name) if is_runnable(snippet[0], snippet[2])]
        self.left = {line for _, line, _ in self._snippets}

    def run(self, phrase, **names):
        """Execute a Python block that is given `names`, and return the names that it ends with."""
        line, text = self._take("python", phrase)
        # With the blank lines, a traceback shows the page's own line.
        exec(compile("\n" * (line - 1) + text, str(ROOT / self.name), "exec"), names)
        return names

    def text(self, phrase):
        """A Python block that the test runs by itself."""
        return self._take("python", phrase)[1]

    def command(self, phrase):
        """Run a `ckpt-inspect` line, which has to succeed, and return what it printed."""
        _, text = self._take("sh", phrase)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = main(shlex.split(text)[1:])
        assert status == 0, f"{text}: {printed.getvalue()}"
        return printed.getvalue()

    def assert_all_ran(self):
        assert not self.left, f"no test runs the code at lines {sorted(self.left)} of {self.name}"

    def _take(self, language, phrase):
        found = [(line, text) for kind, line, text in self._snippets if kind == language and phrase in text]
        assert len(found) == 1, f"{len(found)} {language} snippets of {self.name} contain {phrase!r}"
        [(line, text)] = found
        self.left.discard(line)
        text = re.sub(r"""(?<=["' ])/nvme/""", "nvme/", text)
        return line, re.sub(r"(\w+)://[\w.:@-]*", self._own_address, text)

    def _own_address(self, url):
        address = {"s3": self.bucket, "http": self.endpoint, "https": self.endpoint}.get(url[1])
        assert address, f"{self.name} names {url[0]}, and the test has no server for it"
        return address
