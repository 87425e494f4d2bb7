"""What Accelerate and DeepSpeed need to run on CPU ranks as they would on accelerators."""

import importlib

import accelerate
import deepspeed


def use_deepspeed_without_compiling():
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")


def use_accelerates_plugins():
    """On a CPU, Accelerate runs DDP whatever it is given."""
    initialize, chosen = accelerate.state.AcceleratorState.__init__, {}

    def with_plugins(self, *args, fsdp_plugin=None, deepspeed_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, deepspeed_plugin=deepspeed_plugin, **kwargs)
        if fsdp_plugin is not None:
            chosen.update(distributed_type=accelerate.DistributedType.FSDP, fsdp_plugin=fsdp_plugin)
        if deepspeed_plugin is not None:
            chosen.update(distributed_type=accelerate.DistributedType.DEEPSPEED, deepspeed_plugins=deepspeed_plugin)
        vars(self).update(chosen)
        if deepspeed_plugin is not None:
            deepspeed_plugin.set_mixed_precision(kwargs.get("mixed_precision") or "no")
            deepspeed_plugin.select(_from_accelerator_state=True)

    accelerate.state.AcceleratorState.__init__ = with_plugins


def zero_config(layout, batch):
    """A layout such as "zero2" or "zero3-bf16"."""
    stage, _, precision = layout.removeprefix("zero").partition("-")
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 20}
    return {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": int(stage), "sub_group_size": 60, **sizes},
        **({precision: {"enabled": True}} if precision else {}),
    }


def zero_weights(engine):
    """The masters, where there are any."""
    for name, parameter in engine.module.named_parameters():
        if (master := deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad else None) is None:
            with deepspeed.zero.GatheredParameters(parameter):
                master = parameter.detach().clone()
        yield name, master
