from tests.buckets import moto, s3

__all__ = ["moto", "s3"]
