"""The keys of the tune cache. Users' files hold them, so a change needs a new format version."""

import math

from tritongemm.autotune import wgmma_model
from tritongemm.core.dtypes import type_name
from tritongemm.core.hardware import MMA_SYNC
from tritongemm.core.layout import CACHE_LINE_BYTES, VECTOR_BYTES, Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import next_power_of_2, round_up
from tritongemm.core.symbolic import bucket, hint, specialized


def side_bucket(size: int) -> int:
    """M or N, rounded up so little that the count of tiles hardly changes."""
    if size <= 64:
        return max(16, next_power_of_2(size))
    return round_up(size, max(64, next_power_of_2(size) // 16))


def _rows_bucket(m: int) -> int:
    """M for the fitted model, whose tiles come in steps of 8."""
    return round_up(m, min(64, max(8, next_power_of_2(m) // 32)))


def _weight_bucket(size: int) -> int:
    return round_up(size, 64)


def _batch_bucket(matrices: int) -> int:
    return round_up(matrices, max(1, next_power_of_2(matrices) // 8))


def _index_bucket(length: int) -> int:
    return next_power_of_2(max(16, length))


def resized(problem: Problem, m: int, n: int, k: int) -> Problem:
    """For cost models. The strides stay as they are."""
    a, b = problem.a._replace(rows=m, columns=k), problem.b._replace(rows=n, columns=k)
    out = problem.out._replace(rows=m, columns=n // 2 if problem.gated else n)
    return problem._replace(a=a, b=b, out=out)


def largest_in_bucket(problem: Problem) -> Problem:
    """The dense problem with the largest M and N that share this one's key."""
    return resized(problem, side_bucket(problem.m), side_bucket(problem.n), problem.k)


def with_rounded_groups(problem: Problem) -> Problem:
    """A grouped problem, with the axis that offsets cut rounded up as in its key."""
    m = bucket(_index_bucket, problem.m) if problem.row_groups else int(problem.m)
    k = bucket(_index_bucket, problem.k) if problem.k_groups and problem.k else int(problem.k)
    return resized(hint(problem._replace(batch=specialized(problem.batch))), m, int(problem.n), k)


def modelled_sizes(problem: Problem) -> tuple[int, int, int]:
    """M, N and K as the fitted model takes them. Rounding lets nearby sizes share a plan."""
    n, k = (bucket(_weight_bucket, size) for size in (problem.n, problem.k))
    return n if problem.triangle else bucket(_rows_bucket, problem.m), n, k


def row_counts(most: int) -> list[int]:
    """An M from every bucket up to this one. A single row also has a layout of its own."""
    return sorted({1, *(min(most, _rows_bucket(m)) for m in range(1, most + 1, 8))})


def layout_word(layout: Layout) -> str:
    """The type, then n for row-major or t for transposed, and the bytes that rows align to."""
    name = type_name(layout.packing.dtype if layout.packing else layout.dtype)
    if layout.repeats:
        return f"{name}:broadcast"
    if layout.column_stride != 1 and layout.row_stride != 1:
        return f"{name}:strided"
    order, lines = ("n", layout) if layout.column_stride == 1 else ("t", layout.transposed)
    if not lines.rows_vectorized:
        return f"{name}:{order}{'-padded' if lines.rows_aligned else 1}"
    pitch = (lines.row_stride or lines.stored.columns) * layout.dtype.itemsize
    return f"{name}:{order}{VECTOR_BYTES if pitch % CACHE_LINE_BYTES else CACHE_LINE_BYTES}"


def _operand_words(problem: Problem) -> list[str]:
    layouts = {"a": problem.a, "b": problem.b.transposed, "out": problem.out}
    words = [f"{name}={layout_word(layout)}" for name, layout in layouts.items()]
    if problem.precision != "ieee":
        words.append(problem.precision)
    if problem.gated:
        words.append(problem.gated)
    if problem.triangle:
        words.append(f"triangle={problem.triangle.fill}")
    if problem.epilogue.pre_activation:
        words.append("derivative" if problem.derivative else "keeps")
    words += [f"group={problem.group_size}"] * bool(problem.group_size)
    if quantization := problem.b.quantization:
        words += ["zero"] * bool(quantization.zero) + ["blocks"] * (quantization.block_rows > 1)
    return words


def dense_key(problem: Problem, is_modelled: bool = False) -> str:
    words = _operand_words(problem)
    if (matrices := math.prod(problem.batch)) > 1:
        words.append(f"batch={bucket(_batch_bucket, matrices)}")
    if is_modelled:
        m, n, _ = modelled_sizes(problem)
    else:
        thin = problem.is_weight_only and problem.m <= MMA_SYNC.n  # these run with half a tile
        m = MMA_SYNC.n if thin else bucket(side_bucket, problem.m)
        n = bucket(side_bucket, problem.n)
    return " ".join([*words, f"{m}x{n}x{bucket(next_power_of_2, problem.k)}"])


def convolution_key(problem: Problem) -> str:
    conv = problem.conv
    assert conv
    words = _operand_words(problem)
    words += ["filter={}x{}".format(*conv.size), "stride={}x{}".format(*conv.stride)]
    words += [name for name, used in (("pool", conv.pool), ("c", problem.epilogue.c)) if used]
    return " ".join(
        [*words, f"{side_bucket(problem.m)}x{side_bucket(problem.n)}x{problem.a.columns}"]
    )


def scores_key(problem: Problem) -> str:
    return f"{problem.metric} best_of={problem.best_of} {dense_key(problem)}"


def gather_scatter_key(problem: Problem) -> str:
    """The length of an index changes from call to call, so it rounds up to a power of two."""
    indices = problem.indices
    a, b, ends = indices.a, indices.b, indices.offsets
    out_rows, out_columns = indices.out_rows, indices.out_columns
    words = _operand_words(problem)
    words += [f"joined={a.width}" if a.width else "a_cols" if a.along_k else "a_rows"] if a else []
    words += ["b_rows" if b.along_k else "b_cols"] if b else []
    present = {"k_weights": indices.k_weights, "out_rows": out_rows, "out_cols": out_columns}
    words += [name for name, used in {**present, "adds": problem.atomic_add}.items() if used]
    if ends:
        words.append(f"{'spans' if ends.along_k else 'groups'}={next_power_of_2(problem.batch[0])}")
    m, n = (
        bucket(_index_bucket if x.indexed_rows or scattered else side_bucket, x.rows)
        for x, scattered in ((problem.a, out_rows), (problem.b, out_columns))
    )
    return " ".join([*words, f"{m}x{n}x{bucket(next_power_of_2, problem.k)}"])


def cache_key(problem: Problem) -> str:
    """The name of this problem's entry. Problems with one key are alike enough to share a tile."""
    if problem.conv:
        return f"convolution {convolution_key(problem)}"
    if problem.metric:
        return f"scores {scores_key(problem)}"
    if problem.is_gather_scatter:
        return f"indexed {gather_scatter_key(problem)}"
    return f"dense {dense_key(problem, wgmma_model.covers(problem))}"


def guard_bucket(problem: Problem) -> None:
    """Holds symbolic sizes to those that have this problem's key and its choice of tile."""
    cache_key(problem)
    if wgmma_model.covers(problem):
        wgmma_model.shares_sectors(problem)


def bucket_key(problem: Problem) -> str | None:
    """The fitted model has finer keys. An entry for the whole bucket still serves."""
    return f"dense {dense_key(problem)}" if wgmma_model.covers(problem) else None
