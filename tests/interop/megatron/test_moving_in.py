"""The checkpoints that Megatron-LM writes by default. `test_releases` has the usual case."""

import contextlib

import pytest
import torch
import transformers

import ckpt
from ckpt.interop.megatron import SaveStrategy
from ckpt.tools.main import main
from tests.interop.megatron.test_releases import job_in, save_as_megatron_lm
from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.megatron_training import Layout, MegatronJob, assemble, assert_identical
from tests.support.ranks import gather, on_ranks, run_ranks

CASES = {
    "experts": (Layout(ep=2), {"experts": 4}, {}),
    "stages": (Layout(pp=2), {"tied": False}, {}),
    "tied stages": (Layout(pp=2), {}, {}),
    "fp32": (Layout(), {"dtype": torch.float32}, {}),
    "fp16": (Layout(), {"dtype": torch.float16}, {}),
    "frozen": (Layout(), {"frozen": "decoder.layers.0."}, {}),
    "offloading": (Layout(), {"offload": True}, {}),
    "into an offloading optimizer": (Layout(), {}, {"offload": True}),
}


@on_ranks(2)
def test_a_run_goes_on_exactly(tmp_path):
    for number, (name, (layout, options, new)) in enumerate(CASES.items()):
        options = {**options, "hidden_size": 64}  # Megatron cannot save some buckets that end in padding.
        job = job_in(layout, seed=1, **options)
        job.train(0, 1)
        save_as_megatron_lm(job, tmp_path / name, 2, SaveStrategy() if "stages" in name else None)
        resumed = job_in(layout, seed=2, **options, **new)
        with (
            ckpt.CheckpointManager(
                resumed.model, resumed.optimizer, resumed.scheduler, root=tmp_path / str(number)
            ) as manager,
            cuda_stand_ins() if "offloading" in name else contextlib.nullcontext(),
        ):
            assert manager.resume(start_from=tmp_path / name) == 2
        assert_identical(assemble(gather(resumed.pieces())), assemble(gather(job.pieces())))
        assert new or resumed.train(2, 3) == job.train(2, 3), name


@on_ranks(2)
def test_buckets_of_the_same_sizes_with_other_weights_in_them_are_refused(tmp_path):
    job = MegatronJob(Layout().enter(), seed=1, bucket_size=None, frozen="decoder.layers.0.")
    job.train(0)
    save_as_megatron_lm(job, tmp_path, 1)
    other = MegatronJob(Layout(), seed=2, bucket_size=None, frozen="decoder.layers.3.")
    with pytest.raises(ckpt.CheckpointError, match="is not that weight"):
        ckpt.load(other.state, tmp_path / "iter_0000001", select=["model", "optimizer"])


@on_ranks(1)
def test_a_run_of_verls_moves_in_unless_its_args_mean_another_model(tmp_path):
    (job := job_in(Layout(), seed=1)).train(0)
    for name, heads in (("same", 8), ("other", 16)):
        save_as_megatron_lm(job, actor := tmp_path / name / "global_step_1" / "actor", 1, num_attention_heads=heads)
        (actor / "iter_0000001").rename(actor / "dist_ckpt")
        torch.save({}, actor.parent / "data.pt")
        (tmp_path / name / "latest_checkpointed_iteration.txt").write_text("1")
    resumed = job_in(Layout(), seed=2)
    with ckpt.CheckpointManager(resumed.model, resumed.optimizer, root=tmp_path / "ours") as manager:
        with pytest.raises(ckpt.CheckpointError, match="num_attention_heads=16"):
            manager.resume(start_from=tmp_path / "other")
        assert manager.resume(start_from=tmp_path / "same") == 1
    assert_identical(assemble([resumed.pieces()]), assemble([job.pieces()]))


def test_a_tracker_file_that_names_no_step_is_refused(tmp_path):
    (tmp_path / "theirs" / "iter_0000005").mkdir(parents=True)
    torch.save({}, tmp_path / "theirs" / "iter_0000005" / "common.pt")
    (tmp_path / "theirs" / "latest_checkpointed_iteration.txt").write_text("7")
    with (
        ckpt.CheckpointManager(torch.nn.Linear(1, 1), root=tmp_path / "ours") as manager,
        pytest.raises(ckpt.CheckpointError, match="names the step '7'"),
    ):
        manager.resume(start_from=tmp_path / "theirs")


def test_an_export_checks_the_config_against_the_saved_args(tmp_path, capsys):
    """Twice the heads of half the size give the same shapes."""
    saved = {
        "right": {"num_attention_heads": 8, "group_query_attention": True, "num_query_groups": 4, "rotary_base": 500},
        "heads": {"num_attention_heads": 16, "kv_channels": 2},
        "norms": {"apply_layernorm_1p": True},
    }

    def job():
        (one := job_in(Layout(), seed=1)).train(0)
        for number, (name, arguments) in enumerate(saved.items()):
            save_as_megatron_lm(one, tmp_path / name, 1, SaveStrategy() if number % 2 else None, **arguments)

    run_ranks(1, job)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
    transformers.Qwen2Config(**sizes, **heads).save_pretrained(tmp_path / "config")
    for name, status, told in (
        ("right", 0, "rope_theta"),
        ("heads", 2, "num_attention_heads=16"),
        ("norms", 2, "gamma"),
    ):
        source, out = tmp_path / name / "iter_0000001", tmp_path / name / "out"
        assert main(["export", str(source), str(out), "--hf-config", str(tmp_path / "config")]) == status
        assert told in "".join(capsys.readouterr())
