from tests.buckets import moto, s3
from tests.cli.conftest import shell

__all__ = ["moto", "s3", "shell"]
