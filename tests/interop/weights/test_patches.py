"""A patch gives the new bytes exactly, whatever they mean."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.strategies.delta.patch import apply_patch, make_patch


@given(
    st.sampled_from([1, 2, 4, 8, 16]), st.dictionaries(st.integers(0, 16 * 4000 - 1), st.integers(1, 255), max_size=50)
)
def test_a_patch_turns_the_old_bytes_into_the_new(itemsize, flips):
    old = np.random.default_rng(0).integers(0, 256, 16 * 4000, np.uint8)
    new = old.copy()
    new[list(flips)] ^= np.array(list(flips.values()), np.uint8)

    patch = make_patch(old.data, new.data, itemsize)

    assert bool(patch) == bool(flips)
    if patch:
        apply_patch(patch, old.data, itemsize)
    assert (old == new).all()


def test_a_block_that_has_changed_densely_gets_no_patch():
    old, new = np.random.default_rng(0).integers(0, 256, (2, 4096), np.uint8)
    new[1500:] = old[1500:]

    assert make_patch(old.data, new.data, 2) is None


@given(st.binary(max_size=60), st.integers(0, 60), st.sampled_from([1, 2, 4]))
def test_any_bytes_are_applied_inside_the_block_or_refused(junk, start, itemsize):
    old, new = np.zeros((2, 2048), np.uint8)
    new[::200] = 3
    patch = make_patch(old.data, new.data, itemsize)
    try:
        apply_patch(patch[:start] + junk, old.data, itemsize)
    except ValueError:
        assert not old.any()


def test_a_patch_for_a_longer_block_is_refused():
    old, new = np.zeros((2, 2048), np.uint8)
    new[-1] = 1

    with pytest.raises(ValueError, match="do not fit"):
        apply_patch(make_patch(old.data, new.data, 1), old[:-1].data, 1)
