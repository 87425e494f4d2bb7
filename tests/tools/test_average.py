"""`average`, against torch's own arithmetic and its AveragedModel."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import Shard
from torch.optim.swa_utils import AveragedModel

import ckpt
from ckpt.tools.main import main
from tests.support.language_models import logits, tiny_qwen
from tests.support.memory import peak_growth
from tests.support.ranks import run_ranks
from tests.support.states import MIB, assert_same, distributed, mesh_of, noise


@pytest.fixture
def saved(tmp_path):
    """Saves each model's weights, and gives the paths."""

    def save(*models):
        for number, weights in enumerate(models):
            ckpt.save({"model": weights}, tmp_path / str(number))
        return [tmp_path / str(number) for number in range(len(models))]

    return save


def test_the_steps_of_a_run_average_as_in_torch_and_export(cli, tmp_path, path):
    model = tiny_qwen(tied=True)
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=0.01), AveragedModel(model)
    with ckpt.CheckpointManager(model, optimizer, root=tmp_path / "run", every=1, metadata={"lr": 0.01}) as manager:
        for _ in range(3):
            model(torch.arange(8).view(2, 4)).logits.square().mean().backward()
            optimizer.step()
            expected.update_parameters(model)
            manager.step({"loss": 1.0})

    assert cli("average", *sorted((tmp_path / "run").glob("step_*")), path, "--json").json["notes"] == []

    torch.testing.assert_close(ckpt.read(path), {"model": expected.module.state_dict()})
    listing = cli(path, "--json").json
    assert (listing["step"], listing["metrics"], listing["metadata"]) == (None, {}, {"lr": 0.01})
    assert sum(bool(tensor["tied_to"]) for tensor in listing["tensors"].values()) == 1
    assert cli("export", path, tmp_path / "hf").code == 0
    torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path / "hf")), logits(expected.module))


@pytest.mark.parametrize("factors", [(1, 3), (0.25, 0.75), (-1, 2), (0, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_factors_weigh_the_mean_which_is_rounded_once(cli, saved, path, factors, dtype):
    a, b = (noise(9, 5, seed=seed).to(dtype) for seed in range(2))
    assert cli("average", *saved({"w": a}, {"w": b}), path, f"--factors={factors[0]},{factors[1]}").code == 0
    wide = torch.promote_types(dtype, torch.float64)
    assert_same(
        ckpt.read(path)["model"]["w"], ((factors[0] * a.to(wide) + factors[1] * b.to(wide)) / sum(factors)).to(dtype)
    )


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_formats_dtypes_and_the_names_of_tied_weights_may_differ(cli, tmp_path, path, backend):
    a, b = noise(4, 3), noise(4, 3, seed=1).bfloat16()
    torch.save({"embedding": a, "head": a}, tmp_path / "a.pt")
    save_file({"embedding": b}, tmp_path / "b.safetensors")
    assert cli("average", tmp_path / "a.pt", tmp_path / "b.safetensors", path, "--backend", backend).code == 0
    mean = ckpt.read(path)["model"]
    assert_same(mean, dict.fromkeys(["embedding", "head"], (a + b) / 2))
    assert mean["head"] is mean["embedding"]


def test_layouts_may_differ_and_a_buffer_of_each_rank_is_the_firsts(cli, tmp_path, path):
    def save():
        for dimension in (0, 1):
            weight = distributed(noise(7, 5, seed=dimension), mesh_of(), Shard(dimension))
            statistic = torch.full((3,), 4.0 + dimension * (2 + torch.distributed.get_rank()))
            ckpt.save({"model": {"w": weight, "mean": statistic}}, tmp_path / str(dimension))

    run_ranks(2, save)
    assert "'model.mean' differed between ranks" in cli("average", tmp_path / "0", tmp_path / "1", path).out
    assert_same(ckpt.read(path)["model"], {"w": (noise(7, 5) + noise(7, 5, seed=1)) / 2, "mean": torch.full((3,), 5.0)})


def test_what_has_no_mean_is_the_last_checkpoints_with_a_note(cli, saved, path):
    norms = [nn.BatchNorm1d(2), nn.BatchNorm1d(2)]
    norms[1](noise(4, 2))
    codes = noise(8).to(torch.float8_e4m3fn)
    models = [{**norm.state_dict(), "codes": codes, "note": number} for number, norm in enumerate(norms)]
    (note,) = cli("average", *saved(*models), path, "--json").json["notes"]
    assert "num_batches_tracked" in note and "model.note" in note and "codes" not in note
    halves = {name: (models[0][name] + models[1][name]) / 2 for name in ("running_mean", "running_var")}
    assert_same(ckpt.read(path)["model"], models[1] | halves)


def test_match_chooses_other_weights_than_the_models(cli, tmp_path, path):
    for number in (1.0, 2.0):
        state = {"state_dict": {"w": torch.tensor(number)}, "ema": {"w": torch.tensor(-number)}, "epoch": number}
        torch.save(state, tmp_path / f"{number}.ckpt")
    assert cli("average", *tmp_path.glob("*.ckpt"), path).code == 0
    assert cli("average", *tmp_path.glob("*.ckpt"), tmp_path / "ema", "--match", "ema").code == 0
    assert_same(ckpt.read(path), {"state_dict": {"w": torch.tensor(1.5)}})
    assert_same(ckpt.read(tmp_path / "ema"), {"ema": {"w": torch.tensor(-1.5)}})


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"w": noise(2)}, {}, "lacks 'model.w'"),
        ({}, {"w": noise(2)}, "lacks 'model.w'"),
        ({"w": noise(2)}, {"w": noise(3)}, "float32 of shape [3]"),
        ({"w": noise(2)}, {"w": noise(2).long()}, "int64 of shape [2]"),
        ({"w": noise(2)}, {"w": 3}, "a plain value"),
        ({"w": torch.zeros(2, dtype=torch.int8)}, {"w": torch.ones(2, dtype=torch.int8)}, "has no mean"),
        ({"w": noise(2).to(torch.float8_e5m2)}, {"w": torch.ones(2).to(torch.float8_e5m2)}, "has no mean"),
        ({"w": noise(2).to_sparse()}, {"w": torch.ones(2).to_sparse()}, "has no mean"),
    ],
)
def test_weights_that_do_not_go_together_are_refused_and_match_gets_past_them(cli, saved, path, first, second, reason):
    paths = saved(first | {"b": torch.zeros(1)}, second | {"b": torch.ones(1)})
    assert reason in cli("average", *paths, path).refusal()
    assert list(path.parent.glob(f"{path.name}*")) == []
    assert cli("average", *paths, path, "--match", "model.b").code == 0
    assert ckpt.read(path)["model"]["b"] == 0.5


@pytest.mark.parametrize("factors", ["1", "1,2,3", "1,-1", "1,nan", "1,inf", "a,b", ""])
def test_wrong_factors_are_refused(cli, saved, path, factors):
    assert "--factors" in cli("average", *saved({"w": noise(1)}, {"w": noise(1)}), path, "--factors", factors).refusal()


def test_a_forgotten_output_overwrites_nothing(cli, saved):
    paths = saved(*({"w": noise(1, seed=seed)} for seed in range(3)))
    assert "two or more" in cli("average", *paths[:2]).refusal()
    assert "Nothing is overwritten" in cli("average", *paths).refusal()
    assert_same(ckpt.read(paths[2])["model"]["w"], noise(1, seed=2))


def test_memory_is_bounded(cli, saved, path):
    rows = torch.arange(80.0).view(-1, 1)
    (source,) = saved({"w": rows.expand(80, MIB)})
    assert peak_growth(lambda: cli("average", source, source, source, path)) < 240 * MIB  # Each input has 320 MiB.
    assert torch.equal(ckpt.read(path)["model"]["w"], rows.expand(80, MIB))


def test_adapters_keep_their_base_and_must_share_one(tmp_path, path):
    def adapted(seed):
        torch.manual_seed(seed)
        return {"model": ckpt.Trainable(nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)))}

    for name, seed in zip("abc", (0, 0, 1), strict=True):
        ckpt.save(adapted(seed), tmp_path / name)
    assert main(["average", *map(str, (tmp_path / "a", tmp_path / "c", path))]) == 2
    assert main(["average", *map(str, (tmp_path / "a", tmp_path / "b", path))]) == 0
    ckpt.load(adapted(0), path)
    with pytest.raises(ckpt.CheckpointError, match="frozen base"):
        ckpt.load(adapted(1), path)


def test_an_infinity_that_all_share_survives_a_negative_factor(tmp_path, path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        ckpt.save({"model": {"mask": torch.tensor([-torch.inf, value])}}, tmp_path / name)
    assert main(["average", str(tmp_path / "a"), str(tmp_path / "b"), str(path), "--factors=-1,2"]) == 0
    assert ckpt.read(path)["model"]["mask"].tolist() == [-torch.inf, 3.0]
