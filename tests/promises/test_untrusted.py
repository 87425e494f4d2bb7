"""A checkpoint cannot run code, nor make ckpt read, write or delete outside its folder."""

import json
import os
import pickle
import shutil
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

import ckpt
from ckpt.core.errors import CorruptCheckpointError
from ckpt.interop.huggingface.architecture import Architecture
from ckpt.manager.history import Origin
from ckpt.manager.owner import Owner
from ckpt.manager.retention import Retention
from ckpt.manager.steps import RunFolder
from ckpt.storage import open_storage
from ckpt.tools.main import main
from tests.promises.fuzz.forgery import edit_manifest

BACKENDS = ["safetensors", "zarr", "torch_dist"]
STATE = {"w": torch.arange(6.0), "raw": b"xy"}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def outside(tmp_path):
    """A folder beside the checkpoint's, which must come through the test unchanged."""
    (folder := tmp_path / "outside").mkdir()
    (folder / "secret.json").write_text('{"secret": 1}')
    yield folder
    assert {str(name): data for name, data in contents(folder).items()} == {"secret.json": b'{"secret": 1}'}


def model_folder(folder):
    folder.mkdir(parents=True)
    safetensors.torch.save_file({"w": STATE["w"]}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def retain_one(root):
    owner = Owner.claim(RunFolder(open_storage(root)), "job", None, Origin(2, None))
    Retention(keep_last=1).apply(owner, 2)


def leave_dead_marker(folder, owns):
    (marker := folder / "attempt-0123456789ab.json").write_text(json.dumps({"owns": owns}))
    os.utime(marker, (0, 0))
    return marker


@pytest.mark.parametrize("field", ["attachments", "folders", "files"])
@pytest.mark.parametrize(
    "name", ["../outside/secret.json", "{outside}/secret.json", "a/../../outside", "manifest.json"]
)
def test_a_name_that_leaves_the_folder_is_refused_and_never_deleted(path, outside, field, name):
    ckpt.save(STATE, path)
    name = name.format(outside=outside)
    edit_manifest(path, lambda m: m.update({field: [m["files"][0] | {"name": name} if field == "files" else name]}))
    with pytest.raises(CorruptCheckpointError, match="malformed"):
        ckpt.read(path)
    ckpt.save({"new": 1}, path)
    assert ckpt.read(path) == {"new": 1}


@pytest.mark.parametrize("name", ["link", "link/secret.json", "real"])
@pytest.mark.parametrize("cleaner", ["overwrite", "retention", "gc"])
def test_no_clean_up_deletes_through_a_link(tmp_path, outside, name, cleaner):
    for step in (1, 2):
        ckpt.save(STATE, tmp_path / f"run/step_0000000{step}")
    first = tmp_path / "run/step_00000001"
    (first / "real").mkdir()
    for link in ("link", "real/link"):
        (first / link).symlink_to(outside)
    if cleaner == "gc":
        gone = leave_dead_marker(first, [name])
        assert main(["gc", str(first.parent), "--delete"]) == 0
    else:
        gone = next(first.glob("rank0*"))
        edit_manifest(first, lambda m: m.update(folders=[name]))
        if cleaner == "overwrite":
            ckpt.save(STATE, first)
        else:
            retain_one(first.parent)
    assert not gone.exists()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_marker_cannot_have_the_committed_checkpoint_or_an_outside_file_deleted(path, outside, backend):
    ckpt.save(STATE, path, backend=backend)
    before = contents(path)
    for name in [*map(str, before), "../outside/secret.json", str(outside)]:
        leave_dead_marker(path, [name])
        assert main(["gc", str(path), "--delete"]) == 0
        assert contents(path) == before


def test_nothing_is_written_through_a_link(path, outside):
    path.mkdir()
    (path / "folder").symlink_to(outside)
    storage = open_storage(path)

    def create(name, data):
        with storage.create(name, len(data)) as file:
            file.write(memoryview(data))

    for write in (storage.put, create):
        with pytest.raises(ckpt.CheckpointError, match="symbolic link"):
            write("folder/secret.json", b"new")
        (link := path / write.__name__).symlink_to(outside / "secret.json")
        write(link.name, b"new")
        assert (link.is_symlink(), link.read_bytes()) == (False, b"new")


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_part_is_read_through_a_link_that_leads_out_and_no_fifo_is_opened(path, tmp_path, backend):
    ckpt.save(STATE, path, backend=backend)
    for part in list(path.rglob("*")):
        moved = part.rename(tmp_path / "moved")
        part.symlink_to(moved)
        with pytest.raises(ckpt.CheckpointError, match="leads out of its folder"):
            ckpt.read(path)
        part.unlink()
        os.mkfifo(part)
        with pytest.raises(ckpt.CheckpointError):
            ckpt.read(path)
        assert main(["verify", str(path)]) != 0
        part.unlink()
        moved.rename(part)
    assert torch.equal(ckpt.read(path)["w"], STATE["w"])


@pytest.mark.parametrize("command", ["export", "convert"])
@pytest.mark.parametrize("link", ["tokenizer.json", "additional_chat_templates", "../../blobs"])
def test_a_linked_secret_is_not_copied_to_the_output(tmp_path, outside, capsys, command, link):
    folder = model_folder(tmp_path / "models--a--b/snapshots/0123")
    (folder / link).symlink_to(outside / "secret.json" if link.endswith(".json") else outside)
    if "blobs" in link:
        (folder / "tokenizer.json").symlink_to("../../blobs/secret.json")
    assert main([command, str(folder), str(tmp_path / "out")]) != 0
    assert "leads out of its folder" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_index_cannot_name_a_file_outside(path, tmp_path):
    model_folder(tmp_path / "other")
    path.mkdir()
    (path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../other/model.safetensors"}}')
    with pytest.raises(CorruptCheckpointError, match="is missing"):
        ckpt.read(path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_linked_step_is_read_and_left_to_its_owner(path, tmp_path, backend):
    (run := tmp_path / "run").mkdir()
    path.mkdir()
    (step := run / "step_00000001").symlink_to(path)
    ckpt.save(STATE, step, backend=backend)
    ckpt.save(STATE, run / "step_00000002")
    (run / "circle").symlink_to("circle")
    leave_dead_marker(path, [])
    before = contents(path)
    retain_one(run)
    assert main(["gc", str(run), "--delete"]) == main(["verify", str(run)]) == 0
    assert contents(path) == before
    assert torch.equal(ckpt.read(step)["w"], STATE["w"])


def test_links_inside_the_folder_to_cached_blobs_and_named_by_the_caller_are_followed(tmp_path):
    folder = model_folder(tmp_path / "hub/models--a--b/snapshots/0123")
    weights = folder / "model.safetensors"
    for home in (folder / "real", folder.parents[1] / "blobs", tmp_path / "hub/blobs/ab"):
        home.mkdir(parents=True)
        shutil.copy(weights, home / "blob")
        weights.unlink()
        weights.symlink_to(os.path.relpath(home / "blob", folder))
        assert torch.equal(ckpt.read(folder)["model"]["w"], STATE["w"])
    (tmp_path / "named.safetensors").symlink_to(weights)
    assert torch.equal(ckpt.read(tmp_path / "named.safetensors")["model"]["w"], STATE["w"])


@pytest.mark.parametrize("name", [".metadata", "model_world_size_1_rank_0.pt"])
def test_a_pickle_runs_no_code(path, tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.mkdir()
    if name == ".metadata":
        (path / name).write_bytes(pickle.dumps(MakesAFolder()))
    else:
        torch.save({"w": MakesAFolder()}, path / name)
    with pytest.raises(ckpt.CheckpointError, match="allow-list"):
        ckpt.read(path)
    assert main(["verify", str(path)]) != 0
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_choose_the_kernels_that_an_export_loads(monkeypatch):
    given = []

    class Model(transformers.PreTrainedModel):
        config_class = SimpleNamespace(from_dict=given.append)

        def __init__(self, config):
            torch.nn.Module.__init__(self)

    monkeypatch.setattr(sys.modules["transformers"], "RecordingModel", Model, raising=False)
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation_internal", "experts_implementation"], "a/b")
    Architecture.of({"architectures": ["RecordingModel"], "text_config": {"size": 1, **kernels}, **kernels})
    assert given == [{"architectures": ["RecordingModel"], "text_config": {"size": 1}}]


@pytest.mark.parametrize("change", [{"version": 99, "tensors": "of a new kind"}, {"backend_version": 2}])
def test_a_newer_version_says_to_upgrade(path, change):
    ckpt.save(STATE, path)
    edit_manifest(path, lambda m: m.update(change))
    with pytest.raises(ckpt.CheckpointError, match="upgrade ckpt") as caught:
        ckpt.read(path)
    assert not isinstance(caught.value, CorruptCheckpointError)
