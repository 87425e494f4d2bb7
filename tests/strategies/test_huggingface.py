"""Folders and files that transformers and safetensors wrote, as checkpoints."""

import json

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, empty

import ckpt
from ckpt.storage import open_storage
from tests.support.disk import counting_reads
from tests.support.language_models import logits, tiny_qwen
from tests.support.ranks import run_ranks
from tests.support.states import assert_same

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(path):
    tiny_qwen().save_pretrained(path, max_shard_size="30KB")
    assert len(list(path.glob("*.safetensors"))) > 2
    return path


@pytest.mark.parametrize("max_shard_size", ["30KB", "1GB"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_folder_loads_into_a_model(path, tied, max_shard_size):
    saved, model = tiny_qwen(tied), tiny_qwen(tied, seed=1)
    saved.save_pretrained(path, max_shard_size=max_shard_size)
    ckpt.load({"model": model}, path)
    assert torch.equal(logits(model), logits(saved))


def test_a_folder_is_read_under_model(sharded):
    assert_same(ckpt.read(sharded)["model"], dict(tiny_qwen().state_dict()))


def test_a_manager_starts_from_pretrained_weights(sharded):
    model = tiny_qwen(seed=1)
    ckpt.CheckpointManager(model, torch.optim.AdamW(model.parameters())).load_checkpoint(sharded, select="model")
    assert torch.equal(logits(model), logits(tiny_qwen()))


def test_a_tied_folder_does_not_fill_an_untied_head(path):
    tiny_qwen(tied=True).save_pretrained(path)
    with pytest.raises(ckpt.CheckpointError, match="lm_head"):
        ckpt.load({"model": tiny_qwen()}, path)


def test_a_single_file_keeps_every_dtype_and_shape(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn]
    tensors = {str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "b.safetensors")
    assert_same(ckpt.read(tmp_path / "a.safetensors")["model"], tensors)


def test_the_links_of_a_hub_cache_are_followed(sharded, tmp_path):
    (snapshot := tmp_path / "models--a--b/snapshots/0123").mkdir(parents=True)
    (blobs := tmp_path / "models--a--b/blobs").mkdir()
    for number, file in enumerate(sharded.iterdir()):
        (blobs / str(number)).write_bytes(file.read_bytes())
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert_same(ckpt.read(snapshot)["model"], dict(tiny_qwen().state_dict()))


def test_a_folder_is_read_from_s3(sharded, s3_url):
    for file in sharded.iterdir():
        open_storage(s3_url).put(file.name, file.read_bytes())
    assert_same(ckpt.read(s3_url)["model"], dict(tiny_qwen().state_dict()))


def test_ranks_reshard_and_each_reads_only_its_slices(sharded, tmp_path):
    weight, file = torch.randn(3000, 1024), tmp_path / "wide.safetensors"
    safetensors.torch.save_file({"weight": weight}, file)
    config, expected = transformers.AutoConfig.from_pretrained(sharded), dict(tiny_qwen().state_dict())

    def load():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        model = fully_shard(transformers.Qwen2ForCausalLM(config), mesh=mesh)
        ckpt.load({"model": model}, sharded)
        assert_same({name: tensor.full_tensor() for name, tensor in model.state_dict().items()}, expected)
        fetched = []
        for dimension in (0, 1):
            target = empty(weight.shape, device_mesh=mesh, placements=[Shard(dimension)])
            with counting_reads() as sizes:
                ckpt.load({"model": {"weight": target}}, file)
            assert torch.equal(target.full_tensor(), weight)
            fetched.append(sum(sizes))
        return fetched

    by_rows, by_columns = zip(*run_ranks(3, load), strict=True)
    assert max(by_rows) < 1.01 * weight.nbytes / 3
    assert sum(by_columns) < 1.01 * weight.nbytes


@pytest.mark.parametrize(
    "spoil",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:-1]),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda file: file.write_bytes(file.read_bytes().replace(b'"shape"', b'"shapo"')),
        lambda file: safetensors.torch.save_file({"other": torch.ones(1)}, file),
    ],
    ids=["missing", "cut short", "empty", "lfs pointer", "bad header", "another file"],
)
def test_a_bad_file_is_named(sharded, spoil):
    file = sorted(sharded.glob("*.safetensors"))[1]
    spoil(file)
    with pytest.raises(ckpt.CorruptCheckpointError, match=file.name):
        ckpt.read(sharded)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": 3}', '{"weight_map": {}}'])
def test_a_bad_index_is_named(sharded, text):
    (sharded / INDEX).write_text(text)
    with pytest.raises(ckpt.CorruptCheckpointError, match=INDEX):
        ckpt.read(sharded)


def test_shards_without_their_index_are_refused(sharded):
    (sharded / INDEX).unlink()
    with pytest.raises(ckpt.CheckpointError, match=INDEX):
        ckpt.read(sharded)


def test_an_index_cannot_lead_out_of_its_folder(sharded):
    safetensors.torch.save_file({"secret": torch.ones(1)}, sharded.parent / "outside.safetensors")
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"secret": "../outside.safetensors"}}))
    with pytest.raises(ckpt.CheckpointError, match="outside"):
        ckpt.read(sharded)
