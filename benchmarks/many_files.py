"""Asks a cache about very many files of an emulated store. Prints files a second, and peak memory in MB."""

import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter
from typing import Any

import fsspec

FILES_PER_FOLDER = 1000


class Emulated(fsspec.AbstractFileSystem):
    """Every path is a file, with the metadata that s3fs gives."""

    protocol = "emulated"

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {
            "ETag": f'"{hash(path):032x}"',
            "LastModified": datetime.now(UTC),
            "size": len(path),
            "name": path,
            "type": "file",
            "StorageClass": "STANDARD",
            "VersionId": None,
            "ContentType": "binary/octet-stream",
        }


def main(server: str, files: int) -> None:
    fsspec.register_implementation("emulated", Emulated)
    fs = fsspec.filesystem("plait", target_protocol="emulated", server=server, max_bytes=0, lease=60)
    fs.info("bucket/connects")
    began = perf_counter()
    for number in range(files):
        path = f"bucket/table/part={number // FILES_PER_FOLDER}/{number:08}.parquet"
        fs.info(path)
        fs.info(path)
    seconds = perf_counter() - began
    if fs.stats().hits != files:
        sys.exit(f"only {fs.stats().hits} of {files} files were cached")
    # Unlike getrusage, this leaves out what the parent had before the exec.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert peak
    print(files / seconds, int(peak[1]) * 1024 / 1e6)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
