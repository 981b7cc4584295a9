"""Error bounds: how far a correct result may lie from the float64 reference."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.core.packing import PackedDtype
from tritongemm.device.epilogue.activations import ACTIVATIONS, needs_floats
from tritongemm.ops.common.unfused import as_matrices, gate_and_up, joined, pool2d
from tritongemm.testing.reference import activated, apply_quantization, conv2d, gemm, widen

# Rounding errors allowed per element, in units of eps * (|A| @ |B|); reference BLAS's threshold.
TOLERANCE = 16
_TF32_ERROR = 2 * 2**-11  # both factors are rounded to ten bits
_FLOAT8_ERROR = 2**-10  # of 128 products, which a tensor core sums in some 14 bits
# The arguments that say where values go, and take no part in the arithmetic.
_PLACEMENTS = (
    "a_rows", "b_cols", "a_cols", "b_rows", "out_rows", "out_cols", "offsets", "out_shape", "out",
    "stride", "padding",
)  # fmt: skip


def _magnitude(term: Any) -> Any:
    return widen(term).abs() if isinstance(term, torch.Tensor) else term and abs(term)


def _is_float(term: Any) -> bool:
    return term.is_floating_point() if isinstance(term, torch.Tensor) else isinstance(term, float)


def _spread(x: torch.Tensor, error: torch.Tensor, activation: Any, gated: str | None) -> Any:
    """How far the result moves if each of its arguments is off by this much, either way."""
    errors = [error]
    if gated:
        of_gate, of_up = gate_and_up(error, gated)
        errors.append(joined(of_gate, -of_up, gated))
    moved = [activated(x + sign * each, activation, gated) for each in errors for sign in (1, -1)]
    farthest = (torch.stack(moved) - activated(x, activation, gated)).abs().amax(0)
    # Near a built-in activation's zero or its minimum, its own error counts for more.
    return farthest + (of_gate * gate_and_up(x, gated)[1].abs() if gated else 0)


def judge(
    dtype: torch.dtype | PackedDtype,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    operation: Callable[..., torch.Tensor] = gemm,
    activation: Any = None,
    gated: str | None = None,
    precision: str | None = None,
    pool: tuple[Any, ...] = (None,),
    **terms: Any,
) -> Callable[[torch.Tensor], float]:
    """`error_ratio` for any number of results of this type, from one reference product.

    Operands and results are plain tensors, so unpack any that are packed. `pool` is for `pool2d`.
    `activation` is as for `reference.activated`.
    """
    terms |= {} if c is None else {"c": c}
    product = operation(a, b, **terms)
    exact = activated(product, activation, gated)
    values = {name: term for name, term in terms.items() if name not in _PLACEMENTS}
    floats = needs_floats(activation, gated) or any(map(_is_float, (a, *values.values())))
    floats |= pool[0] == "avg" or a.is_complex()
    eps = torch.finfo(torch.float64 if a.real.dtype == torch.float64 else torch.float32).eps
    relative = floats * TOLERANCE * eps + (precision == "tf32") * _TF32_ERROR
    if terms.get("k_weights") is not None and a.is_floating_point():
        relative += torch.finfo(a.dtype).eps / 2  # a weighted value is rounded to a's dtype
    if a.dtype in FLOAT8_DTYPES:
        runs = a.shape[-1] / 128 if precision == "fast" else 1
        relative += a.is_cuda * _FLOAT8_ERROR * max(1, runs) ** 0.5
        a, b = apply_quantization(*as_matrices(a, b), terms)
    elif terms.get("b_zero") is not None or terms.get("group_size"):
        relative += torch.finfo(a.dtype).eps / 2  # and so is a dequantized weight
        if "offsets" in terms and not terms.get("group_size") and terms["b_zero"].ndim == 2:
            terms["b_zero"] = terms["b_zero"][:, None]
        _, matrices = apply_quantization(*as_matrices(a, b), terms)
        b = matrices.abs().clamp(min=torch.finfo(a.dtype).smallest_normal)
    magnitudes = terms | {name: _magnitude(values[name]) for name in values.keys() & terms.keys()}
    allowed = relative * operation(_magnitude(a), _magnitude(b), **magnitudes).abs()
    allowed = allowed.view_as(product)
    if gated or callable(activation):
        allowed = _spread(product, allowed, activation, gated) + TOLERANCE * eps * exact.abs()
    elif activation:
        allowed *= ACTIVATIONS[activation].steepest_slope
    exact, allowed = pool2d(exact, *pool), pool2d(allowed, *pool)

    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex):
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
        got = widen(got)
        ratios = torch.where((got == exact) | (got == also_right), 0, (got - exact).abs() / allowed)
        return ratios.nan_to_num(torch.inf, torch.inf).max().item() if ratios.numel() else 0.0

    return worst_ratio


def judge_conv2d(
    dtype: torch.dtype | PackedDtype,
    x: torch.Tensor,
    w: torch.Tensor,
    *,
    scale: torch.Tensor | float | None = None,
    residual: torch.Tensor | None = None,
    residual_scale: float = 1,
    pool: str | None = None,
    pool_size: Any = 2,
    pool_stride: Any = 2,
    pool_padding: Any = 0,
    **terms: Any,
) -> Callable[[torch.Tensor], float]:
    """`judge`, with the arguments of `tritongemm.conv2d`."""
    terms["b_scale" if scale is None or isinstance(scale, torch.Tensor) else "alpha"] = scale
    terms |= {} if residual is None else {"beta": residual_scale}
    pooling = (pool, pool_size, pool_stride, pool_padding)
    return judge(dtype, x, w, residual, operation=conv2d, pool=pooling, **terms)


def error_ratio(got: torch.Tensor, *operands: Any, **options: Any) -> float:
    """The worst element's error over its allowance, for finite inputs: right results give <= 1.

    The allowance is `TOLERANCE * eps` of the terms' magnitudes, plus the result's own rounding.
    Where every term and the result are integers there is none.
    """
    return judge(got.dtype, *operands, **options)(got)


def bound_ratios(got: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Each error in a float64 `a @ b`, over `K * (2^-53 * |a| @ |b| + 2^-1074)`.

    For float32 those powers are 2^-24 and 2^-149, and K counts as at least 8.

    The arithmetic is exact, and slow: pass a few rows and columns. All must be finite.
    """
    digits, least, shortest = (53, 1074, 1) if a.dtype == torch.float64 else (24, 149, 8)
    step = 2**least  # every float is a whole number of its reciprocal

    def whole(x: torch.Tensor) -> np.ndarray:
        return np.frompyfunc(lambda value: int(Fraction(value) * step), 1, 1)(x.cpu().numpy())

    left, right = whole(a), whole(b)
    errors = abs(whole(got) * step - left @ right) * 2**digits
    bounds = max(shortest, a.shape[-1]) * (abs(left) @ abs(right) + step * 2**digits)
    return torch.from_numpy((np.minimum(errors, bounds << 1000) / bounds).astype(float))


def layer_error_ratio(got: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> float:
    """`error_ratio` for a chain of GEMMs in `dtype`, where no simple bound holds for each element.

    Each may be off by four roundings of the largest element, and by `TOLERANCE` of its sums.
    """
    if got.shape != exact.shape:
        raise ValueError(f"the result has shape {list(got.shape)}, not {list(exact.shape)}")
    if not exact.numel():
        return 0.0
    sums = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    allowed = (2 * torch.finfo(dtype).eps + TOLERANCE * sums) * exact.detach().abs().max()
    worst = (got.detach().double() - exact.detach()).abs().max()
    return torch.where(worst == 0, 0, worst / allowed).nan_to_num(torch.inf, torch.inf).item()
