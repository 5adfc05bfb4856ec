"""A client in a process of its own, so that its CPU time and memory are its alone."""

import multiprocessing
import pkgutil
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any, Self

from benchmarks.errors import BenchmarkError
from benchmarks.usage import Usage

CALL_TIMEOUT_SECONDS = 900


class ClientProcess:
    """Runs `benchmarks.clients.<client>`, which is given by name so that only the child imports it."""

    def __init__(self, client: str, address: str) -> None:
        self._client = client
        self.worked_seconds = 0.0  # how warm it is
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve, args=(client, address, child_pipe), daemon=True)
        self._process.start()
        child_pipe.close()
        assert self._process.pid is not None
        self.usage = Usage(self._process.pid)
        self._reply("import")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def call(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, arguments))
        return self._reply(method)

    def _reply(self, step: str) -> Any:
        if not self._pipe.poll(CALL_TIMEOUT_SECONDS):
            raise BenchmarkError(f"{self._client}: {step} took over {CALL_TIMEOUT_SECONDS} s")
        try:
            result, failure = self._pipe.recv()
        except EOFError:
            raise BenchmarkError(f"{self._client}: the process died during {step}") from None
        if failure:
            raise BenchmarkError(f"{self._client}: {step} failed\n{failure}")
        return result


def _serve(client_name: str, address: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    try:
        client = pkgutil.resolve_name(f"benchmarks.clients.{client_name}")(address)
        pipe.send((None, None))
        while True:
            method, arguments = pipe.recv()
            pipe.send((getattr(client, method)(*arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))
