"""A save whose marker has lapsed, against those who sweep; and the clean-up after a commit."""

import contextlib
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

import ckpt
from ckpt.core.manifest import Manifest, StoredFile
from ckpt.manager.journal import Journal
from ckpt.storage import open_storage
from ckpt.strategies import attempt, folder
from ckpt.strategies.attempt import Attempt
from ckpt.tools.runs import collect_garbage
from tests.support.disk import age, before, data_files, disk_full, markers, names, watching
from tests.support.ranks import on_ranks
from tests.support.runs import resumed, save_steps, stamped
from tests.support.states import assert_same, noise

OLD, NEW = {"w": noise(3)}, {"w": noise(3, seed=1)}
ID = "a" * 12
DATA = f"rank0-{ID}.safetensors"


@contextlib.contextmanager
def own_clock(*modules):
    """Yield a function that moves the wall clock of these modules ahead by so many seconds."""
    skipped = []
    clock = SimpleNamespace(time=lambda: time.time() + sum(skipped), monotonic=time.monotonic, sleep=time.sleep)
    with contextlib.ExitStack() as patches:
        for module in modules:
            patches.enter_context(mock.patch.object(module, "time", clock))
        yield skipped.append


@pytest.fixture
def lapsed(path):
    """The commit of an attempt that has written its file, and whose marker is an hour old. OLD is what it replaces."""
    ckpt.save(OLD, path)
    with own_clock(attempt) as advance:
        slow = Attempt(open_storage(path), ID)
        slow.begin()
        slow.storage.put(DATA, b"1")
        age(path.glob("attempt-*"), minutes=60), advance(3600)
        files = (StoredFile(DATA, "tensors", 0, 1, 1, 0, "0" * 16),)
        yield lambda: slow.commit(Manifest(backend="safetensors", attempt=ID, files=files), {})
        slow.abandon(writers_stopped=False)


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
@pytest.mark.parametrize("slow", ["put", "create"])
@pytest.mark.parametrize("store", ["path", "s3_url"])
def test_a_save_is_committed_though_a_marker_or_a_file_took_an_hour(request, store, slow, backend):
    def stall(_, name, *__):
        if name.startswith("attempt-" if slow == "put" else "rank") and not name.endswith("witness") and stalls:
            advance(stalls.pop())

    url = request.getfixturevalue(store)
    with own_clock(attempt) as advance, watching(url, slow, stall):
        stalls = [3600]
        ckpt.save(NEW, f"{url}/one", backend=backend)
        assert not stalls
        stalls = [3600]
        save_steps(f"{url}/run", [1], backend=backend)

    assert_same(ckpt.read(f"{url}/one"), NEW)
    assert not stalls and resumed(f"{url}/run") == (1, 1)


@on_ranks(2)
def test_so_is_a_save_to_the_disks_of_two_nodes(path):
    local, extra = path / f"node{dist.get_rank()}", {"own": ckpt.PerRank(dist.get_rank())}
    manager = ckpt.CheckpointManager(stamped(1), root=path / "root", local_dir=local, extra=extra)
    with own_clock(attempt) as advance, before("create", lambda *_: advance(3600)), manager:
        manager.save(1)
    assert manager.steps() == [1]


@pytest.mark.parametrize("moment", range(16))
def test_wherever_a_sweeper_stands_the_save_is_whole_or_not_committed(path, lapsed, moment):
    calls, outcomes, sweeper = [], [], threading.current_thread()

    def commit():
        try:
            lapsed()
            outcomes.append("committed")
        except ckpt.CheckpointError as error:
            outcomes.append("refused" if "a clean-up may have taken its files" in str(error) else error)

    def pause(*_):
        if threading.current_thread() is sweeper:
            calls.append(None)
            if len(calls) == moment + 1:
                (save := threading.Thread(target=commit)).start(), save.join()

    with contextlib.ExitStack() as hooks:
        for method in ("skim", "files", "get", "delete", "prune"):
            hooks.enter_context(before(method, pause))
        folder.leftovers(open_storage(path)).delete()
    if not outcomes:
        commit()

    assert len(calls) < 16
    assert outcomes == ["committed" if moment <= 6 else "refused"]  # Its call number 6 deletes the witness.
    if outcomes == ["committed"]:
        assert names(path) == {"manifest.json", DATA}
    else:
        assert_same(ckpt.read(path), OLD)


def test_a_lapsed_save_that_has_lost_a_file_is_not_committed(path, lapsed):
    (path / DATA).unlink()
    with pytest.raises(ckpt.CheckpointError, match="may have taken its files"):
        lapsed()
    assert_same(ckpt.read(path), OLD)


def test_a_store_that_is_always_too_slow_for_a_marker_is_named(path):
    refusal = pytest.raises(ckpt.CheckpointError, match="took more than 300 seconds")
    with own_clock(attempt) as advance, before("put", lambda *_: advance(400)), refusal:
        ckpt.save(NEW, path)
    assert names(path) == set()


@pytest.mark.parametrize("backend", ["zarr", "torch_dist"])
def test_a_lapsed_claim_that_another_save_has_taken_over_leaves_that_checkpoint_alone(path, backend):
    slow = Attempt(open_storage(path), ID, claim=True)
    with mock.patch.object(attempt, "start_thread"):
        slow.begin(["zarr.json", "w", ".metadata", "distcp"])
    age(markers(path), minutes=2)
    ckpt.save(NEW, path, backend=backend)

    with pytest.raises(ckpt.CheckpointError):
        slow.commit(Manifest(backend=backend, attempt=ID), {})
    slow.abandon(writers_stopped=True)

    assert_same(ckpt.read(path), NEW)


def test_the_witness_of_a_long_save_is_not_swept_and_one_without_a_marker_is(path):
    running = Attempt(storage := open_storage(path), ID)
    running.begin()
    storage.put_empty(folder.witness_name("b" * 12))
    age(path.glob("*.witness"), minutes=60)

    folder.leftovers(storage).delete()
    assert names(path) == {folder.marker_name(ID), folder.witness_name(ID)}
    running.commit(Manifest(backend="safetensors", attempt=ID), {})
    assert names(path) == {"manifest.json"}


@pytest.mark.parametrize("skew", [-86400, 570, 86400])
def test_expiry_goes_by_the_clock_of_the_store(path, skew):
    storage = open_storage(path)
    for writer, minutes in (("a", 1), ("b", 11)):
        storage.put(marker := folder.marker_name(writer * 12), b"{}")
        storage.put(f"rank0-{writer * 12}.safetensors", b"1")
        age([path / marker], minutes)

    with own_clock(folder) as advance:
        advance(skew)
        collect_garbage(storage, delete=True)

    assert names(path) == {folder.marker_name(ID), DATA}


def test_a_hold_expires_by_the_clock_of_the_store(path):
    journal = Journal(open_storage(path))
    journal.storage.put("hold-1-a", b""), journal.storage.put("hold-2-a", b"")
    age([path / "history" / "hold-2-a"], minutes=11)
    journal.read()
    assert journal.held(time.time() + 3600) == {1}


def test_a_store_that_is_too_full_to_tell_its_time_is_swept(path, lapsed):
    with before("put_empty", disk_full), before("put", disk_full):
        folder.leftovers(open_storage(path)).delete()
    assert len(names(path)) == 2 and DATA not in names(path)


@on_ranks(2)
def test_a_clean_up_that_is_stuck_holds_up_neither_its_save_nor_the_next(path):
    ckpt.save(OLD, path)
    proceed = threading.Event()

    with before("delete", lambda _: proceed.wait(60)):
        for state in (OLD, NEW):
            ckpt.save(state, path, timeout=4)
        assert_same(ckpt.read(path), NEW)
        proceed.set()
        for thread in threading.enumerate():
            if thread.name == "ckpt-clean-up":
                thread.join()

    assert_same(ckpt.read(path), NEW)
    ckpt.save(NEW, path)
    assert len(data_files(path)) == 1 and not markers(path)


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), ckpt.CheckpointError("refused")], ids=str)
def test_a_clean_up_that_fails_only_warns(path, error, caplog):
    ckpt.save(OLD, path)
    with before("delete", mock.Mock(side_effect=error)):
        ckpt.save(NEW, path)
    assert "is committed, but" in caplog.text
    assert_same(ckpt.read(path), NEW)


def test_the_exit_waits_for_a_slow_clean_up(tmp_path):
    script = f"""
import atexit, threading
from ckpt.storage import open_storage
from ckpt.strategies import cleanup
cleanup._PATIENCE, exiting, storage = 0, threading.Event(), open_storage({str(tmp_path)!r})
cleanup.run(storage, lambda: (exiting.wait(), storage.put("done", b"")), 60, may_linger=True)
atexit.register(exiting.set)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert names(tmp_path) == {"done"}
