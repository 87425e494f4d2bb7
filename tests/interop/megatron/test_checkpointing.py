"""Real GPTModels across layouts. ckpt is always called outside the stand-ins for CUDA."""

import warnings

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import get_cuda_rng_tracker

import ckpt
from tests.support.megatron_training import Layout, MegatronJob, assemble, assert_identical, build_chunks, weight_pieces
from tests.support.ranks import on_ranks, run_ranks

EMBEDDING = "embedding.word_embeddings.weight"
TARGETS = {"TP1": Layout(), "TP4": Layout(tp=4), "PP2 x VPP2": Layout(pp=2, vpp=2)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The path and the whole state of a tied model, trained at TP2 x PP2 x DP2 with the DistributedOptimizer."""
    path = tmp_path_factory.mktemp("megatron") / "trained"

    def train_and_save():
        job = MegatronJob(Layout(tp=2, pp=2).enter(), seed=1)
        job.train(0, 1)
        ckpt.save(job.state, path, check_replicas=True)
        return job.pieces()

    state = assemble(run_ranks(8, train_and_save))
    assert state.keys() == {"weight", "master", "exp_avg", "exp_avg_sq"}
    assert all(moment.any() for moment in state["exp_avg"].values())
    return path, state


@pytest.mark.parametrize(("target", "world_size"), [("TP1", 1), ("TP1", 3), ("TP4", 4), ("PP2 x VPP2", 4)])
def test_weights_masters_and_moments_load_bit_exact_in_another_layout(trained, target, world_size):
    path, expected = trained

    def load_and_go_on():
        job = MegatronJob(TARGETS[target].enter(), seed=2)
        ckpt.load(job.state, path)
        loaded = job.pieces()
        assert job.steps_taken() == {2}
        job.train(2)
        assert job.steps_taken() == {3}
        return loaded

    assert_identical(assemble(run_ranks(world_size, load_and_go_on)), expected)


def test_the_checkpoint_holds_whole_tensors_under_megatrons_keys(trained):
    path, expected = trained
    stored = ckpt.read(path)
    assert "output_layer.weight" not in stored["model"]
    assert_identical(stored["model"][EMBEDDING].float(), expected["weight"][EMBEDDING])
    for name in ("self_attention.linear_qkv.bias", "mlp.linear_fc1.weight", "mlp.linear_fc2.weight"):
        layers = [expected["weight"][f"decoder.layers.{layer}.{name}"] for layer in range(4)]
        assert_identical(stored["model"][f"decoder.layers.{name}"], torch.stack(layers).bfloat16())


def test_a_model_loads_alone_or_in_a_list_and_bare_or_wrapped(trained):
    path, expected = trained

    def load_each_form():
        layout, loaded = Layout(tp=2).enter(), []
        for form in (
            lambda job: job.model[0],
            lambda job: job.model[0].module,
            lambda job: job.bare[0],
            lambda job: job.bare,
            lambda job: tuple(job.model),
        ):
            job = MegatronJob(layout, seed=2)
            ckpt.load({"model": form(job)}, path, select="model")
            loaded.append(weight_pieces(job.bare))
        return loaded

    for pieces in zip(*run_ranks(2, load_each_form), strict=True):
        assert_identical(assemble(pieces)["weight"], expected["weight"])


def test_uneven_stages_and_an_untied_head_load_without_a_seeded_tracker(path):
    def save_and_load():
        source = build_chunks(Layout(pp=2).enter(), seed=1, tied=False, num_layers_in_first_pipeline_stage=1)
        saved = weight_pieces(source)
        get_cuda_rng_tracker().reset()
        ckpt.CheckpointManager(source).save_checkpoint(path)
        target = build_chunks(Layout(tp=2).enter(), seed=2, tied=False)
        get_cuda_rng_tracker().reset()
        ckpt.CheckpointManager(target).load_checkpoint(path)
        return saved, weight_pieces(target)

    saved, loaded = map(assemble, zip(*run_ranks(2, save_and_load), strict=True))
    assert "output_layer.weight" in saved["weight"]
    assert_identical(loaded, saved)


def test_experts_and_their_optimizer_state_move_between_expert_parallel_sizes(path):
    def save_and_load():
        job = MegatronJob(Layout(ep=2).enter(), seed=1, experts=4, num_layers=2)
        job.train(0, 1)
        assert len(job.optimizer.chained_optimizers) == 2
        ckpt.save(job.state, path, check_replicas=True)
        states = [job.pieces()]
        for layout in (Layout(ep=4), Layout(ep=1), Layout(ep=2, pp=2), Layout(ep=2, tp=2)):
            job = MegatronJob(layout.enter(), seed=2, experts=4, num_layers=2)
            ckpt.load(job.state, path)
            assert job.steps_taken() == {2}
            states.append(job.pieces())
        return states

    saved, *loaded = map(assemble, zip(*run_ranks(4, save_and_load), strict=True))
    assert all(saved["exp_avg"][f"decoder.layers.1.mlp.experts.{n}.linear_fc1.weight"].any() for n in range(4))
    assert_identical(loaded, [saved] * 4)


@pytest.mark.parametrize("vocabulary", [48, 160])
def test_a_change_of_vocabulary_padding_cuts_rows_or_adds_zeros(trained, vocabulary):
    path, saved = trained

    def load():
        # At 160 rows, the second rank of each stage holds nothing but padding.
        job = MegatronJob(Layout(tp=2, pp=2).enter(), seed=2, vocabulary=vocabulary)
        job.train(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ckpt.load(job.state, path)
        return job.pieces(), [str(warning.message) for warning in caught if warning.category is ckpt.CheckpointWarning]

    pieces, messages = zip(*run_ranks(4, load), strict=True)
    resized = {
        field: tensors | {EMBEDDING: torch.nn.functional.pad(tensors[EMBEDDING], (0, 0, 0, vocabulary - 64))}
        for field, tensors in saved.items()
    }
    assert_identical(assemble(pieces), resized)
    assert any(EMBEDDING in message for message in messages[0])


def test_a_different_model_is_refused_by_name_before_anything_changes(trained):
    path, _ = trained

    def load_misfits():
        layout = Layout(pp=2).enter()
        for difference, culprit in [
            ({"ffn_hidden_size": 32}, "linear_fc"),
            ({"num_layers": 2}, "decoder.layers"),
            ({"num_layers": 6}, "decoder.layers"),
            ({"tied": False}, "output_layer.weight"),
            ({"qk_layernorm": True}, "q_layernorm"),
        ]:
            job = MegatronJob(layout, seed=2, **difference)
            before = job.pieces()
            with pytest.raises(ckpt.CheckpointError, match=culprit):
                ckpt.load(job.state, path)
            assert_identical([piece[-1] for piece in job.pieces()], [piece[-1] for piece in before])

    run_ranks(2, load_misfits)


@on_ranks(2)
def test_a_save_that_leaves_out_a_virtual_stage_is_refused(path):
    chunks = build_chunks(Layout(pp=2, vpp=2).enter(), seed=1)
    with pytest.raises(ckpt.CheckpointError, match=r"decoder\.layers"):
        ckpt.save({"model": chunks[:1] if dist.get_rank() == 0 else chunks}, path)


@pytest.mark.parametrize(
    ("world_size", "layout", "options"),
    [
        (4, Layout(tp=2), {}),
        (4, Layout(pp=2, vpp=2), {"overlap": True}),
        (2, Layout(tp=2), {"dtype": torch.float16, "distributed": False}),
        (2, Layout(ep=2), {"experts": 4, "num_layers": 2}),
    ],
    ids=["distributed", "overlapped", "fp16", "experts"],
)
def test_a_resumed_run_with_dropout_goes_on_exactly(tmp_path, world_size, layout, options):
    def outcome(job, losses):
        return losses, job.scheduler.state_dict(), [values.tobytes() for *_, values in job.pieces()]

    def managed(job, stop):
        losses = []
        with ckpt.CheckpointManager(job.model, job.optimizer, job.scheduler, root=tmp_path, every=2) as manager:
            for step in range(manager.resume(), stop):
                losses += job.train(step)
                manager.step()
        return losses

    def run_twice():
        job = MegatronJob(layout.enter(), seed=1, dropout=0.2, **options)
        job.train(0, 1)
        uninterrupted = outcome(job, job.train(2))

        job = MegatronJob(layout, seed=1, dropout=0.2, **options)
        after_the_save = managed(job, stop=3)[-len(uninterrupted[0]) :]
        assert outcome(job, after_the_save) == uninterrupted
        # Going back in a job that has trained on is harder than a start in a new one, so do both.
        assert outcome(job, managed(job, stop=3)) == uninterrupted
        job = MegatronJob(layout, seed=2, dropout=0.2, **options)
        assert outcome(job, managed(job, stop=3)) == uninterrupted

    run_ranks(world_size, run_twice)


@on_ranks(2)
def test_in_another_layout_the_tracker_stays_as_seeded_with_a_warning(path):
    job = MegatronJob(Layout(tp=2).enter(), seed=1, dropout=0.2)
    job.train(0)
    ckpt.CheckpointManager(job.model, job.optimizer, job.scheduler).save_checkpoint(path)

    job = MegatronJob(Layout(pp=2).enter(), seed=2, dropout=0.2)
    seeded = get_cuda_rng_tracker().get_states()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ckpt.CheckpointManager(job.model, job.optimizer, job.scheduler).load_checkpoint(path)
    assert_identical(get_cuda_rng_tracker().get_states(), seeded)
    assert job.scheduler.num_steps == 1
    assert dist.get_rank() > 0 or ckpt.CheckpointWarning in [warning.category for warning in caught]


@on_ranks(2)
def test_a_tracker_in_the_state_gives_each_rank_its_own_generators_back(path):
    job = MegatronJob(Layout(tp=2).enter(), seed=1, dropout=0.2)
    tracker = get_cuda_rng_tracker()
    saved = tracker.get_states()
    ckpt.save({"tracker": tracker}, path)
    job.train(0)
    assert not torch.equal(tracker.get_states()["model-parallel-rng"], saved["model-parallel-rng"])
    ckpt.load({"tracker": tracker}, path)
    assert_identical(tracker.get_states(), saved)
