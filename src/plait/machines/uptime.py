"""The clock by which a machine's home times its clients."""

import asyncio

TICK_SECONDS = 0.1
MAX_STEP_SECONDS = 0.4


class Uptime:
    """It stands still while this server is paused, so that the pause is not blamed on its clients."""

    def __init__(self) -> None:
        self._now = asyncio.get_running_loop().time
        self._ticked_at = self._now()
        self._seconds = 0.0

    def seconds(self) -> float:
        return self._seconds + min(self._now() - self._ticked_at, MAX_STEP_SECONDS)

    async def tick(self) -> None:
        await asyncio.sleep(TICK_SECONDS)
        self._seconds, self._ticked_at = self.seconds(), self._now()
