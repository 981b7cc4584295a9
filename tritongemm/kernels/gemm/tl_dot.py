"""What Triton makes of `tl.dot`, for the loops that leave the instruction to it."""

import math

import torch

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import (
    FMA,
    MMA_SYNC,
    NARROW_FP64,
    TCGEN05,
    TRITON_RELEASE,
    WARP_THREADS,
    Instruction,
)
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.gemm.integer_mma import needs_inline_asm
from tritongemm.kernels.gemm.tiling import least_width, stage_bytes

BARRIER_BYTES = 1024
_LEAST = 16  # of each side of a `tl.dot`
_MOST_FMAS = 2**13  # for a thread in one step. They are unrolled, and more take minutes to compile


def uses_fma(problem: Problem) -> bool:
    return problem.a.dtype == torch.float32 and problem.precision == "ieee"


def carries_bytes(problem: Problem) -> bool:
    """Triton would load int8 fragments a step ahead, and keep each byte in a register meanwhile."""
    plain = problem.a.dtype == torch.int8 and not needs_inline_asm(problem)
    ahead = TRITON_RELEASE >= (3, 8) and problem.gpu.capability // 10 == 8
    return plain and ahead and not problem.indices.k_weights


def operand_bits(problem: Problem) -> int:
    """Every integer reaches `tl.dot` as int8, unless it has float weights."""
    return 32 if problem.factor_dtype == torch.float32 else max(8, problem.a.bits)


def _fp64_instruction(problem: Problem) -> Instruction:
    gpu = problem.gpu
    if TRITON_RELEASE >= (3, 8):
        return NARROW_FP64 if gpu.fp64_mma else FMA
    if gpu.wide_fp64_mma:
        return MMA_SYNC._replace(k_bytes=128)
    return NARROW_FP64 if gpu.fp64_mma and gpu.group_mma is None else FMA


def _instruction(problem: Problem, tile: TileConfig) -> Instruction:
    dtype, group = problem.factor_dtype, problem.gpu.group_mma
    if dtype == torch.float64:
        return _fp64_instruction(problem)
    if uses_fma(problem):
        return FMA
    if group is None or tile.block_m < group.m or tile.num_warps < group.warps:
        return MMA_SYNC
    has_int8 = problem.gpu.int8_group_mma and TRITON_RELEASE >= (3, 8)
    lacks_type = not dtype.is_floating_point and not has_int8
    return MMA_SYNC if group is TCGEN05 and (tile.num_warps > 8 or lacks_type) else group


def whole_accumulator_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.block_m * tile.block_n * problem.accumulator.itemsize


def _lookup_bytes(problem: Problem, tile: TileConfig) -> int:
    """Of the indices, weights or scales that a step loads. Triton stages them like the operands."""
    if decoding := problem.decoding:
        run = math.gcd(decoding.group_size, tile.block_k)
        return tile.width * tile.block_k // run * sum(x.dtype.itemsize for x in decoding[:2] if x)
    a, b, _, weights, *_ = problem.indices
    count = [tile.block_k if x and x.along_k else 0 for x in (a, b, weights)]
    if a and a.width:
        count[0] = tile.height * (tile.block_k if a.width % tile.block_k else 1)
    return sum(n * x.dtype.itemsize for n, x in zip(count, (a, b, weights), strict=True) if x)


def demands(
    problem: Problem, tile: TileConfig, widest: int, deepest: int, least_warps: int
) -> ResourceNeeds:
    bits, instruction = operand_bits(problem), _instruction(problem, tile)
    if instruction is FMA:
        each_thread = ceil_div(tile.block_m * tile.block_n, WARP_THREADS * tile.num_warps)
        deepest = min(deepest, max(_LEAST, _MOST_FMAS // each_thread))
    in_parts = problem.precision == "tf32x3"  # stages its operands' parts, and sums them apart
    stages = max(2, tile.num_stages) + 2 * in_parts  # with one, a change of layout takes the other
    shared_bytes = stages * stage_bytes(problem, tile)
    made_of_the_loads = needs_inline_asm(problem) or problem.indices.k_weights or problem.decoding
    if made_of_the_loads:
        shared_bytes += 2 * (tile.height + tile.width) * tile.block_k * bits // 8
    shared_bytes += stages * _lookup_bytes(problem, tile)
    if tile.num_warps > 8:  # the whole accumulator may change layout at once, in the stages' place
        shared_bytes = max(shared_bytes, whole_accumulator_bytes(problem, tile))
    return ResourceNeeds(
        instruction=instruction.spell(bits),
        block_m=(_LEAST, widest),
        block_n=(least_width(problem, _LEAST), widest),
        block_k=(max(_LEAST, MMA_SYNC.depth(min(bits, max(8, problem.b.bits)))), deepest),
        num_warps=(least_warps, 16),
        num_stages=(1, 16),
        shared_bytes=shared_bytes + BARRIER_BYTES * (instruction is TCGEN05),
        accumulator_bytes=problem.accumulator.itemsize * (1 + in_parts),
    )
