"""Converts a call to and from the arguments that an operator's schema can carry.

Arguments have the names of the call's tensors and options, with these exceptions:

| in the call | in the schema |
|---|---|
| a packed tensor `x` | its words `x`, and `x_sums`, `x_type` and `x_length` |
| `config` | `tile`, a list of ints |
| a packed `out_dtype` | `out_type`, its name |
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tritongemm.core.packing import PACKED_BY_NAME, PackedDtype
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


def scalar(name: str, value: Any) -> Any:
    """A Python or symbolic number. It stays an int or a float, which decides an integer result."""
    if type_rules.is_complex_scalar(value):  # the operator refuses it for real operands
        return complex(value)
    is_float = type_rules.is_float_scalar(name, value)
    if type(value) in (int, float) or isinstance(value, checks.SYMBOLIC):
        return value
    return float(value) if is_float else int(value)


def packed_arguments(name: str) -> str:
    """The schema of a tensor that may be packed."""
    return f"Tensor? {name}, Tensor? {name}_sums, str? {name}_type, SymInt {name}_length"


def by_name(bundle: Any) -> dict[str, Any]:
    """A NamedTuple's fields, in a way that Dynamo can trace."""
    return dict(zip(type(bundle)._fields, bundle, strict=True))


def to_named(tensors: Any, options: Any) -> dict[str, Any]:
    named = by_name(options)
    for name, x in by_name(tensors).items():
        named[name], named[f"{name}_sums"] = data_and_sums(x)
        named[f"{name}_type"] = x.dtype.name if isinstance(x, PackedTensor) else None
        named[f"{name}_length"] = x.shape[-1] if isinstance(x, PackedTensor) else 0
    for name in ("alpha", "beta"):
        if name in named:
            named[name] = scalar(name, named[name])
    named["tile"], named["out_type"] = tile_as_ints(named.get("config")), None
    if isinstance(named.get("out_dtype"), PackedDtype):
        named["out_dtype"], named["out_type"] = None, options.out_dtype.name
    return named


def from_named(named: Mapping[str, Any], tensors_type: Any, options_type: Any) -> tuple[Any, Any]:
    def tensor(name: str) -> Any:
        if (sums := named.get(f"{name}_sums")) is None:
            return named.get(name)
        packed, length = named[f"{name}_type"], named[f"{name}_length"]
        transposed = named.get(f"{name}_transposed", False)
        return from_content(named[name], sums, PACKED_BY_NAME[packed], length, transposed)

    options = {name: named[name] for name in options_type._fields if name in named}
    options |= {name: tuple(x) for name, x in options.items() if isinstance(x, list)}
    if "tile" in named:
        options["config"] = tile_from_ints(named["tile"])
    if named.get("out_type"):
        options["out_dtype"] = PACKED_BY_NAME[named["out_type"]]
    return tensors_type._make(map(tensor, tensors_type._fields)), options_type(**options)
