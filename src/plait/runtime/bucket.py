"""Object storage: what Plait asks of a bucket, and obstore's answer for S3, GCS, Azure and directories."""

import asyncio
import atexit
import os
import re
import secrets
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from glob import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

from plait.errors import Invalid, NotFound, NotNow
from plait.runtime.disk import make_directory, sync_path
from plait.runtime.paths import expanded
from plait.runtime.seams import Buffer

CONNECT_SECONDS = 3
READ_SECONDS = 10  # of silence
WRITE_SECONDS = 120  # for one request
RETRIES = 2
RETRY_SECONDS = 3  # no retry begins later than this
EXIT_SECONDS = 0.1

# Without one of these sets of variables obstore asks the cloud's metadata address, whatever else is set.
_CREDENTIALS: dict[str, list[tuple[str, ...]]] = {
    "s3": [("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN")],
    "gs": [("GOOGLE_APPLICATION_CREDENTIALS",), ("GOOGLE_SERVICE_ACCOUNT",), ("GOOGLE_SERVICE_ACCOUNT_KEY",)],
    "az": [
        ("AZURE_STORAGE_ACCOUNT_KEY",),
        ("AZURE_STORAGE_SAS_KEY",),
        ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET"),
        ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE"),
    ],
}
_OPTIONS = {
    "s3": ("endpoint", "region", "credentials"),
    "gs": ("credentials",),
    "az": ("endpoint", "credentials"),
}
# Beside the option `endpoint`, these choose among the buckets of one name.
_SITE_VARIABLES = {
    "s3": ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "gs": (),
    "az": ("AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_SECRET_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_\w*(KEY|KEY_ID|SECRET|TOKEN)")
_SHORTEST_SECRET = 4


class BucketError(NotNow):
    """The bucket did not answer, or refused. A write may still have been applied, or be applied later."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "bucket")


class MissingObject(NotFound):
    """The bucket answered, and has no such object."""


class Listed(NamedTuple):
    key: str
    size: int


class Bucket(Protocol):
    """Keys are paths such as `a/b/c`. Any call may raise BucketError. `str` is the URL without options."""

    site: int  # a checksum of the endpoint, which tells buckets of one name apart

    async def put(self, key: str, data: Buffer) -> None:
        """The object appears whole or not at all, and is durable on return."""

    async def put_if_absent(self, key: str, data: Buffer) -> bool:
        """False if the key was taken, which a lost answer to this very call can bring about."""

    async def get(self, key: str, at: int = 0, size: int | None = None) -> bytes:
        """Fewer than `size` bytes only at the object's end. Raises MissingObject."""

    def list(self, folder: str = "") -> AsyncIterator[Listed]:
        """Every object under `folder/`, at any depth and in no set order."""

    async def delete(self, keys: Sequence[str]) -> None:
        """Some may be missing."""

    async def tidy(self, folder: str) -> None:
        """Remove what `list` does not show, such as the remains of a crash. No put there may be under way."""


def open_bucket(url: str) -> Bucket:
    """From `s3://`, `gs://`, `az://`, `file://` or a path. It sends nothing yet. Raises Invalid."""
    if find_spec("obstore") is None:
        raise Invalid("object storage needs obstore: pip install 'plait[s3]'")
    if not url:
        raise Invalid("the bucket's URL is empty")
    if "://" not in url:
        if misspelt := re.match(r"\s*(s3|gs|az|file)(:|//)", url, re.IGNORECASE):
            raise Invalid(f"the bucket's URL is malformed: it should begin with {misspelt[1].lower()}://")
        return _Directory(expanded(url))
    try:
        parts = urlsplit(url)
    except ValueError:
        raise Invalid("the bucket's URL is malformed") from None
    if "@" in parts.netloc or "@" in unquote(parts.query):
        raise Invalid("a bucket's URL may not hold credentials; give them in environment variables")
    if parts.scheme == "file" and parts.netloc in ("", "localhost"):
        return _Directory(Path(unquote(parts.path)))
    name = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    if parts.scheme not in _OPTIONS or not parts.netloc:
        raise Invalid(f"{name} is not s3://BUCKET, gs://BUCKET, az://CONTAINER, file:///PATH or a path")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if options.keys() - _OPTIONS[parts.scheme]:
        raise Invalid(f"{name} has an unknown option; it takes {', '.join(_OPTIONS[parts.scheme])}")
    if not re.match("https?://.", options.get("endpoint", "http://.")):
        raise Invalid(f"the endpoint of {name} must begin with https:// or http://")
    if parts.scheme == "s3" and "endpoint" in options and os.environ.get("AWS_ENDPOINT_URL_S3"):
        raise Invalid(f"AWS_ENDPOINT_URL_S3 would override the endpoint of {name}; give only one of them")
    _require_credentials(name, parts.scheme, options.pop("credentials", None))
    site = [options.get("endpoint"), *map(os.environ.get, _SITE_VARIABLES[parts.scheme])]
    try:
        reader, writer = _connect(name, options, READ_SECONDS), _connect(name, options, WRITE_SECONDS)
        return _Store(name, reader, writer, zlib.crc32(" ".join(filter(None, site)).encode()))
    except Exception as error:
        raise Invalid(f"the bucket {name} cannot be used: {_reason(error)}") from None


def _require_credentials(name: str, scheme: str, choice: str | None) -> None:
    if choice not in (None, "machine"):
        raise Invalid(f"the option `credentials` of {name} can only be `machine`")
    if not choice and not any(all(map(os.environ.get, names)) for names in _CREDENTIALS[scheme]):
        raise Invalid(
            f"there are no credentials for {name}: set {' and '.join(_CREDENTIALS[scheme][0])},"
            " or add ?credentials=machine to the URL to use this machine's role"
        )


def _connect(name: str, options: dict[str, str], silence_seconds: int) -> Any:
    from obstore.store import from_url

    config: Any = dict(options)
    if name.startswith("s3:"):  # Object Lock refuses a put without one, and the signature needs this anyway
        config["checksum_algorithm"] = "SHA256"
    return from_url(
        name,
        config=config,
        client_options={
            "allow_http": True,  # it matters only to an endpoint that is spelt so
            "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
            "read_timeout": timedelta(seconds=silence_seconds),
            "timeout": timedelta(seconds=WRITE_SECONDS),
        },
        retry_config={
            "max_retries": RETRIES,
            "retry_timeout": timedelta(seconds=RETRY_SECONDS),
            "backoff": {
                "init_backoff": timedelta(seconds=0.05),
                "max_backoff": timedelta(seconds=1),
                "base": 2,
            },
        },
    )


def _reason(error: Exception) -> str:
    """In a few words. obstore's own text can quote a signed URL, and a reply that quotes the request."""
    text = str(error)
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return f"it answered {code[1]}"
    if status := re.search(r"status code: (\d{3}[\w ]*)", text):
        return f"it answered {status[1].strip()}"
    if "TimedOut" in text or "Timeout" in text:
        return "it did not answer in time"
    if cause := re.search(r'\bOs \{[^}]*?message: "([^"]+)"|"(dns error)"|(InvalidCertificate)', text):
        return next(filter(None, cause.groups())).lower()
    text = re.sub(r"\?\S+", "", text.partition("\n")[0])
    for variable, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(variable) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "...")
    return text[:300] or type(error).__name__


def _let_threads_leave() -> None:
    """obstore's thread may still be handing over a result, and aborts the process if Python ends first.

    There is no call that waits for it: https://github.com/PyO3/pyo3-async-runtimes/issues/40
    """
    time.sleep(EXIT_SECONDS)


class _Store:
    def __init__(self, name: str, reader: Any, writer: Any, site: int = 0) -> None:
        self.site = site
        self._name = name
        self._reader = reader
        self._writer = writer  # an upload is silent until it ends, so it needs a longer timeout
        atexit.unregister(_let_threads_leave)
        atexit.register(_let_threads_leave)

    def __str__(self) -> str:
        return self._name

    async def put(self, key: str, data: Buffer) -> None:
        with self._explaining("write", key):
            await self._writer.put_async(key, bytes(data), use_multipart=False)

    async def put_if_absent(self, key: str, data: Buffer) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._explaining("write", key):
            try:
                await self._writer.put_async(key, bytes(data), mode="create", use_multipart=False)
            except AlreadyExistsError as error:
                if "ConditionalRequestConflict" in str(error):  # it met another call, which may have failed
                    raise
                return False
        return True

    async def get(self, key: str, at: int = 0, size: int | None = None) -> bytes:
        from obstore.exceptions import PermissionDeniedError

        if size == 0:
            return b""
        wanted = {"range": (at, at + size)} if size else {"range": {"offset": at}} if at else {}
        with self._explaining("read", key):
            try:
                return bytes(await (await self._reader.get_async(key, options=wanted)).bytes_async())
            except Exception as error:
                if wanted and re.search("InvalidRange|416 Range|StartTooLarge", str(error)):
                    return b""
                if isinstance(error, PermissionDeniedError) and await self._is_unlisted(key):
                    raise FileNotFoundError from None
                raise

    async def _is_unlisted(self, key: str) -> bool:
        """S3 refuses the read of a missing key, unless the reader may list the whole bucket."""
        with suppress(BucketError):
            return key not in [found.key async for found in self.list(key.rpartition("/")[0])]
        return False

    async def list(self, folder: str = "") -> AsyncIterator[Listed]:
        pages = aiter(self._reader.list(folder or None, chunk_size=1000))
        while True:
            with self._explaining("list", folder):
                page = await anext(pages, None)
            if page is None:
                return
            for found in page:
                yield Listed(found["path"], found["size"])

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(MissingObject), self._explaining("delete", key):
                await self._reader.delete_async(key)

    async def tidy(self, folder: str) -> None:
        pass

    @contextmanager
    def _explaining(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            absent = isinstance(error, FileNotFoundError) and verb in ("read", "delete")
            if absent and not re.search("NoSuchBucket|ContainerNotFound", str(error)):
                raise MissingObject(f"the bucket {self} has no object {key}") from None
            raise BucketError(f"cannot {verb} in the bucket {self}: {_reason(error)}") from None


class _Directory(_Store):
    def __init__(self, path: Path) -> None:
        from obstore.store import LocalStore

        self._path = path.resolve()
        try:
            make_directory(self._path)
        except OSError as error:
            raise Invalid(f"{self._path} cannot be used as a bucket: {error.strerror}") from None
        store = LocalStore(self._path, automatic_cleanup=False)
        super().__init__(str(self._path), store, store)

    async def put(self, key: str, data: Buffer) -> None:
        with self._explaining("write", key):
            await asyncio.to_thread(self._write, key, bytes(data), os.replace)

    async def put_if_absent(self, key: str, data: Buffer) -> bool:
        with self._explaining("write", key):
            return await asyncio.to_thread(self._write, key, bytes(data), os.link)

    def _write(self, key: str, data: bytes, name: Callable[[Path, Path], None]) -> bool:
        """Not by obstore, which names a file before it is synced, and lets every user read it."""
        path = self._path / key
        draft = Path(f"{path}#{secrets.randbits(63)}")  # obstore does not list such a name
        make_directory(path.parent)
        try:
            draft.touch(0o600, exist_ok=False)
            draft.write_bytes(data)
            sync_path(draft)
            name(draft, path)
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        for folder in Path(key).parents:
            sync_path(self._path / folder)
        return True

    async def delete(self, keys: Sequence[str]) -> None:
        await super().delete(keys)
        with self._explaining("clean up", ""):
            await asyncio.to_thread(self._remove_unfinished, keys)

    def _remove_unfinished(self, keys: Sequence[str]) -> None:
        for key in keys:
            for path in self._path.glob(f"{escape(key)}#[0-9]*"):
                path.unlink(missing_ok=True)

    async def tidy(self, folder: str) -> None:
        with self._explaining("clean up", ""):
            await asyncio.to_thread(self._tidy, self._path / folder)

    def _tidy(self, top: Path) -> None:
        for directory, _, names in os.walk(top, topdown=False):
            for name in names:
                if re.search(r"#\d+$", name):
                    Path(directory, name).unlink(missing_ok=True)
            with suppress(OSError):  # it is not empty
                Path(directory).rmdir()
