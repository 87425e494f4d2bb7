"""The sharding manager around a recording engine: what it calls, and what it does to the random generators."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from ckpt.interop.vllm import FSDPVLLMShardingManager, sync_model_weights
from tests.support.engines import RecordingEngine, assert_weights, sharded_by_layer, weights_of
from tests.support.ranks import gather, on_ranks
from tests.support.setups import draw, seed_everything

ENTRY = ["wake_up weights", "reload_weights", "wake_up kv_cache", "reset_prefix_cache"]


class EngineWithoutTags(RecordingEngine):
    def wake_up(self):
        super().wake_up()


def qwen(**options):
    from tests.support.language_models import tiny_qwen

    return tiny_qwen(**options)


def managed(engine=None, tp=2, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    engine = engine or RecordingEngine(qwen())
    return FSDPVLLMShardingManager(sharded_by_layer(qwen()), engine, mesh, timeout=20, **options), engine


def numbers_of_seed(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand((), generator=generator).item() for _ in range(count)]


def generate(manager):
    with manager:
        return torch.rand(()).item()


@on_ranks(2)
def test_the_engine_wakes_around_the_current_weights_and_sleeps_afterwards():
    manager, engine = managed(RecordingEngine(qwen(), torch.bfloat16))
    reference = qwen()
    for _ in range(2):
        engine.calls.clear()
        manager.module.eval()
        with manager as entered:
            assert entered is manager
            assert engine.calls == ENTRY
            assert_weights(engine.weights.items(), weights_of(reference, torch.bfloat16))
        assert engine.calls == [*ENTRY, "sleep 1"]
        assert manager.module.training
        with torch.no_grad():
            for parameter in (*manager.module.parameters(), *reference.parameters()):
                parameter.mul_(2)


@on_ranks(2)
def test_an_engine_without_tags_is_woken_once():
    manager, engine = managed(EngineWithoutTags(qwen()), sleep_level=2)
    generate(manager)
    assert engine.calls == ["wake_up", "reload_weights", "reset_prefix_cache", "sleep 2"]


@on_ranks(2)
def test_an_engine_without_sleep_mode_is_left_awake():
    manager, engine = managed(RecordingEngine(qwen(), can_sleep=False))
    generate(manager)
    assert not any(call.startswith("sleep") for call in engine.calls)
    assert manager.freed_bytes == 0


@on_ranks(2)
def test_an_exception_passes_through_and_training_goes_on_exactly():
    manager, engine = managed()
    seed_everything(dist.get_rank())
    expected = draw()
    seed_everything(dist.get_rank())
    with pytest.raises(KeyError), manager:
        manager.module.eval()
        draw()
        raise KeyError
    assert (engine.calls[-1], manager.module.training, draw()) == ("sleep 1", True, expected)


@on_ranks(2)
def test_an_entry_that_fails_on_one_rank_fails_on_all_and_the_next_works():
    manager, engine = managed(bucket_bytes=16 << 10)
    for number, failing in enumerate([*ENTRY, "model.layers.1.mlp.up_proj.weight", "lm_head.weight"]):
        engine.failing = {failing} if dist.get_rank() == number % 2 else set()
        before = torch.get_rng_state()
        with pytest.raises(ckpt.CheckpointError, match=f"{failing} broke"):
            generate(manager)
        assert engine.calls[-1] == "sleep 1"
        assert torch.equal(torch.get_rng_state(), before)
    engine.failing, engine.weights = set(), {}
    assert [generate(manager)] == numbers_of_seed(1000, 1)
    assert_weights(engine.weights.items(), weights_of(qwen()))


@on_ranks(2)
def test_generation_has_a_stream_for_each_data_parallel_rank_which_carries_on():
    for tp in (1, 2):
        manager, _ = managed(tp=tp)
        seed_everything(dist.get_rank())
        expected = [draw() for _ in range(3)]
        seed_everything(dist.get_rank())
        generated, trained = zip(*[(generate(manager), draw()) for _ in range(3)], strict=True)
        assert list(generated) == numbers_of_seed(1000 + dist.get_rank() // tp, 3)
        assert list(trained) == expected


@on_ranks(2)
def test_the_generation_stream_survives_a_checkpoint(tmp_path):
    for tp in (1, 2):
        manager, _ = managed(tp=tp)
        generate(manager)
        ckpt.save({"rollout": manager}, tmp_path / "saved")
        resumed, _ = managed(tp=tp)
        ckpt.load({"rollout": resumed}, tmp_path / "saved")
        assert generate(resumed) == numbers_of_seed(1000 + dist.get_rank() // tp, 2)[1]


@on_ranks(2)
def test_the_generation_stream_survives_as_an_extra_of_a_run(tmp_path):
    generated = []
    for _ in range(2):
        manager, _ = managed(tp=1)
        with ckpt.CheckpointManager(manager.module, root=tmp_path, extra={"rollout": manager}) as run:
            run.resume()
            generated.append(generate(manager))
            run.save(len(generated))
    assert generated == numbers_of_seed(1000 + dist.get_rank(), 2)


@on_ranks(2)
def test_in_another_layout_a_group_shares_a_stream_that_is_new(tmp_path):
    manager, _ = managed(tp=1)
    used = gather(generate(manager))
    ckpt.save({"rollout": manager}, tmp_path / "saved")
    resumed, _ = managed(tp=2)
    ckpt.load({"rollout": resumed}, tmp_path / "saved")
    first, second = gather(generate(resumed))
    assert first == second and first not in used


@on_ranks(2)
def test_misuse_is_refused():
    manager, engine = managed()
    with manager, pytest.raises(ckpt.CheckpointError, match="already been entered"):
        generate(manager)
    with pytest.raises(ckpt.CheckpointError, match='"dp" and "tp"'):
        FSDPVLLMShardingManager(manager.module, engine, manager.device_mesh["tp"])
    with pytest.raises(ckpt.CheckpointError, match="sleep_level"):
        FSDPVLLMShardingManager(manager.module, engine, manager.device_mesh, sleep_level=3)


@on_ranks(2)
def test_weights_that_do_not_fit_are_refused_before_any_is_loaded():
    engine, state = RecordingEngine(qwen()), weights_of(qwen())
    for source, message in (
        ({name: tensor for name, tensor in state.items() if name != "model.norm.weight"}, "lacks 'model.norm.weight'"),
        (state | {"value_head.weight": torch.ones(1)}, "no place for 'value_head.weight'"),
        (state | {"lm_head.weight": torch.ones(98, 32)}, "another shape for 'lm_head.weight'"),
    ):
        with pytest.raises(ckpt.CheckpointError, match=message):
            sync_model_weights(engine if dist.get_rank() == 1 else None, source)
    assert engine.calls == []


@on_ranks(2)
def test_a_tied_source_fills_an_untied_engine_but_not_the_reverse():
    engine, expected = RecordingEngine(qwen()), qwen(tied=True).state_dict()
    sync_model_weights(engine, sharded_by_layer(qwen(tied=True)))
    assert_weights(engine.weights.items(), dict(expected))
    with pytest.raises(ckpt.CheckpointError, match="differ in the source"):
        sync_model_weights(RecordingEngine(qwen(tied=True)), sharded_by_layer(qwen()))


@on_ranks(2)
def test_easyr1s_calls_sync_an_offloaded_fsdp1_model_and_leave_it_offloaded():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    class OlderEngine(RecordingEngine):
        def reload_weights(self):
            raise AssertionError("It would read the model's files again.")

    module, engine = FullyShardedDataParallel(qwen(), device_id=torch.device("cpu")), OlderEngine(qwen())
    mesh, moves = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp")), []
    manager = FSDPVLLMShardingManager(module=module, inference_engine=engine, device_mesh=mesh, use_param_offload=True)

    def move(handle, device):
        moves.append(len(engine.weights))
        handle.flat_param.data = handle.flat_param.detach().clone()

    with mock.patch.object(FlatParamHandle, "flat_param_to", move):
        manager.load_vllm_and_sync_weights()
    assert manager.loaded and moves == [0, len(engine.weights)]
    manager.offload_vllm()

    assert not manager.loaded and engine.calls[-1] == "sleep 1"
    assert_weights(engine.weights.items(), weights_of(qwen()))
    tokens = torch.arange(6)[None]
    assert torch.equal(module(tokens).logits, qwen()(tokens).logits)
