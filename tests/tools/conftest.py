import json
from typing import NamedTuple

import pytest

from ckpt.tools.main import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        """Strictly: NaN and Infinity are not JSON."""
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} in the JSON"))

    def refusal(self, code=2):
        """The one line with which the command gave up."""
        assert self.code == code, self.text
        (line,) = self.err.splitlines()
        return line


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run ckpt-inspect in this process."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run
