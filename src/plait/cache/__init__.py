"""A file cache for fsspec that is never stale. docs/cache.md has the protocol, and why it holds."""

from plait.cache.extras import require

require("fsspec", "cache")

from plait.cache.feeds import Feed, LocalFeed, SqsFeed, invalidate, watch  # noqa: E402
from plait.cache.filesystem import PlaitFileSystem  # noqa: E402
from plait.cache.stats import Stats  # noqa: E402
from plait.cache.store import FileChanged  # noqa: E402

__all__ = ["Feed", "FileChanged", "LocalFeed", "PlaitFileSystem", "SqsFeed", "Stats", "invalidate", "watch"]
