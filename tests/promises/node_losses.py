"""Real torchrun agents, each on a host with a folder of its own, of which one is lost at a random moment.

It runs as a script inside `run_apart`. Agents and ranks are forked from it, which spares them the imports.
"""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports it.
import torch.distributed as dist
from torch import nn
from torch.distributed import run as torchrun
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckpt
import ckpt.manager.manager
from ckpt.strategies.folder import read_manifest
from tests.support.disk import watching
from tests.support.hosts import address_of, enter, make_hosts
from tests.support.states import noise
from tests.support.stress import dice_for

NODES, STEPS, SHAPE = 4, 8, (600, 1000)
_ports = itertools.count(29500)


class Training:
    """Its arithmetic rounds alike however the weight is cut, so that any number of ranks give the same bits."""

    def __init__(self, spread):
        self.spread, self.model = spread, nn.ParameterDict({"w": nn.Parameter(spread(noise(*SHAPE)))})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25, momentum=0.5)

    def train(self, step):
        self.model["w"].grad = self.model["w"].detach() + self.spread(noise(*SHAPE, seed=step + 1))
        self.optimizer.step()


def rank_main(place, node, is_doomed):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    mesh, fetched = init_device_mesh("cpu", (dist.get_world_size(),)), []
    job = Training(lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None))

    def note(event):
        if event.kind == "protected" and is_doomed:
            (place / f"protected-{event.step}").touch()

    def count(store, name, offset, buffers):
        if store.url.startswith(str(place / "root")):
            (file,) = (file for file in read_manifest(store).files if file.name == name)
            if offset < file.size - file.tail - file.value_bytes and offset + sum(map(len, buffers)) > file.head:
                fetched.append(name)

    tier = ckpt.LocalTier(place / node, peer_copies=1, upload_every=3)
    settings = {"root": place / "root", "local_dir": tier, "every": 1, "keep_last": 1, "on_event": note, "timeout": 60}
    with ckpt.CheckpointManager(job.model, job.optimizer, **settings) as manager:
        with watching(place, "read_into", count):
            start = manager.resume()
        (place / f"{'fetched' if fetched else 'resumed'}-{start}").touch()
        for step in range(start, STEPS):
            job.train(step)
            dist.barrier()
            manager.step()
        time.sleep(600 if is_doomed else 0)
    weights = job.model["w"].detach().full_tensor()
    if dist.get_rank() == 0:
        torch.save(weights, place / "weights.pt")


def launch(place, hosts, is_doomed):
    """One agent for each host. The first holds the job's store."""

    def agent(node_rank, host):
        os.setsid()
        enter(host)
        with open(place / f"host{host}.log", "a") as log:
            os.dup2(log.fileno(), 2)
        flags = [f"--nnodes={len(hosts)}", f"--node-rank={node_rank}", "--start-method=fork", "--run-path"]
        flags += [f"--master-addr={address_of(hosts[0])}", f"--master-port={port}", f"--local-addr={address_of(host)}"]
        torchrun.main([*flags, __file__, "rank", str(place), f"node{host}", "doomed" * is_doomed])

    port, fork = next(_ports), multiprocessing.get_context("fork")
    agents = {host: fork.Process(target=agent, args=(node_rank, host)) for node_rank, host in enumerate(hosts)}
    for process in agents.values():
        process.start()
    return agents


def kill(agent):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(agent.pid, signal.SIGKILL)
    agent.join()


def steps_named(kind, place):
    return sorted(int(file.name.partition("-")[2]) for file in place.glob(f"{kind}-*"))


def trial(place, dice, lost, unbroken):
    def logs():
        return "".join(log.read_text() for log in place.glob("*.log"))

    agents, fatal, deadline = launch(place, range(NODES), True), dice.randrange(1, STEPS - 1), time.monotonic() + 120
    try:
        while max(steps_named("protected", place), default=0) < fatal:
            assert time.monotonic() < deadline and all(agent.is_alive() for agent in agents.values()), logs()
            time.sleep(0.005)
        time.sleep(dice.uniform(0, 0.3))
        kill(agents[lost])
        time.sleep(dice.uniform(0, 0.2))  # The others run on for a moment.
    finally:
        for agent in agents.values():
            kill(agent)
    shutil.rmtree(place / f"node{lost}")
    protected, is_replaced = max(steps_named("protected", place)), dice.random() < 0.5
    hosts = [host for host in range(NODES) if host != lost] + [NODES] * is_replaced
    dice.shuffle(hosts)
    agents = launch(place, hosts, False)
    try:
        for agent in agents.values():
            agent.join(120)
            assert agent.exitcode == 0, logs()
    finally:
        for agent in agents.values():
            kill(agent)
    resumed = max(steps_named("resumed", place) + steps_named("fetched", place))
    assert resumed >= protected, f"step {protected} was protected, and the resume gave {resumed}"
    # Only a step that reached the root before it was protected may need the root.
    assert not steps_named("fetched", place) or (resumed > protected), f"step {resumed} was fetched from the root"
    assert torch.equal(torch.load(place / "weights.pt"), unbroken)
    return "with a replacement" if is_replaced else "on fewer nodes", "newer" if resumed > protected else "protected"


def main(folder, losses):
    make_hosts(NODES + 1, shared_memory="16m")  # For the agents' semaphores.
    unbroken, outcomes = Training(lambda tensor: tensor), Counter()
    for step in range(STEPS):
        unbroken.train(step)
    for number in range(losses):
        (place := folder / str(number)).mkdir()
        dice = dice_for(f"node loss {number}")
        outcomes.update(trial(place, dice, dice.randrange(NODES) if number else 0, unbroken.model["w"].detach()))
        shutil.rmtree(place)
    print(f"\nnode losses: {losses} runs ended with the unbroken run's weights; {dict(outcomes)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "rank":
        rank_main(Path(sys.argv[2]), sys.argv[3], bool(sys.argv[4]))
    else:
        main(Path(sys.argv[1]), int(sys.argv[2]))
