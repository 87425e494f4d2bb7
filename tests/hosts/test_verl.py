"""The real verl: its own managers write the inputs, and its engines build and call ours."""

import inspect
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import ckpt
from ckpt.interop import verl as ours
from ckpt.tools.main import main
from tests.support.engines import sharded_by_layer
from tests.support.language_models import TOKENS, logits, tiny_qwen
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.states import assert_same


def their_class(kind):
    from verl.utils.checkpoint import fsdp_checkpoint_manager, megatron_checkpoint_manager

    return getattr(
        fsdp_checkpoint_manager if kind == "FSDP" else megatron_checkpoint_manager, f"{kind}CheckpointManager"
    )


def contents(**settings):
    from verl.trainer.config import CheckpointConfig

    return CheckpointConfig(**settings)


def fsdp1(model):
    """verl's default: flat parameters, a unit for each layer, and with LoRA one for each adapter."""

    def is_unit(module):
        is_adapter = (
            hasattr(model, "peft_config") and isinstance(module, torch.nn.Linear) and module.weight.requires_grad
        )
        return is_adapter or type(module).__name__.endswith("DecoderLayer")

    def policy(**arguments):
        return lambda_auto_wrap_policy(**arguments, lambda_fn=is_unit)

    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def with_lora(model, seed):
    import peft

    torch.manual_seed(seed)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, settings)


class Job:
    def __init__(self, shard, seed, is_lora=False):
        self.model = shard(with_lora(tiny_qwen(), seed) if is_lora else tiny_qwen(seed=seed))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)

    def manager(self, cls=ours.FSDPCheckpointManager, **settings):
        objects = {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.scheduler}
        return cls(**objects, processing_class=None, checkpoint_config=contents(**settings), trust_remote_code=False)

    def train(self, steps=2, is_random=True):
        losses = []
        for _ in range(steps):
            rows = torch.randint(97, (2, 6)) if is_random else TOKENS
            (loss := self.model(input_ids=rows, labels=rows).loss).backward()
            self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()
            losses.append(loss.item())
        return losses


@on_ranks(1)
def test_ours_take_verls_calls():
    for kind in ("FSDP", "Megatron"):
        for method in ("__init__", "save_checkpoint", "load_checkpoint"):
            theirs = inspect.signature(getattr(their_class(kind), method)).parameters.values()
            own = inspect.signature(getattr(getattr(ours, f"{kind}CheckpointManager"), method))
            names = [parameter.name for parameter in theirs if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
            assert own.bind(*names).arguments == own.bind(**{n: n for n in names}).arguments == {n: n for n in names}
            assert all(p.default in (p.empty, own.parameters[p.name].default) for p in theirs)
    assert ckpt.FSDPCheckpointManager is ours.FSDPCheckpointManager


@pytest.mark.parametrize("shard", [fsdp1, sharded_by_layer])
def test_a_checkpoint_of_verls_resumes_exactly_and_is_ours_from_then_on(tmp_path, shard):
    def move_in():
        (job := Job(shard, 0)).train()
        job.manager(their_class("FSDP")).save_checkpoint(local_path=str(tmp_path / "theirs"), global_step=2)
        expected, resumed = job.train(), Job(shard, 1)
        manager = resumed.manager()
        manager.load_checkpoint(local_path=str(tmp_path / "theirs"), hdfs_path=None, del_local_after_load=True)
        assert resumed.train() == expected
        manager.save_checkpoint(local_path=str(tmp_path / "ours"), hdfs_path=None, global_step=4, max_ckpt_to_keep=None)
        return job.train(is_random=False)

    def go_on():
        job = Job(shard, 2)
        if shard is fsdp1:
            with pytest.raises(ckpt.CheckpointError, match="in the shards of the 2 ranks that saved it"):
                job.manager().load_checkpoint(str(tmp_path / "theirs"))
        job.manager().load_checkpoint(str(tmp_path / "ours"))
        return job.train(is_random=False)

    expected = run_ranks(2, move_in)[0]
    assert run_ranks(3, go_on)[0] == pytest.approx(expected, rel=1e-5)


@on_ranks(2)
def test_contents_rotation_and_the_tracker(tmp_path):
    job, other = Job(fsdp1, 0), Job(fsdp1, 1)
    manager = job.manager(save_contents=["model", "optimizer", "hf_model"], async_save=True)
    for step in (1, 2, 2, 3):
        job.train(1)
        manager.save_checkpoint(str(last := tmp_path / f"global_step_{step}" / "actor"), None, step, 2)

    assert sorted(path.parent.name for path in tmp_path.glob("*/actor")) == ["global_step_2", "global_step_3"]
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert ckpt.read(last).keys() == {"model", "optimizer"} and main(["verify", str(last)]) == 0
    assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(last / "huggingface")), logits(job.model))
    with pytest.raises(ckpt.CheckpointError, match="lr_scheduler"):
        other.manager().load_checkpoint(str(last))
    other.manager(load_contents=["model"]).load_checkpoint(str(last))
    assert_same(logits(other.model), logits(job.model))
    assert not other.optimizer.state


@on_ranks(2)
def test_lora_is_saved_alone_or_whole_by_either_manager(tmp_path):
    for shard in (fsdp1, sharded_by_layer):
        for cls in (ours.FSDPCheckpointManager, their_class("FSDP")):
            can_save_alone = shard is not fsdp1 or cls is ours.FSDPCheckpointManager  # verl's own raises.
            for is_alone in {can_save_alone, False}:
                folder = tmp_path / f"{shard.__name__}-{cls.__module__[:4]}-{is_alone}"
                (job := Job(shard, 0, is_lora=True)).train()
                job.manager(cls, save_lora_only=is_alone).save_checkpoint(str(folder))
                expected, resumed = job.train(), Job(shard, 1, is_lora=True)
                resumed.manager().load_checkpoint(str(folder))

                assert resumed.train() == expected, folder
                assert all("lora_" in name for name in ckpt.read(folder, select="model")["model"]) == is_alone


@on_ranks(2)
def test_allow_pickle_reaches_a_folder_of_verls_with_lora(tmp_path):
    (job := Job(sharded_by_layer, 0, is_lora=True)).train()
    job.manager(their_class("FSDP")).save_checkpoint(str(tmp_path))
    file = tmp_path / f"extra_state_world_size_2_rank_{dist.get_rank()}.pt"
    torch.save(torch.load(file, weights_only=False) | {"share": Fraction(1, 3)}, file)
    dist.barrier()

    expected, resumed = job.train(), Job(sharded_by_layer, 1, is_lora=True)
    with pytest.raises(ckpt.CheckpointError, match="allow_pickle=True"):
        resumed.manager().load_checkpoint(str(tmp_path))
    resumed.manager().load_checkpoint(str(tmp_path), allow_pickle=True)
    assert resumed.train() == expected


def test_an_export_without_a_config_says_how_to_make_it_by_hand(tmp_path):
    model = torch.nn.Linear(2, 2)
    manager = ours.FSDPCheckpointManager(model, checkpoint_config={"save_contents": ["model", "hf_model"]})
    with pytest.raises(ckpt.CheckpointError, match=r"--hf-config.*flag of `ckpt-inspect export`"):
        manager.save_checkpoint(str(tmp_path))
    assert_same(ckpt.read(tmp_path), {"model": dict(model.state_dict())})


@on_ranks(2)
def test_easyr1s_calls_save_the_model_alone_and_an_adapter_for_peft(tmp_path):
    import peft

    (job := Job(fsdp1, 0, is_lora=True)).train()
    manager = ckpt.FSDPCheckpointManager(job.model, job.optimizer, job.scheduler, None)
    manager.save_checkpoint(str(tmp_path / "model"), True)
    manager.save_checkpoint(path=str(tmp_path / "all"), save_model_only=False)
    manager.load_checkpoint(path=str(tmp_path / "all"))

    assert ckpt.read(tmp_path / "model").keys() == {"model"}
    assert_same(logits(peft.PeftModel.from_pretrained(tiny_qwen(), tmp_path / "all/lora_adapter")), logits(job.model))


def engine_with(backend, **attributes):
    """The engine that verl picks. What it would build on a GPU is given to it."""
    from verl.workers.engine import EngineRegistry

    cls = EngineRegistry.get_engine_cls("language_model", backend)
    engine = cls.__new__(cls)
    vars(engine).update(attributes, _is_offload_param=False, _is_offload_optimizer=False)
    return engine


@on_ranks(2)
def test_with_the_plug_in_verls_engine_saves_with_ckpt(tmp_path):
    def engine_of(job):
        config = SimpleNamespace(get_processor=lambda: None, trust_remote_code=False)
        objects = {"module": job.model, "optimizer": job.optimizer, "lr_scheduler": job.scheduler}
        on_host = {"_build_model_optimizer": mock.Mock(), "to": mock.Mock(), "_uses_fsdp2_cpu_offload_policy": True}
        engine = engine_with("fsdp", **objects, **on_host, model_config=config, checkpoint_config=contents())
        with mock.patch("verl.workers.engine.fsdp.transformer_impl.log_gpu_memory_usage"):
            engine.initialize()
        return engine

    (job := Job(fsdp1, 0)).train()
    engine_of(job).save_checkpoint(str(tmp_path), global_step=2, max_ckpt_to_keep=1)
    expected, resumed = job.train(), Job(fsdp1, 1)
    engine_of(resumed).load_checkpoint(str(tmp_path))

    assert resumed.train() == expected and (tmp_path / "manifest.json").exists()


def megatron_manager(cls, job, **settings):
    from omegaconf import OmegaConf

    formats = {"dist_ckpt_optim_fully_reshardable": False, "distrib_optim_fully_reshardable_mem_efficient": False}
    sizes = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 4}
    hf = transformers.Qwen2Config(**sizes, num_attention_heads=8, num_key_value_heads=4, tie_word_embeddings=True)
    hf.architectures = ["Qwen2ForCausalLM"]
    return cls(
        config=OmegaConf.create({"model": {"path": "none"}, "megatron": formats}),
        checkpoint_config=contents(**settings),
        model_config=hf,
        transformer_config=job.bare[0].config,
        role="actor",
        model=torch.nn.ModuleList(job.model),
        arch=hf.architectures[0],
        hf_config=hf,
        param_dtype=torch.bfloat16,
        share_embeddings_and_output_weights=True,
        processing_class=None,
        optimizer=job.optimizer,
        optimizer_scheduler=job.scheduler,
        use_distributed_optimizer=True,
        use_checkpoint_opt_param_scheduler=True,
        use_dist_checkpointing=True,
    )


@on_ranks(2, fresh=True)
def test_a_megatron_checkpoint_of_verls_resumes_and_ours_loads_into_another_layout(tmp_path):
    from tests.interop.megatron.test_releases import job_in
    from tests.support.megatron_cpu import cuda_stand_ins
    from tests.support.megatron_training import Layout, assemble, assert_identical

    (job := job_in(Layout(), seed=1, hidden_size=64)).train(0, 1)
    expected, resumed = assemble(gather(job.pieces())), job_in(Layout(), seed=2, hidden_size=64)
    resumed.train(5)  # Without Transformer Engine, Megatron cannot load into an optimizer that has never stepped.
    resumed.scheduler.num_steps = 0
    manager = megatron_manager(
        ours.MegatronCheckpointManager, resumed, save_contents=["model", "optimizer", "extra", "hf_model"]
    )
    with cuda_stand_ins():
        megatron_manager(their_class("Megatron"), job).save_checkpoint(str(tmp_path / "theirs"), global_step=2)
        dist.barrier()
        manager.load_checkpoint(local_path=str(tmp_path / "theirs"), hdfs_path=None, del_local_after_load=True)
    manager.save_checkpoint(local_path=str(tmp_path / "ours"), hdfs_path=str(tmp_path / "copy"), global_step=2)
    assert resumed.train(2) == job.train(2)

    for folder in ("ours", "copy"):
        split = job_in(Layout(tp=2), seed=3, hidden_size=64)
        engine = engine_with("megatron", checkpoint_mananager=megatron_manager(their_class("Megatron"), split))
        with mock.patch("verl.workers.engine.megatron.MegatronEngine.initialize"):
            engine.initialize()
        engine.load_checkpoint(str(tmp_path / folder))
        assert_identical(assemble(gather(split.pieces())), expected)
        assert split.scheduler.num_steps == 2
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/model/huggingface")
    assert_same(exported.model.norm.weight.bfloat16().data, split.bare[0].decoder.final_layernorm.weight.data)
