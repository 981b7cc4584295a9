"""What Triton makes of `tl.dot`, for the loops that leave the instruction to it."""

import torch

from tritongemm.hardware import FMA, MMA_SYNC, NARROW_FP64, TCGEN05, TRITON_RELEASE, Instruction
from tritongemm.kernels.loop import stage_bytes
from tritongemm.problem import Problem
from tritongemm.tuning.rules import Demands
from tritongemm.tuning.tile import TileConfig

_LEAST = 16  # of each side of a `tl.dot`


def uses_fma(problem: Problem) -> bool:
    return problem.a.dtype == torch.float32 and problem.precision == "ieee"


def _fp64_instruction(problem: Problem) -> Instruction:
    gpu = problem.gpu
    if TRITON_RELEASE >= (3, 8):
        return NARROW_FP64 if gpu.fp64_mma else FMA
    if gpu.wide_fp64_mma:
        return MMA_SYNC._replace(k_bytes=128)
    return NARROW_FP64 if gpu.fp64_mma and gpu.group_mma is None else FMA


def _instruction(problem: Problem, tile: TileConfig) -> Instruction:
    dtype, group = problem.a.dtype, problem.gpu.group_mma
    if dtype == torch.float64:
        return _fp64_instruction(problem)
    if uses_fma(problem):
        return FMA
    if group is None or tile.block_m < group.m or tile.num_warps < group.warps:
        return MMA_SYNC
    lacks_type = dtype == torch.int8 and TRITON_RELEASE < (3, 8)
    return MMA_SYNC if group is TCGEN05 and (tile.num_warps > 8 or lacks_type) else group


def demands(problem: Problem, tile: TileConfig, widest: int, least_warps: int) -> Demands:
    dtype = problem.a.dtype
    parts = 2 if problem.precision == "tf32x3" else 0  # which it stages beside the operands
    return Demands(
        instruction=_instruction(problem, tile).spell(dtype),
        block_m=(_LEAST, widest),
        block_n=(_LEAST, widest),
        block_k=(max(_LEAST, MMA_SYNC.depth(dtype)), widest),
        num_warps=(least_warps, 16),
        num_stages=(1, 16),
        shared_bytes=(tile.num_stages + parts) * stage_bytes(problem, tile),
        accumulator=problem.accumulator,
    )
