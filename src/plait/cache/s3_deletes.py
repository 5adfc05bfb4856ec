"""S3 answers a bulk delete with 200 even if it refuses every key, and s3fs drops the list of those."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# fsspec runs a call on its own loop, but in a copy of the caller's context.
_refused: ContextVar[list[dict[str, str]]] = ContextVar("refused")


def note_refusals(fs: Any) -> None:
    async def call_s3(method: str, *arguments: Any, **options: Any) -> Any:
        reply = await type(fs)._call_s3(fs, method, *arguments, **options)
        if method == "delete_objects":
            _refused.get([]).extend(reply.get("Errors", ()))
        return reply

    fs._call_s3 = call_s3


@contextmanager
def raising_refusals() -> Iterator[None]:
    """Only at the end, so that none of the block's deletes is still under way."""
    refused: list[dict[str, str]] = []
    token = _refused.set(refused)
    try:
        yield
    finally:
        _refused.reset(token)
    if refused:
        from botocore.exceptions import ClientError  # they come with s3fs, which is an extra
        from s3fs.errors import translate_boto_error

        first = refused[0]
        message = f"S3 did not delete {len(refused)} file(s), such as {first['Key']}: {first.get('Message')}"
        raise translate_boto_error(ClientError({"Error": first}, "DeleteObjects"), message)
