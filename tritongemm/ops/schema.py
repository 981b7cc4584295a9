"""Options in the forms that an operator's schema can carry."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tritongemm.ops import checks
from tritongemm.tuning.tile import LOOP_NAMES, PATH_NAMES, TileConfig

_COUNTS = tuple(field.name for field in dataclasses.fields(TileConfig) if field.type is int)
_LOOPS, _PATHS = (None, *LOOP_NAMES), (None, *PATH_NAMES)


def tile_as_ints(tile: TileConfig | None) -> list[int] | None:
    if tile is None:
        return None
    counts = [getattr(tile, name) for name in _COUNTS]
    return [*counts, _LOOPS.index(tile.loop), _PATHS.index(tile.path)]


def tile_from_ints(ints: Sequence[int] | None) -> TileConfig | None:
    if ints is None:
        return None
    *counts, loop, path = map(int, ints)
    fields: dict[str, Any] = dict(zip(_COUNTS, counts, strict=True))
    return TileConfig(**fields, loop=_LOOPS[loop], path=_PATHS[path])


def scalar(name: str, value: Any) -> int | float:
    """Whether it is a float decides an integer product's result."""
    is_float = checks.is_float_scalar(name, value)
    if type(value) in (int, float) or isinstance(value, checks.SYMBOLIC):
        return value
    return float(value) if is_float else int(value)
