"""The warp-level MMA instructions that Triton lacks: float64, int8, int4 and 1-bit `mma.sync`.

Their operands must be in the layouts of `mma_fragments.py`.
"""

import triton
import triton.language as tl


@triton.jit
def _mma_sync(a: tl.tensor, b: tl.tensor, acc: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Issues one MMA for every four elements of `acc` that a lane holds."""
    REGISTER: tl.constexpr = "d" if acc.dtype == tl.float64 else "r"
    return tl.inline_asm_elementwise(
        "mma.sync.aligned." + NAME + " {$0,$1,$2,$3}, {$4,$6,$5,$7}, {$8,$9}, {$12,$13,$14,$15};",
        ("=" + REGISTER + ",") * 4 + REGISTER + ("," + REGISTER) * 11,
        [a, b, acc],
        acc.dtype,
        False,
        4,
    )


@triton.jit
def mma_m16n8k8_f64(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    return _mma_sync(a, b, acc, "m16n8k8.row.col.f64." + TYPES + ".f64")


@triton.jit
def mma_m16n8k256_b1(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    """Adds the popcount of `a & b`. The XOR form is avoided, since sm_90 and later emulate it."""
    return _mma_sync(a, b, acc, "m16n8k256.row.col.s32." + TYPES + ".s32.and.popc")


@triton.jit
def mma_m16n8k64_int4(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    return _mma_sync(a, b, acc, "m16n8k64.row.col.s32." + TYPES + ".s32")


@triton.jit
def mma_m16n8k32_int8(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TYPES: tl.constexpr) -> tl.tensor:
    return _mma_sync(a, b, acc, "m16n8k32.row.col.s32." + TYPES + ".s32")
