"""What the coordinator asks of the key-value store for messages of given sizes, counted without a store."""

from collections import Counter
from collections.abc import Mapping, Sequence

_KEY_BYTES = 14  # About a key's length, and the 4 bytes before a message.
_KEYS_PER_REQUEST = 1024


class StoreTraffic:
    """By rank, the operations and the bytes of one call. A message is taken to fit into one value of the store."""

    def __init__(self) -> None:
        self.operations, self.nbytes = Counter[int](), Counter[int]()

    def round(self, reports: Sequence[int], verdict: int, answers: Mapping[int, int]) -> None:
        """With the deletion of its keys, which comes at the end of the call."""
        for rank, report in enumerate(reports):
            self._add(rank, 2, 2, report)
            if rank:
                self._add(rank, 1, 1, verdict)
        self._add(0, -(-len(reports) // _KEYS_PER_REQUEST), len(reports), sum(reports))
        self._add(0, 2, 2, 2 * verdict)  # The store replies with the verdict that stands.
        for rank, answer in answers.items():
            self._add(0, 1, 1, answer)
            self._add(rank, 2, 2, answer)

    def post(self, messages: Sequence[int]) -> None:
        """Rank 0 puts these on a board, and deletes them."""
        if messages:
            self._add(0, 2 * len(messages) + 1, 2 * len(messages) + 1, sum(messages))

    def look_up(self, rank: int, messages: Sequence[int]) -> None:
        if messages:
            self._add(rank, 2 * -(-len(messages) // _KEYS_PER_REQUEST), 2 * len(messages), sum(messages))

    def leave(self, ranks: int) -> None:
        for rank in range(1, ranks):
            self._add(rank, 1, 1, 0)
        self._add(ranks - 1, 1, 1, 0)  # The last to leave tells rank 0.
        self._add(0, 3, 3, 0)

    def of_rank_0(self) -> tuple[int, int]:
        return self.operations[0], self.nbytes[0]

    def most_of_another_rank(self) -> tuple[int, int]:
        operations, nbytes = (max(n for rank, n in own.items() if rank) for own in (self.operations, self.nbytes))
        return operations, nbytes

    def _add(self, rank: int, operations: int, keys: int, nbytes: int) -> None:
        self.operations[rank] += operations
        self.nbytes[rank] += keys * _KEY_BYTES + nbytes
