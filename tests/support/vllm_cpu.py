"""Lets vLLM's official wheel, whose compiled kernels are all for CUDA, run on a CPU. Import this before vLLM.

Only kernels are replaced, by plain torch. The models, weight loaders, tensor parallelism, scheduler and prefix cache
are vLLM's own. Its CPU worker accepts `sleep` and `wake_up`, but frees nothing.
"""

import os

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "WARNING"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
os.environ.update(ENVIRONMENT)

import torch  # noqa: E402
from vllm import LLM, ModelRegistry, _cpu_ops, envs  # noqa: E402
from vllm.platforms import CpuArchEnum  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402

from tests.support import vllm_kernels  # noqa: E402

_OPERATORS = torch.library.Library("_C", "FRAGMENT")
SETTINGS = {
    "load_format": "dummy",
    "dtype": "float32",
    "max_model_len": 512,
    "kv_cache_memory_bytes": 1 << 27,
    "enforce_eager": True,
    "worker_extension_cls": f"{__name__}.StandIns",
    "compilation_config": {"custom_ops": ["none"]},
}


class StandIns:
    """What the tests ask of a worker in another process."""

    def model_path(self):
        return self.model_runner.model_config.model


def engine(model, *, multiprocess=False, **options):
    """A `vllm.LLM` in fp32 that starts from dummy weights. `options` are those of `LLM`, and override these."""
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING=str(int(multiprocess)))
    return LLM(str(model), **SETTINGS | options)


def _install():
    for name, (signature, function) in vllm_kernels.OPERATORS.items():
        _OPERATORS.define(name + signature)
        _OPERATORS.impl(name, function, "CompositeExplicitAutograd")
    vars(_cpu_ops).update(vllm_kernels.FUNCTIONS)
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"  # So its processes have all this too.
    CpuPlatform.is_sleep_mode_available = lambda self: True
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)  # On x86 it would want Triton.

    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    vars(cpu_moe).update(vllm_kernels.FUNCTIONS)
    # vLLM would start a new interpreter to inspect a model that it knows only by name.
    for name in ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3MoeForCausalLM"):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


_install()
