"""A file that has its name only once it is whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from plait.errors import Conflict, Invalid
from plait.runtime.disk import sync_path


@contextmanager
def whole_file(name: Path, *, replace: bool) -> Iterator[BinaryIO]:
    path = name.resolve()  # a link stays one
    exists = Conflict(f"{name} exists; --force replaces it")
    if name.exists() and not path.is_file():
        raise Invalid(f"{name} is not a regular file")
    if path.exists() and not replace:
        raise exists
    draft = path.with_name(f".plait-export-{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        elif not _name_if_free(draft, path):
            raise exists
    except OSError as error:
        if error.filename in (None, str(draft)):
            error.filename = str(name)
        raise
    finally:
        draft.unlink(missing_ok=True)
    sync_path(path.parent)


def _name_if_free(draft: Path, path: Path) -> bool:
    try:
        path.hardlink_to(draft)  # unlike a rename, it fails if someone has made the file meanwhile
    except OSError:
        if path.exists():
            return False
        draft.rename(path)  # this file system has no links
    return True
