"""Reports go to stdout, and messages to stderr."""

import sys
from collections.abc import Iterable, Sequence

import msgspec

# Wide enough that a cell is never cut or folded, so a name can be copied or found with grep.
TABLE_COLUMNS = 10_000


def say(message: str) -> None:
    print(message, file=sys.stderr)


def print_json(report: object) -> None:
    write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")


def write(data: bytes) -> None:
    """Write all of it now. Under PYTHONUNBUFFERED, `sys.stdout.buffer` might take only a part."""
    with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.write(data)


def printable(value: object) -> str:
    """Any client may name a group or itself, and must not thereby steer an operator's terminal."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {printable(value)}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*map(str.upper, headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=TABLE_COLUMNS)
    with console.capture() as captured:  # rich would exit by itself on a closed pipe
        console.print(table)
    print("\n".join(map(str.rstrip, captured.get().splitlines())))
