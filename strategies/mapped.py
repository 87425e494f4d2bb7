"""A checkpoint as seen through a weight map."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.core.manifest import TensorEntry
from ckpt.core.shard import ShardedTensor
from ckpt.core.weight_map import WeightMap
from ckpt.strategies.checkpoint import Checkpoint


class MappedCheckpoint(Checkpoint):
    """Holds the map's weights under "model", and nothing else. `notes` tell the user what the map leaves out."""

    def __init__(self, stored: Checkpoint, weights: WeightMap, notes: Sequence[str] = ()) -> None:
        self._stored, self._weights, self.notes = stored, weights, notes
        tensors = {f"model.{name}": TensorEntry(("model", name), w.dtype, w.shape) for name, w in weights.items()}
        super().__init__(stored.storage, stored.manifest.model_copy(update={"tensors": tensors, "values": {}}))

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        wanted = []
        for shard in shards:
            self.check_wanted(shard)
            shard.init_data()
            for segment in self._weights[shard.key.removeprefix("model.")].segments:
                if part := segment.narrow(shard.box):
                    entry = self._stored.manifest.tensors[part.source]
                    view = shard.view(part.box)[(None,) * (len(part.at.shape) - len(part.box.shape))]
                    wanted.append(ShardedTensor(entry.tied_to or part.source, view, shard.dtype, entry.shape, part.at))
        self._stored.read(wanted)

    def attachment(self, name: str) -> bytes:
        return self._stored.attachment(name)
