"""The marker, and two attempts in one folder."""

import secrets
import threading

import pytest

import ckpt
from ckpt.core.manifest import Manifest
from ckpt.storage import open_storage
from ckpt.storage.local.storage import LocalStorage
from ckpt.strategies import folder
from ckpt.strategies.attempt import Attempt
from tests.support.disk import age, before, data_files, markers, names
from tests.support.states import assert_same, noise


def test_a_running_attempt_keeps_its_marker_fresh(path, monkeypatch):
    monkeypatch.setattr(folder, "MARKER_LIFETIME", 1.0)
    attempt, puts = Attempt(open_storage(path), secrets.token_hex(6)), threading.Semaphore(0)
    attempt.begin()
    [marker] = markers(path)
    age([marker], minutes=60)
    aged = marker.stat().st_mtime

    with before("put", lambda *_: puts.release()):
        assert puts.acquire(timeout=30) and puts.acquire(timeout=30)
    attempt.abandon(writers_stopped=False)

    assert marker.stat().st_mtime > aged


def test_an_attempt_whose_marker_was_cleaned_up_does_not_commit(path):
    attempt = Attempt(open_storage(path), secrets.token_hex(6))
    attempt.begin()
    markers(path)[0].unlink()

    with pytest.raises(ckpt.CheckpointError, match="marker"):
        attempt.commit(Manifest(backend="safetensors", attempt=attempt.id), {})
    attempt.abandon(writers_stopped=True)

    assert names(path) == set()


def test_a_commit_spares_the_files_of_an_attempt_that_is_still_running(path):
    storage = open_storage(path)
    running = Attempt(storage, secrets.token_hex(6))
    running.begin()
    storage.put(f"rank0-{running.id}.safetensors", b"half written")

    ckpt.save({"w": noise(3)}, path)
    assert len(data_files(path)) == 2

    running.abandon(writers_stopped=True)
    assert len(names(path)) == 2
    assert_same(ckpt.read(path), {"w": noise(3)})


def test_a_commit_that_replaces_one_it_never_saw_leaves_none_of_its_files(tmp_path):
    storage = LocalStorage(tmp_path)
    first, second = Attempt(storage, "a" * 12), Attempt(storage, "b" * 12)
    for attempt in (first, second):
        attempt.begin()
        storage.put(f"rank0-{attempt.id}.safetensors", b"data")
    overtaking = [first]

    def overtake(name, data):
        if name == "manifest.json" and overtaking:
            overtaking.pop().commit(Manifest(backend="safetensors", attempt=first.id), {})

    with before("put", overtake):
        second.commit(Manifest(backend="safetensors", attempt=second.id), {})

    assert set(storage.files()) == {"manifest.json", f"rank0-{second.id}.safetensors"}
