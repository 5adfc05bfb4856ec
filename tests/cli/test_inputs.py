import csv
import io
import json
from itertools import repeat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.cli.failures import BadInput
from plait.cli.inputs.formats import Format
from plait.client.values import MAX_RECORD_BYTES


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def values(pieces, **options):
    return [value for chunk in Format(**options).chunks(pieces) for value in chunk.values]


@given(st.lists(st.sampled_from([b"a", b"\xff", b"\r", b"\n", b"\xef\xbb\xbf"])), st.integers(1, 9))
def test_lines_match_a_naive_reader_however_the_input_arrives(parts, size):
    data = b"".join(parts)
    lines = io.BytesIO(data.removeprefix(b"\xef\xbb\xbf"))
    naive = [line[:-2] if line.endswith(b"\r\n") else line.removesuffix(b"\n") for line in lines]
    if b"\n" not in data and b"\r" in data.rstrip(b"\r"):
        with pytest.raises(BadInput, match="CR alone"):
            values(cut(data, size))
    else:
        assert values(cut(data, size)) == naive


@given(
    st.lists(st.tuples(st.just("x"), st.text('é",;|\t\r\n '))), st.sampled_from(",;|\t"), st.integers(1, 30)
)
def test_csv_round_trips_however_the_input_arrives(rows, separator, size):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("a", "b"), *rows])
    found = values(cut(text.getvalue().encode(), size), csv=True)
    assert list(map(json.loads, found)) == [{"a": a, "b": b} for a, b in rows]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (b"\xef\xbb\xbfid,name\r\n01,Zo\xc3\xab", {}),
        ("\n,\nid;name\n;\n\n01;Zoë\n".encode(), {}),
        ("id,name,,\n01,Zoë,,\n".encode(), {}),
        ('id, "name"\n01, "Zoë"\n'.encode(), {}),
        ("sep=:\nid:name\n01:Zoë\n".encode(), {}),
        ("id,name\r01,Zoë\r".encode(), {}),
        ("People, 2026\nid|name\n01|Zoë\n".encode(), {"header_line": 2}),
        ("id\tname\n01\tZoë\n".encode("utf-16"), {"encoding": "utf-16", "delimiter": "tab"}),
        ("id,name\n01,Zoë\n".encode("cp1252"), {"encoding": "cp1252"}),
    ],
)
def test_untidy_csv_gives_the_clean_result(data, options):
    assert values([data], csv=True, **options) == ['{"id":"01","name":"Zoë"}'.encode()]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"Title\na;b\n1;2\n", {"csv": True}, "line 2: .*--header-line"),
        (b"Title,,\na,b,c\n", {"csv": True}, "line 2: column 2 .*no name.*--header-line"),
        (b"a,b,a\n", {"csv": True}, "line 1: .*several columns named 'a'"),
        (b'a,b\n"1\n1",2\n3\n', {"csv": True}, "line 4: it has 1 field, .* has 2"),
        (b"a,b\n1,2,3\n", {"csv": True}, "line 2: it has 3 fields"),
        (b'a,b\n1,2\n3,"4\n5,6\n', {"csv": True}, "line 3: .*never closed"),
        (b'a,b\n"1"x,2\n', {"csv": True}, "line 2: .*closing quote"),
        (b"a,b;c\n1,2;3\n", {"csv": True}, "line 1: .*--delimiter"),
        (b"a,b\n1,2\na,b\n", {"csv": True}, "line 3: it repeats the header"),
        ("\ufeffa,b\n1,2\n\ufeffa,b\n".encode(), {"csv": True}, "line 3: it repeats the header"),
        ('\ufeff"a","b"\n1,2\n\ufeff"a","b"\n'.encode(), {"csv": True}, "line 3: it repeats the header"),
        (b"a,b\n1,2\n", {"csv": True, "key": "id"}, "line 1: .*no column 'id'"),
        (b"a,b\n1,2\n\xe9,3\n", {"csv": True}, "line 3: .*--encoding"),
        (b'{"id":1}\n\n{"di":1}\n', {"key": "id"}, "line 3: it has no field 'id'"),
        (b'{"id":[1]}\n', {"key": "id"}, "line 1: .*cannot be a key"),
        (b'{"id":1,"n":NaN}\n', {"key": "id"}, "line 1: JSON has no NaN"),
        (b'[{"id":1}]\n', {"key": "id"}, "line 1: it is not a JSON object"),
        (b'{"id":1}\n{"id":', {"key": "id"}, "line 2: it is not a whole JSON object"),
        (b'{"id":1,"a":' + b"[" * 5000, {"key": "id"}, "line 1: "),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_names_its_line_and_cause(data, options, message):
    for size in (3, len(data)):
        with pytest.raises(BadInput, match=message):
            values(cut(data, size), **options)


def test_json_keys():
    lines = [b'{"id": "a"}', b'{"id": "\\u00e9"}', b'{"id": 1.50 }', b'{"id": null}']
    (chunk,) = Format(key="id").chunks([b"\n \n".join(lines) + b"\n"])
    assert chunk == (lines, [b"a", "é".encode(), b"1.50", None])


def test_an_endless_line_or_quote_is_refused():
    with pytest.raises(BadInput, match="line 1: it is longer"):
        values(repeat(b"x" * (1 << 20)))
    with pytest.raises(BadInput, match=r"line 2: .*quote left open"):
        values([b'a,b\n1,"', *repeat(b"x" * (1 << 20) + b"\n", 20)], csv=True)


def test_the_longest_line_is_accepted():
    line = b"x" * MAX_RECORD_BYTES
    assert values(cut(line + b"\r\nnext\n", 1 << 20)) == [line, b"next"]
