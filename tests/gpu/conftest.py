"""`launch` uses the machine's accelerator, or else the simulated one.

CKPT_TEST_DEVICE=cpu runs its tests on the CPU, which checks only the tests.
"""

import os

import pytest
import torch
import torch.distributed as dist

from tests.support import accelerator
from tests.support.ranks import run_ranks


@pytest.fixture
def launch():
    """Calls `function(*args, device)` on fresh ranks. `device` is a type, and each rank's own is its current one.

    On a real accelerator the job's only group is the device's own, such as NCCL.
    """
    real = torch.accelerator.current_accelerator(check_available=True)

    def run(function, *args, ranks=1):
        if os.environ.get("CKPT_TEST_DEVICE") == "cpu":
            run_ranks(ranks, function, *args, "cpu")
        elif real is None:
            accelerator.run_on_devices(ranks, simulated, function, *args)
        elif real.type == "mps" or torch.accelerator.device_count() < ranks:
            pytest.skip(f"needs {ranks} accelerators with streams")
        else:
            run_ranks(ranks, function, *args, real.type, backend=dist.get_default_backend_for_device(real))

    return run


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def ranks(request):
    return request.param


def simulated(function, *args):
    accelerator.pass_collectives_to_gloo()
    function(*args, accelerator.TYPE)
    assert accelerator.contexts() == {dist.get_rank()}, accelerator.context_makers()
