"""Run a function on gloo ranks that are spread over several hosts: network namespaces, joined by a bridge.

All of it lives inside a namespace of its own, with a /dev/shm of 64 KiB, so it reaches nothing and leaves nothing.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
_BRIDGE, _PORT = "10.0.0.254", 29500


def run_on_hosts(hosts, ranks_per_host, function, timeout=120):
    """Each rank's result, in rank order."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(cloudpickle.dumps(function))
        run_apart(__name__, hosts, ranks_per_host, folder, timeout=timeout)
        outcomes = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(hosts * ranks_per_host)]
    for rank, (failure, _) in enumerate(outcomes):
        assert failure is None, f"rank {rank} failed: {failure}"
    return [result for _, result in outcomes]


def run_apart(module, *arguments, timeout):
    """Run a module as a script, in namespaces in which it may make hosts."""
    if not os.environ.get("CI") and subprocess.run(f"{' '.join(_UNSHARE)} ip link", shell=True).returncode:
        pytest.skip("needs iproute2, and user namespaces")
    command = [*_UNSHARE, sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as job:
        try:
            assert job.wait(timeout) == 0
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            raise


def address_of(host):
    return f"10.0.0.{host + 1}"


def enter(host):
    with open(f"/run/netns/host{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


def bytes_received():
    """By this rank's host, from the others."""
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "eth0:" in line)
    return int(line.split()[1])


def pull_the_cable():
    _shell("ip link set eth0 down")


def _shell(*commands):
    subprocess.run(" && ".join(commands), shell=True, check=True)


def _rank_main(rank, size, host, function, folder):
    enter(host)
    torch.set_num_threads(1)
    store = dist.TCPStore(_BRIDGE, _PORT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    try:
        outcome = None, function()
    except BaseException:
        outcome = traceback.format_exc(), None
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def make_hosts(hosts, shared_memory="64k"):
    _shell("mount -t tmpfs tmpfs /run", f"mount -t tmpfs -o size={shared_memory} tmpfs /dev/shm", "ip link set lo up")
    _shell("ip link add bridge0 type bridge", f"ip address add {_BRIDGE}/24 dev bridge0", "ip link set bridge0 up")
    for host in range(hosts):
        _shell(
            f"ip netns add host{host}",
            f"ip link add cable{host} type veth peer name eth0 netns host{host}",
            f"ip link set cable{host} master bridge0 up",
            f"ip -n host{host} address add {address_of(host)}/24 dev eth0",
            f"ip -n host{host} link set eth0 up",
            f"ip -n host{host} link set lo up",
        )


def _main(hosts, ranks_per_host, folder):
    make_hosts(hosts)
    function, size = pickle.loads(Path(folder, "job").read_bytes()), hosts * ranks_per_host
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=_rank_main, args=(rank, size, rank // ranks_per_host, function, folder)
        )
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    store = dist.TCPStore(_BRIDGE, _PORT, is_master=True, wait_for_workers=False)
    for rank in ranks:
        rank.join()
    del store


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
