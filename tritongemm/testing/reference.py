"""Each operation on torch's own GEMM in float64, to check results by. No operation imports this."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.ops.common.unfused import (
    activate,
    as_matrices,
    dequantized,
    epilogue,
    gate_and_up,
    places,
    take,
)


def widen(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def apply_quantization(
    a: torch.Tensor, b: torch.Tensor, terms: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Widens both, dequantizes them by any groups, and removes what that used from `terms`."""
    zero, group_size = terms.pop("b_zero", None), terms.pop("group_size", None)
    b_scale = terms.pop("b_scale", None) if group_size else None
    a_scale = terms.pop("a_scale", None) if group_size and a.dtype in FLOAT8_DTYPES else None
    a, b = widen(a), widen(b)
    if a_scale is not None:
        a = dequantized(a.mT, a.dtype, torch.atleast_2d(a_scale).mT, None, group_size).mT
    return a, dequantized(b, b.dtype, b_scale, zero, group_size)


def gemm(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None = None, **terms: Any
) -> torch.Tensor:
    """`tritongemm.gemm` in float64 or complex128, before its cast. Exact for integers."""
    product = torch.matmul(*apply_quantization(*as_matrices(a, b), terms))
    return epilogue(product, (a.ndim == 1, b.ndim == 1), c, **terms)


def activated(x: torch.Tensor, activation: Any, gated: str | None) -> torch.Tensor:
    """`activation` is a built-in one's name, or a torch function of all that it takes."""
    if not callable(activation):
        return activate(x, activation, gated)
    return activation(*gate_and_up(x, gated)) if gated else activation(x)


def _spans(offsets: torch.Tensor | None, size: int) -> list[slice]:
    ends = [size] if offsets is None else offsets.tolist()
    bounds = itertools.accumulate([0, *(min(end, size) for end in ends)], max)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def gather_scatter_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    a_rows: torch.Tensor | None = None,
    b_cols: torch.Tensor | None = None,
    out_rows: torch.Tensor | None = None,
    out_cols: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    row_weights: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out_shape: Sequence[int] | None = None,
    out: torch.Tensor | None = None,
    activation: Any = None,
    gated: str | None = None,
    **scales: Any,
) -> torch.Tensor:
    """`tritongemm.gather_scatter_gemm` in float64, unchecked. `out` is only read."""
    for name in scales.keys() & {"b_scale", "b_zero"}:
        if b.ndim == 3 and scales[name] is not None and scales[name].ndim == 2:
            scales[name] = scales[name][:, None]
    a, b = apply_quantization(a, b, scales)
    if (a_scale := scales.get("a_scale")) is not None:
        a = a * a_scale.double().reshape(-1, 1)
    if (b_scale := scales.get("b_scale")) is not None:
        b = b * b_scale.double()
    left = take(a.double(), 0, None if a_rows is None else a_rows.flatten())
    if a_rows is not None:
        left = left.reshape(len(a_rows), b.shape[-2])
    right = take((b if b.ndim == 3 else b[None]).double(), -1, b_cols)
    m, n = len(left), right.shape[-1]
    biases = (right.new_zeros(()) if bias is None else bias.double()).expand(len(right), n)
    parts = zip(_spans(offsets, m), right, biases, strict=True)
    product = torch.cat([left.new_zeros(0, n), *(alpha * left[s] @ x + y for s, x, y in parts)])
    product = activated(product, activation, gated)
    n = product.shape[1]
    if row_weights is not None:
        product = product * row_weights[: len(product), None].double()

    missed = next((x.double() for x in (c, out) if x is not None), product.new_zeros(()))
    height, width = next((x.shape for x in (out, c) if x is not None), out_shape or (m, n))
    rows, columns = (
        places(torch.arange(size, device=a.device) if index is None else index, limit)
        for index, size, limit in ((out_rows, m, height), (out_cols, n, width))
    )
    rows = rows[: len(product)]
    sums = product.new_zeros(height + 1, n).index_add(0, rows, product)
    sums = product.new_zeros(height + 1, width + 1).index_add(1, columns, sums)[:-1, :-1]
    hit = (
        rows.bincount(minlength=height + 1)[:-1, None] * columns.bincount(minlength=width + 1)[:-1]
    )
    return torch.where(hit > 0, sums if c is None or beta == 0 else sums + beta * missed, missed)


def gather_k_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    a_cols: torch.Tensor | None = None,
    b_rows: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    k_weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """`tritongemm.gather_k_gemm` in float64, unchecked."""
    left, right = take(a.double(), 1, a_cols), take(b.double(), 0, b_rows)
    if k_weights is not None:
        left = left * k_weights.double()
    products = [left[:, span] @ right[span] for span in _spans(offsets, len(right))]
    if offsets is None:
        return products[0]
    return torch.stack(products) if products else left.new_zeros(0, len(left), right.shape[1])


def moe(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: Any = "silu",
    gated: str | None = "halves",
) -> torch.Tensor:
    """`tritongemm.moe` in float64, as a loop over the experts."""
    x, weights = x.double(), weights.double()
    result = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, slots = torch.where(ids == expert)
        pre = x[tokens] @ first.double().T + (0 if gate_up_bias is None else gate_up_bias[expert])
        rows = activated(pre, activation, gated) @ second.double().T
        rows = rows + (0 if down_bias is None else down_bias[expert])
        result = result.index_add(0, tokens, weights[tokens, slots, None] * rows)
    return result


def conv2d(
    x: torch.Tensor,
    w: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    **terms: Any,
) -> torch.Tensor:
    """`tritongemm.conv2d` in float64, up to its pool. `terms` have `gemm`'s names."""
    images, filters = (each.double().permute(0, 3, 1, 2) for each in (x, w))
    product = F.conv2d(images, filters, stride=stride, padding=padding).round()
    return epilogue(product.permute(0, 2, 3, 1), (False, False), c, **terms)


def binary_scores(
    a: torch.Tensor, b: torch.Tensor, metric: str = "hamming", dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """`tritongemm.binary_scores` of plain zeros and ones. Similarities are divided in `dtype`."""
    shared = (a.double() @ b.double().T).int()
    either = a.sum(1, keepdim=True, dtype=torch.int32) + b.sum(1, dtype=torch.int32) - shared
    return either - shared if metric == "hamming" else shared.to(dtype) / either.clamp(min=1)


def binary_topk(
    queries: torch.Tensor, database: torch.Tensor, k: int, metric: str = "hamming"
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = binary_scores(queries, database, metric)
    ordered, indices = scores.sort(dim=1, descending=metric == "tanimoto", stable=True)
    return ordered[:, :k], indices[:, :k]


def binary_range(
    queries: torch.Tensor, database: torch.Tensor, threshold: float, metric: str = "hamming",
    mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    exact = binary_scores(queries, database, metric, torch.float64).double()
    hits = exact <= threshold if metric == "hamming" else exact >= threshold
    hits = hits if mask is None else hits & mask
    offsets = F.pad(hits.sum(1).cumsum(0), (1, 0))
    return offsets, binary_scores(queries, database, metric)[hits], hits.nonzero()[:, 1]
