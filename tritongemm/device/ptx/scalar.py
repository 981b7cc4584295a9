"""Per-thread instructions: conversions, bit manipulation, packed half arithmetic and prefetch."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from tritongemm.core.hardware import INTERPRETED

RUNS_ASM = tl.constexpr(not INTERPRETED)


@triton.jit
def pin(value: tl.tensor) -> tl.tensor:
    """Gives the same int32, and stops the compiler from hoisting anything that depends on it."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, False, 1)


@triton.jit
def opaque_copy(values: tl.tensor) -> tl.tensor:
    """A free copy of int8 values. Its second input stops Triton from tracing it to their load."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r", [values, values], tl.int8, True, 4
    )


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    if RUNS_ASM:
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def count_ones(words: tl.tensor) -> tl.tensor:
    if RUNS_ASM:  # LLVM knows the idiom below, but loses it wherever some bits are known
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)
    else:
        words = words.to(tl.uint32)
        pairs = words - (words >> 1 & 0x55555555)
        nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
        return ((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def nearest_byte(values: tl.tensor) -> tl.tensor:
    """Converts float32 to uint8, held in an int32. It rounds half to even, and turns NaN into 0."""
    return tl.inline_asm_elementwise(
        "cvt.rni.sat.u8.f32 $0, $1;", "=r,f", [values], tl.int32, True, 1
    )


@triton.jit
def nearest_float8(values: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Converts float32 to the bytes of "e4m3" or "e5m2", from sm_89 on. It saturates."""
    CONVERT: tl.constexpr = "cvt.rn.satfinite." + NAME + "x2.f32 "
    return tl.inline_asm_elementwise(
        "{ .reg .b16 low, high; " + CONVERT + "low, $2, $1; " + CONVERT + "high, $4, $3; "
        "mov.b32 $0, {low, high}; }",
        "=r,f,f,f,f", [values], tl.uint8, True, 4,
    )  # fmt: skip


@triton.jit
def nearest_tf32(values: tl.tensor) -> tl.tensor:
    """Rounds to TF32. Tensor cores would truncate, which pulls every product towards zero."""
    if RUNS_ASM:
        # Before sm_90 the conversion takes several instructions. Adding half a step takes two.
        TEXT: tl.constexpr = (
            "cvt.rn.tf32.f32 $0, $1;"
            if cuda_capability_geq(9, 0)
            else "{.reg .pred p; setp.num.f32 p, $1, $1; mov.b32 $0, $1; @p add.s32 $0, $0, 4096;}"
        )
        return tl.inline_asm_elementwise(TEXT, "=r,r", [values], tl.float32, True, 1)
    else:
        bits = values.to(tl.int32, bitcast=True) + 0x1000 & -0x2000
        return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    """In float32. Flushing subnormals spares the instructions that would scale around them."""
    return tl.inline_asm_elementwise(
        "mul.f32 $0, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 $0, $0; add.f32 $0, $0, 1.0; "
        "rcp.approx.ftz.f32 $0, $0;",
        "=f,f", [x], tl.float32, True, 1,
    )  # fmt: skip


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choice: tl.tensor) -> tl.tensor:
    """Builds a word from the eight bytes of two others. Each nibble of `choice` picks one."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choice], tl.int32, True, 1
    )


@triton.jit
def mask_and_flip(words: tl.tensor, MASK: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    """`words & MASK ^ FLIP` in one instruction. ptxas by itself would use two."""
    return tl.inline_asm_elementwise(
        f"lop3.b32 $0, $1, {MASK}, {FLIP}, 0x6a;", "=r,r", [words], tl.int32, True, 1
    )


@triton.jit
def pair_of(halves: tl.tensor) -> tl.tensor:
    """Duplicates each 16-bit float into both halves of an int32."""
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [halves], tl.int32, True, 1)


@triton.jit
def unpair(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    first, second = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
    )
    return first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)


@triton.jit
def fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """An FMA on two packed 16-bit floats. It is the only bfloat16x2 arithmetic on sm_80."""
    NAME: tl.constexpr = "fma.rn.f16x2" if DTYPE.is_fp16() else "fma.rn.bf16x2"
    return tl.inline_asm_elementwise(
        NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
    )


@triton.jit
def max_pairs(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    NAME: tl.constexpr = "max.f16x2" if DTYPE.is_fp16() else "max.bf16x2"
    return tl.inline_asm_elementwise(NAME + " $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)
