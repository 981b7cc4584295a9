"""What a module that holds packed weights needs, to keep them as plain buffers.

Those buffers are its `state_dict`, and kernels read them as they are. Users store them, so a change
to their names or to the layouts in `core/packing.py` takes a new version and a migration.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.core.minifloats import BY_EXPONENT_BITS, E2M1, Minifloat
from tritongemm.core.packing import PackedDtype
from tritongemm.runtime.torch_internals import OverridableModule

Tensor = torch.Tensor

STATE_VERSION = 2
_ZERO, _PERM, _GLOBAL_SCALE = 2, 4, 8


class Format(NamedTuple):
    """How to read a module's other buffers. It is stored as the shape of an empty one, `format`.

    Every loader compares shapes, so even one that bypasses `load_state_dict` refuses weights of
    another format. A shape also needs no wait for the GPU, and survives `to_empty`.
    """

    dtype: PackedDtype
    length: int
    group_size: int = 0  # 0 for one group
    has_zero: bool = False
    has_perm: bool = False
    float8: Minifloat | None = None  # what the bytes are, if not int8
    has_global_scale: bool = False

    def as_tensor(self, like: Tensor) -> Tensor:
        # No flag is a 1, which `copy_` would broadcast.
        floats = E2M1 if self.dtype.is_floating_point else self.float8
        kind = (
            100 * (floats.exponent_bits if floats else 0) + 10 * self.dtype.bits + self.dtype.signed
        )
        extras = _ZERO * self.has_zero + _PERM * self.has_perm
        extras += _GLOBAL_SCALE * self.has_global_scale
        shape = (0, STATE_VERSION, kind, self.length, self.group_size, extras)
        return like.new_empty(shape, dtype=torch.int32)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        if tensor.ndim != 6 or tensor.shape[:2] != (0, STATE_VERSION):
            raise ValueError(
                f"format has shape {list(tensor.shape)}, and this release reads those that start "
                f"[0, {STATE_VERSION}]; if a later one saved it, upgrade tritongemm"
            )
        _, _, kind, length, group_size, extras = tensor.shape
        floats = BY_EXPONENT_BITS.get(kind // 100)
        dtype = PackedDtype(kind // 10 % 10, bool(kind % 10), floats == E2M1)
        flags = bool(extras & _ZERO), bool(extras & _PERM)
        float8 = None if dtype.is_floating_point else floats
        return cls(dtype, length, group_size, *flags, float8, bool(extras & _GLOBAL_SCALE))

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        second = ", with a global scale" if self.has_global_scale else ""
        return f"rows of {self.length} {(self.float8 or self.dtype).name}{groups}{second}"

    def check(self, saved: "Format") -> None:
        if saved._replace(has_zero=self.has_zero, has_perm=self.has_perm) != self:
            raise ValueError(f"format says that the state has {saved}; the module has {self}")


class CheckedModule(OverridableModule):
    """Checks its whole state before torch copies any of it, so a refused load changes nothing."""

    _KEYS: tuple[str, ...]  # of every format that it reads

    def _prepare_load(self, own: dict[str, Tensor], assign: bool) -> dict[str, Tensor]:
        """Gives the tensors for torch to copy, or raises before it has changed anything."""
        raise NotImplementedError

    def before_load(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        own = {x: state_dict.pop(prefix + x) for x in self._KEYS if prefix + x in state_dict}
        for name, value in own.items():
            dense_tensor(name, value)
        prepared = self._prepare_load(own, assign)
        state_dict.update({prefix + name: tensor for name, tensor in prepared.items()})


def check_fit(own: Mapping[str, Tensor], held: Mapping[str, Tensor | None]) -> None:
    """Torch would copy the tensors that fit and then refuse the rest, and would cast any type."""
    for name, tensor in own.items():
        if (like := held.get(name)) is None:
            continue
        if tensor.shape != like.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it must be {list(like.shape)}"
            )
        if tensor.dtype != like.dtype and not (
            like.is_floating_point() and tensor.is_floating_point()
        ):
            raise TypeError(f"{name} is {tensor.dtype}; it must be {like.dtype}")


def aligned(tensor: Tensor) -> Tensor:
    """As kernels take packed rows and their sums. `assign=True` would keep any layout."""
    offset = tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous() and offset % VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def only_moved(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What a module's `to` or `type` makes of a buffer whose type and strides must stay."""
    probe = convert(tensor.new_empty(0))
    if probe.dtype != tensor.dtype:
        return tensor.to(probe.device)
    if tensor.ndim not in (4, 5):  # the ranks that `memory_format` applies to
        return convert(tensor)
    converted = convert(flat := tensor.flatten())
    return tensor if converted is flat else converted.view(tensor.shape)
