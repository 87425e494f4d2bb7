"""Jobs on one run, each a process that takes orders and can be frozen at any of its storage calls."""

import multiprocessing
import os
import queue
import signal
import threading
import time
import traceback
import warnings

import torch.distributed as dist
from torch import nn

import ckpt
from ckpt.storage.local.storage import LocalStorage
from ckpt.storage.s3 import S3Storage
from tests.support.runs import stamp_of, stamped

_CALLS = ("folders", "files", "skim", "get", "read_into", "put", "put_empty", "publish", "create", "delete", "prune")


class JobProcess:
    """`order` returns "frozen", "superseded", or the step and the stamp that the job is at."""

    def __init__(self, root, **settings):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, root, settings))
        self._process.start()
        theirs.close()

    def order(self, verb, argument=None, freeze_at=None):
        self._pipe.send((verb, argument, freeze_at))
        return self._answer()

    def wake(self):
        os.kill(self._process.pid, signal.SIGCONT)
        return self._answer()

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _answer(self):
        assert self._pipe.poll(120), "the job hangs"
        failure, answer = self._pipe.recv()
        assert failure is None, failure
        if answer == "frozen":
            os.waitpid(self._process.pid, os.WUNTRACED)
        return answer


def train_as_a_pair(root, disks, stamps, has_to_upload):
    """On each of two ranks. It returns the state that it resumed, as soon as its last step is protected."""
    warnings.simplefilter("ignore")
    model, events, tier = stamped(0), queue.Queue(), ckpt.LocalTier(disks[dist.get_rank()], 1, upload_every=1000)
    manager = ckpt.CheckpointManager(model, root=root, local_dir=tier, every=1, keep_last=2, on_event=events.put)
    origin = manager.resume(), stamp_of(model)
    for stamp in stamps:
        nn.init.constant_(model.weight, stamp)
        manager.step()
    awaited = {("protected", origin[0] + len(stamps)), *[("upload", origin[0])] * has_to_upload}
    while awaited:
        awaited.discard(((event := events.get(timeout=60)).kind, event.step))
    return origin


def _serve(pipe, root, settings):
    warnings.simplefilter("ignore")
    model, step, countdown, lock, clock = stamped(0), 0, None, threading.Lock(), time.time

    def freezing(method):
        def call(*args, **kwargs):
            nonlocal countdown
            with lock:
                if countdown is not None and (countdown := countdown - 1) < 0:
                    countdown = None
                    pipe.send((None, "frozen"))
                    signal.raise_signal(signal.SIGSTOP)
            return method(*args, **kwargs)

        return call

    for kind in (LocalStorage, S3Storage):
        for name in _CALLS:
            setattr(kind, name, freezing(getattr(kind, name)))
    manager = ckpt.CheckpointManager(model, root=root, handle_signals=False, **settings)
    while True:
        verb, argument, countdown = pipe.recv()
        try:
            if verb == "resume":
                step = manager.resume()
            elif verb == "train":
                nn.init.constant_(model.weight, argument)
                manager.step()
                step += 1
            elif verb == "save":
                manager.save(step)
            elif verb == "rollback":
                step = manager.rollback(argument)
            elif verb == "skew":
                time.time = lambda offset=argument: clock() + offset
            manager.wait()
            outcome = None, (step, stamp_of(model))
        except ckpt.Superseded:
            outcome = None, "superseded"
        except BaseException:
            outcome = traceback.format_exc(), None
        with lock:
            countdown = None
            pipe.send(outcome)
