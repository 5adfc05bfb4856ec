"""An event loop that may run beside the user's, in one process."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


class SideLoop:
    """It knows its own tasks.

    `asyncio.run` ends by scanning those of the whole process, and starts again whenever another thread makes
    one. Beside a busy loop that takes minutes, or fails.
    """

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop.set_task_factory(self._create_task)
        self.call_soon_threadsafe = self._loop.call_soon_threadsafe

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """As `asyncio.run`: what is left is cancelled, and the loop closed."""
        try:
            return self._loop.run_until_complete(main)
        finally:
            try:
                self._loop.run_until_complete(self._end())
            finally:
                self._loop.close()

    def other_tasks(self) -> set[asyncio.Task[Any]]:
        return {task for task in self._tasks if not task.done()} - {asyncio.current_task()}

    def _create_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = asyncio.Task(work, loop=loop, **options)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _end(self) -> None:
        if left := self.other_tasks():
            for task in left:
                task.cancel()
            await asyncio.wait(left)
        await self._loop.shutdown_asyncgens()
        await self._loop.shutdown_default_executor()
