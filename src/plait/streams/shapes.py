"""The text by which a job's record tells whether changed code can go on from its state.

Polars may print things otherwise in any release. So types are put in words here; and an expression, which
only Polars can print, is compared only if the same release printed both.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import polars as pl

_PRINTED_BY = ", as printed by Polars "
_UNNAMED_RELEASE = "2.2.0"  # which a line without those words stands for


def type_text(dtype: Any) -> str:
    name: str = dtype.base_type().__name__
    match dtype:
        case pl.Datetime():
            return f"{name}(time_unit={dtype.time_unit!r}, time_zone={dtype.time_zone!r})"
        case pl.Duration():
            return f"{name}(time_unit={dtype.time_unit!r})"
        case pl.Decimal():
            return f"{name}(precision={dtype.precision}, scale={dtype.scale})"
        case pl.Enum():
            return f"{name}(categories={dtype.categories.to_list()})"
        case pl.List():
            return f"{name}({type_text(dtype.inner)})"
        case pl.Map():
            return f"{name}({type_text(dtype.key)}, {type_text(dtype.value)})"
        case pl.Struct():
            return f"{name}({schema_text(dtype.to_schema())})"
        case pl.Array():
            leaf = dtype.inner
            while isinstance(leaf, pl.Array):
                leaf = leaf.inner
            return f"{name}({type_text(leaf)}, shape={dtype.shape})"
        case pl.Categorical() if not (named := dtype.categories).is_global():
            if not named.namespace() and named.physical() == pl.UInt32:
                return f'{name}(Categories("{named.name()}"))'
            where = f'name="{named.name()}", namespace="{named.namespace()}"'
            return f"{name}(Categories({where}, physical=pl.{type_text(named.physical())}))"
        case pl.BaseExtension():
            metadata = "" if dtype.ext_metadata() is None else f", {dtype.ext_metadata()!r}"
            return f"{type(dtype).__name__}({dtype.ext_name()!r}, {type_text(dtype.ext_storage())}{metadata})"
    return name


def types_text(dtypes: Iterable[Any]) -> str:
    return f"[{', '.join(map(type_text, dtypes))}]"


def schema_text(schema: Mapping[str, Any]) -> str:
    return "{" + ", ".join(f"{name!r}: {type_text(dtype)}" for name, dtype in schema.items()) + "}"


def printed_by() -> str:
    """The end of a line that has an expression."""
    return "" if pl.__version__ == _UNNAMED_RELEASE else _PRINTED_BY + pl.__version__


def fits(old: str, new: str, printed: Collection[str]) -> bool:
    """`printed` are the names of the new code's aggregates of expressions. Lines have them in quotes."""
    (old, _, old_release), (new, _, release) = old.partition(_PRINTED_BY), new.partition(_PRINTED_BY)
    if old == new or old_release == release:
        return old == new
    pattern = re.escape(new)
    for name in printed:
        function = re.escape(name.partition("(")[0])
        pattern = pattern.replace(re.escape(repr(name)), rf"""['"]{function}\(.*\)['"]""")
    return re.fullmatch(pattern, old) is not None
