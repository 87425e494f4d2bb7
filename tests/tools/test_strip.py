"""`strip`, and `convert --match`."""

from argparse import Namespace

import pytest
import torch

import ckpt
from tests.support.language_models import logits, tiny_qwen
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise


def trained():
    model = torch.nn.Linear(3, 2)
    model(noise(3)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    return model, optimizer


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_step_keeps_all_but_its_optimizer(cli, tmp_path, path, store, request):
    root, model = request.getfixturevalue("s3_url") if store == "s3" else tmp_path / "run", tiny_qwen()
    model(torch.arange(8).view(2, 4)).logits.mean().backward()
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    with ckpt.CheckpointManager(model, optimizer, root=root, extra={"epoch": 3}, metadata={"lr": 0.1}) as manager:
        manager.save(7, {"loss": 0.5})
    ckpt.Run(root).set_metrics(7, {"accuracy": 0.75})

    step = f"{root}/step_00000007"
    assert cli("strip", step, path).code == 0

    assert_same(ckpt.read(path), {name: part for name, part in ckpt.read(step).items() if name != "optimizer"})
    listing = cli(path, "--json").json
    assert (listing["step"], listing["metadata"]) == (7, {"lr": 0.1})
    assert listing["metrics"] == {"loss": 0.5, "accuracy": 0.75}
    assert listing["bytes"] < cli(step, "--json").json["bytes"] / 2
    assert cli("export", path, tmp_path / "hf").code == 0
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "hf")), logits(model))
    other = tiny_qwen(seed=1)
    with ckpt.CheckpointManager(other, torch.optim.AdamW(other.parameters()), root=tmp_path / "next") as manager:
        assert manager.resume(start_from=path, select="model") == 0
    assert_same(other.state_dict(), model.state_dict())


def test_optimizers_are_found_under_any_name(cli, tmp_path, path):
    model, optimizer = trained()
    extra = {"critic": [optimizer], "state": noise(2), "optimizer_name": "adam"}
    ckpt.save({"model": model, "extra": extra}, tmp_path / "whole")
    assert cli("strip", tmp_path / "whole", path).code == 0
    del extra["critic"]
    assert_same(ckpt.read(path), {"model": dict(model.state_dict()), "extra": extra})


def test_ranks_keep_their_own_values_and_a_weight_that_was_tied_to_the_optimizer(cli, tmp_path, path):
    def save():
        weight, own = distributed(noise(5, 3), mesh_of()), ckpt.PerRank(torch.distributed.get_rank())
        ckpt.save({"optimizer": {"master": weight}, "w": weight, "x": weight, "own": own}, tmp_path / "whole")

    def load():
        state = {"w": torch.zeros(5, 3), "x": torch.zeros(5, 3), "own": ckpt.PerRank(None)}
        ckpt.load(state, path)
        assert_same([state["w"], state["x"]], [noise(5, 3)] * 2)
        return state["own"].value

    run_ranks(2, save)
    assert cli("strip", tmp_path / "whole", path).code == 0
    assert run_ranks(2, load) == [0, 1]


@pytest.mark.parametrize("command", ["strip", "convert"])
def test_match_gets_past_an_entry_that_needs_code(cli, tmp_path, path, command):
    model, optimizer = trained()
    kept = {"state_dict": dict(model.state_dict()), "epoch": 2}
    torch.save(kept | {"optimizer_states": [optimizer.state_dict()], "args": Namespace()}, file := tmp_path / "a.ckpt")
    assert "--match" in cli(command, file, path).refusal()
    assert "matches no key" in cli(command, file, path, "--match", "model").refusal()
    assert cli(command, file, path, "--match", "state_dict", "--match", "ep*").code == 0
    assert_same(ckpt.read(path), kept)


def test_nothing_to_strip_is_noted_and_nothing_to_keep_is_refused(cli, tmp_path, path):
    model, optimizer = trained()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert "Nothing of" in cli("strip", tmp_path / "optimizer.pt", path).refusal()
    assert "holds no optimizer" in cli("strip", tmp_path / "model.pt", path).out
    assert cli("diff", tmp_path / "model.pt", path).code == cli("verify", tmp_path / "model.pt").code == 0
