"""How a blocking handle is made from an asyncio one."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from plait.client.reading import Run

STEP_ITEMS = 200

P = ParamSpec("P")
T = TypeVar("T")
Handle = TypeVar("Handle")


class Face(Generic[Handle]):
    """Its calls are those of the asyncio handle, made on the client's thread. Any thread may use it."""

    def __init__(self, handle: Handle, run: Run) -> None:
        self._handle = handle
        self._run = run

    def __repr__(self) -> str:
        return repr(self._handle).replace("Async", "", 1)


def blocking(
    method: Callable[Concatenate[Handle, P], Coroutine[Any, Any, T]], *, waits: bool = True
) -> Callable[Concatenate[Face[Any], P], T]:
    """A call that never `waits`, such as one that only adds to a draft, runs on the caller's thread."""

    @wraps(method)
    def call(self: Face[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = (self._run if waits else _run_here)(lambda: method(self._handle, *args, **kwargs))
        return result

    return call


def _run_here(work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    try:
        work().send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("the call has waited")


def in_steps(items: AsyncIterator[T], run: Run) -> Iterator[T]:
    """Many items for each trip to the client's thread."""

    async def step() -> list[T]:
        some = []
        async for item in items:
            some.append(item)
            if len(some) == STEP_ITEMS:
                break
        return some

    while some := run(step):
        yield from some
