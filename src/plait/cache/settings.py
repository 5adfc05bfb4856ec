"""How a cache is set up."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import plait

DEFAULT_NAMESPACE = "plait-cache"
MIN_LEASE_SECONDS, MAX_LEASE_SECONDS = 0.5, 60.0
MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 1 << 10, 32 << 20


@dataclass(frozen=True, slots=True)
class Settings:
    server: str | tuple[str, ...] | None = None
    namespace: str = DEFAULT_NAMESPACE
    consistency: Literal["strong", "eventual"] = "strong"
    cache_dir: str | os.PathLike[str] | None = None
    max_bytes: int = 10 << 30
    max_entries: int = 100_000
    block_bytes: int = 1 << 20
    max_age: float | None = 300.0
    mounts: tuple[str, ...] | None = None
    refresh: tuple[str, ...] = ()
    lease: float = 5.0
    timeout: float = 10.0

    def __post_init__(self) -> None:
        if self.consistency not in ("strong", "eventual"):
            raise plait.Invalid(f"consistency is 'strong' or 'eventual', not {self.consistency!r}")
        _check("max_bytes", self.max_bytes, int, 0, 1 << 62)
        _check("max_entries", self.max_entries, int, 1, 1 << 62)
        _check("block_bytes", self.block_bytes, int, MIN_BLOCK_BYTES, MAX_BLOCK_BYTES)
        _check("lease", self.lease, float, MIN_LEASE_SECONDS, MAX_LEASE_SECONDS)
        _check("timeout", self.timeout, float, 0.1, 86_400)
        if self.max_age is not None:
            _check("max_age", self.max_age, float, 0, float("inf"))
        # Neither call connects. They refuse a bad address or name here, and not on a thread later.
        plait.aconnect(self.server).namespace(self.namespace)

    @property
    def is_strong(self) -> bool:
        return self.consistency == "strong"

    @property
    def folder(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plait"
        return Path(self.cache_dir or default).expanduser().absolute()


def _check(name: str, value: float, kind: type, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, kind)) or not least <= value <= most:
        noun = "a whole number" if kind is int else "a number of seconds"
        raise plait.Invalid(f"{name} is {noun} from {least} to {most}, not {value!r}")
