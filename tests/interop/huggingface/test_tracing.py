"""A traced map gives what the function itself gives, and takes it from boxes wherever it can."""

import pytest
import torch

import ckpt
from ckpt.core.box import Box
from ckpt.core.weight_map import MappedWeight
from ckpt.interop.huggingface.tracing import traced
from ckpt.strategies.mapped import WeightReader


def doubled_through_a_view(a, b):
    joined = torch.cat([a, b])
    joined[1].mul_(2)
    return joined


def assigned(a, b):
    result = torch.zeros(2, 4, 6, device=a.device)
    result[0], result[1] = a, b
    return result


BOXES = {
    "stack": lambda a, b: torch.stack([a, b], -1),
    "join and cut": lambda a, b: torch.cat([a, b], dim=1).chunk(3, 1)[1].contiguous(),
    "transpose": lambda a, b: torch.cat([a.T.contiguous(), b.t()], 1)[1:5, 2:7].clone(),
    "axes of length one": lambda a, b: torch.stack([a[None, 2], b[:1]]).permute(2, 1, 0),
    "element": lambda a, b: a[3, 5],
    "one square": lambda a, b: b[:, 2:].transpose(0, 1),
}
COMPUTED = {
    "sum": lambda a, b: a + b,
    "every other": lambda a, b: a[::2],
    "interleaved": lambda a, b: a.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
    "flat": lambda a, b: a.flatten()[4:9],
    "repeated": lambda a, b: a[:1].expand(3, 6),
    "diagonal": lambda a, b: a.diagonal(),
    "other dtype": lambda a, b: a.view(torch.int32),
    "rounded": lambda a, b: a.bfloat16().float(),
    "in place": doubled_through_a_view,
    "assigned": assigned,
}


@pytest.mark.parametrize("name", BOXES | COMPUTED)
def test_every_box_of_a_result_is_right(name):
    tensors, function = {"a": torch.randn(4, 6), "b": torch.randn(4, 6)}, (BOXES | COMPUTED)[name]

    def convert(given):
        return {"result": function(given.get("a"), given.get("b"))}

    def fill(wanted):
        for key, box, data in wanted:
            data.copy_(tensors[key][box.slices(Box.whole((4, 6)))])

    weight = traced(convert, {key: MappedWeight.of(key, "float32", (4, 6)) for key in tensors})["result"]
    assert all(isinstance(segment.source, str) for segment in weight.segments) == (name in BOXES)
    expected, whole = convert(tensors)["result"], Box.whole(weight.shape)
    for box in (whole, *whole.blocks(5), *whole.split(2)):
        assert torch.equal(WeightReader(fill).read(weight, box), expected[box.slices(whole)])


def test_a_result_that_depends_on_which_other_tensors_there_are_is_refused_by_name():
    weights = {key: MappedWeight.of(key, "float32", (4,)) for key in "ab"}
    with pytest.raises(ckpt.CheckpointError, match="'odd'"):
        traced(lambda given: {"odd": given["a"].repeat(len(given))}, weights)
