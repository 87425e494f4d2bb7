"""Turns a source's weights into those that an engine takes: each once, and laid out as in a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import torch
import xxhash

from ckpt.core.errors import CheckpointError
from ckpt.core.memory import bytes_of
from ckpt.interop.huggingface.architecture import Architecture
from ckpt.interop.vllm.engine import Engine
from ckpt.interop.weights.sources import Stream, WeightSource


class Feed:
    """Building one raises unless the source is the engine's model, whichever weights are tied in either."""

    def __init__(self, weights: WeightSource, engine: Engine) -> None:
        shapes = weights.shapes | {alias: weights.shapes[name] for alias, name in weights.aliases.items()}
        own, tied = engine.architecture(), engine.architecture(at_most_tied=True)
        mismatch = own.mismatch(shapes, "the source")
        self._converter = own if own.stored is not own and not mismatch else None
        if mismatch and own.stored.mismatch(shapes, "the source"):
            raise CheckpointError(
                f"The weights do not fit the engine's model: {mismatch}. Nothing was changed. Start the engine from "
                "the config of the model that is trained."
            )
        _check_meaning(weights, engine, own)
        if mismatch:
            own, tied = own.stored, tied.stored
        self.is_drained = False
        self._feeds: dict[str, dict[str, None]] = {}
        for name in shapes:
            self._feeds.setdefault(weights.aliases.get(name, name), {})[own.first_names[name]] = None
        self._memory_of = tied.first_names
        counts = Counter(memory for names in self._feeds.values() for memory in {self._memory_of[n] for n in names})
        self._contested = {memory for memory, count in counts.items() if count > 1}
        self._expected = set(own.stored.first_names.values()) if self._converter else set(own.first_names.values())

    def tensors(self, stream: Stream) -> Iterator[tuple[str, torch.Tensor]]:
        digests: dict[str, tuple[str, bytes]] = {}
        fed: set[str] = set()
        for streamed, tensor in stream:
            for name in self._feeds[streamed]:
                if (memory := self._memory_of[name]) in self._contested:
                    digest = xxhash.xxh3_128_digest(bytes_of(tensor))
                    first, known = digests.setdefault(memory, (streamed, digest))
                    if digest != known:
                        raise CheckpointError(
                            f"The engine ties {streamed!r} to {first!r}, but they differ in the source. Start it with "
                            "tie_word_embeddings=False."
                        )
                parts = self._converter.as_stored({name: tensor}) if self._converter else {name: tensor}
                yield from ((part, data) for part, data in parts.items() if part not in fed)
                fed.update(parts)
            del tensor, parts  # Or they would stay while the next bucket arrives.
        self.is_drained = self._expected <= fed


def _check_meaning(weights: WeightSource, engine: Engine, architecture: Architecture) -> None:
    """Weights of the right shapes may still be those of other heads, or the codes of quantized ones."""
    for name in ("num_attention_heads", "num_key_value_heads"):
        theirs, ours = getattr(engine.config, name, None), weights.config.get(name)
        if None not in (theirs, ours) and theirs != ours:
            raise CheckpointError(
                f"The source has {name}={ours}, and the engine {theirs}. Nothing was changed. Start the engine from "
                "the config of the model that is trained."
            )
    if weights.integers:
        buffers = {name for name, _ in architecture.model.named_buffers()}
        if coded := [name for name in weights.integers if name not in buffers]:
            raise CheckpointError(f"{coded[0]!r} is not in floating point. Nothing was changed. Dequantize it first.")
