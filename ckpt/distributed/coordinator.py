"""Agreement among ranks: every phase of a call ends with the same outcome, or the same error, on all of them.

A round goes through the group's key-value store, because a collective cannot say which rank is missing. Each rank
posts a report, rank 0 decides, and the first verdict written is final: rank 0's, or that of a rank which gave up.
Messages are pickled. They pass only between the ranks of one job, and never reach storage.
"""

from __future__ import annotations

import contextlib
import pickle
import secrets
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import xxhash

from ckpt.core import errors
from ckpt.core.errors import CheckpointError, MissingRankError, StorageError, TransferError, name_ranks
from ckpt.core.manifest import rank_ranges
from ckpt.distributed.board import Board
from ckpt.distributed.store_client import Connection, StoreClient, StoreLostError, missing_message, time_to_search

if TYPE_CHECKING:
    from ckpt.distributed.context import Context

T = TypeVar("T")
Common = TypeVar("Common")
Own = TypeVar("Own")

_GRACE = 2.0
_LONG_ANSWER = 64 << 10
_LONGEST_MESSAGE = 100_000


@dataclass(frozen=True, slots=True)
class _Failure:
    """An error, in the form in which it travels between ranks."""

    kind: str
    problem: str
    rank: int | None = None
    advice: str = ""
    call_id: str = ""

    @classmethod
    def of(cls, error: BaseException, rank: int, size: int, call: str) -> _Failure:
        if not isinstance(error, CheckpointError):
            kind: type = StorageError if isinstance(error, OSError) else CheckpointError
            problem = f"The {call} failed on rank {rank}: {type(error).__name__}: {error}"
            return cls(kind.__name__, problem[:_LONGEST_MESSAGE], rank)
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        problem = (error.problem if error.advice else str(error))[:_LONGEST_MESSAGE]
        if error.rank is not None or size == 1:
            return cls(kind.__name__, problem, error.rank or 0, error.advice, error.call_id)
        return cls(kind.__name__, f"{problem} (on rank {rank})", rank, error.advice)

    def error(self, call_id: str = "") -> CheckpointError:
        error: CheckpointError = getattr(errors, self.kind)(self.problem)
        return error.advising(self.advice).agreed(self.rank, self.call_id or call_id)


class _Packed(bytes):
    """A compressed pickle, which unpickles as what it holds."""

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return _unpacked, (bytes(self),)


def _unpacked(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


def pickle_answers(common: object, each: Sequence[object]) -> tuple[bytes, dict[int, bytes]]:
    """Rank 0's verdict, and its answers by rank. An answer that several ranks share is pickled once."""
    addressed = {rank: own for rank, own in enumerate(each) if rank and own is not None}
    pickled = {name: pickle.dumps(own) for name, own in {id(own): own for own in addressed.values()}.items()}
    for name, count in Counter(map(id, addressed.values())).items():
        if count > 1 and len(pickled[name]) > _LONG_ANSWER:  # As a load's plan for many replicas is.
            pickled[name] = pickle.dumps(_Packed(zlib.compress(pickled[name])))
    return pickle.dumps((common, rank_ranges(addressed))), {rank: pickled[id(own)] for rank, own in addressed.items()}


class Coordinator:
    """One call, as a series of rounds among the ranks that make it.

    Inside `with ranks:`, an exception on any rank is raised as the same CheckpointError on all of them, and the
    block ends without one only if it does so everywhere.
    """

    def __init__(self, context: Context, client: StoreClient | None, number: int, call: str, timeout: float) -> None:
        self.context, self.timeout = context, timeout
        self.rank, self.size = (client.rank, client.size) if client else (0, 1)
        self.call = call
        """What the ranks are doing, such as "save to /a/b". They must all say the same."""
        self._client, self._number = client, number
        self._round = 0
        self._last_agreed = time.monotonic()
        self._own_keys: list[str] = []
        self._boards: list[Board] = []
        self._outcome: CheckpointError | None = None
        self._finished = self._ranks_may_be_late = False

    @property
    def id(self) -> str:
        """The call's name on all ranks, from its first round on."""
        return f"{self._client.session}/{self._number}" if self._client else ""

    def unique_name(self) -> str:
        """A random name of twelve hex digits that is the same on all ranks. It changes with each round."""
        seed = f"{self.id}/{self._round}".encode()
        return xxhash.xxh3_64_hexdigest(seed)[:12] if self._client else secrets.token_hex(6)

    def board(self) -> Board:
        """A new board, which is cleared when the call ends. All ranks ask for it at the same point."""
        self._boards.append(Board(self._client, f"{self._number}/board/{len(self._boards)}", self.timeout))
        return self._boards[-1]

    def allow_late_ranks(self) -> None:
        """Keep later calls working after a timeout. Use it only if no rank can have skipped this call."""
        self._ranks_may_be_late = True

    def note_progress(self) -> None:
        """Restart the clock of a long phase, so that a transfer that fails later has used only the time from now."""
        self._last_agreed = time.monotonic()

    def scatter(
        self, phase: str, report: T, decide: Callable[[list[T]], tuple[Common, Sequence[Own]]]
    ) -> tuple[Common, Own]:
        """Rank 0 turns all ranks' reports into one answer for all and one for each. Its own are never pickled."""
        if self._client is None:
            common, each = decide([report])
            return common, each[0]
        result: tuple[Common, Own] = self._run_round(self._client, phase, report, decide, self.timeout)
        return result

    def decide(self, phase: str, report: T, decide: Callable[[list[T]], Common]) -> Common:
        """Rank 0 turns all ranks' reports into one answer for all."""
        return self.scatter(phase, report, lambda reports: (decide(reports), [None]))[0]

    def broadcast(self, phase: str, compute: Callable[[], Common]) -> Common:
        """Rank 0 alone computes the answer, once all ranks are here."""
        return self.decide(phase, None, lambda _: compute())

    def barrier(self, phase: str) -> None:
        self.broadcast(phase, lambda: None)

    def finish(self, phase: str, report: T, decide: Callable[[list[T]], Common]) -> Common:
        """`decide`, as the call's last round. It takes the place of the one at the end of `with ranks:`."""
        with self.guard():
            answer = self.decide(phase, report, decide)
        self._leave()
        return answer

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Share a failure in this block with the other ranks, in whichever round they are waiting."""
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._fail(error)
        if not self._finished:
            self.finish("finishing", None, lambda _: None)

    def _fail(self, error: BaseException) -> NoReturn:
        if self._finished:
            raise error
        failure = _Failure.of(error, self.rank, self.size, self.call)
        if self._client is None:
            if isinstance(error, CheckpointError) or not isinstance(error, Exception):
                raise error
            raise failure.error() from error
        if not isinstance(error, Exception):
            self._abandon(self._client, _Failure(MissingRankError.__name__, failure.problem, self.rank))
            raise error
        timeout = self.timeout
        if isinstance(error, TransferError):  # The transfer has used up part of this phase's time.
            timeout = max(self._last_agreed + timeout - time.monotonic(), 0) + _GRACE
        try:
            self._run_round(self._client, "", failure, None, timeout)
        except CheckpointError as agreed:
            raise agreed from error
        raise AssertionError("a round with a failure cannot succeed")

    def _abandon(self, client: StoreClient, failure: _Failure) -> None:
        """On an interrupt, release the others from the round that they are in without waiting for them."""

        def release(connection: Connection) -> None:
            for key in (f"{self._number}/{self._round}", f"{self._number}/{self._round + 1}"):
                connection.propose(f"{key}/verdict", pickle.dumps(failure))
                connection.propose(f"{key}/from/{self.rank}", pickle.dumps(("", failure)))

        self._finished = True
        client.mark_broken(failure.problem)
        with contextlib.suppress(StoreLostError):
            if client.session:
                client.call(release, self.timeout)

    def _run_round(self, client: StoreClient, phase: str, report: Any, decide: Any, timeout: float) -> Any:
        what = f"the {self.call}" + (f" ({phase})" if phase else "")
        message = pickle.dumps((what, report if self.rank or isinstance(report, _Failure) else None))
        self._round += 1
        key = f"{self._number}/{self._round}"

        def post_and_get(keys: list[str], waits: float) -> list[bytes] | None:
            def work(connection: Connection) -> list[bytes] | None:
                self._own_keys += connection.put(f"{key}/from/{self.rank}", message)
                return connection.get(keys, waits)

            return client.call(work, self.timeout, waits)

        try:
            client.join(what, timeout)
            if self.rank == 0:
                posted = post_and_get([f"{key}/from/{rank}" for rank in range(self.size)], timeout)
                result = self._lead(client, key, what, posted, lambda others: decide([report, *others[1:]]))
            else:
                # The grace lets rank 0 give the verdict, which spares every other rank the search for missing ones.
                verdict = post_and_get([f"{key}/verdict"], timeout + min(_GRACE, timeout / 4))
                result = self._follow(client, key, what, verdict)
        except CheckpointError as error:
            self._outcome = error
            self.context.note_reported(error.call_id)
            if isinstance(error, MissingRankError) and not self._ranks_may_be_late:
                client.mark_broken(str(error))
            self._leave()
            raise
        self._last_agreed = time.monotonic()
        return result

    def _lead(self, client: StoreClient, key: str, what: str, posted: list[bytes] | None, decide: Any) -> Any:
        messages = dict(enumerate(posted)) if posted else client.call(partial(self._posted, key=key), self.timeout)
        reports, failure = self._judge(messages, what)
        cause: Exception | None = None
        answers: dict[int, bytes] = {}
        if failure is None:
            try:
                common, each = decide(reports)
                verdict, answers = pickle_answers(common, each)
            except Exception as error:
                # What rank 0 concludes from the reports is about all ranks, so the message does not name it.
                cause, failure = error, _Failure.of(error, 0, 1, self.call)
        verdict = verdict if failure is None else pickle.dumps(failure)

        def answer(connection: Connection) -> bytes:
            for rank, message in answers.items():
                connection.put(f"{key}/to/{rank}", message)
            standing, keys = connection.propose(f"{key}/verdict", verdict)
            self._own_keys += keys
            return standing

        if (standing := client.call(answer, self.timeout)) is not verdict or failure is not None:
            raise pickle.loads(standing).error(self.id) from cause
        return common, each[0]

    def _follow(self, client: StoreClient, key: str, what: str, found: list[bytes] | None) -> Any:
        if isinstance(verdict := pickle.loads(found[0] if found else self._give_up(client, key, what)), _Failure):
            raise verdict.error(self.id)
        common, addressed = verdict
        if not any(start <= self.rank < stop for start, stop in addressed):
            return common, None
        own = client.call(lambda connection: connection.take(f"{key}/to/{self.rank}"), self.timeout)
        return common, pickle.loads(own)

    def _give_up(self, client: StoreClient, key: str, what: str) -> bytes:
        """The verdict of a round in which rank 0 is silent. The first rank to give up finds out why, for all."""
        verdict, silence, patience = f"{key}/verdict", self._missing([0], what), time_to_search(self.timeout)

        def work(connection: Connection) -> bytes:
            def search() -> bytes:
                return pickle.dumps(self._judge(self._posted(connection, key), what)[1] or silence)

            return connection.once(verdict, search, patience) or connection.propose(verdict, pickle.dumps(silence))[0]

        return client.call(work, self.timeout, patience)

    def _posted(self, connection: Connection, key: str) -> dict[int, bytes]:
        """The reports that have come, by rank, in a round that has run out of time."""
        keys = [f"{key}/from/{rank}" for rank in range(self.size)]
        ranks = sorted(set(range(self.size)).difference(connection.absent(keys)))
        return dict(zip(ranks, connection.get([keys[rank] for rank in ranks], self.timeout) or (), strict=False))

    def _judge(self, messages: dict[int, bytes], what: str) -> tuple[list[Any], _Failure | None]:
        """The reports, and the most telling reason why the round cannot succeed, if there is one."""
        posted = {rank: pickle.loads(message) for rank, message in messages.items()}
        reports = [report for _, report in posted.values()]
        failures = [report for report in reports if isinstance(report, _Failure)]
        missing = [rank for rank in range(self.size) if rank not in posted]
        if causes := [failure for failure in failures if failure.kind != TransferError.__name__]:
            if missing:
                silence = self._missing(missing, what)
                return [], _Failure(silence.kind, f"{causes[0].error()} Also: {silence.problem}", causes[0].rank)
            return [], causes[0]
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

    def _leave(self) -> None:
        """Remove this call's keys. Rank 0 leaves last: it may host the store, and may be about to exit."""
        self._finished = True
        self._own_keys += [key for board in self._boards for key in board.close()]
        if self._client is None or not self._client.session or isinstance(self._outcome, StoreLostError):
            return
        leaving, gone = f"{self._number}/leaving", f"{self._number}/gone"
        stale = [] if isinstance(self._outcome, MissingRankError) else self._own_keys  # A late rank needs the verdict.
        patience = min(self.timeout, 30) if stale else min(self.timeout / 2, _GRACE + 1)

        def depart(connection: Connection) -> None:
            if self.rank == 0 and not connection.wait([gone], patience):
                return
            for key in stale if self.rank else (*stale, leaving, gone):
                connection.store.delete_key(key)
            if self.rank and connection.store.add(leaving, 1) == self.size - 1:
                connection.store.set(gone, "1")

        with contextlib.suppress(StoreLostError):
            self._client.call(depart, patience, 0 if self.rank else patience)
