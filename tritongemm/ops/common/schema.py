"""Arguments in the forms that an operator's schema can carry."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tritongemm.core.packing import PACKED_DTYPES, PackedDtype
from tritongemm.core.tile_config import KERNEL_NAMES, PATH_NAMES, TileConfig
from tritongemm.formats.tensor import PackedTensor, data_and_sums, from_content
from tritongemm.ops.common import checks, type_rules

_COUNTS = tuple(field.name for field in dataclasses.fields(TileConfig) if field.type is int)
_LOOPS, _PATHS = (None, *KERNEL_NAMES), (None, *PATH_NAMES)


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


def packed_name(dtype: Any) -> str | None:
    return dtype.name if isinstance(dtype, PackedDtype) else None


def operand_arguments(name: str) -> str:
    """For rows that may be packed: their words, their sums, their type and their length."""
    return f"Tensor? {name}, Tensor? {name}_sums, str? {name}_type, SymInt {name}_length"


def operand_fields(rows: Any) -> tuple[Any, Any, str | None, int]:
    if isinstance(rows, PackedTensor):
        return (*data_and_sums(rows), rows.dtype.name, rows.shape[-1])
    return rows, None, None, 0


def operand_from(data: Any, sums: Any, name: str | None, length: int) -> Any:
    return from_content(data, sums, PACKED_DTYPES[name], length) if name else data


def scalar(name: str, value: Any) -> Any:
    """Whether it is a float decides an integer product's result."""
    if type_rules.is_complex_scalar(value):  # the operator refuses it for real operands
        return complex(value)
    is_float = type_rules.is_float_scalar(name, value)
    if type(value) in (int, float) or isinstance(value, checks.SYMBOLIC):
        return value
    return float(value) if is_float else int(value)
