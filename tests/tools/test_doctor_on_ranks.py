"""`ckpt-inspect doctor` on several ranks: one report, one exit status, and nothing left when a rank fails."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch.distributed as dist

from ckpt.storage.local.storage import LocalStorage
from ckpt.tools.doctor import command, storage_checks, supervisor
from ckpt.tools.main import main
from tests.support import accelerator
from tests.support.ranks import Died, run_ranks
from tests.support.torchrun import REPOSITORY


def doctor(path, *options):
    storage_checks.PATIENCE = 1.0
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main(["doctor", str(path), "--size", "256KiB", "--json", *options])
    return code, json.loads(out.getvalue() or "null"), err.getvalue()


def failures(report):
    return {name: check["detail"] for name, check in report["checks"].items() if check["status"] == "failed"}


def in_saves_of(rank, fault):
    """Have `fault` run whenever that rank begins a file of a checkpoint."""

    def create(self, name, size, original=LocalStorage.create):
        if name.endswith(".safetensors") and dist.get_rank() == rank:
            fault()
        return original(self, name, size)

    LocalStorage.create = create


def test_under_torchrun(tmp_path):
    words = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words += ["--nproc-per-node=2", "-m", "ckpt.tools", "doctor", tmp_path / "a" / "b", "--size", "1MiB", "--json"]
    done = subprocess.run(words, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["ranks"] == 2 and report["checks"]["network"]["status"] == "ok"
    assert report["speeds"]["save"]["bytes"] == 2 << 20
    assert not os.listdir(tmp_path)


def test_each_rank_uses_its_own_device_and_no_other(tmp_path):
    def body():
        return doctor(tmp_path), accelerator.contexts()

    ((code, report, _), first), (second_outcome, second) = accelerator.run_on_devices(2, body, set_device=False)
    assert code == 0 and report["device"] == accelerator.TYPE, failures(report)
    assert (second_outcome, first, second) == ((0, None, ""), {0}, {1})


def test_more_ranks_than_devices_is_a_wrong_call(tmp_path):
    first, *others = accelerator.run_on_devices(3, doctor, tmp_path, devices=2, set_device=False)
    assert first[0] == 2 and "--nproc-per-node=2" in first[2]
    assert others == [(2, None, "")] * 2


def test_storage_that_is_not_shared_is_named_and_left_as_it_was(tmp_path):
    (tmp_path / "1").mkdir()
    (code, report, _), second = run_ranks(2, lambda: doctor(tmp_path / str(dist.get_rank())))
    assert code == 1 and second == (1, None, "")
    assert "rank 1" in failures(report)["shared storage"]
    assert list(tmp_path.rglob("*")) == [tmp_path / "1"]


def test_a_failure_of_one_rank_is_that_of_all(tmp_path):
    def body():
        in_saves_of(2, lambda: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: SIM115
        return doctor(tmp_path / "new")

    (code, report, _), *others = run_ranks(3, body)
    assert code == 1 and others == [(1, None, "")] * 2
    assert "rank 2" in failures(report)["save"] and "No space" in failures(report)["save"]
    assert not os.listdir(tmp_path)


def test_a_signal_to_one_rank_stops_all(tmp_path):
    def body():
        in_saves_of(1, lambda: os.kill(os.getpid(), signal.SIGTERM))
        return doctor(tmp_path / "new")

    assert run_ranks(2, body) == [(143, None, "")] * 2
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivor_of_a_killed_rank_cleans_up(tmp_path, victim):
    def body():
        in_saves_of(victim, lambda: os.kill(os.getpid(), signal.SIGKILL))
        return doctor(tmp_path / "new", "--timeout", "2")

    code, report, complaint = run_ranks(2, body, may_die=[victim])[1 - victim]
    assert code == 1 and f"rank {victim}" in (failures(report)["save"] if victim else complaint)
    assert not os.listdir(tmp_path)


def test_a_network_that_never_answers_is_a_failed_check(tmp_path):
    def body():
        dist.all_reduce = lambda tensor: threading.Event().wait()
        return doctor(tmp_path / "new", "--timeout", "2")

    (code, report, _), second = run_ranks(2, body)
    assert code == 1 and second == (1, None, "")
    assert "NCCL_SOCKET_IFNAME" in report["checks"]["network"]["advice"] and list(failures(report)) == ["network"]
    assert not os.listdir(tmp_path)


def test_a_write_that_never_returns_is_given_up(tmp_path):
    def body():
        dist.destroy_process_group()
        del os.environ["RANK"]
        command.Supervisor = lambda patience: supervisor.Supervisor(2.0)
        LocalStorage.create = lambda *args: threading.Event().wait()
        doctor(tmp_path / "new")

    assert run_ranks(1, body, may_die=[0]) == [Died(1)]
    assert not os.listdir(tmp_path)


def test_a_signal_ends_ranks_that_are_stuck(tmp_path):
    def body():
        supervisor._SECONDS_TO_STOP = 0.3
        in_saves_of(dist.get_rank(), lambda: (os.kill(os.getpid(), signal.SIGTERM), threading.Event().wait()))
        doctor(tmp_path / "new")

    assert run_ranks(2, body, may_die=[0, 1]) == [Died(143)] * 2
    assert not os.listdir(tmp_path)
