"""The public functions `gather_scatter_gemm`, `gather_k_gemm` and `sort_groups`."""

from collections.abc import Sequence

import torch

from tritongemm.core.argument_checks import as_int, dense_tensor
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activation import Activation
from tritongemm.formats.tensor import PackedTensor
from tritongemm.kernels.gather_scatter.sorting import sort_ids
from tritongemm.ops.common import autocast, checks, tensor_info
from tritongemm.ops.common.tensor_info import Operand
from tritongemm.ops.gather_scatter import index_checks
from tritongemm.ops.gather_scatter.operation import ACTIVATED, GATHER_SCATTER, QUANTIZED
from tritongemm.ops.gather_scatter.plan import Options, Tensors
from tritongemm.runtime.operators import traceable


def gather_scatter_gemm(
    a: Operand,
    b: Operand,
    c: torch.Tensor | None = None,
    *,
    a_rows: torch.Tensor | None = None,
    b_cols: torch.Tensor | None = None,
    out_rows: torch.Tensor | None = None,
    out_cols: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    row_weights: torch.Tensor | None = None,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    b_zero: torch.Tensor | None = None,
    group_size: int | None = None,
    bias: torch.Tensor | None = None,
    activation: str | Activation | None = None,
    gated: str | None = None,
    alpha: float = 1,
    beta: float = 1,
    out_shape: Sequence[int] | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    unique: bool = False,
    check_indices: bool = True,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> torch.Tensor:
    """Gather, multiply and scatter, with no gathered copy and no dense product in between.

    Product row i is `row_weights[i] * activation(alpha * a[a_rows[i]] @ b[:, b_cols] + bias)`,
    and its element j goes to `(out_rows[i], out_cols[j])`. A destination that is hit becomes
    `beta * c` plus the sum of all that hit it. Any other is `c`'s, else keeps `out`'s value, else
    is zero. Types, `activation`, `gated`, `precision` and `config` are as for `gemm`, but nothing
    is complex, and the result is not packed.

    Args:
        a_rows, b_cols, out_rows, out_cols: int32 or int64; None is the identity. -1 reads as
            zeros and drops a write. An `a_rows` of shape `[M, V]` joins V rows into one.
        offsets: `[G]`, where each group of product rows ends. `b` is then `[G, K, N]`, and rows
            past the last offset hit nothing.
        a_scale, b_scale, b_zero, group_size: as for `gemm`. They belong to `a` and `b`, and are
            gathered with them. With `offsets`, those of `b` have a leading G: `[G, N]`, or with
            `group_size` `[G, ceil(K / group_size), N]`.
        bias: `[N]`, or with `offsets` also `[G, N]`.
        out_shape: the result's, where it is scattered and neither `out` nor `c` is given.
        unique: promises that no destination is hit twice, which is faster.
        check_indices: raise `IndexError` for a bad index or offset, which waits for the GPU.
            Unchecked, a bad index acts as -1, and offsets count as their running maximum.

    Example:
        >>> a = torch.tensor([[1.0], [2.0], [3.0]], device="cuda")
        >>> b = torch.tensor([[1.0, 10.0]], device="cuda")
        >>> sources, targets = torch.tensor([[2, 0], [1, 1]], device="cuda")
        >>> y = tg.gather_scatter_gemm(a, b, a_rows=sources, out_rows=targets, out_shape=(2, 2))
        >>> y.tolist()
        [[0.0, 0.0], [4.0, 40.0]]
    """
    checks.check_group_size(group_size)
    a, b = autocast.operands(a, b, out, precision)
    tensors = Tensors(
        a, b, c, bias=bias, row_weights=row_weights, a_rows=a_rows, b_cols=b_cols, offsets=offsets,
        out_rows=out_rows, out_cols=out_cols, a_scale=a_scale, b_scale=b_scale, b_zero=b_zero,
        out=out,
    )  # fmt: skip
    options = Options(
        alpha, beta, precision, out_dtype, config, out_shape=index_checks.as_shape(out_shape),
        unique=bool(unique), check_indices=bool(check_indices),
        activation=checks.activation_name(activation), gated=gated, group_size=group_size,
    )  # fmt: skip
    is_packed = isinstance(a, PackedTensor) or isinstance(b, PackedTensor)
    if is_packed or not (a_scale is b_scale is b_zero is group_size is None):
        return QUANTIZED.call(tensors, options)
    return (GATHER_SCATTER if activation is gated is None else ACTIVATED).call(tensors, options)


def gather_k_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    a_cols: torch.Tensor | None = None,
    b_rows: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    k_weights: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    check_indices: bool = True,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> torch.Tensor:
    """`(a[:, a_cols] * k_weights) @ b[b_rows]`, with the indices read inside the kernel.

    Indices, types and the other arguments follow `gather_scatter_gemm`.

    Args:
        offsets: `[G]`, where each group along K ends. The result is then `[G, M, N]`,
            and zero for an empty group.
        k_weights: `[K]`. A weighted float is rounded to `a`'s dtype before it is multiplied.

    Example:
        >>> a = torch.tensor([[1.0, 2.0, 3.0]], device="cuda")
        >>> picked = torch.tensor([2, 0], device="cuda")
        >>> tg.gather_k_gemm(a, a.T, a_cols=picked, b_rows=picked).tolist()
        [[10.0]]
    """
    a, b = autocast.operands(a, b, None, precision)
    tensors = Tensors(a, b, k_weights=k_weights, a_cols=a_cols, b_rows=b_rows, offsets=offsets)
    options = Options(
        precision=precision,
        out_dtype=out_dtype,
        config=config,
        along_k=True,
        check_indices=bool(check_indices),
    )
    return GATHER_SCATTER.call(tensors, options)


def sort_groups(ids: torch.Tensor, num_groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The stable order of the flattened `ids`, and each group's end in it, both int32.

    It never waits for the GPU. Ids outside `[0, num_groups)` come last, past the last offset.

    Example:
        >>> order, offsets = tg.sort_groups(torch.tensor([2, 0, 2, 0], device="cuda"), 3)
        >>> order.tolist(), offsets.tolist()
        ([1, 3, 0, 2], [2, 2, 4])
    """
    dense_tensor("ids", ids)
    index_checks.check_dtype("ids", ids)
    index_checks.check_group_count(num_groups)
    return _sort_groups(ids, as_int(num_groups))


def _sort(ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    tensor_info.common_device({"ids": tensor_info.describe("ids", ids)})
    if ids.numel() >= 2**31:
        raise ValueError(f"ids has {ids.numel():,} elements; int32 positions need fewer than 2^31")
    return sort_ids(ids.flatten(), count)


def _fake_sort(ids: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(count, dtype=torch.int32)


_sort_groups = traceable("sort_groups", _sort, _fake_sort)
