"""Each kind of Megatron optimizer. ckpt is always called outside the stand-ins for CUDA."""

import warnings

import pytest
import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

import ckpt
from ckpt.interop.megatron.state.own_state import joined_master, split_master
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_training import Layout, MegatronJob, assemble, assert_identical, build_chunks, weight_pieces
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.states import noise

KINDS = {
    "fp32": {"dtype": torch.float32, "distributed": False},
    "bf16": {"dtype": torch.bfloat16, "distributed": False},
    "distributed fp32": {"dtype": torch.float32},
    "distributed bf16": {"dtype": torch.bfloat16},
}
SMALL_BUCKETS = {"offload": True, "overlap": True, "bucket_size": 10}


def small_job(layout, seed, **options):
    return MegatronJob(layout, seed, num_layers=2, **options)


def numbers(job):
    return [values for *_, values in job.pieces()]


@pytest.mark.parametrize("source", KINDS)
def test_any_kind_of_optimizer_loads_what_any_other_saved(path, source):
    def save_and_load():
        job = small_job(Layout(tp=2).enter(), seed=1, **KINDS[source])
        job.train(0, 1)
        ckpt.save(job.state, path, check_replicas=True)
        states, rates = [job.pieces()], [(group["lr"], group["weight_decay"]) for group in job.optimizer.param_groups]
        layout = Layout().enter()
        for kind in KINDS.values():
            job = small_job(layout, seed=2, **kind)
            ckpt.load(job.state, path)
            assert job.steps_taken() == {2}
            assert {(group["lr"], group["weight_decay"]) for group in job.optimizer.param_groups} == set(rates)
            states.append(job.pieces())
            job.train(2)
        return states

    saved, *loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    for state, kind in zip(loaded, KINDS.values(), strict=True):
        # An fp32 optimizer steps the weights themselves. Masters get every bit of what the saving one stepped.
        weights = {name: weight.to(kind["dtype"]).float() for name, weight in saved["weight"].items()}
        masters = weights if kind["dtype"] == torch.float32 else saved["master"]
        assert_identical(state, saved | {"weight": weights, "master": masters})


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        # The whole of the first stage, whose optimizer then has nothing to step.
        (
            Layout(pp=2),
            Layout(tp=2),
            {"frozen": ("embedding", "decoder.layers.0."), "tied": False, "hetereogenous_dist_checkpoint": True},
        ),
        (
            Layout(ep=2, pp=2),
            Layout(ep=4),
            {
                "experts": 4,
                "moe_shared_expert_intermediate_size": 8,
                "moe_layer_freq": [0, 1],
                "distributed": False,
            },
        ),
    ],
    ids=["frozen stage", "dense and shared-expert layers"],
)
def test_less_usual_jobs_load_in_another_layout(path, source, target, options):
    def save_and_load():
        job = small_job(source.enter(), seed=1, **options)
        job.train(0)
        ckpt.save(job.state, path, check_replicas=True)
        states = [job.pieces()]
        job = small_job(target.enter(), seed=2, **options)
        ckpt.load({"model": job.model}, path, select="model")
        states.append(job.pieces())
        ckpt.load(job.state, path)
        return [*states, job.pieces()]

    saved, followed, loaded = map(assemble, zip(*run_ranks(4, save_and_load), strict=True))
    assert_identical(followed["master"], {name: saved["weight"][name] for name in saved["master"]})
    assert_identical(loaded, saved)


def test_a_plain_torch_optimizer_is_laid_out_like_megatrons(path):
    def save_and_load():
        job = small_job(Layout(tp=2).enter(), seed=1, **KINDS["fp32"])
        job.train(0)
        plain = job.optimizer.chained_optimizers[0].optimizer
        assert type(plain) is torch.optim.AdamW
        ckpt.save({"optimizer": plain, "model": job.bare[0]}, path)
        saved = job.pieces()
        job = small_job(Layout().enter(), seed=2, **KINDS["distributed fp32"])
        ckpt.load(job.state, path)
        return saved, job.pieces()

    saved, loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    assert_identical(loaded, saved)


@on_ranks(2)
def test_momentum_of_sgd_resumes_exactly(path):
    layout = Layout(pp=2).enter()
    job, resumed = (small_job(layout, seed, algorithm="sgd", distributed=False) for seed in (1, 2))
    job.train(0)
    ckpt.save(job.state | {"scheduler": job.scheduler}, path)
    ckpt.load(resumed.state | {"scheduler": resumed.scheduler}, path)
    assert resumed.train(1, 2) == job.train(1, 2)
    assert_identical(numbers(resumed), numbers(job))


@on_ranks(2)
def test_the_loss_scale_comes_back(path):
    layout = Layout().enter()
    job, resumed = (small_job(layout, seed, dtype=torch.float16) for seed in (1, 2))
    scaler, resumed_scaler = (each.optimizer.chained_optimizers[0].grad_scaler for each in (job, resumed))
    job.train(0, 1, 2)
    assert scaler.scale != resumed_scaler.scale
    ckpt.save(job.state, path)
    ckpt.load(resumed.state, path)
    assert_identical(resumed_scaler.state_dict(), scaler.state_dict())


@on_ranks(2)
def test_an_optimizer_saved_before_its_first_step_starts_afresh(tmp_path):
    layout = Layout().enter()
    for name, kind in KINDS.items():
        job, used = (small_job(layout, seed, **kind) for seed in (1, 2))
        used.train(5)
        ckpt.save(job.state | {"scheduler": job.scheduler}, tmp_path / name)
        ckpt.load(used.state | {"scheduler": used.scheduler}, tmp_path / name)
        assert used.train(0, 1) == job.train(0, 1), name
        assert_identical(numbers(used), numbers(job))


WEIGHTS_ONLY = {
    "selected": lambda job, path: ckpt.load(job.state, path, select="model"),
    "model alone": lambda job, path: ckpt.load({"model": job.model}, path),
    "not strict": lambda job, path: ckpt.load(job.state, path, strict=False),
    "manager": lambda job, path: ckpt.CheckpointManager(job.model, job.optimizer).load_checkpoint(path, select="model"),
    "sharded state dict": lambda job, path: ckpt.load(
        job.state | {"model": job.bare[0].sharded_state_dict()}, path, select="model"
    ),
}


@pytest.mark.parametrize("distributed", [False, True])
def test_masters_follow_a_weights_only_load_and_moments_stay(path, distributed):
    def load_in_each_way():
        layout = Layout(tp=2).enter()
        source = small_job(layout, seed=1)
        source.train(0)
        ckpt.save({"model": source.model}, path)
        states = [weight_pieces(source.bare)]
        for load in WEIGHTS_ONLY.values():
            job = small_job(layout, seed=2, distributed=distributed)
            job.train(0)
            states.append(job.pieces())
            load(job, path)
            states.append(job.pieces())
        return states

    saved, *states = map(assemble, zip(*run_ranks(4, load_in_each_way), strict=True))
    expected = [before | {"weight": saved["weight"], "master": saved["weight"]} for before in states[::2]]
    assert_identical(dict(zip(WEIGHTS_ONLY, states[1::2], strict=True)), dict(zip(WEIGHTS_ONLY, expected, strict=True)))


@on_ranks(2)
def test_distributed_masters_that_cannot_be_reached_are_never_left_behind_silently(path):
    job = small_job(Layout().enter(), seed=1)
    ckpt.save({"model": job.model}, path)
    with pytest.raises(ckpt.CheckpointError, match="Pass the wrapped chunks"):
        ckpt.load({"model": job.bare}, path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ckpt.load({"model": job.bare[0].sharded_state_dict()}, path)
    assert any(
        "reload_model_params" in message
        for messages in gather([str(w.message) for w in caught])
        for message in messages
    )


@on_ranks(2)
def test_a_load_of_something_else_leaves_the_masters_their_precision(path):
    job = small_job(Layout().enter(), seed=1)
    job.train(0)
    before = numbers(job)
    state = job.state | {"scheduler": job.scheduler}
    ckpt.save(state, path)
    ckpt.load(state, path, select="scheduler")
    assert_identical(numbers(job), before)


def test_weights_that_still_wait_for_their_overlapped_gather_are_saved_current(path):
    def save_and_load():
        layout = Layout().enter()
        job = small_job(layout, seed=1, overlap=True)
        job.train(0, 1)
        ckpt.save(job.state, path, check_replicas=True)
        chunks = build_chunks(layout, seed=2, num_layers=2)
        ckpt.load({"model": chunks}, path, select="model")
        with cuda_stand_ins():
            job.model[0].start_param_sync(force_sync=True)
        return job.pieces(), weight_pieces(chunks)

    saved, loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    assert_identical(loaded["weight"], saved["weight"])


@on_ranks(2)
def test_what_cannot_be_restored_is_refused_before_anything_changes(tmp_path):
    layout = Layout().enter()
    job = small_job(layout, seed=1, distributed=False)
    job.train(0)
    with pytest.raises(ckpt.CheckpointError, match="model"):
        ckpt.save({"optimizer": job.optimizer}, tmp_path / "no model")

    sgd = small_job(layout, seed=2, distributed=False, algorithm="sgd")
    sgd.train(0)
    ckpt.save(sgd.state, tmp_path / "sgd")
    ckpt.save({"model": sgd.model}, tmp_path / "weights")
    before = numbers(job)
    for name in ("sgd", "weights"):
        with pytest.raises(ckpt.CheckpointError, match="optimizer"):
            ckpt.load(job.state, tmp_path / name)
        assert_identical(numbers(job), before)


@on_ranks(2)
def test_some_layers_of_a_stack_may_be_frozen(tmp_path):
    """With two stages, one of them has nothing to train in the stack."""
    options = {"frozen": ("decoder.layers.0.", "decoder.layers.1."), "tied": False}
    for number, layout in enumerate((Layout(), Layout(pp=2))):
        job = MegatronJob(layout.enter(), seed=1, **options)
        job.train(0)
        ckpt.save(job.state, path := tmp_path / str(number))
        expected, resumed = assemble(gather(job.pieces())), MegatronJob(layout, seed=2, **options)
        ckpt.load(resumed.state, path)
        resumed.scheduler.step(1)
        assert resumed.train(1, 2) == job.train(1, 2)

        ckpt.load((other := MegatronJob(Layout(tp=2).enter(), seed=3, **options)).state, path)
        assert_identical(assemble(gather(other.pieces())), expected)
        ckpt.load((thawed := MegatronJob(Layout(tp=2), seed=3, tied=False)).state, path)
        found, name = assemble(gather(thawed.pieces())), "decoder.layers.0.mlp.linear_fc1.weight"
        assert not found["exp_avg"][name].any() and torch.equal(found["master"][name], expected["weight"][name])


@on_ranks(1)
def test_frozen_layers_may_be_in_a_torch_optimizer(path):
    (chunk,) = build_chunks(Layout().enter(), seed=1, num_layers=2)
    chunk.decoder.layers[0].requires_grad_(False)
    sum(parameter.sum() for parameter in chunk.parameters()).backward()
    (optimizer := torch.optim.Adam(chunk.parameters())).step()
    ckpt.save({"model": chunk, "optimizer": optimizer}, path)
    frozen, trained = ckpt.read(path)["optimizer"]["state"]["exp_avg"]["decoder.layers.mlp.linear_fc2.weight"]
    assert not frozen.any()
    assert_identical(trained, optimizer.state[chunk.decoder.layers[1].mlp.linear_fc2.weight]["exp_avg"])


@on_ranks(2)
def test_an_offloading_optimizer_may_hold_only_the_padding_of_a_bucket(path):
    job, other = (small_job(Layout().enter(), 1, **SMALL_BUCKETS), small_job(Layout(), 2, **SMALL_BUCKETS))
    job.train(0)
    with cuda_stand_ins():
        ckpt.save(job.state, path)
        before = torch.get_rng_state()
        ckpt.load(other.state, path)
    assert torch.equal(torch.get_rng_state(), before)
    other.scheduler.step(1)
    assert other.train(1, 2) == job.train(1, 2)


def cut_into_views(chunk):
    """As fused latent attention does: one parameter is stored as its slices, each under a key of its own."""
    whole = chunk.sharded_state_dict

    def sharded_state_dict(*args, **kwargs):
        state = whole(*args, **kwargs)
        for layer, name in enumerate([name for name in state if name.endswith("linear_qkv.weight")]):
            for number, view in enumerate(state.pop(name).data.detach().split([24, 40])):
                offset = (0, layer, chunk.config.num_layers)
                leaf = ShardedTensor.from_rank_offsets(f"decoder.part{number}", view, offset, prepend_axis_num=1)
                state[f"{name}{number}"] = leaf
        return state

    chunk.sharded_state_dict = sharded_state_dict


@on_ranks(2)
def test_leaves_that_are_views_of_a_parameter_are_found_by_their_memory(path):
    job, other = (small_job(Layout().enter(), seed=1), small_job(Layout(), seed=2, distributed=False))
    for one in (job, other):
        cut_into_views(one.bare[0])
    job.train(0)
    ckpt.save(job.state, path)
    ckpt.load(other.state, path)

    assert_identical(assemble(gather(other.pieces())), expected := assemble(gather(job.pieces())))
    stored = ckpt.read(path, select="optimizer.state.exp_avg")["optimizer"]["state"]["exp_avg"]["decoder.part1"]
    assert_identical(stored[1], expected["exp_avg"]["decoder.layers.1.self_attention.linear_qkv.weight"][24:])


@on_ranks(2)
def test_a_manager_resumes_an_offloading_precision_aware_optimizer_and_other_kinds_load_it(tmp_path):
    def managed(seed, **options):
        job = small_job(Layout(), seed, offload=True, bucket_size=None, **options)
        return job, ckpt.CheckpointManager(job.model, job.optimizer, job.scheduler, root=tmp_path / "run")

    Layout().enter()
    job, manager = managed(1)
    with manager, cuda_stand_ins():
        for step in range(3):  # The first has no state yet, and each later one must have its own.
            manager.save(step)
            expected = assemble(gather(job.pieces())) if step else None
            losses = job.train(step)
    for step in (2, 0):
        resumed, manager = managed(2)
        with manager, cuda_stand_ins(), warnings.catch_warnings():
            warnings.simplefilter("error", ckpt.CheckpointWarning)
            manager.load_checkpoint(tmp_path / "run" / f"step_{step:08d}")
        assert [resumed.train(one) for one in range(step, 3)][-1] == losses
        assert_identical(assemble(gather(resumed.pieces())), assemble(gather(job.pieces())))

    plain = small_job(Layout(tp=2).enter(), seed=3)
    ckpt.load(plain.state, tmp_path / "run" / "step_00000002", select=["model", "optimizer"])
    assert_identical(assemble(gather(plain.pieces())), expected)
    assert plain.steps_taken() == {2}


def test_a_master_is_its_bf16_weight_and_a_remainder():
    """As in Transformer Engine's kernel, the weight is rounded to the nearest, and up from a tie."""
    master = torch.cat([noise(1000), torch.tensor([1 + 2**-8, -1 - 2**-8, 0.0])])
    weight, remainder = torch.empty(1003, dtype=torch.bfloat16), torch.empty(1003, dtype=torch.int16)
    split_master(master, weight, remainder)
    assert torch.equal(weight[:1000], master[:1000].bfloat16()) and weight[1000] == 1 + 2**-7
    assert torch.equal(joined_master(weight, remainder), master)


@on_ranks(2)
def test_a_run_that_has_unfrozen_a_weight_can_be_saved(tmp_path):
    (job := small_job(Layout().enter(), seed=1, frozen="embedding")).train(0, 1)
    ckpt.save(job.state, tmp_path / "frozen")
    with warnings.catch_warnings(action="ignore"):
        ckpt.load((thawed := small_job(Layout(), seed=2)).state, tmp_path / "frozen")
    thawed.train(2)
    ckpt.save(thawed.state, tmp_path / "thawed")
    assert thawed.steps_taken() == {3}
