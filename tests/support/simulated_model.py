"""What each rank of a large job holds of a transformer with 1,000 tensors, without any memory."""

from dataclasses import dataclass

from ckpt.core.box import Box, Shape

DTYPE = "bfloat16"
Form = tuple[Shape, int | None]
"""A tensor's shape, and the dimension along which it is sharded."""


@dataclass(frozen=True)
class Model:
    """With `tensor` and `pipeline` at 1 it is laid out by FSDP, and otherwise as TP x PP x replicas."""

    ranks: int
    tensor: int = 1
    pipeline: int = 1
    hidden: int = 8192
    layers: int = 111

    @property
    def is_fsdp(self) -> bool:
        return self.tensor == self.pipeline == 1

    def stage_of(self, rank: int) -> int:
        return rank * self.pipeline // self.ranks

    def tensors(self, stage: int) -> dict[str, Form]:
        hidden, inner = self.hidden, self.hidden * 7 // 2
        layer: dict[str, Form] = {
            "input_layernorm": ((hidden,), None),
            "self_attn.q_proj": ((hidden, hidden), 0),
            "self_attn.k_proj": ((hidden // 8, hidden), 0),
            "self_attn.v_proj": ((hidden // 8, hidden), 0),
            "self_attn.o_proj": ((hidden, hidden), 1),
            "post_attention_layernorm": ((hidden,), None),
            "mlp.gate_proj": ((inner, hidden), 0),
            "mlp.up_proj": ((inner, hidden), 0),
            "mlp.down_proj": ((hidden, inner), 1),
        }
        numbers = [number for number in range(self.layers) if number * self.pipeline // self.layers == stage]
        embedding: dict[str, Form] = {} if stage else {"embed_tokens.weight": ((16 * hidden, hidden), 0)}
        tensors = embedding | {f"layers.{n}.{name}.weight": form for n in numbers for name, form in layer.items()}
        return {key: (shape, 0) for key, (shape, _) in tensors.items()} if self.is_fsdp else tensors

    def box(self, rank: int, form: Form) -> Box:
        """Cut as `torch.chunk` does, which leaves the last ranks nothing of a tensor with few rows."""
        shape, dim = form
        index, count = (rank, self.ranks) if self.is_fsdp else (rank % self.tensor, self.tensor)
        if dim is None:
            return Box.whole(shape)
        step = -(-shape[dim] // count)
        start, stop = min(index * step, shape[dim]), min((index + 1) * step, shape[dim])
        offset = tuple(start if d == dim else 0 for d in range(len(shape)))
        return Box(offset, (*shape[:dim], stop - start, *shape[dim + 1 :]))
