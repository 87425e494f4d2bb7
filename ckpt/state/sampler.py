"""`ElasticSampler`: a position in the data that means the same on any number of ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from ckpt.core.errors import CheckpointError, CheckpointWarning

STATE_TAG = "elastic_sampler"


class ElasticSampler(Sampler[int]):
    """Deals one endless stream of samples out to the ranks: epoch after epoch, each in its own order.

    One pass runs to the end of an epoch, and the next goes on from there without any `set_epoch`. All ranks get equally
    many samples, or some would wait for the others for ever. So where an epoch does not divide evenly, its last
    round is filled with the first samples of the next epoch, which the next pass then leaves out.

    Args:
        num_replicas: The number of data-parallel ranks. By default all ranks.
        rank: This one's position among them.
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = True,
        seed: int = 0,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        if (num_replicas is None) != (rank is None):
            raise CheckpointError("Pass both num_replicas and rank to ElasticSampler, or neither.")
        self.num_replicas = num_replicas if num_replicas is not None else dist.get_world_size() if distributed else 1
        self.rank = rank if rank is not None else dist.get_rank() if distributed else 0
        self.size, self.shuffle, self.seed = len(dataset), shuffle, seed
        if not self.size or not 0 <= self.rank < self.num_replicas or not isinstance(seed, int) or seed < 0:
            raise CheckpointError(
                "ElasticSampler needs a dataset that is not empty, 0 <= rank < num_replicas and a seed of 0 or more, "
                f"not {self.size} samples, rank {self.rank} of {self.num_replicas} and the seed {seed!r}."
            )
        self._first = self._position = 0  # In the stream: where this pass began, and its next round.
        self._continuing = False  # The next iterator goes on with this pass, rather than beginning one.
        self._restored = False  # This pass came from a checkpoint, and the program may announce its epoch again.
        self._restored_unfinished = False
        self._on_leaving_restored_pass: Callable[[], object] | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the pass in progress, or of the last one. After a resume, the one to go on with."""
        return self._first // self.size

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass one over this epoch. A restored pass of the same epoch goes on where it was."""
        if self._restored and epoch == self.epoch:
            self._restored_unfinished = False  # The program knows where it is.
            return
        if self._restored and self._restored_unfinished:
            message = f"set_epoch({epoch}) drops the rest of epoch {self.epoch}, which was restored."
            warnings.warn(f"{message} Count epochs from sampler.epoch.", CheckpointWarning, stacklevel=2)
        if self._restored and self._on_leaving_restored_pass:
            self._on_leaving_restored_pass()
        follows = self._position >= self._stop and epoch <= self._position // self.size and epoch > self.epoch
        unchanged = epoch == self.epoch
        self._first = self._position = self._position if follows else self._first if unchanged else epoch * self.size
        self._continuing = self._restored = False

    def __iter__(self) -> Iterator[int]:
        if not self._continuing:
            self._first = self._position = self._position if self._position >= self._stop else self._first
            self._restored = False
        return self._indices()

    def __len__(self) -> int:
        """The length of a whole pass."""
        first = self._position if self._position >= self._stop and not self._restored else self._first
        return -(-(self.size - first % self.size) // self.num_replicas)

    def state_dict(self) -> dict[str, Any]:
        return {STATE_TAG: self._order(), "first": self._first, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state(state)
        self._first, self._position = state["first"], state["position"]
        self._continuing = self._restored = True
        self._restored_unfinished = self._position < self._stop

    def check_state(self, state: dict[str, Any]) -> None:
        if state[STATE_TAG] != self._order():
            raise CheckpointError(
                f"The position in the data was saved for {state[STATE_TAG]}, and this ElasticSampler has "
                f"{self._order()}. Use the same, or leave the dataloader out with select= to start it afresh."
            )

    def when_leaving_restored_pass(self, callback: Callable[[], object]) -> None:
        """Have `set_epoch` call this if it drops the restored pass, which the loader then has to drop as well."""
        self._on_leaving_restored_pass = callback

    def end_restored_pass(self) -> None:
        """Move `epoch` on to the next pass, since the program had already left the one that was restored."""
        if self._position >= self._stop:
            self._first = self._position
        self._continuing = self._restored = False

    @property
    def _stop(self) -> int:
        return (self.epoch + 1) * self.size

    def _order(self) -> dict[str, object]:
        return {"samples": self.size, "shuffle": bool(self.shuffle), "seed": self.seed}

    def _indices(self) -> Iterator[int]:
        self._continuing = False
        shuffled_epoch, order = -1, None
        for position in range(self._position, self._stop, self.num_replicas):
            epoch, index = divmod(position + self.rank, self.size)
            if self.shuffle and epoch != shuffled_epoch:
                # NumPy promises that this generator's output never changes, and makes no such promise for the newer.
                shuffled_epoch = epoch
                order = np.random.RandomState([epoch, *divmod(self.seed % 2**64, 2**32)]).permutation(self.size)
            self._position = position + self.num_replicas
            yield index if order is None else int(order[index])
