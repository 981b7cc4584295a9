"""The rules for scales and zero points, and the `Quantization` that they give each operand.

A scale for a whole row or column is a step of the epilogue. One for each group of K belongs to its
operand, since the main loop must apply it.
"""

from collections.abc import Mapping

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.core.layout import Layout, Quantization
from tritongemm.core.problem import FLOAT8_GROUP_MULTIPLE
from tritongemm.core.rounding import ceil_div
from tritongemm.ops.common import checks, shapes, type_rules
from tritongemm.ops.common.shapes import Shape
from tritongemm.ops.common.tensor_info import TensorInfo

Infos = Mapping[str, TensorInfo]

NAMES = ("a_scale", "b_scale", "b_zero")


def check_types(infos: Infos, group_size: int | None) -> None:
    is_float8, is_weight_only = infos["a"].dtype in FLOAT8_DTYPES, type_rules.is_weight_only(infos)
    if "b_zero" in infos and not is_weight_only:
        raise ValueError("b_zero is for weight-only GEMMs; with these operands leave it out")
    if group_size and not (is_weight_only or is_float8):
        raise ValueError(
            "group_size is for weight-only GEMMs and float8; with these operands leave it out"
        )
    if is_float8:
        checks.check_group_size(group_size, FLOAT8_GROUP_MULTIPLE)


def by_group(infos: Infos, group_size: int | None) -> list[str]:
    """Those that are present, and have a value for each group of K."""
    names = NAMES if infos["a"].dtype in FLOAT8_DTYPES else NAMES[1:]
    return [name for name in names if name in infos and group_size]


def decoded(infos: Infos, group_size: int | None) -> list[str]:
    """The arguments that a main loop reads as float8, if they are that."""
    return ["a", "b", *(name for name in by_group(infos, group_size) if name != "b_zero")]


def check_shapes(infos: Infos, group_size: int | None, batched: bool = False) -> None:
    """Those of b. With `batched`, it has a leading axis, and so must any scales of its groups."""
    scale, zero, b = infos.get("b_scale"), infos.get("b_zero"), infos["b"].shape
    if group_size and len(b) != 2 + batched:
        raise ValueError(f"b has shape {list(b)}; with group_size it must be [K, N]")
    if group_size and not by_group(infos, group_size):
        raise ValueError("group_size needs b_scale, with a row for each group")
    for name in [x for x in NAMES[1:] if x in infos and group_size]:
        (*batch, k, n), size = b, group_size or 1
        widths = [n] if zero else [n, ceil_div(n, size)]
        allowed = [(*batch, ceil_div(k, size), width) for width in widths]
        if infos[name].shape not in allowed:
            forms = " or, in square blocks, ".join(str(list(shape)) for shape in allowed)
            raise ValueError(
                f"{name} has shape {list(infos[name].shape)}; for b of shape {list(b)} in groups "
                f"of {group_size} it must be {forms}"
            )
    if scale and zero and scale.shape != zero.shape:
        raise ValueError(
            f"b_zero has shape {list(zero.shape)}; it must have b_scale's, {list(scale.shape)}"
        )


def of_a(infos: Infos, batch: Shape, group_size: int | None) -> Layout:
    """Checks the scales of a's groups, and gives them as `[rows, groups]` over the batch."""
    scale, (*lines, k) = infos["a_scale"], infos["a"].shape
    wanted = (*lines, ceil_div(k, group_size or 1))
    if scale.shape[-2:] != wanted[-2:]:
        raise ValueError(
            f"a_scale has shape {list(scale.shape)}; for a of shape {list(infos['a'].shape)} in "
            f"groups of {group_size} it must be {list(wanted)}"
        )
    shapes.check_broadcast("a_scale", scale.shape, wanted, scale.shape)
    # In vectors, it would need a kernel for each alignment of M.
    return shapes.spread(scale, (*batch, *(1, *wanted)[-2:]))._replace(indexed_rows=True)


def with_scales_of_a(a: Layout, groups: Layout | None, group_size: int | None) -> Layout:
    return a._replace(quantization=Quantization(groups, None, group_size or 0)) if groups else a


def with_scales_of_b(
    b: Layout, infos: Infos, line_zero: Layout | None, group_size: int | None
) -> Layout:
    """`line_zero` is a `b_zero` without groups, as it lies over the product."""

    def laid_out(name: str) -> Layout | None:
        if name not in by_group(infos, group_size):
            return None
        batch = (1,) * len(b.batch_strides)
        layout = shapes.spread(infos[name], (*batch, *infos[name].shape[-2:])).transposed
        return layout._replace(indexed_rows=b.indexed_rows)

    scale, zero = laid_out("b_scale"), laid_out("b_zero")
    if not (scale or type_rules.is_weight_only(infos)):
        return b
    if line_zero:
        zero = line_zero.transposed._replace(
            columns=1, indexed_rows=b.indexed_rows, indexed_columns=False
        )
    in_blocks = scale and scale.rows != infos["b"].shape[-1]
    size = group_size or 0
    return b._replace(quantization=Quantization(scale, zero, size, size if in_blocks else 1))
