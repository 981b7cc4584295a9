"""Each operation in plain torch, and how far a right result may lie from it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.packing import PackedDtype

# Rounding errors allowed per element, in units of eps * (|A| @ |B|); reference BLAS's threshold.
TOLERANCE = 16
_TF32_ERROR = 2 * 2**-10  # both factors lose all but ten bits

_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def epilogue(
    product: torch.Tensor,
    vectors: tuple[bool, bool],
    c: torch.Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """`product` is `[..., M, N]`; `vectors` says which of a and b were 1-D and leave no axis."""
    values = product * alpha
    if a_scale is not None:
        values = values * (a_scale[:, None] if a_scale.ndim == 1 else a_scale).to(product.dtype)
    if b_scale is not None:
        values = values * b_scale.to(product.dtype)
    if bias is not None:
        values = values + bias.to(product.dtype)
    values = values.squeeze([axis for axis, gone in zip((-2, -1), vectors, strict=True) if gone])
    if c is not None and beta != 0:
        values = values + beta * c.to(product.dtype)
    return _ACTIVATIONS[activation](values)


def as_matrices(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


def gemm(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None = None, **terms: Any
) -> torch.Tensor:
    """`tritongemm.gemm` in float64, before its cast. Exact for integers."""
    product = torch.matmul(*as_matrices(a.double(), b.double()))
    return epilogue(product, (a.ndim == 1, b.ndim == 1), c, **terms)


def _magnitude(term: Any) -> Any:
    return term.double().abs() if isinstance(term, torch.Tensor) else term and abs(term)


def _is_float(term: Any) -> bool:
    return term.is_floating_point() if isinstance(term, torch.Tensor) else isinstance(term, float)


def judge(
    dtype: torch.dtype | PackedDtype,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    precision: str | None = None,
    **terms: Any,
) -> Callable[[torch.Tensor], float]:
    """`error_ratio` for any number of results of this type, from one reference product.

    Operands and results are plain tensors, so unpack any that are packed.
    """
    exact = gemm(a, b, c, activation=activation, **terms)
    floats = activation not in (None, "relu") or any(map(_is_float, (a, c, *terms.values())))
    eps = torch.finfo(torch.float64 if a.dtype == torch.float64 else torch.float32).eps
    relative = floats * TOLERANCE * eps + (precision == "tf32") * _TF32_ERROR
    magnitudes = {name: _magnitude(term) for name, term in terms.items()}
    allowed = relative * gemm(*map(_magnitude, (a, b, c)), **magnitudes)
    if activation not in (None, "relu"):
        allowed *= 1.13  # GELU's and SiLU's steepest slope

    if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
        limits = torch.finfo(dtype)
        rounding = limits.eps / 2 * (exact.abs() + allowed).clamp(min=limits.smallest_normal)
        allowed += rounding + eps * exact.abs() * (not floats)  # integers round through float32
        also_right = torch.where(exact.abs() + allowed > limits.max, exact * torch.inf, exact)
    elif dtype == PackedDtype(1, signed=True):
        exact, also_right = (torch.where(exact + e >= 0, 1.0, -1.0) for e in (-allowed, allowed))
        allowed = torch.zeros_like(allowed)
    else:
        bounds = torch.iinfo(dtype) if isinstance(dtype, torch.dtype) else dtype
        also_right = exact = exact.clamp(bounds.min, bounds.max)
        allowed += 0.5 * floats

    def worst_ratio(got: torch.Tensor) -> float:
        if got.shape != exact.shape:
            raise ValueError(f"the result has shape {list(got.shape)}, not {list(exact.shape)}")
        got = got.double()
        ratios = torch.where((got == exact) | (got == also_right), 0, (got - exact).abs() / allowed)
        return ratios.nan_to_num(torch.inf, torch.inf).max().item() if ratios.numel() else 0.0

    return worst_ratio


def error_ratio(got: torch.Tensor, *operands: Any, **options: Any) -> float:
    """The worst element's error over its allowance, for finite inputs: right results give <= 1.

    The allowance is `TOLERANCE * eps` of the terms' magnitudes, plus the result's own rounding.
    Where every term and the result are integers there is none.
    """
    return judge(got.dtype, *operands, **options)(got)
