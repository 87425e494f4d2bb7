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
    """A distributed sampler whose saved position holds on any number of ranks, batch size and number of workers.

    Use it in place of `DistributedSampler`, and give its loader to a `CheckpointManager` as `dataloader=`. A resume
    then repeats no sample and skips none.

    The epochs form one endless stream, each in its own order, which is dealt out to the ranks in turn. One pass runs to
    the end of an epoch, and the next pass goes on from there without any `set_epoch`. All ranks get equally many
    samples, so that none waits for the others for ever. Where an epoch does not divide evenly, its last round is filled
    with the first samples of the next epoch, which the next pass then leaves out.

    Args:
        dataset: A map-style dataset. Only its length is used, and a resume needs the same length.
        shuffle: Whether each epoch has a random order of its own. A resume needs the same value.
        seed: Decides the order of every epoch. It must be the same on all ranks, and at a resume.
        num_replicas: The number of data-parallel ranks. By default all ranks, or 1 without a process group.
        rank: This rank's position among them. Pass both `num_replicas` and `rank`, or neither.

    Raises:
        CheckpointError: If the dataset is empty, the seed is negative, or `rank` does not fit `num_replicas`.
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
        """Choose the epoch of the next pass. This is optional, since the epochs advance by themselves.

        After a resume, the restored pass goes on where it was if `epoch` is its own. Any other epoch drops what is
        left of that pass, with a `CheckpointWarning`.

        Args:
            epoch: The number of the epoch, from 0.
        """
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
        """Yield this rank's indices for one pass, or after a load for the rest of the restored pass."""
        if not self._continuing:
            self._first = self._position = self._position if self._position >= self._stop else self._first
            self._restored = False
        return self._indices()

    def __len__(self) -> int:
        """The number of indices that this rank gets in a whole pass, including any that came before a resume."""
        first = self._position if self._position >= self._stop and not self._restored else self._first
        return -(-(self.size - first % self.size) // self.num_replicas)

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the stream of samples, which means the same on any number of ranks.

        A loader's workers draw indices ahead of the training, so save the loader rather than the sampler alone.
        """
        return {STATE_TAG: self._order(), "first": self._first, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` returned, on any rank of a job of any size.

        Raises:
            CheckpointError: If it was saved with another number of samples, `shuffle` or `seed`.
        """
        self.check_state(state)
        self._first, self._position = state["first"], state["position"]
        self._continuing = self._restored = True
        self._restored_unfinished = self._position < self._stop

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise unless `state` comes from an ElasticSampler with this one's number of samples, `shuffle` and `seed`."""
        if not isinstance(state, dict) or STATE_TAG not in state:
            raise CheckpointError(
                "The position in the data was not saved by an ElasticSampler. Use the sampler that saved it, or leave "
                "it out with select= to start the data afresh."
            )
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
