"""DeepSpeed's engines, and its own folders. Its unbroken run and its `zero_to_fp32` are the oracles."""

import os
import subprocess
import sys

import deepspeed
import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

import ckpt
from tests.hosts.jobs import Job, cpu, network
from tests.hosts.jobs.deepspeed import engine_of
from tests.support.ranks import run_ranks


@pytest.fixture
def job(tmp_path):
    return Job("deepspeed", "zero1", tmp_path / "ours")


def odd_network(is_random):
    """With a tie, a frozen layer, a buffer, and a weight that is smaller than the number of ranks."""
    first, second, frozen = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 7).requires_grad_(False)
    second.weight = first.weight
    first.register_buffer("table", torch.randn(3))
    return nn.Sequential(first, nn.Tanh(), second, frozen, nn.PReLU(), nn.Linear(7, 5))


MODES = {
    "zero0": {},
    "zero0-bf16": {},
    "zero1-bf16": {"data_types": {"grad_accum_dtype": "fp32"}},
    "zero2-fp16": {"fp16": {"enabled": True, "initial_scale_power": 18, "loss_scale_window": 2}},
    "zero2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": 1000}},
    "zero3": {},
}


@pytest.mark.parametrize("layout", MODES)
def test_each_mode_resumes_exactly(job, layout):
    job = job.but(layout=layout, options={"config": MODES[layout], "model": odd_network})
    job.but(steps=6).run()
    outcome, stock = job.run(), job.stock().run()
    outcome.assert_equals(stock)
    assert outcome.notes == stock.notes and not outcome.warnings


def test_a_run_passes_through_other_stages_ranks_and_fsdp2(job):
    job = job.but(is_random=False, every=2, options={"model": odd_network})
    for steps, (layout, ranks) in enumerate(
        [("zero1", 2), ("zero3", 3), ("fsdp2", 2), ("zero2", 3), ("zero0", 1), ("zero3", 2)]
    ):
        outcome = job.but(layout=layout, steps=2 * steps + 2).run(ranks)
        assert len(outcome.steps) == 2 and not outcome.warnings
    outcome.assert_equals(job.stock().run(), tolerance=1e-4)
    assert outcome.notes["steps"] == 12


@pytest.mark.parametrize("layout", ["zero1-bf16", "zero2-fp16", "zero2", "zero3"])
def test_its_own_folder_is_read_as_its_script_reads_it_and_resumes(job, layout):
    job = job.but(layout=layout, is_random=False, options={"config": MODES[layout], "model": odd_network})
    saved = job.stock().but(steps=6).run(3)
    state = ckpt.read(folder := job.stock().folder)
    if layout == "zero1-bf16":  # The script refuses that optimizer's files.
        expected = {name: torch.from_numpy(weight) for name, weight in saved.weights.items()}
    else:
        expected = get_fp32_state_dict_from_zero_checkpoint(folder)
    torch.testing.assert_close(
        {name: state["model"][name] for name in expected}, dict(expected), rtol=0, atol=0, check_dtype=False
    )
    assert state["client_state"] == {"mine": 6}
    outcome, stock = job.but(resume=folder).run(3), job.stock().run(3)
    outcome.assert_equals(stock)
    assert outcome.notes == stock.notes


def test_its_own_folder_needs_no_deepspeed_and_a_missing_rank_is_named(job):
    job.but(layout="zero3", is_stock=True, steps=3).run()
    without = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    code = "import ckpt, importlib.util as u, sys; assert not u.find_spec('deepspeed'); print(*ckpt.read(sys.argv[1]))"
    assert "optimizer" in subprocess.check_output([sys.executable, "-c", code, job.folder], env=without, text=True)
    next(job.folder.glob("*/zero_pp_rank_1_*optim_states.pt")).unlink()
    with pytest.raises(ckpt.CorruptCheckpointError, match="lacks the files of some of its 2 ranks"):
        ckpt.read(job.folder)


@pytest.mark.parametrize("layout", ["zero2-bf16", "zero3-bf16"])
@pytest.mark.parametrize("is_bare", [False, True], ids=["engine", "module"])
def test_the_masters_follow_a_load_of_the_weights_alone(path, layout, is_bare):
    ckpt.save({"model": (saved := network(False))}, path)

    def load():
        engine = engine_of(layout, network(False))
        engine(rows := torch.ones(2, 8, dtype=torch.bfloat16))
        ckpt.load({"model": engine.module if is_bare else engine}, path)
        torch.testing.assert_close(dict(cpu.zero_weights(engine)), saved.state_dict(), rtol=0, atol=0)
        assert torch.equal(engine(rows), saved.bfloat16()(rows))

    run_ranks(2, load)


def test_a_model_from_zero_init_is_loaded_before_it_has_an_engine(path):
    ckpt.save(saved := network(False), path)

    def load():
        cpu.use_deepspeed_without_compiling()
        with deepspeed.zero.Init(config_dict_or_path=cpu.zero_config("zero3", 3)):
            model = network(False)
        ckpt.load(model, path)
        assert torch.equal(engine_of("zero3", model)(torch.ones(2, 8)), saved(torch.ones(2, 8)))

    run_ranks(2, load)


def test_the_first_releases_names_for_an_engines_model_still_load(path):
    ckpt.save({"model": nn.ModuleDict({"module": (saved := network(False))})}, path)

    def load():
        ckpt.load({"model": (engine := engine_of("zero1", network(False)))}, path)
        assert torch.equal(engine(torch.ones(2, 8)), saved(torch.ones(2, 8)))

    run_ranks(2, load)


def test_a_pipeline_is_refused_when_the_manager_is_built(path):
    def build():
        cpu.use_deepspeed_without_compiling()
        model = deepspeed.pipe.PipelineModule([nn.Linear(8, 8), nn.Linear(8, 8)], num_stages=1, loss_fn=nn.MSELoss())
        with pytest.raises(ckpt.CheckpointError, match="with pipeline parallelism"):
            ckpt.CheckpointManager(engine_of("zero1", model), root=path)

    run_ranks(2, build)
