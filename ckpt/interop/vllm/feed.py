"""Turns a source's weights into those that an engine takes: each once, and laid out as in a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch
import xxhash

from ckpt.core.errors import CheckpointError
from ckpt.core.memory import bytes_of
from ckpt.core.weight_map import MappedWeight
from ckpt.interop.huggingface.architecture import Architecture
from ckpt.interop.vllm.model import EngineModel
from ckpt.interop.weights.assembly import Assembler
from ckpt.interop.weights.gather import Stream
from ckpt.interop.weights.sources import WeightSource
from ckpt.pipeline.slabs import same_tensor
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.mapped import MappedCheckpoint


class Feed:
    """Converts a source's weights to the names and layout that an engine loads.

    Building one raises unless the source is the engine's model, whichever weights are tied in either.
    """

    def __init__(self, weights: WeightSource, engine: EngineModel) -> None:
        shapes = weights.shapes | {alias: weights.shapes[name] for alias, name in weights.aliases.items()}
        own, tied = engine.architecture(), engine.architecture(at_most_tied=True)
        mismatch = own.mismatch(shapes, "the source")
        stored_mismatch = own.stored.mismatch(shapes, "the source")
        # Some conversions change neither names nor shapes, so only a file's origin shows that it has been through them.
        is_stored = not stored_mismatch and (bool(mismatch) or weights.is_pretrained)
        if mismatch and not is_stored:
            raise CheckpointError(
                f"The weights do not fit the engine's model: {mismatch}. Nothing was changed. Start the engine from "
                "the config of the model that is trained."
            )
        _check_meaning(weights, engine, own)
        kept = own.kept_in(engine.dtype, as_stored=is_stored)
        # An engine may hold more in float32 than transformers does, such as `A_log`. It casts what it does not.
        kept |= {name for name, shape in shapes.items() if len(shape) < 2 and not name.endswith((".weight", ".bias"))}
        self.unrounded = {weights.aliases.get(name, name) for name in kept}
        self._file_map = None if is_stored else own.file_map
        self._expected = set(own.file_map)
        if is_stored:
            own, tied = own.stored, tied.stored
        self.is_drained = False
        self._feeds: dict[str, dict[str, None]] = {}
        for name in shapes:
            self._feeds.setdefault(weights.aliases.get(name, name), {})[own.first_names[name]] = None
        self._memory_of = tied.first_names
        counts = Counter(memory for names in self._feeds.values() for memory in {self._memory_of[n] for n in names})
        self._contested = {memory for memory, count in counts.items() if count > 1}

    def tensors(self, stream: Stream) -> Iterator[tuple[str, torch.Tensor]]:
        digests: dict[str, tuple[str, bytes]] = {}
        taken, fed = set[str](), set[str]()
        assembler = None if self._file_map is None else Assembler(self._file_map)
        for streamed, tensor in stream:
            for name in self._feeds[streamed]:
                if (memory := self._memory_of[name]) in self._contested and not tensor.is_meta:
                    digest = xxhash.xxh3_128_digest(bytes_of(tensor))
                    first, known = digests.setdefault(memory, (streamed, digest))
                    if digest != known:
                        raise _wrongly_tied(streamed, first)
                if name not in taken:
                    taken.add(name)
                    for part, data in assembler.add(name, tensor) if assembler else [(name, tensor)]:
                        fed.add(part)
                        yield part, data
                        del data
            del tensor  # Or it would stay while the next bucket arrives.
        self.is_drained = self._expected <= fed

    def view_of(self, checkpoint: Checkpoint, prefix: str) -> Checkpoint:
        """What `tensors` would yield, as a checkpoint. The source is that checkpoint's tensors under `prefix`."""
        renamed, firsts = dict[str, MappedWeight](), dict[str, str]()
        for streamed, names in self._feeds.items():
            for name in names:
                first = firsts.setdefault(self._memory_of[name], streamed)
                if not same_tensor(checkpoint, prefix + first, prefix + streamed):
                    raise _wrongly_tied(streamed, first)
                entry = checkpoint.manifest.tensors[prefix + streamed]
                renamed.setdefault(name, MappedWeight.of(prefix + streamed, entry.dtype, entry.shape))
        view = MappedCheckpoint(checkpoint, renamed, prefix="")
        return view if self._file_map is None else MappedCheckpoint(view, self._file_map, prefix="")


def _wrongly_tied(name: str, first: str) -> CheckpointError:
    return CheckpointError(
        f"The engine ties {name!r} to {first!r}, but they differ in the source. "
        "Start it with tie_word_embeddings=False."
    )


def _check_meaning(weights: WeightSource, engine: EngineModel, architecture: Architecture) -> None:
    """Weights of the right shapes may still be those of other heads, or the codes of quantized ones."""
    for name in ("num_attention_heads", "num_key_value_heads"):
        theirs, ours = engine.config.get(name), weights.config.get(name)
        if None not in (theirs, ours) and theirs != ours:
            raise CheckpointError(
                f"The source has {name}={ours}, and the engine {theirs}. Nothing was changed. Start the engine from "
                "the config of the model that is trained."
            )
    if weights.integers:
        buffers = {name for name, _ in architecture.model.named_buffers()}
        if coded := [name for name in weights.integers if name not in buffers]:
            raise CheckpointError(f"{coded[0]!r} is not in floating point. Nothing was changed. Dequantize it first.")
