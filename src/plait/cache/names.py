"""The names under which paths are logged, such as `s3/bucket/key`.

All spellings of a path get one name, and a folder's name is an ancestor of its files' names. Different
paths may share a name: that costs a fetch, and no more, since answers are kept by their exact path.
"""

import os
import posixpath
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.core import split_protocol

import plait
from plait.cache.extras import require

MAX_NAME_BYTES = 2000  # a longer path goes by the name of an ancestor
MAX_DEPTH = 200
LOCAL = "file"

_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_VERSION = re.compile(r"\?version[Ii]d=|\?generation=|#\d{16}")  # of a file on S3, Azure or Google
_LOGIN = re.compile(r"(^|://)(?:[A-Z0-9]{16,}:[^@]*|[^/]*)@")  # the secret of an AWS key may have slashes


class Naming:
    """For one kind of store. `filesystem` is its class or an instance."""

    def __init__(self, filesystem: Any) -> None:
        protocol = filesystem.protocol
        self.protocol: str = protocol if isinstance(protocol, str) else protocol[0]
        self.is_local = self.protocol == LOCAL
        self._strip = filesystem._strip_protocol

    def of(self, path: str) -> str | None:
        """None if only the store can tell what the path, which has no protocol, leads to."""
        if self.is_local:
            folder, up, _ = path.rpartition("/..")  # realpath would also step out of a missing folder
            return None if up and not os.path.isdir(folder) else self._name(os.path.realpath(path))  # noqa: PTH112
        return None if ".." in path.split("/") else self._name(path)

    def changed_by(self, url: str) -> list[str]:
        """All that a change to it may touch."""
        path = self._strip(url)
        if self.is_local:  # if it is a link, that may be changed or followed
            folder, last = posixpath.split(path)
            link = posixpath.normpath(posixpath.join(os.path.realpath(folder), last))
            return [self._name(os.path.realpath(path)), self._name(link)]
        if ".." in (parts := path.split("/")):  # which some stores resolve, and others take as a name
            return [
                self._name(posixpath.normpath("/" + _without_secrets(path))),
                self._name("/".join(parts[: parts.index("..")])),
            ]
        return [self._name(path)]

    def _name(self, path: str) -> str:
        path = _VERSION.split(path if self.is_local else _without_secrets(path))[0]
        if self.is_local and sys.platform == "darwin":
            path = unicodedata.normalize("NFC", path).casefold()
        parts = [part for part in path.split("/") if part not in ("", ".")]
        name = "/".join([self.protocol, *parts[:MAX_DEPTH]]).encode(errors="backslashreplace")
        if len(name) > MAX_NAME_BYTES:
            name = name[: name.rindex(b"/", 0, MAX_NAME_BYTES + 1)]
        return name.decode()


def _without_secrets(path: str) -> str:
    """A user, a password and a query may all be secrets."""
    if _SCHEME.match(path):
        url = urlsplit(path)
        return f"{url.hostname or ''}/{url.path}"
    return _LOGIN.sub(r"\1", path)


def filesystem_class(protocol: str) -> Any:
    if protocol in ("s3", "s3a"):
        require("s3fs", "s3")
    try:
        return fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise plait.Invalid(f"no filesystem for {protocol!r} can be loaded: {error}") from None


def without_plait(url: str) -> str:
    return url.removeprefix("plait::").removeprefix("plait://")


def names_of(url: str) -> list[str]:
    """For a URL with its protocol, or a local path. It needs no access to the store."""
    url = without_plait(url)
    return Naming(filesystem_class(split_protocol(url)[0] or LOCAL)).changed_by(url)


def as_url(name: str) -> str:
    protocol, _, path = name.partition("/")
    return f"{protocol}://{'/' * (protocol == LOCAL)}{path}"


def ancestors(name: str) -> Iterator[str]:
    """The nearest first."""
    while name := name.rpartition("/")[0]:
        yield name


def is_within(name: str, folder: str) -> bool:
    return name == folder or name.startswith(folder + "/")


def outermost(names: list[str]) -> list[str]:
    given = dict.fromkeys(names)
    return [name for name in given if not any(above in given for above in ancestors(name))]
