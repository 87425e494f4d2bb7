"""Hypothesis strategies for boxes, and the set of indices that a box stands for."""

import itertools

from hypothesis import strategies as st

from ckpt.core.box import Box

shapes = st.lists(st.integers(1, 6), max_size=3).map(tuple)


def cells(box):
    """The indices inside a box, in row-major order."""
    return list(itertools.product(*(range(a, a + n) for a, n in zip(box.offset, box.shape, strict=True))))


@st.composite
def boxes_in(draw, shape):
    """Any box inside a tensor of this shape, an empty one included."""
    offset = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return Box(offset, tuple(draw(st.integers(0, size - start)) for start, size in zip(offset, shape, strict=True)))


@st.composite
def tilings(draw, shape):
    """Boxes that cover a tensor exactly once, and seldom as a grid."""
    boxes = [Box((0,) * len(shape), shape)]
    for _ in range(draw(st.integers(0, 10)) if shape else 0):
        position, dim = draw(st.integers(0, len(boxes) - 1)), draw(st.integers(0, len(shape) - 1))
        box = boxes[position]
        if box.shape[dim] > 1:
            cut = draw(st.integers(1, box.shape[dim] - 1))
            boxes[position] = Box(box.offset, _with(box.shape, dim, cut))
            boxes.append(
                Box(_with(box.offset, dim, box.offset[dim] + cut), _with(box.shape, dim, box.shape[dim] - cut))
            )
    return boxes


def _with(values, dim, value):
    return (*values[:dim], value, *values[dim + 1 :])
