"""Noticing SIGTERM and SIGUSR1, and keeping data loader workers alive through them."""

from __future__ import annotations

import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from ckpt.core.compat.loaders import is_loader_worker

SIGNALS = frozenset({signal.SIGTERM, signal.SIGUSR1})

log = logging.getLogger("ckpt")


class SignalWatch:
    def __init__(self, loader: Any) -> None:
        self.received = False
        self._loader = loader
        self._previous: dict[int, Any] = {}
        self._refused = False
        # Workers usually start before the first step. This only acts in children, and only while this object lives.
        multiprocessing.util.register_after_fork(self, SignalWatch._in_child)

    def install(self) -> None:
        if self._previous or self._refused:
            return
        if threading.current_thread() is not threading.main_thread():
            self._refused = True
            log.warning("The manager is not on the main thread, so it cannot catch SIGTERM and save before exiting.")
            return
        self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}

    def shield_loader(self) -> None:
        loader = self._loader
        if getattr(loader, "num_workers", 0) > 0 and not isinstance(loader.worker_init_fn, _ShieldedInit):
            loader.worker_init_fn = _ShieldedInit(loader.worker_init_fn)

    def uninstall(self) -> None:
        self.received = False
        if isinstance(init := getattr(self._loader, "worker_init_fn", None), _ShieldedInit):
            self._loader.worker_init_fn = init.inner
            init.lift()
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)
            self._previous = {}

    def _note(self, number: int, frame: object) -> None:
        self.received = True

    def _in_child(self) -> None:
        self._restore_handlers()
        if is_loader_worker(multiprocessing.current_process()):
            shield_worker()


def shield_worker() -> None:
    """Ignore the signals, unless the parent sends them.

    Slurm and torchrun signal every process of a job, and a dead worker fails the step that was to be saved. Simply
    ignoring SIGTERM will not do, since that is also how the parent ends its workers.
    """
    if not hasattr(signal, "sigwaitinfo") or signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) >= SIGNALS:
        return
    parent = multiprocessing.parent_process()

    def watch() -> None:
        while (
            (info := signal.sigwaitinfo(SIGNALS)).si_signo != signal.SIGTERM or not parent or info.si_pid != parent.pid
        ):
            pass
        os._exit(0)

    threading.Thread(target=watch, name="ckpt-signals", daemon=True).start()


class _ShieldedInit:
    """A `worker_init_fn` for workers that are spawned, and so run no fork hook.

    Such a worker may already have threads that do not block the signals. A handler takes what reaches those, and
    since it cannot see the sender, it lets the worker end only once the parent has lifted the shield.
    """

    def __init__(self, inner: Callable[[int], object] | None) -> None:
        self.inner = inner
        self._lifted = multiprocessing.RawValue("b", 0)
        multiprocessing.util.Finalize(None, setattr, (self._lifted, "value", 1), exitpriority=0)

    def lift(self) -> None:
        self._lifted.value = 1

    def __call__(self, worker_id: int) -> None:
        for number in SIGNALS:
            signal.signal(number, lambda number, frame: os._exit(0) if self._lifted.value else None)
        shield_worker()
        if self.inner is not None:
            self.inner(worker_id)
