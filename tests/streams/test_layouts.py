"""The quick way to read records, against the general one."""

import json
import random

import polars as pl
import pytest

from plait.jobs.stored import BEGINNING
from plait.streams import layouts, sources
from plait.streams.outputs import Outputs

TYPES = [pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64]
TYPES += [pl.Float64, pl.String, pl.Boolean]
NAMES = ["a", "b c", "^.*$", "*", "é", "(x|y)", "<1>", "1", "#&~-", ""]
ODD = ["null", "true", "false", "True", "-0", "-0.0", "01", "+1", "1.", ".5", "1e3", "1E-99", "1e999", "1.0"]
ODD += ["NaN", "-", "", "1 ", "[1]", '{"a":1}']
ODD += ['""', '"1"', '"null"', '"\\n"', '"\\ud800"', '"\t"', '"\x7f😀"']
ODD += ['"},"', '1,"a":2', "1}\n{", "0." + "123456789" * 50, "9007199254740993", "2.2250738585072011e-99"]
ODD += [str(sign * edge) for sign in (1, -1) for n in range(1, 21) for edge in (10**n - 1, 10**n)]


def usual(dtype, rng):
    if dtype == pl.Float64:
        return repr(rng.uniform(-1, 1) * 10 ** rng.randint(-20, 12))
    return {pl.String: '"text"', pl.Boolean: rng.choice(["true", "false"])}.get(dtype, str(rng.randrange(99)))


def read(schema, values, aside):
    out, run = Outputs("stop"), sources.Run([(values, range(len(values)))], BEGINNING, ())
    frame, _ = sources.Source("in", schema, (), None, 0, None).rows([run], out, aside=aside)
    return frame.schema, repr(frame.rows()), out.letters  # which tells -0.0 from 0.0


@pytest.mark.parametrize("seed", range(2 * len(TYPES)))
def test_records_of_one_layout_are_read_as_any_others_are(seed, monkeypatch):
    rng = random.Random(seed)
    types = dict(zip(rng.sample(NAMES, 4), [TYPES[seed % len(TYPES)], *rng.sample(TYPES, 3)], strict=True))
    schema, names = pl.Schema(list(types.items())[:3]), rng.sample(list(types), 4)
    comma, colon, end = rng.choice([(",", ":", "}"), (", ", ": ", "}\n")])

    def record(odd):
        members = (f'"{name}"{colon}{odd.get(name, usual(types[name], rng))}' for name in names)
        return ("{" + comma.join(members) + end).encode()

    odd = [record({name: text}) for name in names for text in ODD]
    odd += [None, b"", b"{}", record({}) * 2, record({})[:-2], b" " + record({}), record({}) + b"x"]
    odd += [record({}).replace(b'"', b'"\xff', 1)] * (seed % 7 == 6)
    values = [record({}) for _ in range(5000)]
    for at, value in enumerate(odd):
        values[10 * at + 1] = value
    general, decode = [], sources.Decoder.decode
    monkeypatch.setattr(sources.Decoder, "decode", lambda it, some: general.extend(some) or decode(it, some))
    quick = read(schema, values, aside=True)
    assert len(general) < len(odd) or seed % 7 == 6
    assert quick == read(schema, values, aside=False)


@pytest.mark.parametrize(
    "value",
    [{"b": 1}, {"a": 1, "b": [1]}, {"b": {"a": 1}}, {"a": 1, "b": "x" * 200}, '{"a":1,"a":2}', "[]", ""],
    ids=str,
)
def test_records_that_it_would_not_serve_have_no_layout(value):
    values = [(value if isinstance(value, str) else json.dumps(value)).encode()] * layouts.FEWEST_RECORDS
    assert layouts.common_layout(values, pl.Schema({"a": pl.Int64})) is None
