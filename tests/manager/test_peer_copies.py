"""Copies of each node's files on other nodes, and uploads that come only now and then."""

import logging
import os
import queue
import shutil
import signal
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt import CheckpointManager, LocalTier
from ckpt.manager.tiers.ring import failure_domains, receivers_of
from ckpt.tools.main import main
from tests.support.disk import before, data_files, extents, flip_bit
from tests.support.ranks import on_ranks, run_ranks
from tests.support.runs import folder_of, resumed, save_steps, stamp_of, stamped
from tests.support.states import MIB, noise, own_slice

NEVER = 10**9


class Job:
    """Each rank has a part of a tensor of several blocks, and a value of its own. Its node is a letter."""

    def __init__(self, place, nodes, copies=1, **settings):
        self.place, self.events, self.model = place, queue.Queue(), stamped(0)
        self.extra = {"w": own_slice("extra.w", torch.zeros(6 * MIB)), "own": ckpt.PerRank(0)}
        tier = LocalTier(place / nodes[dist.get_rank()], peer_copies=copies, upload_every=NEVER)
        self.manager = CheckpointManager(
            self.model, root=place / "root", local_dir=tier, extra=self.extra, on_event=self.events.put, **settings
        )

    def save(self, step):
        torch.nn.init.constant_(self.model.weight, step)
        self.extra["w"].data.copy_(own_slice("", noise(6 * MIB, seed=step)).data)
        self.manager.save(step)

    def until(self, kind, step):
        while ((event := self.events.get(timeout=60)).kind, event.step) != (kind, step):
            pass
        return event

    def resume(self):
        step = self.manager.resume()
        assert stamp_of(self.model) == step
        assert not step or torch.equal(self.extra["w"].data, own_slice("", noise(6 * MIB, seed=step)).data)
        return step


def protect(place, nodes, step=1, **settings):
    """The job is then killed, so nothing is uploaded."""

    def job():
        (own := Job(place, nodes, **settings)).resume()
        own.save(step)
        own.until("protected", step)

    run_ranks(len(nodes), job)
    assert not folder_of(place / "root", step).exists()


def resume(place, nodes, copies=0, is_closed=False):
    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = (own := Job(place, nodes, copies)).resume()
        if is_closed:
            own.manager.close()
        return step, [str(warning.message) for warning in caught if "is damaged" in str(warning.message)]

    (step, damage), *others = run_ranks(len(nodes), job)
    assert others == [(step, damage)] * len(others)
    return step, damage


def copy_of(place, node, rank, step=1):
    [file] = folder_of(place / node, step).glob(f"rank{rank}-*.safetensors")
    return file


def block_of(file, number):
    [extent] = [extent for name, extent in extents(file).items() if name.startswith("extra.w")]
    return extent.start + number * 4 * MIB


def test_a_node_sends_to_the_next_ones_and_never_to_its_own_host():
    nodes = {0: [0, 1], 2: [2], 3: [3, 4, 5]}

    assert receivers_of(failure_domains(nodes, "aabccc"), 1) == {0: [2], 1: [2], 2: [3], 3: [0], 4: [1], 5: [0]}
    assert receivers_of(failure_domains(nodes, "aaaccc"), 5) == {0: [3], 1: [4], 2: [5], 3: [0], 4: [1], 5: [2]}
    assert receivers_of(failure_domains(nodes, "aaaaaa"), 2)[2] == [3, 0]


def test_any_one_of_three_unequal_nodes_can_be_lost(tmp_path):
    protect(tmp_path, "aabc")

    for lost, nodes in (("a", "cb"), ("b", "acx"), ("c", "baa")):
        shutil.move(tmp_path / lost, tmp_path / "away")
        assert resume(tmp_path, nodes) == (1, [])
        shutil.move(tmp_path / "away", tmp_path / lost)


def test_two_copies_cover_two_nodes_and_a_third_loss_falls_back_with_a_warning(tmp_path):
    protect(tmp_path, "abcd", copies=2)
    shutil.rmtree(tmp_path / "a"), shutil.rmtree(tmp_path / "b")
    assert resume(tmp_path, "cd", is_closed=True) == (1, [])
    assert ckpt.Run(tmp_path / "root").steps() == [1]

    protect(tmp_path, "abcd", step=2, copies=2)
    step, [warning] = resume(tmp_path, "dx")

    assert step == 1 and "Step 2" in warning and "no node has" in warning


@pytest.mark.parametrize("damage", ["a block", "another block in each copy", "the index and a block", "the same block"])
def test_a_damaged_copy_falls_back_block_by_block(tmp_path, damage):
    def is_refused():
        with pytest.raises(ckpt.CorruptCheckpointError, match="fails its checksum"):
            Job(tmp_path, "ab").resume()

    protect(tmp_path, "ab")
    own, other = copy_of(tmp_path, "a", 0), copy_of(tmp_path, "b", 0)
    flip_bit(own, block_of(own, 0))
    if damage != "a block":
        flip_bit(
            other, {"the index and a block": 9, "the same block": block_of(other, 0)}.get(damage, block_of(other, 1))
        )

    if damage == "the same block":
        run_ranks(2, is_refused)
    else:
        assert resume(tmp_path, "ab", is_closed=True) == (1, [])
        assert ckpt.read(folder_of(tmp_path / "root", 1), select="extra.w")["extra"]["w"].equal(noise(6 * MIB, seed=1))


@on_ranks(2, fresh=True)
def test_a_stuck_copy_stalls_no_save_and_the_last_protected_step_stays(tmp_path):
    job, proceed, node = Job(tmp_path, "ab", keep_last=1), threading.Event(), tmp_path / "ab"[dist.get_rank()]
    job.save(1)
    job.until("protected", 1)

    with before("create", lambda name, size: name.endswith(".arriving") and proceed.wait(60)):
        for step in range(2, 6):
            job.save(step)
            dist.barrier()  # The training's group is free.
        job.until("save", 5)
        assert len(data_files(folder_of(node, 1))) == 2 and not folder_of(node, 4).exists()
        dist.barrier()
        proceed.set()
        event = job.until("protected", 5)

    assert str(event).startswith("Protected step 5") and event.nbytes > 24 * MIB
    job.manager.close()
    assert [folder.name for folder in node.glob("step_*")] == ["step_00000005"]


def test_a_new_job_keeps_the_last_protected_step_of_the_one_before(tmp_path):
    def save_unprotected(step):
        job, hang = Job(tmp_path, "ab", keep_last=1), lambda *_: threading.Event().wait()
        assert job.resume() == step - 1
        mock.patch("ckpt.manager.tiers.peers._exchange", hang).start()
        mock.patch("ckpt.manager.tiers.upload._copy_file", hang).start()
        job.save(step)
        job.until("save", step)
        dist.barrier()

    protect(tmp_path, "ab", keep_last=1)
    run_ranks(2, save_unprotected, 2), run_ranks(2, save_unprotected, 3)
    shutil.rmtree(tmp_path / "a")

    assert resume(tmp_path, "xb")[0] == 1


@on_ranks(2, fresh=True)
def test_a_copy_that_arrives_damaged_protects_nothing_and_the_next_one_works(tmp_path):
    def damage(name, size):
        if name.endswith(".arriving") and dist.get_rank() == 1:
            flip_bit(file := copy_of(tmp_path, "b", 1), block_of(file, 2))

    job = Job(tmp_path, "ab", max_failures=1)
    with before("create", damage):
        job.save(1)
        assert "with damage in 'extra.w" in str(job.until("failed peer copy", 1).error)
    assert not list(folder_of(tmp_path / "a", 1).glob("rank1-*"))

    job.save(2)
    job.until("protected", 2)
    job.manager.close()


@on_ranks(2)
def test_an_unchanged_file_is_not_sent_again(tmp_path):
    model = torch.nn.ParameterDict({"frozen": torch.nn.Parameter(noise(MIB), False), "trained": noise(4)})
    tier = LocalTier(tmp_path / str(dist.get_rank()), peer_copies=1)

    with CheckpointManager(model, root=tmp_path / "root", local_dir=tier, reuse_unchanged=True) as manager:
        for step in (1, 2):
            manager.save(step)
            manager.wait()

    copies = (folder_of(tier.path, step).glob(f"rank{1 - dist.get_rank()}-*") for step in (1, 2))
    first, second = (max(files, key=os.path.getsize) for files in copies)
    assert first.stat().st_size > MIB and first.samefile(second)


def test_on_one_node_it_says_that_it_protects_nothing(tmp_path):
    events = []
    with pytest.warns(ckpt.CheckpointWarning, match="runs on one node, so it protects nothing"):
        save_steps(tmp_path / "root", [1], local_dir=LocalTier(tmp_path / "a", 1), on_event=events.append)

    assert [event.kind for event in events] == ["save", "upload"]


def test_uploads_come_every_so_many_steps_with_the_lasting_ones_and_at_wait_close_and_a_preemption(tmp_path):
    events, model, tier = queue.Queue(), stamped(0), LocalTier(tmp_path / "a", upload_every=10)
    settings = {"root": tmp_path / "root", "local_dir": tier, "every": 3, "keep_last": 1, "keep_every": 6}

    def uploads_after(steps, then=lambda: None):
        for _ in range(steps):
            manager.step()
        then()
        ckpt.save({}, tmp_path / "waits for the last local commit")
        manager._session.tier()._uploads.join()
        return sorted(e.step for e in (events.get() for _ in range(events.qsize())) if e.kind == "upload")

    with CheckpointManager(model, on_event=events.put, **settings) as manager:
        assert uploads_after(9) == []
        assert uploads_after(3) == [6, 12]
        assert uploads_after(3, manager.wait) == [15]
        assert uploads_after(6) == [18, 21]
        assert uploads_after(6) == []
    assert ckpt.Run(tmp_path / "root").steps() == [6, 12, 18, 24, 27]

    with pytest.raises(ckpt.Preempted), CheckpointManager(model, **settings) as manager:
        manager.resume()
        signal.raise_signal(signal.SIGTERM)
        manager.step()
    assert resumed(tmp_path / "root")[0] == 28


@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one rank", "all ranks"])
def test_a_rank_that_fails_does_not_wait_long_for_an_upload_that_the_others_never_join(tmp_path, failing):
    def job():
        own = Job(tmp_path, "ab", timeout=3600)
        own.save(1)
        own.until("protected", 1)
        if dist.get_rank() in failing:
            mock.patch("ckpt.manager.tiers.node._TIME_TO_MEET", 20 if 0 in failing else 1).start()
            with pytest.raises(ZeroDivisionError), own.manager:
                raise ZeroDivisionError
        dist.barrier()

    run_ranks(2, job)

    assert ckpt.Run(tmp_path / "root").steps() == ([1] if 0 in failing else [])


@on_ranks(2, fresh=True)
def test_a_tier_says_at_the_first_save_what_it_needs_and_what_it_lacks(tmp_path):
    def save_twice(name, free, kind, keep_last):
        usage, job = shutil.disk_usage("/")._replace(free=free), Job(tmp_path / name, "ab", keep_last=keep_last)
        with (
            mock.patch("shutil.disk_usage", lambda _: usage),
            mock.patch("ckpt.storage.local.mounts.file_system_type", lambda _: kind),
            job.manager,
        ):
            job.save(1), job.save(2)

    with mock.patch.object(logging.getLogger("ckpt"), "log") as log:
        save_twice("roomy", 10**10, "tmpfs", keep_last=2)
    if dist.get_rank() == 0:
        [(_, _, message)] = [call.args for call in log.call_args_list]
        assert "needs up to 151.0 MB of memory" in message and "12.6 MB are other nodes' copies" in message
    with pytest.warns(ckpt.CheckpointWarning, match=r"needs up to 125.8 MB, and has 100.0 MB.* Make room"):
        save_twice("tight", 10**8, "ext4", keep_last=1)
    with pytest.raises(ckpt.CheckpointError, match=r"needs up to 125.8 MB, and has 10.0 MB"):
        save_twice("full", 10**7, "ext4", keep_last=1)
    assert not list(tmp_path.glob("full/*/step_*"))


@pytest.mark.parametrize("settings", [{"peer_copies": -1}, {"peer_copies": True}, {"upload_every": 0}], ids=str)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ckpt.CheckpointError, match=next(iter(settings))):
        LocalTier("/dev/shm/run", **settings)


@on_ranks(2)
def test_ranks_with_different_settings_are_refused(tmp_path):
    with pytest.raises(ckpt.CheckpointError, match=r"Rank 0 has peer_copies=0.* and rank 1 peer_copies=1"):
        Job(tmp_path, "ab", copies=dist.get_rank()).resume()


def test_a_damaged_copy_that_no_load_reads_does_not_stop_the_upload(tmp_path):
    protect(tmp_path, "abc")
    for rank, node in enumerate("bca"):
        flip_bit(file := copy_of(tmp_path, node, rank), block_of(file, 0))

    assert resume(tmp_path, "abc", is_closed=True) == (1, [])
    assert ckpt.read(folder_of(tmp_path / "root", 1), select="extra.w")["extra"]["w"].equal(noise(6 * MIB, seed=1))


def test_a_second_save_of_the_last_protected_step_does_not_cost_it(tmp_path):
    def save_twice():
        (job := Job(tmp_path, "ab", keep_last=1)).save(1)
        job.until("protected", 1)
        mock.patch("ckpt.manager.tiers.peers._exchange", lambda *_: threading.Event().wait()).start()
        job.save(1)
        job.until("save", 1)
        dist.barrier()

    run_ranks(2, save_twice)
    shutil.rmtree(tmp_path / "b")

    assert resume(tmp_path, "ax")[0] == 1


def test_the_next_job_uploads_the_kept_steps_that_a_kill_left_on_the_disks(tmp_path):
    def train(nodes, steps, is_closed):
        job = Job(tmp_path, nodes, keep_last=1, keep_best=1, best_metric="loss", keep_every=3)
        job.manager.resume()
        for step in steps:
            job.manager.save(step, metrics={"loss": abs(step - 2)})
            job.until("protected", step)
        if is_closed:
            job.manager.close()

    run_ranks(2, train, "ab", [1, 2, 3, 4], False)
    run_ranks(2, train, "xb", [5], True)

    assert ckpt.Run(tmp_path / "root").steps() == [2, 3, 5]


@pytest.mark.parametrize("command", ["rollback", "pin"])
def test_a_nodes_folder_is_not_taken_for_the_run(tmp_path, command, capsys):
    save_steps(tmp_path / "root", [1, 2], local_dir=tmp_path / "a")

    assert main([command, str(tmp_path / "a"), "1"]) != 0
    assert "local_dir" in capsys.readouterr().err
