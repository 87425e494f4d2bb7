"""`WeightPublisher` and `WeightFollower`."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard

import ckpt
from ckpt import CheckpointError, WeightFollower, WeightPublisher
from ckpt.interop.weights.versions import Versions
from ckpt.tools.main import main
from tests.fixtures import weights_1
from tests.support.disk import before, counting_reads, data_files, disk_full, extents, flip_bit, stored_bytes
from tests.support.engines import sharded_by_layer
from tests.support.language_models import logits, tiny_qwen
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.runs import folder_of, save_steps
from tests.support.states import assert_same, distributed, mesh_of, noise

SHAPE = 1100, 2048  # In bf16, two blocks.
MODEL_BYTES = 2 * SHAPE[0] * SHAPE[1]


def weights(version, dtype=torch.bfloat16):
    """About one element in a hundred of `w` differs from the version before."""
    w = noise(*SHAPE).bfloat16()
    for earlier in range(version):
        w.view(torch.int16).view(-1)[earlier::101] += 1
    odd = {
        "count": torch.tensor(version),
        "empty": torch.zeros(0, 3, dtype=dtype),
        "fixed": noise(5).bfloat16().to(dtype),
    }
    return {"w": w.to(dtype)} | odd


def blank(dtype=torch.bfloat16):
    return {name: torch.zeros_like(tensor) for name, tensor in weights(0, dtype).items()}


class Trainer:
    def __init__(self, root, lay_out=lambda tensor: tensor, **settings):
        self.state, self.lay_out = {}, lay_out
        self.publisher = WeightPublisher(self.state, root, dtype=torch.bfloat16, **settings)

    def publish(self, *versions):
        for version in versions:
            self.state |= (new := weights(version, torch.float32)) | {"w": self.lay_out(new["w"])}
            assert self.publisher.publish() == version


def bytes_to_update(follower, target, version):
    with counting_reads() as reads:
        assert follower.update(target) == version
    return sum(reads)


def test_a_follower_in_step_fetches_only_patches_even_of_a_whole_version(tmp_path):
    trainer, follower, target = Trainer(tmp_path, full_every=3), WeightFollower(tmp_path), blank()
    address = target["w"].data_ptr()
    for version in range(1, 6):
        trainer.publish(version)
        assert (bytes_to_update(follower, target, version) < MODEL_BYTES / 100) == (version > 1)
        assert_same(target, weights(version))
        assert (stored_bytes(folder_of(tmp_path, version)) > MODEL_BYTES) == (version in (1, 4))

    assert bytes_to_update(follower, target, 5) < 2000 and target["w"].data_ptr() == address
    assert_same(target, weights(5))


def test_a_patch_is_applied_only_to_the_weights_that_it_was_made_from(tmp_path):
    Trainer(tmp_path).publish(1, 2, 3, 4)
    for held in range(5):
        target = weights(held)
        assert (bytes_to_update(WeightFollower(tmp_path), target, 4) < MODEL_BYTES / 20) == (held > 0)
        assert_same(target, weights(4))

    target = weights(3)
    target["w"][-1, -1] += 1
    assert bytes_to_update(WeightFollower(tmp_path), target, 4) < MODEL_BYTES / 5  # The short block alone is repaired.
    assert_same(target, weights(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e5m2], ids=str)
def test_a_target_may_have_another_dtype_and_be_transposed(tmp_path, dtype):
    trainer, follower, target = Trainer(tmp_path), WeightFollower(tmp_path), blank(dtype)
    target["w"] = target["w"].T.contiguous().T
    for version in (1, 2, 3):
        trainer.publish(version)
        fetched = bytes_to_update(follower, target, version)
        assert_same(target | {"w": target["w"].contiguous()}, weights(version, dtype))
    assert fetched < MODEL_BYTES / 100 or dtype != torch.float32


@on_ranks(4)
def test_any_layout_follows_any_other_and_a_part_that_was_changed_is_repaired(tmp_path):
    grid, row = mesh_of(2, 2), mesh_of()
    layouts = [(row, Shard(0)), (row, Shard(1)), (grid, Replicate(), Shard(0)), (row, Replicate())]
    for number, layout in enumerate(layouts):
        trainer = Trainer(root := tmp_path / str(number), lambda w, layout=layout: distributed(w, *layout))
        follower, other = WeightFollower(root), layouts[number - 1]
        target = blank() | {"w": distributed(blank()["w"], *other)}
        for version in (1, 2, 3):
            with mock.patch("ckpt.interop.weights.gather.open_network", None):
                trainer.publish(version)
            if version == 3 and dist.get_rank() == 1:
                target["w"].to_local()[0, 0] = 7
            fetched = bytes_to_update(follower, target, version)
            assert_same(target | {"w": target["w"].full_tensor()}, weights(version))
            assert version != 2 or fetched < MODEL_BYTES / 50
        assert stored_bytes(folder_of(root, 1)) < MODEL_BYTES * 1.01


def test_a_trainer_that_restarts_on_other_ranks_carries_on_and_fences_the_old_one(tmp_path):
    old, follower, target = Trainer(tmp_path), WeightFollower(tmp_path), blank()
    old.publish(1, 2)
    follower.update(target)

    run_ranks(3, lambda: Trainer(tmp_path, lambda w: distributed(w, mesh_of())).publish(3, 4))

    with pytest.raises(ckpt.Superseded, match="build a new WeightPublisher"):
        old.publish(3)
    assert follower.update(target) == 4
    assert_same(target, weights(4))
    Trainer(tmp_path).publish(5)


def test_the_version_after_a_failure_is_whole(tmp_path):
    trainer, target = Trainer(tmp_path), weights(1)
    trainer.publish(1)
    with before("create", disk_full), pytest.raises(CheckpointError):
        trainer.publish(2)
    trainer.publish(3, 4)

    assert WeightFollower(tmp_path).update(target) == 4
    assert_same(target, weights(4))


def test_the_version_after_one_that_was_deleted_is_whole(tmp_path):
    trainer, target = Trainer(tmp_path), blank()
    trainer.publish(1, 2)
    shutil.rmtree(folder_of(tmp_path, 1))
    trainer.publish(3)

    assert WeightFollower(tmp_path).update(target) == 3
    assert_same(target, weights(3))


def test_retention_keeps_what_the_kept_and_the_pinned_versions_build_on(tmp_path):
    state, run = {"w": torch.zeros(500)}, ckpt.Run(tmp_path)
    publisher = WeightPublisher(state, tmp_path, full_every=3, keep_last=2)
    for version in range(1, 12):
        state["w"][version] = 1
        publisher.publish()
        if version == 5:
            run.pin(5)
        for kept in run.steps():
            assert ckpt.read(run.path(kept))["model"]["w"].sum() == kept
        assert {version, max(version - 1, 1)} <= set(run.steps())

    assert run.steps() == [4, 5, 10, 11]


def test_a_version_that_is_deleted_while_it_is_read_gives_way_to_a_newer_one(tmp_path):
    trainer, target, later = Trainer(tmp_path, full_every=2, keep_last=1), blank(), [3]
    trainer.publish(1, 2)

    with before("get", lambda name: name == "manifest.json" and later and trainer.publish(later.pop())):
        assert WeightFollower(tmp_path).update(target) == 3
    assert_same(target, weights(3))


@pytest.mark.parametrize("entry", ["patches@0", "index@0", "the version before"])
def test_damage_is_found_and_the_next_whole_version_repairs_it(tmp_path, entry):
    trainer, follower, target = Trainer(tmp_path, full_every=3), WeightFollower(tmp_path), weights(1)
    trainer.publish(1, 2, 3)
    assert main(["verify", str(tmp_path)]) == 0
    [file] = data_files(folder_of(tmp_path, 2))
    flip_bit(file, extents(file)[entry].start + 20) if "@" in entry else shutil.rmtree(file.parent)

    assert main(["verify", str(folder_of(tmp_path, 3))]) != 0
    with pytest.raises(ckpt.CorruptCheckpointError, match="after the next whole version") as raised:
        follower.update(target)
    assert "Load an earlier" not in str(raised.value)
    trainer.publish(4)
    assert follower.update(target) == 4
    assert_same(target, weights(4))


@pytest.mark.parametrize("damaged", ["data", "manifest"])
def test_a_new_publisher_gets_followers_past_a_damaged_version(tmp_path, damaged):
    Trainer(tmp_path).publish(1, 2)
    [file] = data_files(folder := folder_of(tmp_path, 2))
    flip_bit(*(file, extents(file)["patches@0"].start + 20) if damaged == "data" else (folder / "manifest.json", 200))
    with pytest.raises(ckpt.CorruptCheckpointError, match="new WeightPublisher"):
        WeightFollower(tmp_path).update(target := blank())

    Trainer(tmp_path).publish(3)

    assert WeightFollower(tmp_path).update(target) == 3
    assert_same(target, weights(3))


def test_a_bucket_is_followed_and_any_version_is_read_with_its_options(s3_url, monkeypatch):
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    for root, given in (s3_url, options), ("memory://published/weights", None):
        Trainer(root, storage_options=given).publish(1, 2, 3)

        target = blank()
        assert WeightFollower(root, storage_options=given).update(target) == 3
        assert_same(target, weights(3))
        assert_same(ckpt.read(f"{root}/step_00000002", storage_options=given)["model"], weights(2))


@on_ranks(2)
def test_models_follow_a_sharded_one_and_a_version_is_exported(tmp_path):
    from transformers import AutoModelForCausalLM

    trained, reference = sharded_by_layer(tiny_qwen(tied=True)), tiny_qwen(tied=True)
    flat = FullyShardedDataParallel(tiny_qwen(True, 1), device_id=torch.device("cpu"))
    targets = tiny_qwen(True, 1), tiny_qwen(False, 1), sharded_by_layer(tiny_qwen(True, 1)), flat
    publisher, followers = WeightPublisher(trained, tmp_path / "w"), [WeightFollower(tmp_path / "w") for _ in targets]
    for version in (1, 2, 3):
        for model in trained, reference:
            for parameter in model.parameters():
                parameter.detach().add_(0.01 * (parameter.detach() > 0.03))
        publisher.publish()
        for follower, target in zip(followers, targets, strict=True):
            assert follower.update(target) == version
            torch.testing.assert_close(logits(target), logits(reference))

    if dist.get_rank() == 0:  # A plain target needs no other rank.
        assert WeightFollower(tmp_path / "w").update(tiny_qwen(True, 2)) == 3
        assert main(["export", str(tmp_path / "w"), str(tmp_path / "hf")]) == 0
        assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")), logits(reference))
    gather(None)


@on_ranks(2)
def test_the_ranks_of_an_fsdp_model_agree_on_the_version_even_while_it_is_gathered(tmp_path):
    from torch.distributed.fsdp import fully_shard

    class Tagged(torch.nn.Parameter):
        pass

    target = fully_shard(torch.nn.Linear(4, 4), mesh=mesh_of(), reshard_after_forward=False)
    WeightPublisher(state := {"weight": noise(4, 4), "bias": noise(4)}, tmp_path).publish()
    with torch.no_grad():
        target(torch.ones(4))

    with mock.patch.object(Versions, "find", autospec=True, side_effect=Versions.find) as find:
        WeightFollower(tmp_path).update(target)

    assert gather(find.call_count) == [1, 0]
    torch.testing.assert_close(target(torch.ones(4)), state["weight"].sum(1) + state["bias"])
    if dist.get_rank() == 0:
        assert WeightFollower(tmp_path, timeout=5).update(state | {"bias": Tagged(torch.zeros(4))}) == 1


@on_ranks(2)
def test_wrapped_models_and_a_checkpoint_are_sources_too(tmp_path):
    import peft

    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(tiny_qwen(), settings)
    ckpt.CheckpointManager(saved := tiny_qwen(seed=2)).save_checkpoint(tmp_path / "saved")

    flat = FullyShardedDataParallel(tiny_qwen(seed=2), device_id=torch.device("cpu"))
    sources = [(adapted, adapted), (tmp_path / "saved", saved), (flat, saved), (torch.compile(saved), saved)]

    for number, (source, expected) in enumerate(sources):
        WeightPublisher(source, tmp_path / str(number)).publish()
        with torch.inference_mode():
            target = tiny_qwen(seed=1)
        WeightFollower(tmp_path / str(number)).update(target)
        torch.testing.assert_close(logits(target), logits(expected), atol=1e-4, rtol=1e-4)
        assert json.loads((folder_of(tmp_path / str(number), 1) / "huggingface/config.json").read_text())
    with pytest.raises(CheckpointError, match="The target has adapters"):
        WeightFollower(tmp_path / "0").update(adapted)


def test_mistakes_are_named_and_change_nothing(tmp_path):
    save_steps(tmp_path / "run", [1])
    Trainer(tmp_path / "w").publish(1)
    target = blank()
    for message, call in [
        ("holds no version", lambda: WeightFollower(tmp_path / "none").update(target)),
        ("a root of their own", lambda: WeightFollower(tmp_path / "run").update(target)),
        ("a root of their own", lambda: Trainer(tmp_path / "run").publish(2)),
        ("model.other", lambda: WeightFollower(tmp_path / "w").update(target | {"other": noise(2)})),
        ("model.fixed", lambda: WeightFollower(tmp_path / "w").update(target | {"fixed": noise(2)})),
        ("exactly the published names[^=]*$", lambda: WeightFollower(tmp_path / "w").update({"w": target["w"]})),
        ("a module or a dict", lambda: WeightFollower(tmp_path / "w").update("model")),
        ("a module or a dict", lambda: WeightFollower(tmp_path / "w").update({})),
        ("full_every", lambda: Trainer(tmp_path, full_every=0)),
        ("keep_last", lambda: Trainer(tmp_path, keep_last=1.5)),
        ("Only ckpt.WeightPublisher", lambda: ckpt.save({}, tmp_path / "x", backend="delta")),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()

    assert_same(target, blank())
    assert ckpt.Run(tmp_path / "run").steps() == [1]


def test_what_the_first_release_of_the_format_wrote_is_read_and_followed():
    for version in (1, 2, 3):
        assert_same(ckpt.read(folder_of(weights_1.ROOT, version))["model"], weights_1.weights(version))

    target = weights_1.weights(2)
    assert WeightFollower(weights_1.ROOT).update(target) == 3
    assert_same(target, weights_1.weights(3))
