"""`Traits`: a kernel's compile-time parameters, as one argument with named fields."""

import dataclasses
from typing import Any, dataclass_transform

import triton
import triton.language as tl

from tritongemm.core import symbolic
from tritongemm.core.hardware import INTERPRETED
from tritongemm.runtime.triton_internals import source_hash


def constant(value: Any) -> Any:
    """Marks a field of a kernel argument as compile-time. The interpreter needs the bare value."""
    return value if INTERPRETED else tl.constexpr(value)


def _described(value: Any) -> str:
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, triton.JITFunction):
        return f"{value.__name__}_{source_hash(value)[:16]}"
    return repr(value)


_interned: dict[tuple[Any, ...], Any] = {}


class _Interned(type):
    """Equal traits are one object, so that Triton can hash and compare them by identity."""

    def __call__(cls, **fields: Any) -> Any:
        fields = {name: symbolic.specialized(value) for name, value in fields.items()}
        # A function's own hash would read the source of all that it calls.
        values = [id(x) if isinstance(x, triton.JITFunction) else x for x in fields.values()]
        if (key := (cls, *fields, *values)) not in _interned:
            _interned[key] = super().__call__(**fields)
        return _interned[key]


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class Traits(metaclass=_Interned):
    """Subclasses are frozen dataclasses, which a kernel takes as one `constexpr`.

    Each field is wrapped as a `constexpr` too. A bare attribute is a plain Python value, which
    Triton refuses in some loops and calls.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        vars(self).update({name: constant(value) for name, value in vars(self).items()})

    def __repr__(self) -> str:
        """Triton keys compiled kernels on this, so it must change when a function's source does."""
        return f"{type(self).__name__}({', '.join(map(_described, vars(self).values()))})"


class GemmTraits(Traits):
    """What every GEMM kernel has."""

    block_m: int
    block_n: int
    block_k: int
    offsets_are_ready: bool = False  # see `Problem`
    gate_run: int = 0  # for a gated GEMM in halves: the rows of b that it loads from each in turn
    pdl: bool  # the kernel may start before the previous one has ended
