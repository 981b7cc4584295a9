"""Calls a compiled kernel's C launcher directly. All use of Triton's launch internals is here.

Triton's own path encodes every TMA descriptor and asks the driver about every pointer, each time.
That costs twice the launch itself, so here each operand is encoded once for each address.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.compiler import CompiledKernel

from tritongemm.core.hardware import TRITON_RELEASE

Binder = Callable[[torch.Tensor], Any]  # gives a descriptor, None, or a tuple that starts with it

_MAX_ADDRESSES = 512
_UNASKED_BYTES = 48 * 1024
_TENSOR_MAP_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
_STREAM = 3  # its place among the launcher's arguments


def _encoded(argument: Any, tensor_map: dict[str, Any] | None) -> Sequence[Any]:
    """The launcher's arguments for one operand. They keep no tensor alive."""
    if tensor_map:
        return make_tensordesc_arg(argument, tensor_map, *[None] * (TRITON_RELEASE >= (3, 8)))
    return [argument and (argument[0].data_ptr(), *argument[1:])]


def with_asm_resources(binary: Any, cluster: int, static_bytes: int) -> CompiledKernel:
    """From now on its grid counts clusters. `num_ctas` would make one program of each instead."""
    binary = binary if isinstance(binary, CompiledKernel) else binary.result()
    warps, _, shared_bytes = binary.packed_metadata
    binary.packed_metadata = warps, cluster, shared_bytes
    # Loading asks the driver for over 48 KiB only if this figure is that large.
    if shared_bytes <= _UNASKED_BYTES < shared_bytes + static_bytes:
        binary.metadata = binary.metadata._replace(shared=shared_bytes + static_bytes)
    return binary


def round_to_tf32(binary: CompiledKernel, descriptors: int) -> None:
    """Has TMA round what it loads through the kernel's first few descriptors, at no cost.

    Triton 3.6 has no option for this, but every release takes the type from this table.
    """
    for tensor_map in (binary.metadata.tensordesc_meta or ())[:descriptors]:
        tensor_map["elem_type"] = _TENSOR_MAP_TF32


class Relaunch:
    """A binary that has run, with its grid and its last arguments."""

    def __init__(
        self,
        binary: CompiledKernel,
        programs: int,
        binders: Sequence[Binder],
        operands: Sequence[Any],
        fixed: Sequence[Any],
    ) -> None:
        """`operands` are what the binders gave for that run."""
        # Threads that compile at once replace each other's binary, and from 3.8 on that unloads it.
        self._binary = binary
        maps = iter(binary.metadata.tensordesc_meta or ())
        self._operands: list[tuple[dict[int, Sequence[Any]], Binder, dict[str, Any] | None]] = [
            ({}, bind, next(maps) if hasattr(operand, "block_shape") else None)
            for bind, operand in zip(binders, operands, strict=True)
        ]
        self._fixed = fixed
        self._launcher = binary.run.launch
        if inspect.isfunction(self._launcher):  # the wrapper that encodes descriptors
            self._launcher = inspect.getclosurevars(self._launcher).nonlocals["launcher"]

        # The leading arguments differ between releases, so a copy of Triton's caller shows them.
        seen: list[Any] = []
        caller = copy.copy(binary.run)
        caller.launch = lambda *arguments: seen.extend(arguments)
        caller(programs, 1, 1, 0, binary.function, binary.packed_metadata, None, None, None, None)
        self._leading = seen[:-1]
        self._flat = seen[-1] is None  # from 3.7 on, the kernel's arguments are one sequence

    @staticmethod
    def takes(binary: CompiledKernel) -> bool:
        """Sanitizers and profilers instrument a kernel, and give it scratch memory each launch."""
        found = binary.metadata
        scratch = found.global_scratch_size or found.profile_scratch_size
        return not scratch and not found.instrumentation_mode

    def __call__(self, stream: int, tensors: Sequence[torch.Tensor], rest: Sequence[Any]) -> None:
        leading = self._leading.copy()
        leading[_STREAM] = stream
        arguments = leading if self._flat else []
        for (known, bind, tensor_map), tensor in zip(self._operands, tensors):  # noqa: B905
            if (encoded := known.get(address := tensor.data_ptr())) is None:
                if len(known) >= _MAX_ADDRESSES:
                    known.clear()
                encoded = known[address] = _encoded(bind(tensor), tensor_map)
            arguments += encoded
        arguments += rest
        arguments += self._fixed
        if not self._flat:
            leading.append(arguments)
        self._launcher(*leading)
