"""A complex GEMM as one real GEMM of twice the K and twice the N.

A row of a lies in memory as [re, im, re, im, ...], and so does one of the result. So only b is
rebuilt, with `i * row` under each of its rows. Each part of the result then sums its own two
products: the form with three in all would lose the smaller part's accuracy.
"""

from collections.abc import Callable
from typing import Any

import torch

from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.problem import EpilogueInputs
from tritongemm.ops.common import unfused
from tritongemm.ops.common.staging import without_repeats

Tensor = torch.Tensor


def _factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Where a is much the smaller, the product is transposed, so that a is the one rebuilt."""
    left, right = (without_repeats(x, end=-2) for x in unfused.as_matrices(a, b))
    transposes = 2 * left.numel() < right.numel() and not is_batch_invariant()
    return (right.mT, left.mT, True) if transposes else (left, right, False)


def interleaved(matrices: Tensor) -> Tensor:
    return torch.view_as_real(matrices.resolve_conj().resolve_neg()).flatten(-2)


def real_operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    left, right, _ = _factors(a, b)
    pairs = right.new_empty(*right.shape[:-1], 2, right.shape[-1])
    rows = pairs[..., 0, :].copy_(right)
    torch.complex(-rows.imag, rows.real, out=pairs[..., 1, :])
    return interleaved(left), interleaved(pairs.flatten(-3, -2))


def _is_interleaved(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether `interleaved` gives a view of it, which a real GEMM of this type can take."""
    return x.dtype == dtype and x.stride(-1) == 1 and not (x.is_conj() or x.is_neg())


def finish(
    multiply: Callable[..., None], tensors: Any, alpha: Any, beta: Any, out: Tensor
) -> Tensor:
    """Completes a complex call. `multiply(out, c, alpha, beta)` is the GEMM of `real_operands`.

    With real scalars, its own epilogue serves for `c`. Torch applies any other.
    """
    if not out.numel():
        return out
    a, b = tensors.a, tensors.b
    left, right, transposed = _factors(a, b)
    named = tensors._asdict().items()
    terms = {name: x for name, x in named if name in EpilogueInputs._fields and x is not None}
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape, plain = torch.Size((*batch, left.shape[-2], right.shape[-1])), not terms and alpha == 1
    alpha, beta = complex(alpha), complex(beta)  # torch takes numpy's complex64 for a real number
    fuses = terms.keys() <= {"c"} and not (alpha.imag or beta.imag or is_batch_invariant())
    if (plain or fuses) and out.numel() == shape.numel() and not transposed:
        whole = [x.expand(out.shape).view(shape) for x in (out, *terms.values())]
        if all(_is_interleaved(x, a.dtype) for x in whole):
            scalars = {"beta": beta.real} if terms else {}
            multiply(*map(interleaved, whole), alpha=alpha.real, **scalars)
            return out

    product = a.new_empty(shape)
    multiply(interleaved(product))
    product, vectors = product.mT if transposed else product, (a.ndim == 1, b.ndim == 1)
    if plain:
        return out.copy_(unfused.without_vector_axes(product, vectors))
    product = product.to(unfused.widened(a.dtype, out.dtype, *(x.dtype for x in terms.values())))
    return out.copy_(unfused.epilogue(product, vectors, alpha=alpha, beta=beta, **terms))
