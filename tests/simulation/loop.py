"""Virtual time. Each simulated process is an event loop of its own, and one scheduler runs them all."""

import asyncio
import heapq
import traceback
from collections import deque
from collections.abc import Callable
from itertools import count

STEP_SECONDS = 1e-6  # what a callback costs, so that a loop that polls the clock ends
MAX_STEPS = 3_000_000


class Stuck(Exception):
    """The run can never end."""


class Scheduler:
    def __init__(self) -> None:
        self.now = 0.0
        self.steps = 0
        self.closing = False
        self.ready: deque[tuple[Process, asyncio.Handle]] = deque()
        self.timers: list[tuple[float, int, Process, asyncio.Handle]] = []
        self.serials = count()
        self.processes: list[Process] = []
        self.errors: list[str] = []
        # Kept to the end, or the garbage collector would run a crashed task's cleanup at a time of its own.
        self.tasks: list[asyncio.Task] = []

    def run(self, main: asyncio.Task) -> object:
        """Ends early at the first of `errors`, which makes the rest of the run meaningless."""
        self._run_until(lambda: main.done() or bool(self.errors))
        if not main.done():
            raise Stuck(self.errors[0])
        return main.result()

    def unhandled(self) -> list[str]:
        """The exceptions of callbacks, and of tasks that nobody has asked, or was just about to ask."""
        lost = [
            task.exception()
            for task in self.tasks
            if task._log_traceback and not any(task in handle._args for handle in task.get_loop().due())
        ]
        return self.errors + ["".join(traceback.format_exception(error)) for error in lost]

    def close(self) -> None:
        """Unwind every task, after the run has been judged."""
        self.closing = True
        self.timers.clear()
        while pending := [task for task in self.tasks if not task.done()]:
            for process in self.processes:
                process.alive = False
                process.thaw()
            for task in pending:
                task.cancel()
            self.steps = 0
            self._run_until(lambda: not self.ready)
        self.unhandled()

    def _run_until(self, done: Callable[[], bool]) -> None:
        ready, timers = self.ready, self.timers
        try:
            while not done():
                if timers and (not ready or timers[0][0] <= self.now):
                    when, _, process, handle = heapq.heappop(timers)
                    if not handle.cancelled():
                        self.now = max(self.now, when)
                        ready.append((process, handle))
                    continue
                if not ready or self.steps > MAX_STEPS:
                    raise Stuck(f"no end after {self.steps} steps and {self.now:.0f} s")
                process, handle = ready.popleft()
                if process.frozen:
                    process.held.append(handle)
                elif not handle.cancelled():
                    self.steps += 1
                    self.now += STEP_SECONDS
                    asyncio._set_running_loop(process)
                    handle._run()
        finally:
            asyncio._set_running_loop(None)


class _Task(asyncio.Task):
    """Hashed by its number and not its address, so that a set of tasks has the same order in every run."""

    def __init__(self, coroutine, process: "Process", **options) -> None:
        self._serial = next(process.scheduler.serials)
        super().__init__(coroutine, loop=process, **options)

    def __hash__(self) -> int:
        return self._serial


class Process(asyncio.AbstractEventLoop):
    """A pause freezes all its callbacks. A crash is a pause without an end, so no cleanup code runs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.alive = True
        self.frozen = False
        self.held: list[asyncio.Handle] = []
        scheduler.processes.append(self)

    def kill(self) -> None:
        self.alive, self.frozen = False, True

    def pause(self) -> None:
        self.frozen = True

    def resume(self) -> None:
        if self.alive:
            self.thaw()

    def thaw(self) -> None:
        self.frozen = False
        self.scheduler.ready.extendleft((self, handle) for handle in reversed(self.held))
        self.held.clear()

    def due(self) -> list[asyncio.Handle]:
        """The callbacks that it would run next, but for a crash or a pause."""
        return [handle for handle in self.held if not handle.cancelled()]

    def time(self) -> float:
        return self.scheduler.now

    def call_soon(self, callback, *args, context=None) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        self.scheduler.ready.append((self, handle))
        return handle

    def call_later(self, delay, callback, *args, context=None) -> asyncio.TimerHandle:
        return self.call_at(self.scheduler.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self.scheduler.timers, (when, next(self.scheduler.serials), self, handle))
        return handle

    def create_future(self) -> asyncio.Future:
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options) -> asyncio.Task:
        task = _Task(coro, self, **options)
        self.scheduler.tasks.append(task)
        if self.scheduler.closing:
            task.cancel()
        return task

    def call_exception_handler(self, context) -> None:
        error = context.get("exception")
        trace = traceback.format_exception(error) if error else []
        self.scheduler.errors.append("".join([context["message"], "\n", *trace]))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def _timer_handle_cancelled(self, handle) -> None:
        pass
