"""Box arithmetic, compared with sets of indices."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.box import Box, BoxIndex, tiling_fault
from tests.support.boxes import boxes_in, cells, shapes, tilings

boxes = shapes.flatmap(boxes_in)


@given(shapes, st.data())
def test_an_intersection_holds_the_indices_that_both_boxes_hold(shape, data):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    shared = set(cells(a)) & set(cells(b))

    common = a.intersect(b)

    assert common is None if not shared else set(cells(common)) == shared


@given(shapes, st.data())
def test_slices_pick_a_box_out_of_the_memory_of_a_larger_one(shape, data):
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    outer = data.draw(st.sampled_from(data.draw(tilings(shape))))
    inner = data.draw(boxes_in(shape)).intersect(outer) or outer
    local = np.array([whole[cell] for cell in cells(outer)]).reshape(outer.shape)

    assert local[inner.slices(outer)].ravel().tolist() == [whole[cell] for cell in cells(inner)]


@given(boxes, st.integers(1, 50))
def test_blocks_are_bounded_and_follow_each_other_in_row_major_order(box, limit):
    blocks = box.blocks(limit)

    assert [cell for block in blocks for cell in cells(block)] == cells(box)
    assert all(0 < block.numel <= limit for block in blocks)


def test_the_block_rule_that_stored_files_depend_on():
    assert Box((2, 0), (5, 3)).blocks(7) == [Box((2, 0), (2, 3)), Box((4, 0), (2, 3)), Box((6, 0), (1, 3))]
    assert Box((1, 4), (1, 5)).blocks(3) == [Box((1, 4), (1, 3)), Box((1, 7), (1, 2))]


@given(boxes, st.integers(1, 8))
def test_a_split_covers_the_box_once_in_at_most_that_many_parts(box, count):
    parts = box.split(count)

    assert sorted(cell for part in parts for cell in cells(part)) == cells(box)
    assert len(parts) <= count


def test_a_split_passes_over_a_short_outer_dimension():
    assert [part.numel for part in Box.whole((3, 1000)).split(4)] == [750] * 4


@given(shapes, st.data())
def test_the_index_finds_exactly_the_boxes_that_meet_a_query(shape, data):
    stored, query = data.draw(st.lists(boxes_in(shape), max_size=12)), data.draw(boxes_in(shape))
    shared = {position: set(cells(box)) & set(cells(query)) for position, box in enumerate(stored)}

    found = {position: set(cells(common)) for position, common in BoxIndex(stored).overlaps(query)}

    assert found == {position: indices for position, indices in shared.items() if indices}


@given(shapes, st.data())
def test_a_fault_is_found_unless_every_index_is_covered_exactly_once(shape, data):
    tiles = data.draw(tilings(shape))[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=1))
    exact = sorted(cell for tile in tiles for cell in cells(tile)) == cells(Box.whole(shape))

    assert (tiling_fault(tiles, shape) is None) == exact


def test_a_fault_says_what_is_wrong():
    assert "gap" in tiling_fault([Box((0,), (2,))], (4,))
    assert "[0:3] and [2:3] overlap" in tiling_fault([Box((0,), (3,)), Box((2,), (1,))], (4,))
    assert "outside" in tiling_fault([Box((1,), (4,))], (4,))
