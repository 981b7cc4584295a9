"""The portable kernel's MMA: `tl.dot`, and workarounds for the types that it lacks."""

import triton
import triton.language as tl

from tritongemm.device.ptx.scalar import nearest_tf32


@triton.jit
def _dot_bytes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.dot` has no uint8. So this subtracts 128 from such an operand, and corrects the sum."""
    lost = tl.zeros((a.shape[0], b.shape[1]), tl.int32)
    if a.dtype == tl.uint8:
        lost += 128 * tl.sum(b.to(tl.int32), 0, keep_dims=True)
        a = (a ^ 0x80).to(tl.int8)
    if b.dtype == tl.uint8:
        lost += 128 * tl.sum(a.to(tl.int32), 1, keep_dims=True)
        b = (b ^ 0x80).to(tl.int8)
    return tl.dot(a, b, lost, out_dtype=tl.int32)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if a.dtype == tl.uint8 or b.dtype == tl.uint8 or acc.dtype == tl.int64:
        return acc + _dot_bytes(a, b).to(acc.dtype)
    elif acc.shape[0] == 1 or acc.shape[1] == 1:  # too thin for an MMA, and bound by memory anyway
        return acc + tl.sum(a.to(acc.dtype)[:, :, None] * b.to(acc.dtype)[None, :, :], 1)
    else:
        if PRECISION == "tf32":
            a, b = nearest_tf32(a), nearest_tf32(b)
        return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)


@triton.jit
def multiply_float8(
    a: tl.tensor, b: tl.tensor, scales: tl.tensor, acc: tl.tensor, PROMOTES: tl.constexpr
) -> tl.tensor:
    """`acc + scales * (a @ b)`. Operands that were decoded come as float32."""
    if a.dtype == tl.float32:
        a, b = a.to(tl.float16), b.to(tl.float16)
    if PROMOTES:
        # The limit also stops Triton from folding the addition into the dot.
        return acc + scales * tl.dot(a, b, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, acc)


@triton.jit
def multiply_weighted(
    a: tl.tensor, weights: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """`acc + (a * weights) @ b`"""
    BITS: tl.constexpr = min(weights.dtype.primitive_bitwidth + 16, acc.dtype.primitive_bitwidth)
    weighted = a.to(acc.dtype) * weights.to(acc.dtype)
    if a.dtype.is_floating():
        return multiply(weighted.to(a.dtype), b, acc, PRECISION)
    elif acc.dtype.is_floating():
        return multiply(weighted, b.to(acc.dtype), acc, PRECISION)
    else:
        # This goes a byte at a time. It subtracts, because Triton would fold an addition into
        # the dot, which saturates.
        rest = -weighted
        for shift in tl.static_range(0, BITS, 8):
            digit = rest.to(tl.int8)
            acc -= tl.dot(digit, b, out_dtype=tl.int32).to(acc.dtype) << shift
            rest = (rest - digit) >> 8
        return acc
