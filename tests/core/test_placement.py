import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.box import Box
from ckpt.core.placement import compress, expand
from tests.support.boxes import shapes, tilings


@given(shapes.flatmap(tilings), st.data())
def test_any_table_of_owners_survives_compression(boxes, data):
    owners = [(box, data.draw(st.integers(0, 3))) for box in boxes]

    assert sorted(expand(compress(owners))) == sorted(owners)


@pytest.mark.parametrize(("rows", "columns"), [(1024, 1), (1, 1024), (128, 8), (8, 128)])
def test_a_regular_grid_becomes_a_rule_per_line_of_its_shorter_side(rows, columns):
    owners = [(Box((3 * i, 5 * j), (3, 5)), i * columns + j) for i in range(rows) for j in range(columns)]

    assert len(compress(owners)) <= min(rows, columns)
