"""JSON to columns."""

import msgspec
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.columns import Decoder

exactly = msgspec.msgpack.Encoder(order="sorted").encode  # which tells -0.0 from 0.0
LEAVES = {
    pl.String: st.text(),
    pl.Boolean: st.booleans(),
    pl.Float64: st.floats(allow_nan=False, allow_infinity=False),
    pl.Float32: st.floats(allow_nan=False, allow_infinity=False, width=32),
    pl.Date: st.dates(),
    pl.Int8: st.integers(-128, 127),
    pl.Int64: st.integers(-(1 << 63), (1 << 63) - 1),
    pl.UInt64: st.integers(0, (1 << 63) - 1),
}
NAMES = st.sampled_from(["a", "b c", "é", "^a$", "*", ""])
TYPES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: inner.map(pl.List) | st.dictionaries(NAMES, inner, min_size=1, max_size=3).map(pl.Struct),
    max_leaves=4,
)


def values_of(dtype):
    if isinstance(dtype, pl.List):
        return st.none() | st.lists(values_of(dtype.inner), max_size=3)
    if isinstance(dtype, pl.Struct):
        return st.none() | st.fixed_dictionaries({f.name: values_of(f.dtype) for f in dtype.fields})
    return st.none() | LEAVES[dtype]


@settings(max_examples=200)
@given(TYPES, st.data())
def test_a_column_of_any_type_has_the_very_values_of_its_records(dtype, data):
    values = data.draw(st.lists(values_of(dtype), max_size=5))
    records = [msgspec.json.encode({"x": value}) for value in values]
    [column], misfits = Decoder(pl.Schema({"x": dtype}), optional=()).decode([b"[]", *records])
    assert (column.name, column.dtype, list(misfits)) == ("x", dtype, [0])
    assert exactly(column.to_list()) == exactly(values)


def test_an_unsigned_column_has_all_its_64_bits():
    records = [b'{"x": %d}' % number for number in ((1 << 64) - 1, 1 << 64, -1, 1 << 200, 1 << 63)]
    [column], misfits = Decoder(pl.Schema({"x": pl.UInt64}), optional=()).decode(records)
    assert (column.to_list(), sorted(misfits)) == ([(1 << 64) - 1, 1 << 63], [1, 2, 3])
