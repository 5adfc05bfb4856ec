"""S3 answers a bulk delete with 200 even if it refuses every key, and s3fs drops the list of those."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from plait.cache.names import ancestors


class _Deletes(NamedTuple):
    folders: set[str]  # of the paths that were sent
    refused: dict[str, dict[str, str]]  # S3's error, by path


# fsspec runs a call on its own loop, but in a copy of the caller's context.
_deletes: ContextVar[_Deletes] = ContextVar("deletes")


def note_refusals(fs: Any) -> None:
    async def call_s3(method: str, *arguments: Any, **options: Any) -> Any:
        reply = await type(fs)._call_s3(fs, method, *arguments, **options)
        if method == "delete_objects" and (deletes := _deletes.get(None)):
            bucket = options["Bucket"]
            for sent in options["Delete"]["Objects"]:
                deletes.folders.update(ancestors(f"{bucket}/{sent['Key']}"))
            deletes.refused.update((f"{bucket}/{error['Key']}", error) for error in reply.get("Errors", ()))
        return reply

    fs._call_s3 = call_s3


@contextmanager
def raising_refusals(fs: Any) -> Iterator[None]:
    """Only at the end, so that none of the block's deletes is still under way."""
    token = _deletes.set(deletes := _Deletes(set(), {}))
    try:
        yield
    finally:
        _deletes.reset(token)
    # s3fs sends the names of folders too. They are no objects, and a policy for "folder/*" refuses them.
    if kept := [path for path in deletes.refused if path not in deletes.folders or fs.isfile(path)]:
        from botocore.exceptions import ClientError  # they come with s3fs, which is an extra
        from s3fs.errors import translate_boto_error

        error = deletes.refused[kept[0]]
        message = f"S3 did not delete {len(kept)} file(s), such as {kept[0]}: {error.get('Message')}"
        raise translate_boto_error(ClientError({"Error": error}, "DeleteObjects"), message)
