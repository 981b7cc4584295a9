"""`torch.matmul`'s shape rules, and the simplest batch of matrices that they come to."""

from collections.abc import Mapping
from typing import NoReturn

import torch

from tritongemm.core import symbolic
from tritongemm.core.layout import Layout
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo

Shape = tuple[int, ...]
Layouts = dict[str, Layout]


def with_axis(tensor: TensorInfo, from_end: int) -> TensorInfo:
    """Insert an axis of size 1, with `from_end` axes after it."""
    at = max(0, len(tensor.shape) - from_end)
    return tensor._replace(
        shape=(*tensor.shape[:at], 1, *tensor.shape[at:]),
        strides=(*tensor.strides[:at], 0, *tensor.strides[at:]),
    )


def check_broadcast(name: str, shape: Shape, target: Shape, given: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"{name} has shape {list(given)}, which must broadcast to {list(target)}")


def spread(tensor: TensorInfo, shape: Shape) -> Layout:
    """The layout of a tensor that is broadcast to `shape`."""
    own = [s if size > 1 else 0 for size, s in zip(tensor.shape, tensor.strides, strict=True)]
    *batch_strides, row_stride, column_stride = [0] * (len(shape) - len(own)) + own
    strides = (tuple(batch_strides), row_stride, column_stride)
    layout = Layout(tensor.dtype, shape[-2], shape[-1], *strides, base_aligned=tensor.aligned)
    return layout._replace(packing=tensor.packing, zero_padded=True) if tensor.packing else layout


def _refuse(a: Shape, b: Shape, rule: str) -> NoReturn:
    raise ValueError(f"a has shape {list(a)} and b {list(b)}; {rule}") from None


def inner_size(a: Shape, b: Shape) -> int:
    if not a or not b:
        _refuse(a, b, "both need at least one dimension")
    k, b_k = a[-1], b[-2] if len(b) > 1 else b[0]
    if k != b_k:
        _refuse(a, b, f"their inner sizes, {k} and {b_k}, must be equal")
    return k


def product_sizes(a: TensorInfo, b: TensorInfo) -> tuple[Shape, int, int, int]:
    """Batch, M, N and K."""
    k = inner_size(a.shape, b.shape)
    m, n = (1, *a.shape)[-2], b.shape[-1] if len(b.shape) > 1 else 1
    try:
        # A plan's equal sizes share a symbol, so which of them broadcast is already fixed.
        batches = [symbolic.hint(tuple(x.shape[:-2])) for x in (a, b)]
        return symbolic.as_inputs(tuple(torch.broadcast_shapes(*batches))), m, n, k
    except (RuntimeError, ValueError):
        _refuse(a.shape, b.shape, "their batch dimensions must broadcast")


def check_packable(result: Shape, dtype: PackedDtype) -> None:
    if not result:
        raise ValueError(
            f"out_dtype is {dtype}, but the product of two vectors has no axis to pack"
        )


def stored(shape: Shape, dtype: Dtype) -> tuple[Shape, torch.dtype]:
    """The shape and the dtype of the tensor that holds such a result."""
    if isinstance(dtype, torch.dtype):
        return tuple(shape), dtype
    check_packable(shape, dtype)
    return (*shape[:-1], Packing.of(dtype).row_size(shape[-1])), torch.int32


def result_shape(a: TensorInfo, b: TensorInfo) -> Shape:
    batch, m, n, _ = product_sizes(a, b)
    return batch + (m,) * (len(a.shape) > 1) + (n,) * (len(b.shape) > 1)


def gated_shape(product: Shape, b: Shape, gated: str | None) -> Shape:
    """The result's shape, from the product's."""
    if not gated:
        return product
    if len(b) < 2 or product[-1] % 2:
        raise ValueError(
            f"b has shape {list(b)}; with gated it must give an even number of columns, a gate "
            "and a partner for each of the result's"
        )
    return (*product[:-1], product[-1] // 2)


def lay_out(tensors: Mapping[str, TensorInfo], gated: str | None = None) -> tuple[Shape, Layouts]:
    """Check every shape. Gives the batch, and each tensor as matrices over it (b as [N, K])."""
    a, b = tensors["a"], tensors["b"]
    batch, m, n, k = product_sizes(a, b)
    product = result_shape(a, b)
    result = gated_shape(product, b.shape, gated)
    if tensors["out"].shape != result:
        raise ValueError(f"out has shape {list(tensors['out'].shape)}; it must be {list(result)}")

    layouts = {
        "a": spread(a, (*batch, m, k)),
        "b": spread(b if len(b.shape) > 1 else with_axis(b, 0), (*batch, k, n)).transposed,
    }
    for name, given in tensors.items():
        tensor = given
        if name in ("out", "c", "pre_activation"):
            check_broadcast(name, tensor.shape, result if name == "out" else product, given.shape)
            if len(b.shape) == 1:
                tensor = with_axis(tensor, 0)
            if len(a.shape) == 1:
                tensor = with_axis(tensor, 1)
        elif name == "a_scale":
            if len(tensor.shape) == 1:
                tensor = with_axis(tensor, 0)
            check_broadcast(name, tensor.shape, (*batch, m, 1), given.shape)
        elif name in ("b_scale", "b_zero", "bias"):
            check_broadcast(name, tensor.shape, (*batch, 1, n), given.shape)
        else:
            continue
        layouts[name] = spread(tensor, (*batch, m, n // 2 if gated and name == "out" else n))
    # One packed value still lies in a run of words.
    return batch, {
        name: x._replace(column_stride=1) if x.packing else x for name, x in layouts.items()
    }


def simplify(batch: Shape, layouts: Layouts, keeps_m: bool = False) -> tuple[Shape, Layouts]:
    """Merge neighbouring batch axes, and fold the last into M where b does not vary along it."""
    names = list(layouts)
    rows = layouts["a"].rows
    # Seen from the result, b is broadcast along M.
    row_strides = [0 if name == "b" else layouts[name].row_stride for name in names]
    axes = [(rows, row_strides)]
    for axis in reversed(range(len(batch))):
        strides = [layouts[name].batch_strides[axis] for name in names]
        inner_size, inner = axes[-1]
        if batch[axis] == 1:
            continue
        repeats_packed_row = layouts["a"].packing and not strides[names.index("a")]
        b_varies = any(strides[names.index(name)] for name in ("b", "b_zero") if name in names)
        if keeps_m and len(axes) == 1:
            axes.append((batch[axis], strides))
        elif inner_size == 1 and not b_varies and not repeats_packed_row:
            axes[-1] = (batch[axis], strides)
        elif strides == [inner_size * stride for stride in inner]:
            axes[-1] = (inner_size * batch[axis], inner)
        else:
            axes.append((batch[axis], strides))

    (rows, row_strides), *outer = axes
    outer = outer[::-1] or [(1, [0] * len(names))]
    simple = {}
    for i, name in enumerate(names):
        simple[name] = layouts[name]._replace(batch_strides=tuple(s[i] for _, s in outer))
        if name != "b":
            simple[name] = simple[name]._replace(rows=rows, row_stride=row_strides[i])
    return tuple(size for size, _ in outer), simple
