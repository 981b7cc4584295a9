"""A whole GEMM: any operand copies, then the kernel, then any split-K reduction."""

import dataclasses
from collections.abc import Hashable, Iterable

from tritongemm.autotune import keys, rules
from tritongemm.core.hardware import INTERPRETER
from tritongemm.core.problem import HALF_MULTIPLE, Problem, Runner
from tritongemm.core.tile_config import KERNEL_NAMES, PATH_NAMES, TileConfig
from tritongemm.kernels.conv import patch_sums
from tritongemm.kernels.convert import normalize_scales
from tritongemm.kernels.dispatch import operand_copies
from tritongemm.kernels.dispatch.registry import SPECS, prepare_kernel
from tritongemm.kernels.gemm import split_k


def as_read(problem: Problem, tile: TileConfig) -> Problem:
    """The problem as this tile's kernel sees it, after any copies."""
    return operand_copies.as_read(problem, SPECS[tile.loop], tile)


def with_required_splits(problem: Problem, tile: TileConfig) -> TileConfig:
    """The tile as it runs, with more K splits than it says if int32 sums need them."""
    fewest = split_k.min_splits(problem, tile.block_k)
    return dataclasses.replace(tile, split_k=fewest) if tile.split_k < fewest else tile


def needs_reduction(problem: Problem, tile: TileConfig) -> bool:
    """Whether a second kernel runs the epilogue, after it has summed any K splits."""
    spec = SPECS[tile.loop]
    if problem.in_halves and not spec.pairs_halves(problem):
        return True
    return tile.split_k > 1 and not spec.sums_splits(problem, tile)


def resource_needs(problem: Problem, tile: TileConfig) -> rules.ResourceNeeds:
    spec = SPECS[tile.loop]
    problem = operand_copies.on_path(problem, spec, tile.path)
    if not problem.can_split:
        return spec.resource_needs(problem, tile)._replace(split_k=(1, 1))
    tile = with_required_splits(problem, tile)
    if not needs_reduction(problem, tile):
        return spec.resource_needs(problem, tile)
    partials = spec.resource_needs(split_k.partials_problem(problem, tile.split_k), tile)
    if tile.split_k == split_k.min_splits(problem, tile.block_k):
        return partials  # the limit on memory is for splits that only gain speed
    return partials._replace(workspace_bytes=split_k.workspace_bytes(problem, tile.split_k))


def obstacle(problem: Problem, name: str | None, path: str | None) -> str | None:
    """Why no tile can run with this kernel on this path; None if some can."""
    if name is None:
        return f"loop: it must name one of {', '.join(KERNEL_NAMES)}"
    if path is None and problem.needs_path:
        return f"path: for these operands it must name one of {', '.join(PATH_NAMES)}"
    if path is not None and not problem.needs_path:
        return f"path: {path} needs a packed operand"
    if problem.is_weight_only and path not in ("widen", "float"):
        return f"path: {path} needs integer activations; with floats it can be widen or float"
    wide_a = problem.a.bits > 16 and problem.gpu != INTERPRETER
    if problem.is_weight_only and path == "widen" and wide_a:
        return "path: widen needs 16-bit activations; take float"
    if path == "float" and not problem.is_weight_only:
        return "path: float needs float activations"
    if problem.is_gather_scatter and problem.needs_path and not problem.is_weight_only:
        if (name, path) != ("pointer", "widen"):
            return "path: with indices, packed integers take widen, in pointer"
    elif path == "float" and problem.indices.b:
        return "path: float would copy the columns that b_cols leaves out; take widen"
    if problem.is_search and path not in ("planes", "widen"):
        return f"path: {path} would copy the database; a search takes planes or widen"
    if problem.is_search and path == "widen" and "planes" not in SPECS[name].widens:
        return f"path: in {name}, widen would copy the database; take planes"
    has_own_epilogue = problem.is_gather_scatter or path == "planes"
    if problem.in_halves and has_own_epilogue and not SPECS[name].pairs_halves(problem):
        return f"loop: for these halves, {name} needs N/2 to be a multiple of {HALF_MULTIPLE}"
    if problem.sums_in_int64 and not SPECS[name].has_int64_accumulator:
        return "loop: this sum needs int64 accumulators, which only pointer has"
    if (
        path == "planes"
        and problem.max_split_length
        and (problem.sums_in_int64 or problem.k >= 2**23)
    ):
        return "path: planes has int32 accumulators and row sums, which this K could overflow"
    if path == "int4" and (bits := max(problem.a.bits, problem.b.bits)) > 4:
        return f"path: int4 needs operands of at most 4 bits, and one has {bits}"
    if not (spec := SPECS[name]).can_implement(operand_copies.on_path(problem, spec, path)):
        return f"loop: {name} needs {spec.requirements}"
    return None


def broken_rules(problem: Problem, tile: TileConfig) -> Iterable[str]:
    """Why this tile cannot run; nothing if it can."""
    if reason := obstacle(problem, tile.loop, tile.path):
        return [reason]
    return rules.broken_rules(problem.gpu, tile, resource_needs(problem, tile))


def binary(problem: Problem, tile: TileConfig) -> Hashable:
    """Equal for problems and tiles that share a compiled kernel. Triton specialises on multiples of
    16.
    """
    inner, tile = as_read(problem, tile), with_required_splits(problem, tile)
    if needs_reduction(inner, tile):
        inner = split_k.partials_problem(inner, tile.split_k)
    layouts: list[Hashable] = [
        (keys.layout_word(layout), layout.row_stride % 16 == 0, layout.column_stride % 16 == 0)
        for layout in (inner.a, inner.b, inner.out)
    ]
    for quantization in filter(None, (inner.a.quantization, inner.b.quantization)):
        dtypes = [(name, layout.dtype) for name, layout in quantization.tensors.items()]
        layouts += [quantization.group_size, quantization.block_rows, *dtypes]
    spec, splits = SPECS[tile.loop], inner.splits
    kernel = spec.compiled_as(inner, tile), spec.sums_splits(inner, tile)
    return (
        kernel,
        inner.gated,
        inner.triangle,
        inner.limited,
        splits > 1,
        splits % 16 == 0,
        *layouts,
    )


def have_same_bits(problem: Problem, first: TileConfig, second: TileConfig) -> bool:
    """Whether these legal tiles are sure to add each sum in the same order."""

    def order(tile: TileConfig) -> Hashable:
        if tile.split_k == 1 or not problem.accumulator.is_floating_point:
            return None
        length = problem.count_k_tiles(tile.block_k, tile.split_k) * tile.block_k
        return tile.split_k, length, needs_reduction(as_read(problem, tile), tile)

    is_alike = (first.loop, first.path) == (second.loop, second.path)
    in_order = SPECS[first.loop].sums_in_order or not problem.accumulator.is_floating_point
    return first == second or (is_alike and in_order and order(first) == order(second))


def _for_copies(problem: Problem, tile: TileConfig) -> Problem:
    """Turns PDL off for the copies, unless the GEMM kernel has one program on each SM.

    Programs that started during a copy would crowd onto the first SMs that it frees.
    """
    if resource_needs(problem, tile).residents == 1:
        return problem
    return problem._replace(gpu=problem.gpu._replace(pdl=False))


def prepare(problem: Problem, tile: TileConfig) -> Runner:
    """Binds every kernel that this GEMM launches. The result takes a call's `Arguments`."""
    if normalize_scales.is_needed(problem):
        normalized = prepare(normalize_scales.normalized(problem), tile)
        return normalize_scales.before(normalized, _for_copies(problem, tile))
    read, tile = as_read(problem, tile), with_required_splits(problem, tile)
    if needs_reduction(read, tile):
        multiply = split_k.prepare(read, tile.split_k, lambda inner: prepare_kernel(inner, tile))
    else:
        multiply = prepare_kernel(read, tile)
    needs_a_sums, needs_b_sums = map(bool, read.sums)
    if read.conv and needs_a_sums:
        multiply = patch_sums.before(multiply, read)
    if (read.a, read.b) == (problem.a, problem.b):
        return multiply
    problem = _for_copies(problem, tile)
    copy_a = operand_copies.prepare(problem, problem.a, read.a, needs_a_sums)
    if problem.triangle and not problem.triangle.skew and read.a == read.b:
        return lambda call: multiply(call._replace(a=(a := copy_a(call.a, call.limit)), b=a))
    copy_b = operand_copies.prepare(problem, problem.b, read.b, needs_b_sums)
    return lambda call: multiply(
        call._replace(a=copy_a(call.a, call.limit), b=copy_b(call.b, call.limit))
    )
