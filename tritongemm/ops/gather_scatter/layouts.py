"""The shape rules of the gather-scatter operations, and the layouts that they come to."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tritongemm.core.layout import Layout
from tritongemm.core.problem import EpilogueInputs, IndexInputs, IndexLayout
from tritongemm.ops.common import scales
from tritongemm.ops.common.shapes import (
    Layouts,
    Shape,
    check_broadcast,
    gated_shape,
    spread,
    with_axis,
)
from tritongemm.ops.common.tensor_info import TensorInfo

Infos = Mapping[str, TensorInfo]


class Inputs(NamedTuple):
    """A problem's inputs, and the shape of its result."""

    batch: Shape
    a: Layout
    b: Layout
    epilogue: EpilogueInputs[Layout]
    indices: IndexInputs[IndexLayout]
    shape: Shape


def _check_axes(infos: Infos, name: str, *forms: str) -> None:
    if name in infos and len(infos[name].shape) not in [form.count(",") + 1 for form in forms]:
        raise ValueError(
            f"{name} has shape {list(infos[name].shape)}; it must be {' or '.join(forms)}"
        )


def _check_lengths(infos: Infos, length: int, what: str, *names: str) -> None:
    for name in names:
        if name in infos and infos[name].shape != (length,):
            raise ValueError(
                f"{name} has shape {list(infos[name].shape)}; it must be [{length}], one value "
                f"for each {what}"
            )


def _length(infos: Infos, name: str, otherwise: int) -> int:
    return infos[name].shape[0] if name in infos else otherwise


def _index(infos: Infos, name: str, limit: int, **fields: Any) -> IndexLayout | None:
    return (info := infos.get(name)) and IndexLayout(info.dtype, info.strides, limit, **fields)


def _over(info: TensorInfo, batch: Shape, shape: Shape | None = None) -> Layout:
    return spread(info, (*batch, *(shape or info.shape[-2:])))


def _operand(layout: Layout) -> Layout:
    """One packed value still lies in a run of words."""
    return layout._replace(column_stride=1) if layout.packing else layout


def _result_shape(infos: Infos, out_shape: Shape | None, product: Shape) -> Shape:
    source = next((name for name in ("out", "c") if name in infos), "out_shape")
    _check_axes(infos, source, "[rows, columns]")
    shape = tuple(infos[source].shape) if source in infos else out_shape
    if out_shape not in (None, shape):
        raise ValueError(f"out_shape is {out_shape} but {source} has shape {shape}; leave it out")
    for axis, (index, lines) in enumerate((("out_rows", "rows"), ("out_cols", "columns"))):
        if shape is None and index in infos:
            raise ValueError(f"{index} needs the result's shape; give out, c or out_shape")
        if shape is not None and index not in infos and shape[axis] != product[axis]:
            raise ValueError(
                f"{source} gives the result the shape {list(shape)}; without {index} it must have "
                f"the product's {product[axis]} {lines}"
            )
    return shape or product


def product_shape(infos: Infos) -> Shape:
    a, b = infos["a"].shape, infos["b"].shape
    return _length(infos, "a_rows", a[0]), _length(infos, "b_cols", b[-1])


def result_shape(
    infos: Infos, out_shape: Shape | None, along_k: bool, gated: str | None = None
) -> Shape:
    """The shape alone, for tracing, where working out the layouts would specialise sizes."""
    a, b = infos["a"].shape, infos["b"].shape
    if along_k:
        groups = infos["offsets"].shape if "offsets" in infos else ()
        return (*groups, a[0], b[-1])
    return _result_shape(infos, out_shape, gated_shape(product_shape(infos), b, gated))


def _epilogue(infos: Infos, batch: Shape, product: Shape, result: Shape) -> EpilogueInputs[Layout]:
    m, n = product
    epilogue: EpilogueInputs[Layout] = EpilogueInputs()
    if weights := infos.get("row_weights"):
        column = weights._replace(shape=(m, 1), strides=(*weights.strides, 0))
        epilogue = epilogue._replace(row_weights=_over(column, batch, product))
    if bias := infos.get("bias"):
        allowed = [(n,), (*batch, n)][: 1 + ("offsets" in infos)]
        if bias.shape not in allowed:
            shapes = " or ".join(str(list(shape)) for shape in allowed)
            raise ValueError(f"bias has shape {list(bias.shape)}; it must be {shapes}")
        *groups, stride = bias.strides
        row = bias._replace(shape=(*bias.shape[:-1], 1, n), strides=(*groups, 0, stride))
        epilogue = epilogue._replace(bias=_over(row, batch, product))
    if c := infos.get("c"):
        check_broadcast("c", c.shape, result, c.shape)
        epilogue = epilogue._replace(c=_over(c, batch, result))
    return epilogue


def _line_scales(infos: Infos, batch: Shape, product: Shape, names: Collection[str]) -> Layouts:
    """Those with one value for a row of a, or for a column of b, as they lie before a gather."""
    (m, n), found = product, {}
    for name in names:
        given = info = infos[name]
        if name == "a_scale":
            info = with_axis(info, 0) if len(info.shape) == 1 else info
            check_broadcast(name, info.shape, (infos["a"].shape[0], 1), given.shape)
        else:
            info = with_axis(info, 1) if len(info.shape) == 2 and "offsets" in infos else info
            *groups, _, columns = infos["b"].shape
            check_broadcast(name, info.shape, (*groups, 1, columns), given.shape)
        found[name] = _over(info, batch, (m, n))._replace(indexed_rows=True)
    return found


def _with_scales(infos: Infos, inputs: Inputs, group_size: int | None) -> Inputs:
    batch, a, b, epilogue, *_ = inputs
    scales.check_shapes(infos, group_size, batched="offsets" in infos)
    by_group = scales.by_group(infos, group_size)
    by_line = [name for name in scales.NAMES if name in infos and name not in by_group]
    lines = _line_scales(infos, batch, (a.rows, b.rows), by_line)
    groups_of_a = scales.of_a(infos, batch, group_size) if "a_scale" in by_group else None
    varies = groups_of_a or ("a_scale" in lines and lines["a_scale"].row_stride)
    if "a_rows" in infos and len(infos["a_rows"].shape) == 2 and (varies or a.packing):
        raise ValueError(
            "a_rows joins rows of a, so a must not be packed, and any a_scale must be one value"
        )
    if a.columns:  # otherwise the product is zero, and no index is read
        epilogue = epilogue._replace(a_scale=lines.get("a_scale"), b_scale=lines.get("b_scale"))
    a = scales.with_scales_of_a(a, groups_of_a, group_size)
    b = scales.with_scales_of_b(b, infos, lines.get("b_zero"), group_size)
    return inputs._replace(a=a, b=b, epilogue=epilogue)


def gather_scatter(
    infos: Infos, out_shape: Shape | None, gated: str | None, group_size: int | None = None
) -> Inputs:
    """Checks every shape. `epilogue.c` lies over the whole result."""
    a, b, grouped = infos["a"], infos["b"], "offsets" in infos
    _check_axes(infos, "a", "[rows, K]")
    _check_axes(infos, "b", "[G, K, N] with offsets" if grouped else "[K, N] without offsets")
    _check_axes(infos, "a_rows", "[M]", "[M, V]")
    _check_axes(infos, "b_cols", "[N]")
    batch = b.shape[:-2] or (1,)
    m, n = product_shape(infos)
    slots = infos["a_rows"].shape[1:] if "a_rows" in infos else ()
    if (k := a.shape[1] * (slots or (1,))[0]) != b.shape[-2]:
        joined = f", of which a_rows joins {slots[0]} rows," if slots else ""
        raise ValueError(
            f"a has shape {list(a.shape)}{joined} and b {list(b.shape)}; their inner sizes, {k} "
            f"and {b.shape[-2]}, must be equal"
        )
    _check_lengths(infos, batch[0], "matrix of b", "offsets")
    _check_lengths(infos, m, "row of the product", "out_rows", "row_weights")
    activated = gated_shape((m, n), b.shape, gated)
    _check_lengths(infos, activated[1], "column of the product", "out_cols")
    shape = _result_shape(infos, out_shape, activated)

    left, right = _operand(_over(a, batch)), _operand(_over(b, batch).transposed)
    width = a.shape[1] if slots else 0
    left = left._replace(
        rows=m,
        columns=k,
        indexed_rows=grouped or "a_rows" in infos,
        indexed_columns=width % left.vector > 0,  # a vector would run from one row into the next
    )
    indices = IndexInputs(
        a=_index(infos, "a_rows", a.shape[0], width=width) if k else None,
        b=_index(infos, "b_cols", b.shape[-1]),
        offsets=_index(infos, "offsets", m),
        out_rows=_index(infos, "out_rows", shape[0]),
        out_columns=_index(infos, "out_cols", shape[1]),
    )
    right = right._replace(rows=n, indexed_rows="b_cols" in infos)
    inputs = Inputs(batch, left, right, _epilogue(infos, batch, (m, n), shape), indices, shape)
    return _with_scales(infos, inputs, group_size)


def gather_k(infos: Infos) -> Inputs:
    a, b, grouped = infos["a"], infos["b"], "offsets" in infos
    forms = {"a": "[M, K]", "b": "[K, N]", "a_cols": "[K]", "b_rows": "[K]", "offsets": "[G]"}
    for name, form in forms.items():
        _check_axes(infos, name, form)
    k, b_k = _length(infos, "a_cols", a.shape[1]), _length(infos, "b_rows", b.shape[0])
    if k != b_k:
        left, right = (
            next(x for x in pair if x in infos) for pair in (("a_cols", "a"), ("b_rows", "b"))
        )
        raise ValueError(
            f"{left} has shape {list(infos[left].shape)} and {right} {list(infos[right].shape)}; "
            f"the inner sizes that they give, {k} and {b_k}, must be equal"
        )
    _check_lengths(infos, k, "term of the sum", "k_weights")
    batch = (_length(infos, "offsets", 1),)
    indices = IndexInputs(
        a=_index(infos, "a_cols", a.shape[1], along_k=True),
        b=_index(infos, "b_rows", b.shape[0], along_k=True),
        offsets=_index(infos, "offsets", k, along_k=True),
        k_weights=_index(infos, "k_weights", k, along_k=True),
    )
    return Inputs(
        batch,
        _over(a, batch)._replace(columns=k, indexed_columns=grouped or bool(indices.a)),
        _over(b, batch).transposed._replace(columns=k, indexed_columns=grouped or bool(indices.b)),
        EpilogueInputs(),
        indices,
        result_shape(infos, None, along_k=True),
    )
