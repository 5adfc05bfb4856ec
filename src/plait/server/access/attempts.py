"""Limits how fast passwords can be guessed."""

from collections import deque

from plait.errors import NotNow

WINDOW_SECONDS = 60
MAX_FAILURES_OF_USER = 10  # from one host
MAX_FAILURES_OF_HOST = 100
MAX_REMEMBERED = 100_000


class Attempts:
    """Failures count against their host, so that a stranger cannot lock a user out everywhere."""

    def __init__(self) -> None:
        self._failures: dict[tuple[str, str | None], deque[float]] = {}  # the least recent first

    def check(self, host: str, user: str, now: float) -> None:
        for key in ((host, user), (host, None)):
            times = self._failures.get(key)
            if times and len(times) == times.maxlen and (wait := times[0] + WINDOW_SECONDS - now) > 0:
                raise NotNow(f"too many failed logins from {host}; try again in {wait + 1:.0f} s")

    def failed(self, host: str, user: str, now: float) -> None:
        failures = self._failures
        for key, most in (((host, user), MAX_FAILURES_OF_USER), ((host, None), MAX_FAILURES_OF_HOST)):
            failures[key] = failures.pop(key, deque(maxlen=most))
            failures[key].append(now)
        while len(failures) > MAX_REMEMBERED or failures[next(iter(failures))][-1] < now - WINDOW_SECONDS:
            del failures[next(iter(failures))]
