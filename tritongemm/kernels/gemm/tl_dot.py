"""Predicts the instruction and the shared memory of `tl.dot`, for the kernels in plain Triton."""

import math

import torch

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.dtypes import FLOAT_DTYPES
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
_LEAST = 16  # the shortest side of a `tl.dot`
_MOST_PRODUCTS = 32  # per thread and k-tile, in a thin tile
MOST_FMAS = 2**13  # per thread and k-tile. They are unrolled, and more take minutes to compile


def uses_fma(problem: Problem) -> bool:
    return problem.a.dtype == torch.float32 and problem.precision == "ieee"


def can_be_thin(problem: Problem) -> bool:
    """Whether a tile may be a single row or column. It then multiplies with FMAs."""
    return problem.is_plain and problem.a.dtype in FLOAT_DTYPES and not problem.gated


def thin_resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    """All of a k-tile's products are in registers at once."""
    products = _MOST_PRODUCTS * WARP_THREADS * tile.num_warps // (tile.height * tile.width)
    return ResourceNeeds(
        instruction=FMA.name,
        block_m=(1, 512),
        block_n=(1, 512),
        block_k=(_LEAST, max(_LEAST, products)),
        num_warps=(1, 16),
        num_stages=(1, 16),
        shared_bytes=stage_bytes(problem, tile),
        accumulator_bytes=problem.accumulator.itemsize,
    )


def prefetches_bytes(problem: Problem) -> bool:
    """Whether Triton would prefetch int8 fragments, which then take a register for each byte."""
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
    if group is None or tile.height < group.m or tile.num_warps < group.warps:
        return MMA_SYNC
    has_int8 = problem.gpu.int8_group_mma and TRITON_RELEASE >= (3, 8)
    lacks_type = not dtype.is_floating_point and not has_int8
    return MMA_SYNC if group is TCGEN05 and (tile.num_warps > 8 or lacks_type) else group


def whole_accumulator_bytes(problem: Problem, tile: TileConfig) -> int:
    return tile.height * tile.width * problem.accumulator.itemsize


def _index_bytes(problem: Problem, tile: TileConfig) -> int:
    """The indices, weights or scales of one k-tile. Triton pipelines them like the operands."""
    a, b, weights = problem.indices.a, problem.indices.b, problem.indices.k_weights
    total = sum(tile.block_k * x.dtype.itemsize for x in (a, b, weights) if x and x.along_k)
    for operand, rows in ((problem.a, tile.height), (problem.b, tile.width)):
        if quantization := operand.quantization:
            each = sum(x.dtype.itemsize for x in quantization.tensors.values())
            total += rows * tile.block_k // math.gcd(quantization.group_size, tile.block_k) * each
    if a and a.width:
        total += tile.height * (tile.block_k if a.width % tile.block_k else 1) * a.dtype.itemsize
    return total


def resource_needs(
    problem: Problem, tile: TileConfig, widest: int, deepest: int, least_warps: int
) -> ResourceNeeds:
    bits, instruction = operand_bits(problem), _instruction(problem, tile)
    if instruction is FMA:
        each_thread = ceil_div(tile.height * tile.width, WARP_THREADS * tile.num_warps)
        deepest = min(deepest, max(_LEAST, MOST_FMAS // each_thread))
    # TF32x3 stages both parts of each operand, and has two sums.
    in_parts = problem.precision == "tf32x3"
    stages = max(2, tile.num_stages) + 2 * in_parts  # a layout conversion needs a second
    shared_bytes = stages * stage_bytes(problem, tile)
    converts_operands = (
        needs_inline_asm(problem) or problem.indices.k_weights or problem.is_weight_only
    )
    if problem.is_float8 and not problem.gpu.rates.float8:
        converts_operands, bits = True, 16
    if converts_operands:
        shared_bytes += 2 * (tile.height + tile.width) * tile.block_k * bits // 8
    shared_bytes += stages * _index_bytes(problem, tile)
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
        accumulator_bytes=problem.accumulator.itemsize
        * (1 + (in_parts or problem.promotion_depth > 0)),
    )
