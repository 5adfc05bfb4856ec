"""Libraries that come only with an extra."""

from importlib.util import find_spec

import plait


class MissingExtra(plait.Error, ImportError):
    pass


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise MissingExtra(f"the file cache needs {module} for this: pip install 'plait[{extra}]'")
