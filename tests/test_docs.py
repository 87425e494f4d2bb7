"""The manual's code runs as written and does what its page says, and its links lead somewhere."""

import os
import random
import re
import signal
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from ckpt import CheckpointManager
from ckpt.core import values
from tests.support.pages import PAGES, ROOT, Page, is_runnable, prose, snippets
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, noise

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

RUN_ELSEWHERE = {
    "docs/extending.md": "tests/strategies/test_extending.py",
    **{
        f"docs/{host}.md": "tests/hosts/test_host_docs.py"
        for host in ("trainer", "accelerate", "lightning", "deepspeed")
    },
    "docs/vllm-servers.md": "tests/interop/vllm/engine/test_following.py",
    "docs/torchtitan.md": "tests/hosts/test_torchtitan.py",
}
NOT_RUN = {
    "make demo": "tests/test_examples.py runs the demo",
    "make test": "it is this suite",
    "make bench": "it takes 30 minutes",
    ".venv/bin/python -m benchmarks.chart": "it needs the results of `make bench`",
    "VLLM_SERVER_DEV_MODE=1 vllm serve": "tests/interop/vllm/engine/test_following.py starts such a server",
    "#!/bin/bash\n#SBATCH": "it needs a Slurm cluster",
    "apiVersion: batch/v1": "it needs a Kubernetes cluster",
}
TESTED = set()


def runs(name, *others):
    """Give the test the first page as `page`. It opens any others itself."""
    TESTED.update([name, *others])
    return pytest.mark.parametrize("page", [name], indirect=True)


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    store = ()
    if any("s3://" in text for _, _, text in snippets(request.param)):
        store = request.getfixturevalue("s3_url"), request.getfixturevalue("s3_server").endpoint
    page = Page(request.param, *store)
    yield page
    page.assert_all_ran()


class Given:
    """What the pages take for granted: a model, an optimizer, a scheduler, and a way to train them."""

    def __init__(self, seed=0, steps=0):
        torch.manual_seed(seed)
        self.model = torch.nn.Linear(3, 2)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.steps = 0
        for _ in range(steps):
            self.train()

    def train(self, batch=None):
        loss = (self.model(torch.randn(2, 3) if batch is None else batch) - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.steps += 1
        return loss.item()

    @property
    def names(self):
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return parts | {"train_one_step": self.train, "ckpt": ckpt, "CheckpointManager": CheckpointManager}

    @property
    def weights(self):
        return dict(self.model.state_dict())

    @property
    def contents(self):
        return self.weights, self.optimizer.state_dict()["state"]

    def save_with_dcp(self, path, **more):
        weights, moments = get_state_dict(self.model, self.optimizer)
        dcp.save({"model": weights, "optimizer": moments, **more}, checkpoint_id=path)


def language_model(seed=0):
    from tests.support.language_models import tiny_qwen  # Here, since transformers is slow to import.

    return tiny_qwen(seed=seed)


def assert_resumes(page, phrase):
    """A job that ends after step 502 is run again from other weights, and goes on from step 500."""
    page.run(phrase, **(first := Given()).names, total_steps=502)
    page.run(phrase, **(second := Given(seed=1)).names, total_steps=502)
    assert (first.steps, second.steps) == (502, 2)
    return first, second


def save_step_500(model):
    with CheckpointManager(model, root="runs/a") as manager:
        manager.save(500)


@runs("README.md")
def test_the_readme(page, tmp_path, monkeypatch):
    first, second = assert_resumes(page, "manager.resume()")
    assert_same(second.contents, first.contents)

    (tmp_path / "language").mkdir()
    monkeypatch.chdir(tmp_path / "language")
    save_step_500(model := language_model())
    assert "500" in page.command("ckpt-inspect runs/a")
    monkeypatch.setattr("ckpt.tools.doctor.sizing._MOST", 1 << 20)
    assert "ckpt works here" in page.command("doctor")
    page.command("verify")
    page.command("export")
    assert_same(dict(type(model).from_pretrained("my-model").state_dict()), dict(model.state_dict()))


@runs("docs/overlap.md")
def test_overlap(page):
    assert_resumes(page, "overlap=True")
    assert_same(ckpt.read("runs/a/step_00000500", select="model")["model"], Given(steps=500).weights)


@runs("docs/preemption.md")
def test_preemption(page):
    job = Given()

    def train_until_signalled():
        job.train()
        if job.steps == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ckpt.Preempted) as stop:
        page.run(
            "time_limit", **job.names | {"train_one_step": train_until_signalled}, timedelta=timedelta, total_steps=9
        )

    assert stop.value.code == 75 and 3 <= stop.value.step <= 5
    assert_same(ckpt.read(f"runs/a/step_{stop.value.step:08}", select="model")["model"], job.weights)


@runs("docs/manager.md")
def test_the_manager(page):
    first, second = Given(), Given(seed=1)
    for job in (first, second):
        page.run("ElasticSampler", **job.names, dataset=noise(14, 3), train_on=job.train, total_steps=510)
    assert (first.steps, second.steps) == (510, 10)
    assert_same(second.contents, first.contents)

    page.run("save_checkpoint", **first.names, tokenizer=None)
    assert_same(first.contents, second.contents)
    assert_same(ckpt.read("runs/b/actor", select="model")["model"], second.weights)


@runs("docs/history.md")
def test_history(page):
    job = Given()
    with CheckpointManager(job.model, job.optimizer, root="runs/a", every=100) as manager:
        for _ in range(400):
            job.train(), manager.step()

    page.run("rollback(200)", **(second := Given(seed=1)).names, total_steps=300)
    assert (second.steps, ckpt.Run("runs/a").steps()) == (100, [100, 200, 300])
    assert "Abandoned: 200, 300, 400" in page.command("rollback")
    assert page.run("start_from", **Given().names)["start"] == 100

    names = page.run("run.follow", ckpt=ckpt, evaluate=len)
    assert_same(names["weights"], ckpt.read("runs/a/step_00000100", select="model")["model"])
    assert names["step"] == 100


@runs("docs/guide.md")
def test_the_guide(page):
    job = Given(steps=2)
    names = page.run("async_save", **job.names)
    assert names["future"].done() and not names["report"].missing
    assert_same(names["weights"], Given(steps=2).weights)

    with mock.patch.dict(values._BY_TYPE), mock.patch.dict(values._BY_TAG):
        page.run("register_codec", ckpt=ckpt)
        ckpt.save({"third": Fraction(1, 3)}, "fraction")
        assert_same(ckpt.read("fraction"), {"third": Fraction(1, 3)})


@runs("docs/surgery.md")
def test_surgery(page):
    def job(body, words):
        model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(words, 2), body: torch.nn.Linear(2, 2)})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    ckpt.save(old := job("body", 3), "runs/old")
    names = page.run("rename=", ckpt=ckpt, **(new := job("backbone", 5)))
    assert names["report"].resized == {"model.embed.weight": ((3, 2), (5, 2))}
    assert torch.equal(new["model"].backbone.weight, old["model"].body.weight)

    new["model"].embed.requires_grad_(False)
    page.run("Trainable", ckpt=ckpt, **new)
    assert ckpt.read("runs/adapter")["model"].keys() == {"backbone.weight", "backbone.bias"}


@runs("docs/moving.md")
def test_moving(page):
    old, new = Given(steps=2), Given(seed=1)
    old.save_with_dcp("runs/dcp/step_500")

    page.run("runs/dcp", **new.names)

    assert_same(new.contents, old.contents)
    assert_same(ckpt.read("runs/a/start", select="model")["model"], old.weights)


@runs("docs/dcp.md")
def test_dcp(page):
    old, new = Given(steps=2), Given(seed=1)
    old.save_with_dcp("runs/dcp/step_500", lr_scheduler=old.scheduler.state_dict())

    page.run("runs/dcp", **new.names)
    assert_same(new.contents, old.contents)
    assert new.scheduler.last_epoch == 2

    # The block's second half is another program, which has a model of its own.
    other = Given(seed=2, steps=1)
    names = {"torch": torch, "get_state_dict": lambda *_: get_state_dict(other.model, other.optimizer)}
    page.run("torch_dist", **new.names, **names, path="for-torch")
    assert_same(other.contents, old.contents)


@runs("docs/per-rank.md")
def test_per_rank_folders(page):
    old, new = Given(steps=2), Given(seed=1)
    weights, moments = get_state_dict(old.model, old.optimizer)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    extra = {"lr_scheduler": old.scheduler.state_dict(), "rng": rng}
    (folder := Path("global_step_40/actor")).mkdir(parents=True)
    for kind, state in {"model": weights, "optim": moments, "extra_state": extra}.items():
        torch.save(state, folder / f"{kind}_world_size_1_rank_0.pt")

    page.run("load_checkpoint", **new.names)

    assert_same(new.contents, old.contents)
    assert new.scheduler.last_epoch == 2


@runs("docs/torch-save.md")
def test_torch_save_files(page):
    old, new = Given(steps=2), Given(seed=1)
    torch.save(old.model.state_dict(), "weights.pt")
    torch.save({"model": old.model.state_dict(), "optimizer": old.optimizer.state_dict(), "step": 2}, "last.pt")

    page.run("weights.pt", **new.names)
    assert_same(new.weights, old.weights)
    new = Given(seed=2)
    assert page.run("start_from", **new.names)["start"] == 2
    assert_same(new.contents, old.contents)
    page.command("convert")
    assert_same(ckpt.read("converted"), {"model": old.weights})


@runs("docs/zarr.md")
def test_zarr(page):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(120, 4)}).bfloat16()
    weight = model.embed.weight.detach()

    page.run('backend="zarr"', ckpt=ckpt, model=model)
    opened = page.run("open_group", zarr=zarr)
    decoded = page.run("torch.as_tensor", torch=torch, array=opened["group"]["model.embed.weight"])

    assert_same(opened["rows"], weight[:100].view(torch.uint16).numpy())
    assert_same(decoded["tensor"], weight)
    assert_same(decoded["floats"], weight.float().numpy())


@runs("docs/storage.md")
def test_storage(page):
    job = Given()
    page.run("s3://", **job.names, state={"model": job.model})
    assert_same(ckpt.read(f"{page.bucket}/run/final"), {"model": job.weights})


@runs("docs/tiers.md")
def test_two_tiers(page):
    job = Given(steps=1)
    with page.run("every=100,", **job.names)["manager"] as manager:
        manager.save(100)
    with (
        pytest.warns(ckpt.CheckpointWarning, match="one node"),
        page.run("LocalTier", **job.names)["manager"] as manager,
    ):
        manager.save(10)

    assert Path("nvme/run/local-tier.json").exists()
    assert_same(ckpt.read(f"{page.bucket}/run/step_00000100", select="model")["model"], job.weights)


@runs("docs/cli.md")
def test_the_command_line(page, monkeypatch):
    model = language_model()
    torch.nn.init.constant_(model.model.norm.weight, 1.25)
    save_step_500(model)

    monkeypatch.setattr("ckpt.tools.doctor.sizing._MOST", 1 << 20)
    assert "ckpt works here" in page.command("doctor")
    listing = page.command("--match")
    assert "gate_proj" in listing and "q_proj" not in listing
    assert "1.25" in page.command("show")
    page.command("strip")
    assert_same(ckpt.read("models/small", select="model")["model"], dict(model.state_dict()))
    earlier = language_model()
    torch.nn.init.constant_(earlier.model.norm.weight, 0.25)
    CheckpointManager(earlier).save_checkpoint("runs/a/step_00000400")
    page.command("average")
    assert_same(ckpt.read("models/mean")["model"]["model.norm.weight"], torch.ones(32))
    page.command("convert")
    assert_same(ckpt.read(f"{page.bucket}/for-dcp", select="model")["model"], dict(model.state_dict()))


@runs("docs/huggingface.md")
def test_hugging_face(page):
    import peft
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    (pretrained := language_model()).save_pretrained("models/base")
    names = {"ckpt": ckpt, "torch": torch, "AutoConfig": AutoConfig, "AutoModelForCausalLM": AutoModelForCausalLM}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = page.run("to_empty", **names, fully_shard=fully_shard, device="cpu")["model"]
        assert_same(model.state_dict(), pretrained.state_dict())
    finally:
        ckpt.release()
        dist.destroy_process_group()

    save_step_500(pretrained)
    page.command("tuned")
    page.run("LoraConfig", **names, peft=peft, config=pretrained.config)
    page.command("adapter")
    page.command("--merge")
    assert peft.PeftConfig.from_pretrained("models/adapter").peft_type == "LORA"
    assert_same(type(pretrained).from_pretrained("models/merged").state_dict(), pretrained.state_dict())
    assert_same(type(pretrained).from_pretrained("models/tuned").state_dict(), pretrained.bfloat16().state_dict())


def follow_the_vllm_page(page):
    from ckpt.interop.vllm import stream_weights, sync_model_weights
    from tests.support.engines import RecordingEngine, assert_weights, sharded_by_layer, weights_of

    expected, model = weights_of(language_model()), sharded_by_layer(language_model())
    llm, prompts = RecordingEngine(language_model()), torch.full((2, 3), dist.get_rank())

    def generate(engine, batch):
        assert len(batch) == 4
        assert_weights(engine.weights.items(), expected)
        return batch + 10

    def mesh_on_cpu(device, *shape, **options):
        return init_device_mesh("cpu", *shape, **options)

    names = {"model": model, "dp": 1, "tp": 2, "prompts": prompts, "generate": generate}
    assert_same(page.run("with rollout", llm=llm, init_device_mesh=mesh_on_cpu, **names)["outputs"], prompts + 10)

    save_step_500(saved := language_model(seed=1))
    llm, functions = (
        RecordingEngine(language_model()),
        {"sync_model_weights": sync_model_weights, "stream_weights": stream_weights},
    )
    last = page.run("sync_model_weights(", llm=llm, model=model, torch=torch, **functions)
    assert_weights(llm.weights.items(), weights_of(saved))
    assert_same(last["tensor"], expected[last["name"]].bfloat16())


def follow_the_megatron_page(page):
    from megatron.core import dist_checkpointing

    from tests.interop.megatron.test_releases import save_as_megatron_lm
    from tests.support import megatron_training
    from tests.support.megatron_cpu import cuda_stand_ins

    layout = megatron_training.Layout(tp=2).enter()
    first, second, third = (megatron_training.MegatronJob(layout, seed, num_layers=1) for seed in range(3))
    for job in (first, second):
        # Only the first of the 500 steps trains, to keep this quick. The second job resumes with none left.
        steps = iter([0])
        names = {"chunks": job.model, "optimizer": job.optimizer, "opt_param_scheduler": job.scheduler}
        names["train_step"] = lambda job=job, steps=steps: job.train(*steps)
        page.run("every=500", CheckpointManager=CheckpointManager, total_steps=500, **names)
    assert_same(second.pieces(), first.pieces())

    save_as_megatron_lm(first, Path("runs/megatron"), 7)
    moved = page.run("start_from", CheckpointManager=CheckpointManager, **names)
    assert (moved["iteration"], moved["progress"]) == (7, {"consumed_train_samples": 56})

    Path("megatron").mkdir(exist_ok=True)
    names = {"dist_checkpointing": dist_checkpointing, "folder": "megatron"}
    with cuda_stand_ins():
        loaded = page.run("SaveStrategy()", model=third.bare[0], **names)
    second.bare[0].load_state_dict(loaded["state_dict"])
    assert_same(megatron_training.weight_pieces(second.bare), megatron_training.weight_pieces(third.bare))


def follow_the_page_on_megatrons_weights(page):
    from tests.support import megatron_models

    config = language_model().config
    chunks = megatron_models.gpt_chunks(config, dtype=torch.bfloat16)
    page.run("Qwen2.5-7B", chunks=chunks, hf_config=config, torch=torch)
    ckpt.save({"model": chunks}, "runs/a/step_00000500")


@runs("docs/publishing.md")
def test_publishing(page):
    model, generator = language_model(), language_model().bfloat16()
    names = page.run("WeightPublisher", ckpt=ckpt, torch=torch, model=model, train_one_step=lambda: None)
    model.lm_head.weight.data[0, 0] = 7
    names["publisher"].publish()

    assert page.run("WeightFollower", ckpt=ckpt, generator=generator)["version"] == 2
    assert_same(generator.state_dict(), model.bfloat16().state_dict())
    assert page.command("verify").count(": good") == 2
    page.command("export")
    assert_same(type(model).from_pretrained("version-2", dtype=torch.bfloat16).state_dict(), model.state_dict())


@runs("docs/verl.md")
def test_verl(page):
    given = Given(steps=1)
    page.run("FSDPCheckpointManager", model=given.model, optimizer=given.optimizer, scheduler=given.scheduler)

    assert_same(ckpt.read("runs/a/global_step_40/actor")["model"], dict(given.model.state_dict()))


@runs("docs/megatron-weights.md", "docs/megatron.md", "docs/vllm.md")
def test_megatron_and_vllm(page, tmp_path):
    """They share a launch, since the ranks spend most of their time on imports."""
    language_model().bfloat16().save_pretrained("Qwen2.5-7B")
    (tmp_path / "vllm").mkdir()

    def follow_both():
        os.chdir(tmp_path / "vllm")
        follow_the_vllm_page(vllm := Page("docs/vllm.md"))
        vllm.assert_all_ran()
        os.chdir(tmp_path)
        follow_the_megatron_page(training := Page("docs/megatron.md"))
        training.assert_all_ran()
        follow_the_page_on_megatrons_weights(page)
        return page.left

    page.left = set.union(*run_ranks(2, follow_both))
    page.command("export")

    assert_same(load_file("my-model/model.safetensors"), load_file("Qwen2.5-7B/model.safetensors"))


def test_no_code_is_passed_over_in_silence():
    passed_over = [
        f"{name}:{line}"
        for name in PAGES
        for language, line, text in snippets(name)
        if not (name in TESTED | set(RUN_ELSEWHERE) if is_runnable(language, text) else text.startswith(tuple(NOT_RUN)))
    ]
    assert passed_over == []
    assert all(name in (ROOT / test).read_text() for name, test in RUN_ELSEWHERE.items())


def anchors(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for name in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(name)):
            file, _, anchor = link.partition("#")
            target = (ROOT / name).parent / file if file else ROOT / name
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {link}")
    assert broken == []
