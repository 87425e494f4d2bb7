"""Strategies that generate plain values."""

from collections import Counter, OrderedDict

from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

atoms = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
keys = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=3) | st.sampled_from(["dict", "raw", "tuple"])
numpy_values = arrays.arrays(
    arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
values = st.recursive(
    keys | st.floats() | st.complex_numbers(allow_nan=False) | st.sets(keys, max_size=3) | numpy_values,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
        st.dictionaries(keys, st.integers()).map(Counter),
    ),
    max_leaves=8,
)
