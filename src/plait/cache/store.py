"""The wrapped filesystem, and what must be known of it: which version a file is, and when a write is over."""

import errno
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from fsspec.utils import tokenize

from plait.cache import s3_deletes
from plait.cache.listing import Listing
from plait.cache.names import Naming, filesystem_class
from plait.cache.stats import Stats

PARALLEL_CALLS = 16
# Two writes within one tick of the store's clock get the same time, so a recent time names no version.
SETTLED_SECONDS = 60.0

T = TypeVar("T")
Info = dict[str, Any]

_TAGS = ("ETag", "etag", "generation")  # each changes with the content
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")
# Several requests for one read might get different versions.
_ONE_REQUEST = {"s3": {"max_concurrency": 1}, "gs": {"concurrency": 1}}
_REFUSALS = (
    *(FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError),
    *(ValueError, TypeError, NotImplementedError),
)
_REFUSING_ERRNOS = (errno.EINVAL, errno.ENOTEMPTY, errno.ENOSPC, errno.ENAMETOOLONG)
_UNSENT = (  # botocore's errors for a request that it could not make
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "ProfileNotFound"),
    *("TokenRetrievalError", "SSOTokenLoadError", "UnauthorizedSSOTokenError", "ParamValidationError"),
)


class FileChanged(OSError):
    """An open file was replaced, and the part that was asked for is no longer to be had. Open it again."""


class Store:
    def __init__(self, protocol: str, options: dict[str, Any], stats: Stats) -> None:
        kind = filesystem_class(protocol)
        self.is_s3 = kind.__module__.startswith("s3fs.")
        fixed = {"use_listings_cache": False, "skip_instance_cache": True}
        self.fs = kind(**options | fixed | ({"local_expiry_check": True} if self.is_s3 else {}))
        if self.is_s3:
            s3_deletes.note_refusals(self.fs)
        self.naming = Naming(self.fs)
        self.listing = Listing(self.fs)
        if self.is_s3:  # new credentials find the same blocks, once S3 has told them the ETag
            endpoint = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
            options = {"endpoint_url": endpoint}
        self._identity = tokenize(self.naming.protocol, sorted(options.items()))
        self._stats = stats

    def version(self, path: str, info: Info, *, is_followed: bool) -> bytes | None:
        """What names this content. If only a random name can, it lasts while `info` is known to hold."""
        if info.get("type") != "file" or info.get("size") is None:
            return None
        if info.get("contentEncoding") == "gzip":  # Google gives neither its ranges nor its true size
            return None
        if self.is_s3 or (_tag(info) and self.naming.protocol not in ("http", "https")) or _is_settled(info):
            return repr((self._identity, path, _stamp(info))).encode(errors="backslashreplace")
        return secrets.token_bytes(16) if is_followed else None

    def read(self, path: str, info: Info, start: int, end: int) -> bytes:
        """Of the version that `info` describes, or else it raises FileChanged."""
        self._stats.store_calls += 1
        try:
            if self.is_s3:  # s3fs compares the reply's ETag with that in `details`, which saves a call
                with self.fs.open(path, size=info["size"], cache_type="none") as file:
                    file.details = info
                    file.seek(start)
                    data: bytes = file.read(end - start)
            else:
                data = self.fs.cat_file(path, start=start, end=end)
        except OSError as error:
            if type(error).__name__ != "FileExpired" and self._is_still(path, info):
                raise
        else:
            if len(data) == end - start and (self.is_s3 or self._is_still(path, info)):
                return data
        raise FileChanged(errno.ESTALE, "The file was changed while it was being read", path)

    def read_plainly(self, path: str, start: int | None, end: int | None) -> bytes:
        self._stats.store_calls += 1
        one_request = _ONE_REQUEST.get(self.naming.protocol, {})
        data: bytes = self.fs.cat_file(path, start=start, end=end, **one_request)
        return data

    def copy_to_move(self, source: str, target: str) -> None:
        """On return, the source may be deleted."""
        try:
            if self.is_s3 and source.endswith("/"):
                self._copy_marker(source, target)
            else:
                self.fs.copy([source], [target], on_error="raise")
        except FileNotFoundError:
            if not self.fs.isdir(source):  # on S3 a folder is no object
                raise
        else:  # adlfs only begins a copy, whose target is empty until it ends
            if self.naming.protocol == "abfs" and self.fs.size(source) != self.fs.size(target):
                raise OSError(errno.EINPROGRESS, f"Azure is still copying to {target}, so this stays", source)

    def is_over(self, error: BaseException) -> bool:
        """Whether a write that raised this is sure not to land later."""
        if isinstance(error, _REFUSALS) or self.naming.is_local:
            return True
        if self.is_s3 and (type(error).__name__ in _UNSENT or _is_refused_by_s3(error)):
            return True
        if type(error) is OSError:  # gcsfs has only words for a 403
            return error.errno in _REFUSING_ERRNOS or str(error).startswith("Forbidden: ")
        return getattr(error, "status_code", None) in (401, 403)  # as Azure's errors have

    def has_other_links(self, url: str) -> bool:
        with suppress(OSError, ValueError):
            return self.naming.is_local and _is_hard_linked(self.fs.info(url))
        return False

    def each(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Several at a time, if the store suits that. None is still running when it returns or fails."""
        if len(calls) < 2 or not self.fs.async_impl:
            return [call() for call in calls]
        pool = ThreadPoolExecutor(PARALLEL_CALLS, "plait-cache")
        futures = [pool.submit(call) for call in calls]
        try:
            return [future.result() for future in futures]
        except Exception as first:
            pool.shutdown(cancel_futures=True)
            errors = (future.exception() for future in futures if not future.cancelled())
            gravest = next((error for error in errors if error and not self.is_over(error)), first)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        raise gravest

    def _copy_marker(self, source: str, target: str) -> None:
        """The key of a folder on S3, from which s3fs would strip the slash. A bucket's root has none."""
        old, new = (self.fs._strip_protocol(path).partition("/") for path in (source, target))
        if old[2] and new[2]:
            marker = {"Bucket": old[0], "Key": f"{old[2]}/"}
            self.fs.call_s3("copy_object", Bucket=new[0], Key=f"{new[2]}/", CopySource=marker)

    def _is_still(self, path: str, info: Info) -> bool:
        self._stats.store_calls += 1
        try:
            return _stamp(self.fs.info(path)) == _stamp(info)
        except FileNotFoundError:
            return False


def is_linked(info: Info) -> bool:
    """Then it can change through another path, of which this one would hear nothing."""
    return bool(info.get("islink")) or _is_hard_linked(info)


def _is_hard_linked(info: Info) -> bool:
    return bool(info.get("type") == "file" and info.get("nlink", 1) > 1)


def _is_refused_by_s3(error: BaseException) -> bool:
    """s3fs gives botocore's error, which has S3's reply, as the cause of its own."""
    reply = getattr(error.__cause__ or error, "response", None)
    if not isinstance(reply, dict):
        return False
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return bool(400 <= status < 500 or reply.get("Error", {}).get("Code") == "SlowDown")


def _tag(info: Info) -> object:
    return next((info[field] for field in _TAGS if info.get(field)), None)


def _stamp(info: Info) -> tuple[object, ...]:
    return info.get("size"), _tag(info), info.get("ino"), *(str(info.get(field)) for field in _TIMES)


def _is_settled(info: Info) -> bool:
    """Without an inode, another file of the same size and time could be moved here unnoticed."""
    if not info.get("ino") or not isinstance(info.get("mtime"), int | float | datetime):
        return False
    times = [info.get(field) for field in _TIMES]
    seconds = [at.timestamp() if isinstance(at, datetime) else at for at in times]
    return max(at for at in seconds if isinstance(at, int | float)) < time.time() - SETTLED_SECONDS
