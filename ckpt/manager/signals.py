"""Noticing SIGTERM and SIGUSR1, and keeping data loader workers alive through them."""

from __future__ import annotations

import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ckpt.core.compat.loaders import is_loader_worker

SIGNALS = frozenset({signal.SIGTERM, signal.SIGUSR1})

log = logging.getLogger("ckpt")


class _Handlers:
    """The process's one handler of the signals, for all the managers that watch."""

    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[SignalWatch] = weakref.WeakSet()
        self._previous: dict[int, Any] = {}
        self._stop: weakref.ref[BaseException] | None = None

    def install(self) -> None:
        self._stop = None
        for number in SIGNALS:
            if (previous := signal.signal(number, self._note)) != self._note:
                self._previous[number] = previous

    def restore(self, stop: BaseException | None = None) -> None:
        """Put the earlier handlers back.

        With `stop`, a default handler comes back only once that exception has been caught and dropped. A further signal
        would otherwise kill the process on its way out, and change its exit status.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        if stop is not None:
            self._stop = weakref.ref(stop, self._after_stop)
        for number, previous in list(self._previous.items()):
            if self._stop is None or previous not in (None, signal.SIG_DFL):
                del self._previous[number]
                if signal.getsignal(number) == self._note:
                    signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def forget(self) -> None:
        self.watchers, self._stop = weakref.WeakSet(), None
        self.restore()

    def _after_stop(self, _: object) -> None:
        self._stop = None
        caller = sys._getframe().f_back
        if caller is None or caller.f_code.co_name == "_bootstrap":  # Nobody has caught it, so the process is ending.
            self._previous = dict.fromkeys(self._previous, signal.SIG_IGN)
        self.restore()

    def _note(self, number: int, frame: object) -> None:
        for watcher in list(self.watchers):
            watcher.received = True
        if not self.watchers and self._stop is None:  # The managers were dropped without being closed.
            self.restore()
            if signal.getsignal(number) != self._note:
                signal.raise_signal(number)


_handlers = _Handlers()


class SignalWatch:
    """One manager's watch for the signals. `received` says whether one has come since it was installed."""

    def __init__(self, loader: Any) -> None:
        self.received = False
        self._loader = loader
        self._refused = False
        # Workers usually start before the first step. This only acts in children, and only while this object lives.
        multiprocessing.util.register_after_fork(self, SignalWatch._in_child)

    def install(self) -> None:
        if self in _handlers.watchers or self._refused:
            return
        if threading.current_thread() is not threading.main_thread():
            self._refused = True
            log.warning("The manager is not on the main thread, so it cannot catch SIGTERM and save before exiting.")
            return
        _handlers.watchers.add(self)
        _handlers.install()

    def shield_loader(self) -> None:
        loader = self._loader
        if getattr(loader, "num_workers", 0) > 0 and not isinstance(loader.worker_init_fn, _ShieldedInit):
            loader.worker_init_fn = _ShieldedInit(loader.worker_init_fn)

    def uninstall(self, stop: BaseException | None) -> None:
        self.received = False
        if isinstance(init := getattr(self._loader, "worker_init_fn", None), _ShieldedInit):
            self._loader.worker_init_fn = init.inner
            init.lift()
        if self in _handlers.watchers:
            _handlers.watchers.remove(self)
            if not _handlers.watchers:
                _handlers.restore(stop)

    def _in_child(self) -> None:
        _handlers.forget()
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
