"""Single files that `torch.save` wrote, and Hugging Face folders of them. The oracle is `torch.load`."""

import json
import os
import pickle
from argparse import Namespace
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckpt
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint
from ckpt.strategies.source import open_source
from ckpt.strategies.torch_save.pickle_scan import scan
from ckpt.tools.main import main
from tests.support.disk import counting_reads
from tests.support.language_models import logits, tiny_qwen
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise

both_layouts = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class Outer:
    class Inner:
        pass


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved.pt"


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 3))


def train(model, optimizer, scheduler=None):
    for step in range(2):
        optimizer.zero_grad()
        model(noise(4, 5, seed=step)).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def by_decay(model):
    groups = [[p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])


def with_a_frozen_layer(model):
    model[2].requires_grad_(False)
    return torch.optim.Adam(model.parameters())


OPTIMIZERS = {
    "one group": lambda model: torch.optim.AdamW(model.parameters()),
    "by decay": by_decay,
    "head first": lambda model: torch.optim.Adam(
        [{"params": model[4].parameters()}, {"params": model[:4].parameters()}]
    ),
    "frozen layer": with_a_frozen_layer,
    "no state": lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    "factored": lambda model: torch.optim.Adafactor(model.parameters()),
    "tensor rate": lambda model: torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01)),
    "named and reversed": lambda model: torch.optim.Adam(list(model.named_parameters())[::-1]),
}


@both_layouts
@pytest.mark.parametrize("suffix", [".pt", ".pth", ".pth.tar", ".bin", ".ckpt"])
def test_a_state_dict_loads_into_a_model(tmp_path, suffix, is_zip):
    torch.save(network().state_dict(), file := tmp_path / f"weights{suffix}", _use_new_zipfile_serialization=is_zip)
    ckpt.load({"model": (model := network(1))}, file)
    assert_same(model.state_dict(), torch.load(file))


@both_layouts
@pytest.mark.parametrize("protocol", [2, 4])
def test_any_tree_is_read_as_torch_reads_it(file, is_zip, protocol):
    base = noise(6, 8)
    state = {
        "views": [base, base.T, base[2:, ::3], (base[0, 0], "text")],
        "by key": {7: noise(2).bfloat16(), "7": torch.zeros(0, 3), (1, None): nn.Parameter(noise(3))},
        "a.b": torch.arange(3),
        "a": {"b": torch.tensor(True), "empty": {}},
        "plain": {"history": list(range(30000)), "array": np.arange(4.0), "set": {1, 2}},
    }
    torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_same(ckpt.read(file), torch.load(file, weights_only=False))


@pytest.mark.parametrize("saved", [noise(3), 5, [noise(2), 1], {"epoch": 3}], ids=["tensor", "int", "list", "dict"])
def test_what_is_no_model_is_read_too(file, saved):
    torch.save(saved, file)
    assert_same(ckpt.read(file), saved if isinstance(saved, list | dict) else {"value": saved})


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors_come_back(file):
    scales, zeros = torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    state = {
        "sparse": torch.eye(3).to_sparse(),
        "per tensor": torch.quantize_per_tensor(noise(2, 3), 0.1, 3, torch.quint8),
        "per channel": torch.quantize_per_channel(noise(2, 3), scales, zeros, 0, torch.qint8),
    }
    torch.save(state, file)
    read = ckpt.read(file)["model"]
    assert_same(read.pop("sparse").to_dense(), torch.eye(3))
    assert [torch.equal(tensor, state[name]) for name, tensor in read.items()] == [True, True]


def test_tied_weights_are_read_once_and_stay_tied(file):
    torch.save({"embedding": (weight := noise(300, 300)), "head": weight}, file)
    with counting_reads() as sizes:
        read = ckpt.read(file)["model"]
    assert read["head"] is read["embedding"] and torch.equal(read["head"], weight)
    assert sum(sizes) < 1.1 * weight.nbytes


def test_the_names_of_wrappers_are_dropped(file):
    torch.save(nn.DataParallel(torch.compile(network(), backend="eager")).state_dict(), file)
    ckpt.load({"model": (model := network(1))}, file)
    assert_same(model.state_dict(), network().state_dict())


@pytest.mark.parametrize("name", ["model", "net"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_goes_on_exactly(file, kind, name):
    def job(seed):
        optimizer = OPTIMIZERS[kind](model := network(seed))
        return {name: model, "opt": optimizer, "schedule": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}

    first, second = job(0), job(1)
    train(*first.values())
    torch.save({key: part.state_dict() for key, part in first.items()}, file)
    ckpt.load(second, file)
    for each in (first, second):
        train(*each.values())
    assert_same([part.state_dict() for part in second.values()], [part.state_dict() for part in first.values()])


@pytest.mark.parametrize(
    "chosen", [lambda model: model[3].parameters(), lambda model: [*model[3].parameters(), *model[2].parameters()]]
)
def test_positions_pair_as_they_do_in_load_state_dict(file, chosen):
    train(model := network(), optimizer := torch.optim.Adam(chosen(model)))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    ckpt.load({"model": (other := network(1)), "optimizer": (fresh := torch.optim.Adam(chosen(other)))}, file)
    assert_same(fresh.state_dict(), optimizer.state_dict())
    assert_same(ckpt.read(file)["optimizer"], torch.load(file)["optimizer"])


@pytest.mark.parametrize("change", [lambda listed: listed[1:], lambda listed: listed[::-1]], ids=["fewer", "reversed"])
def test_other_positions_are_refused_and_the_advice_works(file, change):
    train(model := network(), optimizer := torch.optim.Adam(model.parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    state = {"model": (other := network(1)), "optimizer": torch.optim.Adam(change(list(other.parameters())))}
    with pytest.raises(ckpt.CheckpointError, match=r"'optimizer' was saved by position.*select="):
        ckpt.load(state, file)
    ckpt.load(state, file, select="model")
    assert_same(other.state_dict(), model.state_dict())


def test_a_module_by_itself_takes_a_file_of_weights(file):
    torch.save(network().state_dict(), file)
    ckpt.load(model := network(1), file)
    assert_same(model.state_dict(), network().state_dict())


def test_ranks_start_a_run_from_a_file_and_each_reads_its_share(file, tmp_path):
    train(model := network(), optimizer := by_decay(model))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2, "args": Namespace()}
    torch.save(state, file)
    torch.save({"weight": noise(3000, 1024)}, wide := tmp_path / "wide.pt")

    def start():
        saved, mesh = torch.load(file, weights_only=False), mesh_of()
        model = fully_shard(network(1), mesh=mesh)
        with ckpt.CheckpointManager(model, optimizer := by_decay(model), root=tmp_path / "run") as manager:
            assert manager.resume(start_from=file) == 2
        assert_same(model.state_dict(), saved["model"])
        assert_same(optimizer.state_dict(), saved["optimizer"])
        torch.save(model.state_dict(), tmp_path / f"part{dist.get_rank()}.pt")
        with counting_reads() as sizes:
            ckpt.load({"model": {"weight": (weight := distributed(torch.zeros(3000, 1024), mesh))}}, wide)
        assert_same(weight, noise(3000, 1024))
        return sum(sizes)

    assert max(run_ranks(3, start)) < 1.01 * wide.stat().st_size / 3
    for rank in (0, 2):
        with pytest.raises(ckpt.CheckpointError, match="one rank's part"):
            ckpt.load({"model": network()}, tmp_path / f"part{rank}.pt")


@both_layouts
def test_an_entry_that_needs_code_runs_none_and_spoils_no_other(file, tmp_path, is_zip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    config = Namespace(inner=Outer.Inner())
    config.child = Namespace(parent=config)
    others = {"hook": MakesAFolder(), "config": config, "callbacks": {Outer: {"best": noise(1)}}}
    state = {"state_dict": network().state_dict(), "objects": np.array([{}]), **others}
    torch.save(state, file, _use_new_zipfile_serialization=is_zip)

    ckpt.load({"state_dict": (model := network(1))}, file, select="state_dict")
    assert_same(model.state_dict(), network().state_dict())
    for name in others:
        with pytest.raises(ckpt.CheckpointError, match=rf"'{name}' in .*saved\.pt.*allow-list.*select="):
            ckpt.read(file, select=name)
    assert not (tmp_path / "ran").exists()


@both_layouts
def test_a_whole_module_needs_allow_pickle(file, is_zip):
    def build():
        return nn.ModuleDict({"rnn": nn.GRU(2, 3), "norm": nn.BatchNorm1d(3)})

    torch.save(saved := build(), file, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ckpt.CheckpointError, match=r"ModuleDict.*allow_pickle=True"):
        ckpt.read(file)
    ckpt.load({"model": (model := build())}, file, allow_pickle=True)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_resume_takes_the_allow_pickle_that_its_refusal_advises(file, path):
    torch.save({"model": network().state_dict(), "extra": {"share": Fraction(1, 3)}}, file)
    with ckpt.CheckpointManager(model := network(1), root=path, extra=(extra := {"share": Fraction(0)})) as manager:
        with pytest.raises(ckpt.CheckpointError, match=r"fractions\.Fraction.*allow_pickle=True"):
            manager.resume(file, select=["model", "extra"])
        manager.resume(file, select=["model", "extra"], allow_pickle=True)
    assert_same(model.state_dict(), network().state_dict())
    assert extra == {"share": Fraction(1, 3)}


def trained():
    optimizer = torch.optim.Adam((model := nn.Linear(2, 2)).parameters())
    model(torch.ones(2)).sum().backward(), optimizer.step()
    return model, optimizer


@pytest.mark.filterwarnings("ignore:The checkpoint holds no random state")
@pytest.mark.parametrize(
    ("names", "rename"),
    [
        (("state_dict", "optimizer"), {"state_dict": "model"}),
        (("model", "optimizer_state_dict"), {"optimizer_state_dict": "optimizer"}),
    ],
)
def test_a_part_under_another_name_is_named_and_the_advised_rename_resumes(file, path, caplog, names, rename):
    model, optimizer = trained()
    torch.save({names[0]: model.state_dict(), names[1]: optimizer.state_dict(), "step": 5, "best": 0.5}, file)

    with ckpt.CheckpointManager(*(ours := trained()), root=path) as manager:
        with pytest.raises(ckpt.CheckpointError, match=rf"did you mean '{next(iter(rename))}'.*rename=") as caught:
            manager.resume(file)
        assert "strict=False" not in str(caught.value)
        if "state_dict" in rename:
            with pytest.raises(ckpt.CheckpointError, match="No key of the model matches"):
                manager.resume(file, strict=False)
        assert manager.resume(file, rename=rename) == 5

    assert_same([part.state_dict() for part in ours], [model.state_dict(), optimizer.state_dict()])
    assert "Not restored, since this manager was not given it: 'best'." in caplog.messages


@pytest.mark.filterwarnings("ignore:The checkpoint holds no random state", "ignore:strict=False left keys out")
def test_a_file_that_holds_no_model_under_any_name_loads_in_part(file):
    torch.save({"optimizer": (saved := trained()[1].state_dict()), "step": 3, "epoch": 1}, file)
    optimizer = torch.optim.Adam((model := nn.Linear(2, 2)).parameters())
    ckpt.CheckpointManager(model, optimizer).load_checkpoint(file, strict=False)
    assert_same(optimizer.state_dict(), saved)


def test_a_selection_that_the_state_has_no_place_for_is_refused_even_if_not_strict(file):
    torch.save({"model": network().state_dict(), "epoch": 1}, file)
    with pytest.raises(ckpt.CheckpointError, match="nothing under the selected names"):
        ckpt.load(nn.Sequential(network()), file, select="model", rename={"model": "model.0"}, strict=False)


@pytest.mark.filterwarnings("ignore:The checkpoint holds no random state")
def test_what_a_rename_leaves_of_a_part_is_logged(file, path, caplog):
    torch.save({"state_dict": nn.ModuleDict({"net": network(), "head": nn.Linear(1, 1, False)}).state_dict()}, file)
    ckpt.CheckpointManager(network(), root=path).resume(file, rename={"state_dict.net": "model"})
    assert "Not restored, since this manager was not given it: 'state_dict.head.weight'." in caplog.messages


@pytest.mark.filterwarnings("ignore:The checkpoint holds no random state")
def test_an_optimizer_that_resumes_at_an_unknown_step_is_said(file, path):
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": 5}, file)

    with ckpt.CheckpointManager(*trained(), root=path, every=1) as manager:
        with pytest.warns(ckpt.CheckpointWarning, match=r"does not say which step it is.*save\(\)"):
            assert manager.resume(file) == 0
        manager.save(5)
        manager.step()

    assert ckpt.Run(path).steps() == [5, 6]


def test_an_optimizer_that_was_pickled_whole_is_read_as_the_refusal_says(file):
    torch.save(dict(zip(("model", "optimizer"), saved := trained(), strict=True)), file)
    model, optimizer = trained()
    with pytest.raises(ckpt.CheckpointError, match=r"'optimizer' is one value there.*ckpt\.read"):
        ckpt.load({"model": model, "optimizer": optimizer}, file, allow_pickle=True)
    assert_same(ckpt.read(file, allow_pickle=True)["optimizer"].state_dict(), saved[1].state_dict())


def test_the_copy_that_a_refusal_advises_leaves_the_entry_behind(file, path, capsys):
    torch.save({"model": network().state_dict(), "share": Fraction(1, 3)}, file)
    assert main(["verify", file]) != 0
    assert "convert --match" in " ".join("".join(capsys.readouterr()).split())
    assert main(["convert", file, path, "--match", "model"]) == main(["verify", path]) == 0
    assert_same(ckpt.read(path), {"model": dict(network().state_dict())})


def test_allow_pickle_gets_past_a_list_that_contains_itself(file):
    (loop := []).append(loop)
    torch.save({"model": network().state_dict(), "loop": loop}, file)
    with pytest.raises(ckpt.CheckpointError, match=r"contains itself.*allow_pickle=True"):
        ckpt.read(file, select="model")
    assert_same(ckpt.read(file, select="model", allow_pickle=True)["model"], dict(network().state_dict()))


@both_layouts
@pytest.mark.parametrize("kept", [0, 0.01, 0.2, 0.999])
def test_a_file_that_is_cut_short_is_named(file, is_zip, kept):
    torch.save(network().state_dict(), file, _use_new_zipfile_serialization=is_zip)
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(ckpt.CorruptCheckpointError, match=file.name):
        ckpt.read(file)


@pytest.mark.filterwarnings("ignore")
def test_other_kinds_of_file_are_called_what_they_are(file):
    file.write_bytes(pickle.dumps({}))
    with pytest.raises(ckpt.CheckpointError, match=r"not written by torch\.save"):
        ckpt.read(file)
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(file)
    with pytest.raises(ckpt.CheckpointError, match="TorchScript"):
        ckpt.read(file)


def test_errors_name_the_file_and_a_folder_points_at_it(file, tmp_path):
    with pytest.raises(ckpt.CheckpointError, match="no checkpoint at"):
        ckpt.read(file)
    torch.save(network().state_dict(), file)
    with pytest.raises(ckpt.CheckpointError, match=f"does not match {file}"):
        ckpt.load({"model": nn.Linear(2, 2)}, file)
    with pytest.raises(ckpt.CheckpointError, match=f"such as {file}"):
        ckpt.read(tmp_path)


def test_a_folder_may_be_named_like_a_file_and_a_file_may_be_a_link(file, tmp_path):
    ckpt.save({"n": 1}, tmp_path / "last.ckpt")
    assert ckpt.read(tmp_path / "last.ckpt") == {"n": 1}
    torch.save({"n": 2}, file)
    (link := tmp_path / "last.ckpt" / "best.pt").symlink_to(file)
    assert ckpt.read(link) == {"n": 2}


def test_a_run_starts_from_a_file_on_s3(file, s3_url, tmp_path):
    torch.save(network().state_dict(), file)
    open_storage(s3_url).put("weights.pt", file.read_bytes())
    with ckpt.CheckpointManager(model := network(1), root=tmp_path / "run") as manager:
        assert manager.resume(start_from=f"{s3_url}/weights.pt", select="model") == 0
    assert_same(model.state_dict(), torch.load(file))


def pickled_folder(path, shards):
    """As `save_pretrained` wrote it before transformers 5."""
    model = tiny_qwen(tied=True)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(path)
    torch.save(Namespace(), path / "training_args.bin")
    weights = model.state_dict()
    names = (
        [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    )
    listed = {key: names[number % shards] for number, key in enumerate(weights)}
    for name in names:
        torch.save({key: tensor for key, tensor in weights.items() if listed[key] == name}, path / name)
    if shards > 1:
        (path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": listed}))
    return names


@pytest.mark.parametrize("shards", [1, 3])
def test_a_hugging_face_folder_loads_and_exports_as_from_pretrained_reads_it(path, tmp_path, shards):
    pickled_folder(path, shards)
    ckpt.load({"model": (model := tiny_qwen(tied=True, seed=1))}, path)
    assert torch.equal(logits(model), logits(type(model).from_pretrained(path)))
    assert main(["export", path, tmp_path / "out"]) == 0
    assert torch.equal(logits(model), logits(type(model).from_pretrained(tmp_path / "out")))


def test_safetensors_come_before_pickles(path):
    pickled_folder(path, 1)
    tiny_qwen(seed=1).save_pretrained(path)
    assert_same(ckpt.read(path)["model"], dict(tiny_qwen(seed=1).state_dict()))


def test_a_folder_that_is_not_one_whole_model_is_refused(path):
    names = pickled_folder(path, 3)
    torch.save({"other": noise(1)}, path / names[1])
    with pytest.raises(ckpt.CorruptCheckpointError, match=f"{names[1]} lacks"):
        ckpt.read(path / "pytorch_model.bin.index.json")
    (path / "pytorch_model.bin.index.json").unlink()
    with pytest.raises(ckpt.CheckpointError, match="Restore the index"):
        ckpt.read(path)
    torch.save({"lora_A.weight": noise(1)}, path / "adapter_model.bin")
    with pytest.raises(ckpt.CheckpointError, match="merge_and_unload"):
        ckpt.read(path)


def test_tensors_that_are_keys_or_members_are_read(file):
    torch.save({"slow": {torch.ones(2): 1}, "seen": {torch.ones(3)}}, file)
    assert_same([[*part] for part in ckpt.read(file).values()], [[torch.ones(2)], [torch.ones(3)]])


def test_a_trusted_object_may_need_its_tensors_while_it_is_unpickled(file):
    train(model := network(), optimizer := torch.optim.Adam(model.parameters()))
    torch.save({"model": model.state_dict(), "optimizer": optimizer}, file)
    ckpt.load({"model": (other := network(1))}, file, select="model", allow_pickle=True)
    assert_same(other.state_dict(), model.state_dict())


def test_a_model_may_have_nothing_but_a_child_called_module(file):
    torch.save(nn.ModuleDict({"module": network()}).state_dict(), file)
    ckpt.load({"model": (other := nn.ModuleDict({"module": network(1)}))}, file)
    assert_same(other.module.state_dict(), network().state_dict())


@pytest.mark.parametrize("step", [np.int64(3), torch.tensor(3)])
def test_the_step_may_be_any_kind_of_integer(file, step):
    torch.save({"model": network().state_dict(), "step": step}, file)
    assert open_checkpoint(open_source(file)).manifest.step == 3


def test_deep_nesting_is_refused_before_it_is_unwound():
    with pytest.raises(ckpt.CorruptCheckpointError, match="levels of nesting"):
        scan(b"(" * 10_000, "it")
