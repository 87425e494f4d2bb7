"""A local tier on each node's own disk, in front of a bucket."""

import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt import CheckpointManager
from ckpt.manager.steps import RunFolder
from ckpt.storage import open_storage
from ckpt.strategies.folder import read_manifest
from ckpt.tools.main import main
from tests.support import two_node_job
from tests.support.disk import age, before, data_files, disk_full, extents, flip_bit, full, watching
from tests.support.ranks import Died, run_ranks
from tests.support.runs import folder_of, resumed, save_steps, stamp_of, stamped, train_to
from tests.support.states import assert_same, noise, own_slice
from tests.support.torchrun import REPOSITORY
from tests.support.training import Job, fsdp


def in_bucket(url):
    return CheckpointManager(stamped(0), root=url).steps()


def manage(job, root, disks, replicated):
    return CheckpointManager(
        *job.parts, root=root, local_dir=disks[dist.get_rank()], extra={"big": replicated}, every=2
    )


def train(root, disks, steps):
    job = Job(parallelize=fsdp)
    with manage(job, root, disks, noise(300_000, seed=1)) as manager:
        for step in range(manager.resume(), steps):
            job.train(step)
            manager.step()
            manager.wait()  # Or a slow upload would pass over a step.
    return job.contents()


def resume(root, disks):
    """The step, the state, and the names and sizes of the tensor data that this rank fetched from the bucket."""
    job, replicated, fetched = Job(seed=5, parallelize=fsdp), torch.zeros(300_000), []

    def count(store, name, offset, buffers):
        (file,) = (file for file in read_manifest(store).files if file.name == name)
        # A rank that has moved to another node fetches its values, and the index that covers them.
        if offset < file.size - file.tail - file.value_bytes and offset + sum(map(len, buffers)) > file.head:
            fetched.append((name, sum(map(len, buffers))))

    with watching(root, "read_into", count), manage(job, root, disks, replicated) as manager:
        step = manager.resume()
    assert torch.equal(replicated, noise(300_000, seed=1))
    return step, job.contents(), fetched


@pytest.fixture
def run(s3_url, tmp_path):
    """Steps 2 and 4, saved by two nodes of two ranks."""
    a, b = tmp_path / "a", tmp_path / "b"
    return s3_url, a, b, run_ranks(4, train, s3_url, [a, a, b, b], 4)[0]


def fetched_by(results, step, contents):
    for resumed_step, state, _ in results:
        assert resumed_step == step
        assert_same(state, contents)
    return [item for _, _, fetched in results for item in fetched]


def forget_in_bucket(url, step):
    """As if it had never been uploaded."""
    RunFolder(open_storage(url)).update(lambda history: history.changed(tip=step - 1))
    folder = open_storage(url).child(f"step_{step:08d}")
    folder.delete(folder.walk())


def test_the_same_nodes_fetch_no_tensor_data_in_any_order_or_rank_count(run):
    url, a, b, contents = run
    assert [file.name[:5] for file in data_files(b / "step_00000004")] == ["rank2", "rank3"]

    for disks in ([a, a, b, b], [b, b, a, a], [b, a, a]):
        assert fetched_by(run_ranks(len(disks), resume, url, disks), 4, contents) == []
    assert torch.equal(ckpt.read(f"{url}/step_00000004", select="extra")["extra"]["big"], noise(300_000, seed=1))


def test_a_replaced_node_and_a_damaged_block_fetch_only_what_is_lacking(run):
    url, a, b, contents = run
    lost = {file.name: file.stat().st_size for file in data_files(b / "step_00000004")}
    shutil.rmtree(b)
    damaged = data_files(a / "step_00000004")[0]
    block = next(extent for name, extent in extents(damaged).items() if name.startswith("model.0.weight"))
    flip_bit(damaged, block.start)

    fetched = fetched_by(run_ranks(4, resume, url, [a, a, b, b]), 4, contents)

    assert [size for name, size in fetched if name == damaged.name] == [len(block)]
    assert {name for name, _ in fetched} == {damaged.name, *lost}
    assert sum(size for _, size in fetched) < 1.05 * sum(lost.values())


def test_a_step_that_was_never_uploaded_resumes_from_the_disks_and_is_uploaded_then(run):
    url, a, b, contents = run
    forget_in_bucket(url, 4)
    (b / "step_00000004" / "manifest.json").unlink()  # As if that node had died just before its commit.

    assert fetched_by(run_ranks(4, resume, url, [b, b, a, a]), 4, contents) == []

    assert in_bucket(url) == [2, 4]
    shutil.rmtree(a), shutil.rmtree(b)
    assert fetched_by(run_ranks(2, resume, url, [a, b]), 4, contents)


@pytest.mark.parametrize("is_sharded", [True, False], ids=["with the tensors", "in a file of their own"])
def test_ranks_that_change_nodes_get_their_values_from_a_step_that_was_never_uploaded(tmp_path, is_sharded):
    class Tokenizer:
        def save_pretrained(self, folder):
            Path(folder, "tokenizer.json").write_text("{}")

    def job():
        rank, root = dist.get_rank(), tmp_path / "root"

        def manager(node, extra):
            return CheckpointManager(stamped(1), None, None, Tokenizer(), root=root, local_dir=node, extra=extra)

        def state(stamp):
            shards = [own_slice("extra.w", noise(4, seed=stamp))] if is_sharded else []
            return {"own": ckpt.PerRank(stamp * (rank + 1)), "w": shards}

        with manager(tmp_path / str(rank), state(1)) as first:
            first.save(1)
        if rank == 0:
            forget_in_bucket(root, 1)
        dist.barrier()
        with manager(tmp_path / str(1 - rank), extra := state(0)) as second:
            assert second.resume() == 1
        assert extra["own"].value == rank + 1
        assert_same([shard.data for shard in extra["w"]], [shard.data for shard in state(1)["w"]])

    run_ranks(2, job)

    uploaded = tmp_path / "root" / "step_00000001"
    assert (uploaded / "huggingface" / "tokenizer.json").read_text() == "{}"
    assert len(data_files(uploaded)) == 1 + is_sharded


def test_a_step_that_is_complete_in_neither_tier_is_never_chosen(run):
    url, a, b, contents = run
    forget_in_bucket(url, 4)
    shutil.rmtree(b)

    def job():
        with pytest.warns(ckpt.CheckpointWarning, match=r"Step 4 .* never uploaded, and no node has 'rank2"):
            assert resume(url, [a, a, b, b])[0] == 2
        return train(url, [a, a, b, b], 4)

    assert_same(run_ranks(4, job)[0], contents)


def test_a_stuck_bucket_stalls_no_save_and_gets_the_newest_and_the_lasting_steps(s3_url, tmp_path):
    def job():
        proceed, uploads, local = threading.Event(), [], tmp_path / str(dist.get_rank())
        model = stamped(0)

        def note(event):
            if event.kind == "upload":
                uploads.append(event.step)

        manager = CheckpointManager(
            model, root=s3_url, local_dir=local, every=1, keep_last=1, keep_every=4, on_event=note
        )
        with watching(s3_url, "create", lambda *_: proceed.wait(60)), manager:
            for step in range(1, 8):
                model.load_state_dict(stamped(step).state_dict())
                manager.step()
            ckpt.save({}, tmp_path / "waits for the last local commit")
            assert uploads == []
            dist.barrier()
            proceed.set()
        return uploads, sorted(folder.name for folder in local.glob("step_*"))

    for uploads, on_disk in run_ranks(2, job):
        assert uploads[1:] == [7, 4]
        assert on_disk == ["step_00000004", "step_00000007"]
    assert in_bucket(s3_url) == [4, 7]
    for step in (4, 7):
        ckpt.load({"model": (model := stamped(0))}, f"{s3_url}/step_{step:08d}", select="model")
        assert stamp_of(model) == step


def test_a_resumed_step_whose_commit_reached_only_one_node_stays_whole_until_it_is_uploaded(tmp_path):
    root = tmp_path / "root"

    def manager_of(model, **settings):
        return CheckpointManager(model, root=root, local_dir=tmp_path / str(dist.get_rank()), keep_last=1, **settings)

    def killed_in_the_commit():
        def die(name, *_, **__):
            if name == "manifest.json" and dist.get_rank() == 1:
                while not (folder_of(tmp_path / "0", 1) / name).exists():
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

        with before("put", die), pytest.raises(ckpt.CheckpointError), manager_of(stamped(1), timeout=2) as manager:
            dist.barrier()
            manager.save(1)

    def go_on_while_the_upload_waits():
        def create(store, *_):
            if store.url.startswith(str(root)):
                has_begun.set(), proceed.wait(60)
            else:
                assert has_begun.wait(60)  # An upload that has not begun by the next commit is passed over.

        has_begun, proceed, events = threading.Event(), threading.Event(), []
        manager = manager_of(model := stamped(0), on_event=events.append)
        with watching(root, "create", create), manager:
            assert (manager.resume(), stamp_of(model)) == (1, 1)
            manager.save(2)
            ckpt.save({}, tmp_path / "waits for the local commit")
            proceed.set()
        return [event.step for event in events if event.kind == "upload"]

    assert run_ranks(2, killed_in_the_commit, may_die=[1])[1] == Died(-9)
    age(folder_of(tmp_path / "1", 1).iterdir(), minutes=24 * 60)
    assert main(["gc", str(tmp_path / "1"), "--delete"]) == 0

    assert run_ranks(2, go_on_while_the_upload_waits) == [[1, 2]] * 2
    assert not folder_of(tmp_path / "1", 1).exists()


def train_and_die(root, node, steps):
    """One job on one node, which ends without `close()`, and so leaves its steps on the disk only."""
    tier = ckpt.LocalTier(root.parent / node, upload_every=1000)
    manager = CheckpointManager(model := stamped(0), root=root, local_dir=tier, every=2)
    for step in range(manager.resume(), steps):
        model.load_state_dict(stamped(step + 1).state_dict())
        manager.step()
    ckpt.save({}, root.parent / "waits for the local commit")


@pytest.mark.parametrize("uploaded", [2, 0])
def test_steps_that_a_job_on_other_nodes_has_abandoned_are_named_and_a_rollback_finds_them(tmp_path, uploaded):
    train_to(root := tmp_path / "root", uploaded, every=2)
    run_ranks(1, train_and_die, root, "a", 6)
    run_ranks(1, train_and_die, root, "b", uploaded + 1)

    with CheckpointManager(model := stamped(0), root=root, local_dir=tmp_path / "a") as manager:
        with pytest.warns(ckpt.CheckpointWarning, match=r"steps .*4, 6.*call rollback\(\)"):
            assert manager.resume() == uploaded
        assert manager.rollback(6) == stamp_of(model) == 6


def test_a_resume_says_that_the_step_which_the_last_job_began_from_is_gone(tmp_path):
    train_to(root := tmp_path / "root", 2, every=2)
    run_ranks(1, train_and_die, root, "a", 4)

    def dies_before_its_upload():
        with before("create", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            train_and_die(root, "a", 5)
            threading.Event().wait()

    run_ranks(1, dies_before_its_upload, may_die=[0])

    with pytest.warns(ckpt.CheckpointWarning, match="went on from step 4, which neither"):
        assert resumed(root, local_dir=tmp_path / "b") == (2, 2)


def save_with_losses(place, losses, failing=None, **settings):
    """On each of two nodes. The save at the position `failing` is committed on the first node only."""

    def refuse(store, name, *_):
        if name == "manifest.json" and store.url.startswith(str(place / "1")) and position == failing:
            disk_full()

    tier, model = ckpt.LocalTier(place / str(dist.get_rank()), upload_every=1000), stamped(0)
    manager = CheckpointManager(model, root=place / "root", local_dir=tier, keep_last=1, max_failures=2, **settings)
    with watching(place, "put", refuse), watching(place, "publish", refuse), manager:
        for position, (step, loss) in enumerate(losses):  # noqa: B007
            manager.save(step, metrics={"loss": loss})
            ckpt.save({}, place / "waits for the local commit")


def test_a_save_that_only_one_node_has_committed_does_not_displace_the_best_step(tmp_path):
    run_ranks(2, save_with_losses, tmp_path, [(1, 2.0), (2, 1.0), (3, 3.0)], 1, keep_best=1, best_metric="loss")

    assert ckpt.Run(tmp_path / "root").steps() == [1, 3]


def test_a_second_save_that_only_one_node_has_committed_does_not_cost_the_first(tmp_path):
    run_ranks(2, save_with_losses, tmp_path, [(2, 1.0), (2, 1.0), (3, 1.0)], 1, keep_every=2)

    assert ckpt.Run(tmp_path / "root").steps() == [2, 3]


def test_a_resumed_step_that_is_to_be_kept_is_uploaded_even_if_the_first_node_lacks_it(tmp_path):
    root = tmp_path / "root"

    def manager_of(node, events):
        tier = ckpt.LocalTier(tmp_path / node[dist.get_rank()], peer_copies=1, upload_every=1000)
        settings = {"keep_last": 1, "keep_every": 2, "max_failures": 2, "on_event": events.put}
        return CheckpointManager(stamped(0), root=root, local_dir=tier, **settings)

    def until_killed():
        manager_of("ab", events := queue.Queue()).save(2)
        while events.get(timeout=60).kind != "protected":
            pass

    def go_on_after_a_failed_upload():
        with manager_of("xb", queue.Queue()) as manager:
            assert manager.resume() == 2
            with full(root):
                manager.save(3)
                manager._session.tier()._uploads.join()

    run_ranks(2, until_killed)
    run_ranks(2, go_on_after_a_failed_upload)

    assert ckpt.Run(root).steps() == [2, 3]


@pytest.mark.parametrize("first", ["the deletion", "the save"])
def test_deleting_an_abandoned_step_from_the_disk_does_not_cost_a_new_save_of_its_number(tmp_path, first):
    settings = {"root": tmp_path / "root", "local_dir": tmp_path / "local", "keep_last": 5}
    save_steps(steps=[1], **settings), save_steps(steps=[2, 3], **settings)
    contested, may_upload, is_deleting = str(folder_of(tmp_path / "local", 3)), threading.Event(), threading.Event()

    def create(store, *_):
        if store.url.startswith(str(settings["root"])):
            may_upload.wait(60)
        elif store.url == contested and first == "the save":
            may_upload.set()  # The disk is tidied after each upload.
            is_deleting.wait(1)

    def delete(store, names):
        if store.url == contested and names == ["manifest.json"] and not is_deleting.is_set():
            is_deleting.set()
            time.sleep(1)  # In which a save that does not wait for the deletion is committed.

    with CheckpointManager(model := stamped(0), **settings) as manager:
        manager.rollback(1)
        with watching(contested, "create", create), watching(contested, "delete", delete):
            manager.save(2)
            if first == "the deletion":
                may_upload.set()
                assert is_deleting.wait(60)
            model.load_state_dict(stamped(33).state_dict())
            manager.save(3)
            manager.wait()

    assert read_manifest(open_storage(contested)).lineage.generation == 3
    assert resumed(settings["root"]) == (3, 33)


def test_preemption_waits_for_the_upload(s3_url, tmp_path):
    with pytest.raises(ckpt.Preempted), CheckpointManager(stamped(1), root=s3_url, local_dir=tmp_path) as manager:
        signal.raise_signal(signal.SIGTERM)
        manager.step()

    assert in_bucket(s3_url) == [1]


def test_damage_on_a_nodes_disk_is_never_committed_to_the_bucket(s3_url, tmp_path):
    flipped = []

    def damage(store, name, data):
        if name.startswith("attempt-") and not flipped:
            flipped.append(name)
            [file] = data_files(tmp_path / "step_00000001")
            flip_bit(file, next(iter(extents(file).values())).start)

    manager = CheckpointManager(stamped(1), root=s3_url, local_dir=tmp_path)
    with watching(s3_url, "put", damage), pytest.raises(ckpt.CorruptCheckpointError, match="fails its checksum"):
        manager.save(1)
        manager.wait()

    assert in_bucket(s3_url) == []
    manager.save(1)
    manager.close()
    assert in_bucket(s3_url) == [1]


def test_a_local_dir_of_another_run_is_refused(tmp_path):
    with CheckpointManager(stamped(1), root=tmp_path / "first", local_dir=tmp_path / "disk") as manager:
        manager.save(1)

    with pytest.raises(ckpt.CheckpointError, match="belongs to the run"):
        CheckpointManager(stamped(0), root=tmp_path / "second", local_dir=tmp_path / "disk").resume()


def test_two_torchrun_agents_with_separate_folders_resume_exactly_without_fetching(s3_url, tmp_path):
    def launch(total):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        reports = [tmp_path / f"report{node}.json" for node in range(2)]
        agents = [
            subprocess.Popen(
                [
                    *command,
                    f"--master-port={port}",
                    f"--node-rank={node}",
                    "-m",
                    "tests.support.two_node_job",
                    s3_url,
                    tmp_path / f"node{node}",
                    str(total),
                    report,
                ],
                cwd=REPOSITORY,
            )
            for node, report in enumerate(reports)
        ]
        try:
            assert [agent.wait(120) for agent in agents] == [0, 0]
        finally:
            for agent in agents:
                agent.terminate()
        return [json.loads(report.read_text()) for report in reports]

    unbroken = run_ranks(2, two_node_job.train, f"{s3_url}/unbroken", tmp_path / "unbroken", 6)

    launch(4)

    assert launch(6) == [{"losses": rank["losses"][4:], "fetched": []} for rank in unbroken]
    assert in_bucket(s3_url) == [6]


def test_a_plain_root_that_is_another_disk_on_each_node_fails_at_once(tmp_path):
    def job():
        node = tmp_path / str(dist.get_rank())
        node.mkdir()
        os.chdir(node)
        with pytest.raises(ckpt.CheckpointError, match="not the same storage on all nodes"):
            CheckpointManager(stamped(0), root="/proc/self/cwd/run").save_checkpoint("/proc/self/cwd/run")
        return list(node.rglob("*.safetensors"))

    assert run_ranks(2, job) == [[], []]


def test_a_failed_upload_of_the_newest_or_a_lasting_step_is_tried_again(s3_url, tmp_path):
    with CheckpointManager(stamped(1), root=s3_url, local_dir=tmp_path, keep_every=10) as manager:
        with watching(s3_url, "create", disk_full), pytest.raises(ckpt.CheckpointError, match="No space"):
            manager.save(10)
            manager.wait()
        manager.save(11)

    assert in_bucket(s3_url) == [10, 11]


def test_a_damaged_copy_in_the_bucket_is_repaired_from_the_disk(s3_url, tmp_path):
    with CheckpointManager(stamped(1), root=s3_url, local_dir=tmp_path) as manager:
        manager.save(1)
    [file] = data_files(tmp_path / "step_00000001")
    open_storage(s3_url).delete([f"step_00000001/{file.name}"])

    with CheckpointManager(stamped(0), root=s3_url, local_dir=tmp_path) as manager:
        assert manager.resume() == 1

    assert CheckpointManager(model := stamped(0), root=s3_url).resume() == stamp_of(model) == 1


def test_an_upload_that_is_slow_but_moving_outlasts_the_timeout(s3_url, tmp_path):
    def job():
        extra = {"big": torch.ones(20 << 20)} if dist.get_rank() else {}
        local = tmp_path / str(dist.get_rank())
        slow = watching(local, "read_into", lambda *_: time.sleep(0.5 * dist.get_rank()))
        with slow, CheckpointManager(stamped(1), root=s3_url, local_dir=local, extra=extra, timeout=5) as manager:
            manager.save(1)

    run_ranks(2, job)
    assert in_bucket(s3_url) == [1]
