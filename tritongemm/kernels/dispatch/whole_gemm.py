"""A whole product: any copies, then a loop, then any split-K sum."""

import dataclasses
from collections.abc import Hashable, Iterable

from tritongemm.autotune import keys, rules
from tritongemm.core.hardware import INTERPRETER
from tritongemm.core.problem import Arguments, Problem, Runner
from tritongemm.core.tile_config import KERNEL_NAMES, PATH_NAMES, TileConfig
from tritongemm.kernels.conv import patch_sums
from tritongemm.kernels.convert import dequantize, normalize_scales
from tritongemm.kernels.dispatch import operand_copies
from tritongemm.kernels.gemm import split_k
from tritongemm.kernels.gemm.portable import any_type_gemm
from tritongemm.kernels.gemm.sm80_mma import fp64_int4_int1_gemm
from tritongemm.kernels.gemm.sm90_tma import float_gemm
from tritongemm.kernels.gemm.sm90_wgmma import fp16_int8_gemm
from tritongemm.kernels.gemm.tiling import Loop
from tritongemm.kernels.gemm.weight_only import sm80_gemm, sm90_gemm

KERNELS: dict[str | None, Loop] = {
    "wgmma": fp16_int8_gemm.LOOP,
    "mma_sync": fp64_int4_int1_gemm.LOOP,
    "tma": float_gemm.LOOP,
    "weights_tma": sm90_gemm.LOOP,
    "weights": sm80_gemm.LOOP,
    "pointer": any_type_gemm.LOOP,
}


def as_read(problem: Problem, tile: TileConfig) -> Problem:
    return operand_copies.as_read(problem, KERNELS[tile.loop], tile.path)


def with_required_splits(problem: Problem, tile: TileConfig) -> TileConfig:
    """The tile as it runs: split more often than it says, where int32 sums need that."""
    fewest = split_k.min_splits(problem, tile.block_k)
    return dataclasses.replace(tile, split_k=fewest) if tile.split_k < fewest else tile


def demands(problem: Problem, tile: TileConfig) -> rules.ResourceNeeds:
    loop = KERNELS[tile.loop]
    problem = operand_copies.on_path(problem, loop, tile.path)
    if not problem.can_split:
        return loop.demands(problem, tile)._replace(split_k=(1, 1))
    tile = with_required_splits(problem, tile)
    if tile.split_k == 1:
        return loop.demands(problem, tile)
    spans = loop.demands(split_k.partials_problem(problem, tile.split_k), tile)
    if tile.split_k == split_k.min_splits(problem, tile.block_k):
        return spans  # the limit on memory is for splits that only gain speed
    return spans._replace(workspace_bytes=split_k.workspace_bytes(problem, tile.split_k))


def obstacle(problem: Problem, name: str | None, path: str | None) -> str | None:
    """Why no tile can run in this loop on this path."""
    if name is None:
        return f"loop: it must name one of {', '.join(KERNEL_NAMES)}"
    if path is None and problem.needs_path:
        return f"path: for these operands it must name one of {', '.join(PATH_NAMES)}"
    if path is not None and not problem.needs_path:
        return f"path: {path} needs a packed operand"
    if problem.decoding and path not in ("widen", "float"):
        return f"path: {path} needs integer activations; with floats it can be widen or float"
    if problem.decoding and path == "widen" and problem.a.bits > 16 and problem.gpu != INTERPRETER:
        return "path: widen needs 16-bit activations; take float"
    if path == "float" and not problem.decoding:
        return "path: float needs float activations"
    if problem.best_of and path not in ("planes", "widen"):
        return f"path: {path} would copy the database; a search takes planes or widen"
    if problem.best_of and path == "widen" and name != "pointer":
        return f"path: in {name}, widen would copy the database; take planes"
    if problem.sums_in_int64 and name != "pointer":
        return "loop: this sum needs int64 accumulators, which only pointer has"
    if path == "planes" and problem.max_split_length and (problem.sums_in_int64 or problem.k >= 2**23):
        return "path: planes has int32 accumulators and row sums, which this K could overflow"
    if path == "int4" and (bits := max(problem.a.bits, problem.b.bits)) > 4:
        return f"path: int4 needs operands of at most 4 bits, and one has {bits}"
    if not (loop := KERNELS[name]).serves(operand_copies.on_path(problem, loop, path)):
        return f"loop: {name} needs {loop.needs}"
    return None


def broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    """Why this tile cannot run; nothing if it can."""
    if reason := obstacle(problem, tile.loop, tile.path):
        return [reason]
    return rules.broken_rules(problem.gpu, tile, demands(problem, tile))


def binary(problem: Problem, tile: TileConfig) -> Hashable:
    """Equal wherever the loop's compiled kernel is. Triton specialises on multiples of 16."""
    inner, tile = as_read(problem, tile), with_required_splits(problem, tile)
    if tile.split_k > 1:
        inner = split_k.partials_problem(inner, tile.split_k)
    layouts: list[Hashable] = [
        (keys.layout_word(layout), layout.row_stride % 16 == 0, layout.column_stride % 16 == 0)
        for layout in (inner.a, inner.b, inner.out)
    ]
    unsplit, splits = dataclasses.replace(tile, split_k=1), tile.split_k
    if decoding := inner.decoding:
        layouts += [decoding.group_size, *(term and term.dtype for term in decoding[:2])]
    return unsplit, splits > 1, splits % 16 == 0, *layouts, KERNELS[tile.loop].variant(inner, tile)


def _for_copies(problem: Problem, tile: TileConfig) -> Problem:
    """Programs that started during a copy would crowd onto the first SMs that it frees."""
    if demands(problem, tile).residents == 1:
        return problem
    return problem._replace(gpu=problem.gpu._replace(pdl=False))


def prepare(problem: Problem, tile: TileConfig) -> Runner:
    if normalize_scales.is_needed(problem):
        normalized = prepare(normalize_scales.normalized(problem), tile)
        return normalize_scales.before(normalized, _for_copies(problem, tile))
    loop, taken, tile = KERNELS[tile.loop], as_read(problem, tile), with_required_splits(problem, tile)
    if tile.split_k > 1:
        multiply = split_k.prepare(taken, tile.split_k, lambda spans: loop.prepare(spans, tile))
    else:
        multiply = loop.prepare(taken, tile)
    if taken.conv and taken.sums[0]:
        multiply = patch_sums.before(multiply, taken)
    if taken.read == problem.read:
        return multiply

    problem = _for_copies(problem, tile)
    copy_a = operand_copies.prepare(problem, problem.a, taken.a, bool(taken.sums[0]))
    if tile.path == "float":
        dequantized = dequantize.prepare(problem, taken.b)
        return lambda given: multiply(given._replace(a=copy_a(given.a, None)[0], b=dequantized(given)))
    copy_b = operand_copies.prepare(problem, problem.b, taken.b, bool(taken.sums[1]))
    copy_terms = operand_copies.prepare_terms(problem, taken)

    def run(arguments: Arguments) -> None:
        a, a_sums = copy_a(arguments.a, arguments.sums[0])
        b, b_sums = copy_b(arguments.b, arguments.sums[1])
        decoding = copy_terms(arguments.decoding)
        multiply(arguments._replace(a=a, b=b, sums=(a_sums, b_sums), decoding=decoding))

    return run
