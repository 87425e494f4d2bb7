"""The commands of the page on `ckpt-inspect` run as written, and do what it says."""

import pytest
import torch

import ckpt
from tests.docs.given import language_model, runs
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("docs/cli.md")
def test_the_command_line(page, monkeypatch):
    model = language_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.125)
    with ckpt.CheckpointManager(model, optimizer, root="runs/a", extra={"tokens_seen": 7}) as manager:
        for step, norm in ((400, 0.25), (500, 1.25)):
            torch.nn.init.constant_(model.model.norm.weight, norm)
            manager.save(step)

    assert "A resume picks step 500" in page.command("list")
    contents = page.command("ckpt-inspect runs/a/step_00000500")
    assert "learning rate" in contents and "extra.tokens_seen" in contents
    listing = page.command("ckpt-inspect runs/a/step_00000400 --match")
    assert "gate_proj" in listing and "q_proj" not in listing
    assert "0.125" in page.command("param_groups")
    assert "1.25" in page.command("norm.weight")
    assert page.command("verify").count(": good") == 2
    assert "The same" in page.command("diff")

    page.command("convert")
    assert_same(ckpt.read(f"{page.bucket}/for-dcp", select="model")["model"], dict(model.state_dict()))
    page.command("strip")
    assert_same(ckpt.read("models/small", select="model")["model"], dict(model.state_dict()))
    page.command("average")
    assert_same(ckpt.read("models/mean")["model"]["model.norm.weight"], torch.ones(32))

    assert "is pinned" in page.command(" pin")
    assert "Abandoned: 500" in page.command("rollback")
    assert "not pinned" in page.command("unpin")
    assert "Deleted 1 step" in page.command("gc")

    monkeypatch.setattr("ckpt.tools.doctor.sizing._MOST", 1 << 20)
    assert "ckpt works here" in page.command("doctor")
