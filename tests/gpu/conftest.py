"""These tests skip without an accelerator. CKPT_TEST_DEVICE=cpu runs them on gloo, which checks only the tests."""

import os

import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def device():
    """The type of device. Each rank's own is its current one."""
    if os.environ.get("CKPT_TEST_DEVICE") == "cpu":
        return "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":
        pytest.skip("needs an accelerator with streams")
    return accelerator.type


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def job(request, device):
    """The arguments of `run_ranks` for a job whose only group is the device's own, such as NCCL."""
    if device != "cpu" and torch.accelerator.device_count() < request.param:
        pytest.skip(f"needs {request.param} accelerators")
    return {"world_size": request.param, "backend": dist.get_default_backend_for_device(device)}
