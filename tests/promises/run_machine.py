"""A state machine of jobs on one run, beside a small model of what a resume must give.

Each training step stamps the weights with a new number, so a state is a step and a stamp. The model knows which job
owns the run, which state each descends from, and the newest state in the root and on each node.
"""

import itertools
import shutil
import warnings
from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import ckpt
from ckpt.manager.steps import RunFolder
from ckpt.storage import open_storage
from tests.promises.run_jobs import JobProcess, train_as_a_pair
from tests.support.ranks import run_ranks
from tests.support.runs import stamp_of, stamped

START = (0, 0.0)
NODES = ("a", "b")
picks = st.integers(0, 5)
freezes = st.none() | st.integers(0, 70)


@dataclass(eq=False)
class Member:
    process: JobProcess
    node: str | None
    state: tuple
    seen: int
    origin: tuple
    owns: bool = False
    frozen_in: tuple | None = None
    """The verb, and the state that it is to make the newest."""


class RunMachine(RuleBasedStateMachine):
    def __init__(self, root, disks, pairs=0, **settings):
        """`pairs` is how many jobs on both nodes there may be. Each takes a launch of ranks."""
        super().__init__()
        self.pairs = pairs
        self.root, self.disks, self.settings = root, disks, {"keep_last": 2} | settings
        self.jobs, self.stamps, self.parents = [], itertools.count(1), {}
        self.generation, self.in_root, self.on_node, self.hold = 0, START, {}, None

    def teardown(self):
        for job in self.jobs:
            job.process.kill()
        if self.hold:
            self.hold[0].close()

    def able(self):
        return [job for job in self.jobs if job.frozen_in is None]

    def frozen(self):
        return [job for job in self.jobs if job.frozen_in is not None]

    @precondition(lambda self: len(self.jobs) < 4)
    @rule(node=st.sampled_from([None, *NODES]))
    def start(self, node):
        process = JobProcess(self.root, local_dir=node and self.disks / node, **self.settings)
        state = self.on_node.get(node, self.in_root)
        self.jobs.append(Member(process, node, state, self.generation, state))
        assert process.order("resume") == state

    @precondition(able)
    @rule(pick=picks, freeze_at=freezes)
    def train(self, pick, freeze_at=None):
        job = self.able()[pick % len(self.able())]
        state = job.state[0] + 1, float(next(self.stamps))
        self.parents[state], job.state = job.state, state
        self.perform(job, "train", state[1], job.origin, freeze_at)

    @precondition(able)
    @rule(pick=picks, freeze_at=freezes, steps=st.integers(0, 2))
    def save(self, pick, freeze_at=None, steps=1):
        job = self.able()[pick % len(self.able())]
        for _ in range(steps or job.state == START):
            if job in self.able():
                self.train(self.able().index(job))
        if job in self.able():
            self.perform(job, "save", None, job.state, freeze_at)

    @precondition(lambda self: self.able() and self.in_root != START)
    @rule(pick=picks, back=st.integers(0, 2), freeze_at=freezes)
    def roll_back(self, pick, back, freeze_at=None):
        job, listed = self.able()[pick % len(self.able())], ckpt.Run(self.root).steps()
        newest = self.on_node.get(job.node, self.in_root)
        states = [s for s in self.lineage(self.in_root) if s[0] in listed and s in self.lineage(newest)]
        if states and self.generation == job.seen and not self.frozen():
            job.state = job.origin = states[min(back, len(states) - 1)]
            job.owns = False
            self.perform(job, "rollback", job.state[0], job.state, freeze_at)

    @precondition(lambda self: self.pairs)
    @rule(steps=st.integers(1, 3), order=st.permutations(NODES))
    def train_on_both_nodes_until_killed(self, steps, order):
        """Each node writes a part of each step, and none is uploaded. With the copies, either has the last whole."""
        self.pairs -= 1
        for job in self.frozen():  # What they had yet to write on the disks, the model could not foresee.
            self.kill(self.jobs.index(job))
        state = origin = max(
            (self.on_node.get(node, self.in_root) for node in NODES), key=lambda s: len(self.lineage(s))
        )
        stamps = [float(next(self.stamps)) for _ in range(steps)]
        disks = [self.disks / node for node in order]
        assert run_ranks(2, train_as_a_pair, self.root, disks, stamps, origin != self.in_root) == [origin] * 2
        for stamp in stamps:
            self.parents[state[0] + 1, stamp], state = state, (state[0] + 1, stamp)
        self.generation, self.in_root, self.on_node = self.generation + 1, origin, dict.fromkeys(NODES, state)

    @precondition(frozen)
    @rule(pick=picks)
    def wake(self, pick):
        job = self.frozen()[pick % len(self.frozen())]
        (verb, target), job.frozen_in = job.frozen_in, None
        self.conclude(job, verb, target, job.process.wake(), was_frozen=True)

    @precondition(lambda self: self.jobs)
    @rule(pick=picks)
    def kill(self, pick):
        self.jobs.pop(pick % len(self.jobs)).process.kill()

    @rule(node=st.sampled_from(NODES))
    def wipe(self, node):
        for job in [job for job in self.jobs if job.node == node]:
            self.kill(self.jobs.index(job))
        shutil.rmtree(self.disks / node, ignore_errors=True)
        self.on_node.pop(node, None)

    @precondition(able)
    @rule(pick=picks, seconds=st.sampled_from([-86400, -120, 120, 86400]))
    def skew(self, pick, seconds):
        self.able()[pick % len(self.able())].process.order("skew", seconds)

    @precondition(lambda self: self.in_root != START)
    @rule()
    def hold_the_newest(self):
        if self.hold:
            self.hold[0].close()
        follower = ckpt.Run(self.root).follow(timeout=0)
        assert next(follower) == self.in_root[0]
        self.hold = follower, self.in_root

    @invariant()
    def a_resume_gives_the_models_state(self):
        for node in (None, *NODES):
            if node is None or (self.disks / node).exists():
                assert self.resumed(node) == self.on_node.get(node, self.in_root), node

    @invariant()
    def a_held_step_stays(self):
        if self.hold and self.hold[1] in self.lineage(self.in_root):
            assert self.hold[1][0] in ckpt.Run(self.root).steps()
        elif self.hold:  # It was abandoned, and its number may be saved again.
            self.hold = self.hold[0].close()

    def perform(self, job, verb, argument, target, freeze_at):
        self.conclude(job, verb, target, job.process.order(verb, argument, freeze_at))

    def conclude(self, job, verb, target, answer, was_frozen=False):
        is_superseded = job.seen != self.generation
        if answer == "superseded" or (is_superseded and answer != "frozen"):
            # A job learns of it when it next writes, and one that froze after its last write has nothing to learn.
            assert is_superseded and (answer == "superseded" or was_frozen or (verb == "train" and job.owns))
            if answer == "superseded" or was_frozen:
                self.kill(self.jobs.index(job))
            # Its upload of a step that the run has gone on from may still land.
            if target in self.lineage(self.on_node.get(job.node, START)) and self.resumed(None) == target:
                self.reach_root(target)
        elif answer == "frozen":
            job.frozen_in = verb, target
            if not is_superseded:
                self.take_what_has_happened(job, verb, target)
        else:
            assert answer == job.state
            if not job.owns:
                self.claim(job)
            if verb != "train" or self.on_node.get(job.node) == target:
                self.reach_root(target)
            job.origin = target
            assert self.read_directly(self.in_root) == self.in_root[1]

    def take_what_has_happened(self, job, verb, target):
        """A frozen job has made some of its changes. Each is either whole or not there."""
        if not job.owns and RunFolder(open_storage(self.root)).history().generation > self.generation:
            self.claim(job)
        if job.node and self.resumed(job.node) == target != self.in_root:
            self.on_node[job.node] = target
        if (found := self.resumed(None)) != self.in_root:
            has_left_root = self.in_root not in self.lineage(target)
            assert job.owns and (found == target or (has_left_root and found in self.lineage(target)))
            on_node, self.in_root = self.on_node, found
            self.on_node = {node: state for node, state in on_node.items() if state not in self.lineage(found)}

    def claim(self, job):
        job.seen = self.generation = self.generation + 1
        job.owns = True
        self.on_node = {node: state for node, state in self.on_node.items() if state in self.lineage(job.origin)}

    def reach_root(self, state):
        self.in_root = state
        self.on_node = {node: own for node, own in self.on_node.items() if state in self.lineage(own)[1:]}

    def lineage(self, state):
        return [state, *(self.lineage(self.parents[state]) if state in self.parents else [])]

    def resumed(self, node):
        model, local_dir = stamped(0), node and self.disks / node
        with warnings.catch_warnings():
            warnings.simplefilter("error", ckpt.CheckpointWarning)
            warnings.filterwarnings("ignore", ".* the run starts again|.* holds only abandoned steps")
            warnings.filterwarnings("ignore", ".* local_dir holds the later steps|The last job went on from")
            return ckpt.CheckpointManager(model, root=self.root, local_dir=local_dir).resume(), stamp_of(model)

    def read_directly(self, state):
        if state == START:
            return 0
        return ckpt.read(ckpt.Run(self.root).path(state[0]), select="model")["model"]["weight"][0, 0].item()
