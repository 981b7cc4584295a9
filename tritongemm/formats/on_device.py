"""Converts and sums rows with Triton kernels."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from tritongemm.core.hardware import gpu_of
from tritongemm.core.layout import VECTOR_BYTES, Layout
from tritongemm.formats.rows import Rows
from tritongemm.kernels.convert import recode, row_sums


def _as_matrices(rows: Rows) -> torch.Tensor:
    """One matrix where the strides allow it, since short ones would leave most of a block idle."""
    with contextlib.suppress(RuntimeError):
        return rows.data.view(-1, rows.data.shape[-1])
    return rows.data


def _layout(matrices: torch.Tensor, rows: Rows) -> Layout:
    *batch_strides, row_stride, column_stride = matrices.stride()
    return Layout(
        *(matrices.dtype, matrices.shape[-2], rows.length),
        *(tuple(batch_strides) or (0,), row_stride, column_stride),
        base_aligned=matrices.data_ptr() % VECTOR_BYTES == 0,
        zero_padded=rows.packing is not None and not rows.packing.is_stream,
        packing=rows.packing,
    )


def _batch(matrices: torch.Tensor) -> tuple[int, ...]:
    return tuple(matrices.shape[:-2]) or (1,)


@functools.lru_cache(maxsize=1024)
def _prepared(prepare: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    return prepare(gpu_of(device), *arguments)


def convert(source: Rows, target: Rows, fault: torch.Tensor | None = None) -> None:
    """Plain values are cast to the target's type, and set `fault` if that changes one."""
    read = _as_matrices(source)
    written = target.data.view(*read.shape[:-1], -1)
    layouts = _layout(read, source), _layout(written, target)
    run = _prepared(recode.prepare, read.device, _batch(read), *layouts, fault is not None)
    with torch.cuda.device_of(read):
        run((read, written), fault)


def add_up(packed: Rows, sums: torch.Tensor) -> None:
    """Also clears the bits past each row's end."""
    words = _as_matrices(packed)
    run = _prepared(row_sums.prepare, words.device, _batch(words), _layout(words, packed))
    with torch.cuda.device_of(words):
        run((words, sums))
