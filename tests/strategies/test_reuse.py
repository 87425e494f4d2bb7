"""`reuse_unchanged`: what stays the same is not sent again, and every checkpoint still stands alone."""

import errno
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckpt
from ckpt.core.errors import StorageError
from ckpt.storage import open_storage
from ckpt.storage.s3 import copies
from ckpt.tools.main import main
from tests.support import s3
from tests.support.ranks import run_ranks


@pytest.fixture(autouse=True)
def no_earlier_save():
    ckpt.release()


def adapted(step=0, width=1024):
    """A frozen base, and under 1% of weights that depend on the step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width).requires_grad_(False), nn.Linear(width, 4))
    return trained(model, step)


def trained(model, step):
    for parameter in model[1].parameters():
        nn.init.constant_(parameter, step)
    return model


def assert_holds(path, expected):
    saved = ckpt.read(path, select="model")["model"]
    torch.testing.assert_close(dict(saved), dict(expected), rtol=0, atol=0)


def new_share(folder, earlier):
    """The share of a checkpoint's bytes that it does not have in common with an earlier one, by the file system."""
    old = {file.stat().st_ino for file in earlier.iterdir()}
    files = [file.stat() for file in folder.iterdir()]
    return sum(file.st_size for file in files if file.st_ino not in old) / sum(file.st_size for file in files)


def largest(folder):
    return max(folder.iterdir(), key=lambda file: file.stat().st_size)


def save(model, path):
    ckpt.save({"model": model}, path, reuse_unchanged=True)


def sent(proxy):
    return sum(int(request.headers.get("content-length", 0)) for request in proxy.requests)


def test_a_frozen_base_is_written_once_and_outlives_the_checkpoint_that_wrote_it(tmp_path):
    save(adapted(1), tmp_path / "a")
    ckpt.async_save({"model": adapted(2)}, tmp_path / "b", reuse_unchanged=True).result()
    assert new_share(tmp_path / "b", tmp_path / "a") < 0.03
    save(adapted(3), tmp_path / "b")
    assert new_share(tmp_path / "b", tmp_path / "a") < 0.03
    assert len(list((tmp_path / "b").iterdir())) == 3

    assert_holds(tmp_path / "a", adapted(1).state_dict())
    shutil.rmtree(tmp_path / "a")
    assert_holds(tmp_path / "b", adapted(3).state_dict())


@pytest.mark.parametrize("change", ["one value", "dtype", "shape", "dropped"])
def test_content_decides_whatever_is_said_to_be_frozen(tmp_path, change):
    state = {name: nn.Parameter(torch.ones(1100, 1024), requires_grad=False) for name in "ab"}
    save(state, tmp_path / "a")
    if change == "one value":
        state["b"].numpy()[-1, -1] = 2
    elif change == "dropped":
        del state["b"]
    else:
        state["b"] = state["b"].view(torch.int32) if change == "dtype" else state["b"].view(2200, 512)
    save(state, tmp_path / "b")
    assert_holds(tmp_path / "b", state)


def test_tensors_that_come_to_rest_are_found_without_a_hint_and_the_files_stay_few(tmp_path):
    state = {"base": torch.rand(1 << 20), **{f"t{i}": torch.zeros(8) for i in range(10)}}
    for step in range(10):
        for i in range(step, 10):
            state[f"t{i}"] += 1
        save(state, tmp_path / str(step))
        assert_holds(tmp_path / str(step), state)
        assert len(list((tmp_path / str(step)).glob("*.safetensors"))) <= 6
    assert new_share(tmp_path / "9", tmp_path / "8") < 0.03


@pytest.mark.parametrize("is_trained", [False, True])
def test_values_go_with_the_tensors_that_change_and_are_never_taken_from_an_earlier_save(tmp_path, is_trained):
    for step in range(4):
        state = {"base": torch.ones(1 << 18), "own": ckpt.PerRank(step)}
        state |= {"adapter": torch.full((1024,), step)} if is_trained else {}
        ckpt.save(state, tmp_path / str(step), reuse_unchanged=True)

        assert ckpt.read(tmp_path / str(step))["own"] == step
        assert len(list((tmp_path / str(step)).glob("*.safetensors"))) == (2 if step else 1)
    assert new_share(tmp_path / "3", tmp_path / "2") < 0.03


@pytest.mark.parametrize("fault", ["flipped", "cut short", "grown", "deleted", "no links", "store gives up"])
def test_a_source_that_cannot_be_reused_is_written_afresh_and_left_as_it_is(tmp_path, monkeypatch, fault):
    def refuse(*_):
        if fault == "store gives up":
            raise StorageError("Gave up on the copy.")
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    save(adapted(1), tmp_path / "a")
    source = largest(tmp_path / "a")
    data = source.read_bytes()
    flipped = data[:9999] + bytes([data[9999] ^ 1]) + data[10000:]
    data = {"flipped": flipped, "cut short": data[:9999], "grown": data + b"x"}.get(fault, data)
    source.write_bytes(data)
    if fault == "deleted":
        source.unlink()
    if fault in ("no links", "store gives up"):
        monkeypatch.setattr(os, "link", refuse)
    save(adapted(2), tmp_path / "b")

    assert_holds(tmp_path / "b", adapted(2).state_dict())
    assert largest(tmp_path / "b").stat().st_nlink == 1
    assert fault == "deleted" or source.read_bytes() == data


@pytest.mark.parametrize("width", [1024, 1536], ids=["whole", "in parts"])
def test_s3_copies_on_the_server_and_reads_back_once(s3_url, s3_proxy, s3_server, monkeypatch, width):
    monkeypatch.setattr(copies, "COPY_PART_BYTES", 1)
    size = 4 * width**2
    for step in range(3):
        s3_proxy.requests.clear()
        save(adapted(step, width), f"{s3_url}/{step}")
        assert (sent(s3_proxy) < 0.03 * size) == (step > 0)
    assert s3_proxy.fetched() < 0.03 * size
    assert any("x-amz-copy-source-range" in r.headers for r in s3_proxy.requests) == (width == 1536)
    open_storage(f"{s3_url}/1").delete(open_storage(f"{s3_url}/1").files())
    assert_holds(f"{s3_url}/2", adapted(2, width).state_dict())

    for step in (3, 4):  # The source of the first has been verified before, and that of the second has not.
        folder = open_storage(f"{s3_url}/{step - 1}")
        name, _ = max(folder.files().items(), key=lambda item: item[1].size)
        data = bytearray(folder.get(name))
        data[9999] ^= 1
        s3_server.client().put_object(Bucket=s3.BUCKET, Key=folder.describe(name).split("/", 3)[3], Body=bytes(data))
        save(adapted(step, width), f"{s3_url}/{step}")
        assert_holds(f"{s3_url}/{step}", adapted(step, width).state_dict())


def test_uploads_from_the_local_tier_reuse_too_even_after_a_resume(tmp_path, s3_url, s3_proxy):
    for steps in ([1, 2], [3]):
        model = adapted()
        options = {"root": s3_url, "local_dir": tmp_path, "keep_last": 1, "reuse_unchanged": True}
        with ckpt.CheckpointManager(model, **options) as manager:
            assert manager.resume() == steps[0] - 1
            for step in steps:
                s3_proxy.requests.clear()
                trained(model, step)
                manager.save(step)
                manager.wait()
                assert (sent(s3_proxy) < 0.03 * 4 * 1024**2) == (step > 1)
    assert open_storage(s3_url).folders() == ["history", "step_00000003"]
    assert_holds(f"{s3_url}/step_00000003", adapted(3).state_dict())


def test_a_sharded_run_reuses_across_a_resume_and_the_tools_read_it(tmp_path, capsys):
    root = tmp_path / "run"

    def job():
        for steps in ([1, 2], [3]):
            model = fully_shard(adapted())
            local = tmp_path / f"node{dist.get_rank()}"
            with ckpt.CheckpointManager(model, root=root, local_dir=local, reuse_unchanged=True) as manager:
                assert manager.resume() == steps[0] - 1
                assert model[1].weight.full_tensor().eq(steps[0] - 1).all()
                for step in steps:
                    trained(model, step)
                    manager.save(step)
                    manager.wait()

    run_ranks(2, job)
    for tier in (root, tmp_path / "node0", tmp_path / "node1"):
        assert all(new_share(tier / f"step_0000000{step}", tier / "step_00000001") < 0.03 for step in (2, 3))
    shutil.rmtree(root / "step_00000001")
    last = root / "step_00000003"
    convert = ["convert", last, tmp_path / "converted", "--backend", "safetensors"]
    for command in (["gc", root], ["show", last, "model.0.weight"], ["verify", root], convert):
        assert main([str(word) for word in command]) == 0, capsys.readouterr()
    assert_holds(last, adapted(3).state_dict())
    assert_holds(tmp_path / "converted", adapted(3).state_dict())


def test_other_backends_refuse_it(path):
    with pytest.raises(ckpt.CheckpointError, match="reuse_unchanged works with the safetensors backend"):
        ckpt.save({"a": torch.ones(1)}, path, backend="torch_dist", reuse_unchanged=True)
    with pytest.raises(ckpt.CheckpointError, match="reuse_unchanged works with the safetensors backend"):
        ckpt.CheckpointManager(adapted(), backend="torch_dist", reuse_unchanged=True)
    assert not path.exists()
