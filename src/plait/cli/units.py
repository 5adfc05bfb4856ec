"""Durations, sizes and places in the log, as people type and read them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from plait.cli.failures import Misuse

FOREVER = ("forever", "unlimited")
_NUMBER = r"[0-9]{1,18}(?:\.[0-9]{1,18})?"
_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_MS_BY_WORD = _MS | {
    word: ms
    for words, ms in {
        "w week weeks": 7 * _MS["d"],
        "day days": _MS["d"],
        "hr hrs hour hours": _MS["h"],
        "min mins minute minutes": _MS["m"],
        "sec secs second seconds": _MS["s"],
    }.items()
    for word in words.split()
}
_DECIMAL = {"PB": 10**15, "TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3}
_BINARY = {"PiB": 1 << 50, "TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10}
_BYTES_BY_WORD = {unit.lower(): size for unit, size in (_DECIMAL | _BINARY | {"B": 1, "": 1}).items()}


def parse_duration(text: str) -> timedelta | None:
    """None is for ever."""
    if text.strip().lower() in FOREVER:
        return None
    if (duration := _duration(text)) is None:
        raise Misuse(f"{text!r} is not a duration; write 30s, 10m, 12h, 7d, 2w, 1h30m or forever")
    return duration


def parse_size(text: str) -> int | None:
    """None is no limit."""
    if text.strip().lower() in FOREVER:
        return None
    match = re.fullmatch(rf"({_NUMBER}) *([a-z]*)", text.strip().lower())
    if match and match[2] in _BYTES_BY_WORD:
        size = Decimal(match[1]) * _BYTES_BY_WORD[match[2]]
        if size < 1 << 62 and (match[2] or size == int(size)):
            return int(size)
    raise Misuse(f"{text!r} is not a size; write 10GB, 512MiB, a number of bytes, or forever")


def parse_place(text: str) -> int | datetime:
    """Digits alone are a position. Anything else is a time, which must mean the same everywhere."""
    text = text.strip()
    if re.fullmatch(r"[0-9]{1,18}", text):
        return int(text)
    with suppress(OverflowError):
        if (ago := _duration(text.removesuffix("ago"))) is not None:
            return datetime.now(UTC) - ago
    try:
        time = datetime.fromisoformat(text)
        local = time.astimezone().isoformat()
    except (ValueError, OverflowError):
        raise Misuse(
            f"{text!r} is not a position or a time; write a position (1200), how long ago (10m, 2h, 7d)"
            " or an ISO 8601 time (2026-03-01T12:00Z)"
        ) from None
    if time.tzinfo is None:
        raise Misuse(
            f"{text!r} has no time zone; write {time.isoformat()}Z for UTC, or {local} for local time"
        )
    return time


def show_duration(ms: int) -> str:
    parts = []
    for unit, size in _MS.items():
        count, ms = divmod(ms, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def show_size(size: int) -> str:
    """Rounded."""
    return next((f"{size / one:.1f} {unit}" for unit, one in _DECIMAL.items() if size >= one), f"{size} B")


def show_limit(size: int) -> str:
    """Exact, in the largest unit that divides it."""
    units = sorted((_DECIMAL | _BINARY).items(), key=lambda unit: -unit[1])
    return next((f"{size // one}{unit}" for unit, one in units if size and size % one == 0), f"{size}B")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def at_least(figure: object, stale: bool) -> str:
    """One that rests on a partition's end is only a lower bound while no replica confirms that."""
    return f"at least {figure}" if stale else str(figure)


def _duration(text: str) -> timedelta | None:
    part = rf"({_NUMBER}) *([A-Za-z]+) *"
    if not re.fullmatch(f"(?:{part})+", text.strip()):
        return None
    parts = re.findall(part, text)
    if any(word == "M" or word.lower() not in _MS_BY_WORD for _, word in parts):  # M may mean months
        return None
    with suppress(OverflowError):
        ms = sum(Decimal(number) * _MS_BY_WORD[word.lower()] for number, word in parts)
        return timedelta(milliseconds=int(ms))
    return None
