"""Ways to spoil good input. PLAIT_FUZZ=N makes every test here go on N times as long."""

import os
from contextlib import contextmanager

from msgspec import msgpack

_BYTES = [b"\xff" * 4, b"\x7f\xff\xff\xff", b"\x80\0\0\0", b"\xff\xfe", b"\xff\xff", b"\0", b"\xff" * 8]
_WORDS = [
    *"\0\r\n\t \"'\\,;:=@/?&#%*.-+[]{}0\u0663\u00b2\u2028\ufeff\udcff",
    *("", "..", "%00", "%ff", "1e999", "nan", "-1", "9" * 18, "9" * 5000, "[" * 2000, "~nobody-at-all"),
]
_NUMBERS = [-(1 << 63), -1, 0, 1, 2, 1 << 20, (1 << 31) - 1, 1 << 31, 1 << 62, (1 << 63) - 1, (1 << 64) - 1]
_VALUES = [None, True, 0.5, "", "\0", "é" * 300, "__ordered", "t.ordered", b"", b"\xc1", b"\xa1\xff", [], {}]


def rounds(usual):
    return usual * int(os.environ.get("PLAIT_FUZZ", "1"))


def damaged(data, rng, keep=0):
    """The first `keep` bytes stay."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(keep, len(data) + 1)
        patch = rng.choice(_BYTES) if rng.random() < 0.5 else rng.randbytes(rng.randint(0, 4))
        data[at : at + (len(patch) if rng.random() < 0.8 else rng.randint(0, 4))] = patch
    return bytes(data)


def garbled(text, rng):
    """With pieces lost or repeated, and with characters that mean something to some parser."""
    for _ in range(rng.randint(1, 2)):
        at, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        patch = rng.choice(_WORDS) if rng.random() < 0.8 else text[other : other + rng.randint(1, 12)]
        text = text[:at] + patch + text[at + rng.choice([0, 0, 1, 3]) :]
    return text


def garbled_bytes(text, rng):
    return garbled(text, rng).encode(errors="surrogateescape")


def twisted(packed, rng):
    """Still msgpack, and mostly of the same shape, so that it gets past the decoder."""
    places, top = [], [msgpack.decode(packed)]

    def visit(holder):
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            places.append((holder, key))
            if isinstance(value, list | dict):
                visit(value)

    visit(top)
    holder, key = rng.choice(places)
    alike = [other for other in _NUMBERS + _VALUES if type(other) is type(holder[key])]
    if isinstance(holder[key], list):
        alike.append(holder[key] * 2)
    holder[key] = rng.choice(alike if alike and rng.random() < 0.7 else _NUMBERS + _VALUES)
    return msgpack.encode(top[0])


def spoilt(packed, rng):
    return rng.choice([damaged, twisted])(packed, rng)


@contextmanager
def refused_only_by(errors, given, outcomes):
    """Counts in `outcomes` whether the block took the input. Any other exception fails, and shows that."""
    try:
        yield
    except errors:
        outcomes["refused"] += 1
    except Exception as error:
        error.add_note(f"the input was {given!r:.500}")
        raise
    else:
        outcomes["taken"] += 1
