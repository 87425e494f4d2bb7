"""Agreement among ranks: every phase of a call ends with the same outcome, or the same error, on all of them.

A round goes through the group's store, because a collective cannot say which rank is missing. Each rank posts a
report, rank 0 decides, and the first verdict written is final: rank 0's, or that of a rank which gave up waiting.
Messages are pickled. They pass only between the ranks of one job, and never reach storage.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVar

import torch.distributed as dist

from ckpt.core import errors
from ckpt.core.errors import CheckpointError, MissingRankError, StorageError, TransferError, name_ranks
from ckpt.core.mailbox import Mailbox, fetch, missing_message, put

T = TypeVar("T")
Common = TypeVar("Common")
Own = TypeVar("Own")

_GRACE = 2.0
_AGREED = b"ok"


@dataclass(frozen=True, slots=True)
class _Failure:
    kind: str
    message: str
    rank: int | None = None

    @classmethod
    def of(cls, error: BaseException, rank: int, size: int, call: str) -> _Failure:
        if not isinstance(error, CheckpointError):
            kind: type = StorageError if isinstance(error, OSError) else CheckpointError
            return cls(kind.__name__, f"The {call} failed on rank {rank}: {type(error).__name__}: {error}", rank)
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        if error.rank is not None or size == 1:
            return cls(kind.__name__, str(error), error.rank or 0)
        return cls(kind.__name__, f"{error} (on rank {rank})", rank)

    def error(self) -> CheckpointError:
        error: CheckpointError = getattr(errors, self.kind)(self.message[:100_000])
        error.rank = self.rank
        return error


def pickle_answers(common: object, each: Sequence[object]) -> dict[str, bytes]:
    """Rank 0's messages, by address. An answer that several ranks share is pickled once."""
    addressed = {rank: own for rank, own in enumerate(each) if rank and own is not None}
    pickled = {name: pickle.dumps(own) for name, own in {id(own): own for own in addressed.values()}.items()}
    answers = {f"to/{rank}": pickled[id(own)] for rank, own in addressed.items()}
    return answers | {"to/all": pickle.dumps((common, len(answers) > 0))}


class Ranks:
    """The ranks that take part in one call.

    Inside `with ranks:`, an exception on any rank is raised as the same CheckpointError on all of them, and the
    block ends without one only if it does so everywhere.
    """

    def __init__(self, mailbox: Mailbox | None, name: str, call: str, timeout: float) -> None:
        self.rank, self.size = (mailbox.rank, mailbox.size) if mailbox else (0, 1)
        self.call = call
        """What the ranks are doing, such as "save to /a/b". They must all say the same."""
        self.timeout = timeout
        self._mailbox, self._name = mailbox, name
        self._round = 0
        self._last_agreed = time.monotonic()
        self._own_keys: list[str] = []
        self._outcome: CheckpointError | None = None

    def scatter(
        self, phase: str, report: T, decide: Callable[[list[T]], tuple[Common, Sequence[Own]]]
    ) -> tuple[Common, Own]:
        """Rank 0 turns all ranks' reports into one answer for all and one for each. Its own is never pickled."""
        if self._mailbox is None:
            common, each = decide([report])
            return common, each[0]
        result: tuple[Common, Own] = self._run_round(self._mailbox, phase, report, decide, self.timeout)
        return result

    def decide(self, phase: str, report: T, decide: Callable[[list[T]], Common]) -> Common:
        """Rank 0 turns all ranks' reports into one answer for all."""
        return self.scatter(phase, report, lambda reports: (decide(reports), [None] * self.size))[0]

    def broadcast(self, phase: str, compute: Callable[[], Common]) -> Common:
        """Rank 0 alone computes the answer, once all ranks are here."""
        return self.decide(phase, None, lambda _: compute())

    def barrier(self, phase: str) -> None:
        self.broadcast(phase, lambda: None)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Share a failure in this block with the other ranks, in whichever round they are waiting."""
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self._fail(error)
        with self.guard():
            self.barrier("finishing")
        self._leave()

    def _fail(self, error: BaseException) -> NoReturn:
        if error is self._outcome:
            raise error
        failure = _Failure.of(error, self.rank, self.size, self.call)
        if self._mailbox is None:
            if isinstance(error, CheckpointError) or not isinstance(error, Exception):
                raise error
            raise failure.error() from error
        if not isinstance(error, Exception):
            self._abandon(self._mailbox, _Failure(MissingRankError.__name__, failure.message, self.rank))
            raise error
        timeout = self.timeout
        if isinstance(error, TransferError):  # The transfer has used up part of this phase's time.
            timeout = max(self._last_agreed + timeout - time.monotonic(), 0) + _GRACE
        try:
            self._run_round(self._mailbox, "", failure, None, timeout)
        except CheckpointError as agreed:
            raise agreed from error
        raise AssertionError("a round with a failure cannot succeed")

    def _abandon(self, mailbox: Mailbox, failure: _Failure) -> None:
        """On an interrupt, release the others from the round that they are in without waiting for them."""
        mailbox.mark_broken(failure.message)
        with contextlib.suppress(CheckpointError):
            for number in (self._round, self._round + 1):
                self._settle(mailbox, f"{self._name}/{number}", pickle.dumps(failure))

    def _run_round(self, mailbox: Mailbox, phase: str, report: Any, decide: Any, timeout: float) -> Any:
        self._round += 1
        key = f"{self._name}/{self._round}"
        what = f"the {self.call}" + (f" ({phase})" if phase else "")
        message = pickle.dumps((what, report))

        def post(store: dist.Store) -> None:
            self._own_keys += put(store, f"{key}/from/{self.rank}", message)
            store.add(f"{key}/arrived", 1)

        try:
            mailbox.join(what, timeout)
            mailbox.call(post, self.timeout)
            result = (self._lead if self.rank == 0 else self._follow)(mailbox, key, what, decide, timeout)
        except CheckpointError as error:
            self._outcome = error
            if isinstance(error, MissingRankError):
                mailbox.mark_broken(str(error))
            self._leave()
            raise
        self._last_agreed = time.monotonic()
        return result

    def _lead(self, mailbox: Mailbox, key: str, what: str, decide: Any, timeout: float) -> Any:
        def complete(store: dist.Store) -> bool:
            return store.add(f"{key}/arrived", 0) >= self.size or store.check([f"{key}/verdict"])

        def answer(store: dist.Store) -> None:
            for name, message in answers.items():
                self._own_keys += put(store, f"{key}/{name}", message)

        self._own_keys += [f"{key}/arrived", f"{key}/verdict"]
        mailbox.poll(complete, timeout)
        reports, failure = self._collect(mailbox, key, what)
        cause, result = None, None
        if failure is None:
            try:
                common, each = decide(reports)
                answers = pickle_answers(common, each)
                result = common, each[0]
            except Exception as error:
                # What rank 0 concludes from the reports is about all ranks, so the message does not name it.
                cause, failure = error, _Failure.of(error, 0, 1, self.call)
            else:
                mailbox.call(answer, self.timeout)
        verdict = self._settle(mailbox, key, pickle.dumps(failure) if failure else _AGREED)
        if verdict != _AGREED:
            raise pickle.loads(verdict).error() from cause
        return result

    def _follow(self, mailbox: Mailbox, key: str, what: str, decide: Any, timeout: float) -> Any:
        def read(store: dist.Store) -> Any:
            verdict = store.get(f"{key}/verdict")
            if verdict != _AGREED:
                return pickle.loads(verdict)
            common, addressed = pickle.loads(fetch(store, [f"{key}/to/all"])[0])
            own = f"{key}/to/{self.rank}"
            return common, pickle.loads(fetch(store, [own])[0]) if addressed and store.check([own]) else None

        # The grace lets rank 0 give the verdict, which spares every other rank the search for the missing ones.
        if not mailbox.poll(lambda store: store.check([f"{key}/verdict"]), timeout + min(_GRACE, timeout / 4)):
            failure = self._collect(mailbox, key, what)[1] or self._missing([0], what)
            self._settle(mailbox, key, pickle.dumps(failure))
        result = mailbox.call(read, self.timeout)
        if isinstance(result, _Failure):
            raise result.error()
        return result

    def _collect(self, mailbox: Mailbox, key: str, what: str) -> tuple[list[Any], _Failure | None]:
        """The reports, and the most telling reason why the round cannot succeed, if there is one."""

        def read(store: dist.Store) -> dict[int, bytes]:
            keys = {rank: f"{key}/from/{rank}" for rank in range(self.size)}
            if store.add(f"{key}/arrived", 0) < self.size:
                keys = {rank: name for rank, name in keys.items() if store.check([name])}
            return dict(zip(keys, fetch(store, list(keys.values())), strict=True))

        posted = {rank: pickle.loads(message) for rank, message in mailbox.call(read, self.timeout).items()}
        reports = [report for _, report in posted.values()]
        failures = [report for report in reports if isinstance(report, _Failure)]
        missing = [rank for rank in range(self.size) if rank not in posted]
        if causes := [failure for failure in failures if failure.kind != TransferError.__name__]:
            first = causes[0]
            if missing:
                silence = self._missing(missing, what)
                return [], _Failure(silence.kind, f"{first.message} Also: {silence.message}", first.rank)
            return [], first
        if missing or failures:
            return [], self._missing(missing, what) if missing else failures[0]
        calls: dict[str, list[int]] = {}
        for rank, (call, _) in posted.items():
            calls.setdefault(call, []).append(rank)
        if len(calls) > 1:
            listed = "; ".join(f"{name_ranks(ranks)}: {call}" for call, ranks in list(calls.items())[:4])
            advice = "Every rank must make the same calls, in the same order and with the same path."
            return [], _Failure(CheckpointError.__name__, f"The ranks disagree on what to do. {listed}. {advice}")
        return reports, None

    def _missing(self, ranks: list[int], what: str) -> _Failure:
        return _Failure(MissingRankError.__name__, missing_message(ranks, what, self.timeout), ranks[0])

    def _settle(self, mailbox: Mailbox, key: str, verdict: bytes) -> bytes:
        """Propose a verdict, and return the one that stands."""
        return mailbox.call(lambda store: store.compare_set(f"{key}/verdict", "", verdict), self.timeout)  # type: ignore[arg-type]

    def _leave(self) -> None:
        """Remove this call's keys. Rank 0 leaves last: it may host the store, and may be about to exit."""
        if self._mailbox is None:
            return
        left = f"{self._name}/left"
        # A rank that is late must still find the verdict.
        stale = [] if isinstance(self._outcome, MissingRankError) else self._own_keys

        def depart(store: dist.Store) -> None:
            for key in stale:
                store.delete_key(key)
            store.delete_key(left) if self.rank == 0 else store.add(left, 1)

        with contextlib.suppress(MissingRankError):
            patience = self.timeout if stale else min(self.timeout / 2, _GRACE + 1)
            if self.rank or self._mailbox.poll(lambda store: store.add(left, 0) >= self.size - 1, min(patience, 30)):
                self._mailbox.call(depart, patience)
