"""An engine that records what is asked of it, and the models and comparisons that the tests here share."""

from types import SimpleNamespace

import torch
from torch.distributed.fsdp import fully_shard

from tests.support.states import mesh_of


class InprocClient:
    """By this name vLLM's client shows that the engine runs in this process."""


class RecordingEngine:
    """Has the surface of `vllm.LLM` that a sync uses. A call that is named in `failing` raises."""

    def __init__(self, model, dtype=torch.float32, can_sleep=True):
        model.config.architectures = [type(model).__name__]
        self.calls, self.weights, self.failing = [], {}, set()
        self.model_config = SimpleNamespace(quantization=None)
        self.llm_engine = SimpleNamespace(
            model_config=SimpleNamespace(hf_config=model.config, dtype=dtype, enable_sleep_mode=can_sleep),
            vllm_config=SimpleNamespace(parallel_config=SimpleNamespace(distributed_executor_backend="uni")),
            engine_core=InprocClient(),
        )

    def wake_up(self, tags=None):
        self._record(" ".join(["wake_up", *(tags or ())]))

    def sleep(self, level=1):
        self._record(f"sleep {level}")

    def reset_prefix_cache(self):
        self._record("reset_prefix_cache")
        return True

    def collective_rpc(self, method, args=(), kwargs=None):
        """It is its own worker, and that worker's model."""
        return [method(self, *args)]

    def get_model(self):
        return self

    def named_parameters(self):
        return self.weights.items()

    def reload_weights(self, weights_iterator):
        self._record("reload_weights")
        self.load_weights(weights_iterator)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.weights[name] = tensor.clone()
            if name in self.failing:
                raise RuntimeError(f"{name} broke")
        return set(self.weights)

    def _record(self, call):
        self.calls.append(call)
        if call in self.failing:
            raise RuntimeError(f"{call} broke")


def sharded_by_layer(model):
    mesh = mesh_of()
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def weights_of(model, dtype=None):
    """Copies of an unsharded model's parameters and buffers, a tied one under its first name alone."""
    first_names = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {
        name: tensor.detach().to(dtype if tensor.is_floating_point() else None, copy=True)
        for tensor, name in first_names.items()
    }


def assert_weights(pairs, expected, label="", tolerance=0):
    """Takes all of a stream before it compares, so each tensor must have outlived the buckets after its own."""
    pairs = list(pairs)
    assert sorted(name for name, _ in pairs) == sorted(expected), label
    for name, tensor in pairs:
        assert type(tensor) is torch.Tensor and not tensor.requires_grad, (label, name)
    torch.testing.assert_close(dict(pairs), expected, rtol=0, atol=tolerance, msg=lambda text: f"{label}: {text}")
