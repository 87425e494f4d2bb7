"""The code of the first pages runs as written, and does what they say."""

import importlib

import pytest

from tests.docs.given import assert_resumes, language_model, runs, save_step_500
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("README.md")
def test_the_readme(page, tmp_path, monkeypatch):
    first, second = assert_resumes(page, "manager.resume()")
    assert_same(second.contents, first.contents)
    assert issubclass(page.run("import Trainer")["Trainer"], importlib.import_module("transformers").Trainer)

    (tmp_path / "language").mkdir()
    monkeypatch.chdir(tmp_path / "language")
    save_step_500(model := language_model())
    assert "500" in page.command("ckpt-inspect runs/a")
    monkeypatch.setattr("ckpt.tools.doctor.sizing._MOST", 1 << 20)
    assert "ckpt works here" in page.command("doctor")
    page.command("verify")
    page.command("export")
    assert_same(dict(type(model).from_pretrained("my-model").state_dict()), dict(model.state_dict()))
