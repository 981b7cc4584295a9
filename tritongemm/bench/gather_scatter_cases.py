"""The benchmark's gather-scatter cases, each with the ways to write it in plain torch.

Whatever follows from the indices alone, such as an inverse permutation, torch gets for free.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm.ops.gather_scatter.api import gather_k_gemm, gather_scatter_gemm, sort_groups

Tensor = torch.Tensor

_DEVICE = "cuda"


class Workload(NamedTuple):
    operation: Callable[..., Tensor]
    values: dict[str, Tensor]  # the arguments that torch's forms take too, in this order
    others: dict[str, Any]
    forms: dict[str, Callable[..., Tensor]]

    @property
    def arguments(self) -> dict[str, Any]:
        return self.values | self.others


class GatherScatterCase(NamedTuple):
    name: str
    operations: int
    draw: Callable[[], Workload]
    backward: bool = False

    def __str__(self) -> str:
        return self.name


def _normal(dtype: torch.dtype, *shape: int, layout: str = "n") -> Tensor:
    if layout == "t":
        return _normal(dtype, *shape[:-2], shape[-1], shape[-2]).mT
    return torch.randn(shape, dtype=dtype, device=_DEVICE)


def _some(count: int, total: int) -> Tensor:
    return torch.randperm(total, device=_DEVICE)[:count]


def _half_the_rows(m: int, n: int, k: int) -> Workload:
    normal = functools.partial(_normal, torch.float16)
    sources, targets = _some(m, 2 * m), _some(m, 2 * m)

    def assign(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        return out.index_put_((targets,), a[sources] @ b)

    values = {"a": normal(2 * m, k), "b": normal(k, n), "out": normal(2 * m, n)}
    others = {"a_rows": sources, "out_rows": targets, "unique": True}
    return Workload(gather_scatter_gemm, values, others, {"index_put": assign})


def _rows_in_place(m: int, n: int, k: int) -> Workload:
    normal = functools.partial(_normal, torch.float64)
    sources, targets, c = _some(m, 2 * m), _some(m, 2 * m), normal(2 * m, n)

    def add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return c.index_add_(0, targets, a[sources] @ b)

    others = {"a_rows": sources, "out_rows": targets, "out": c, "unique": True}
    values = {"a": normal(2 * m, k), "b": normal(k, n), "c": c}
    return Workload(gather_scatter_gemm, values, others, {"index_add": add})


def _schur_update(m: int, n: int, k: int, side: int = 16384) -> Workload:
    normal = functools.partial(_normal, torch.float64)
    rows, columns, c = _some(m, side).sort()[0], _some(n, side).sort()[0], normal(side, side)

    def subtract(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        c[rows[:, None], columns] -= a @ b
        return c

    others = {"out_rows": rows, "out_cols": columns, "out": c, "alpha": -1, "unique": True}
    values = {"a": normal(m, k), "b": normal(k, n), "c": c}
    return Workload(gather_scatter_gemm, values, others, {"index_put": subtract})


def _half_of_an_axis(axis: str, side: int) -> Workload:
    """Each matrix is laid out so that the lines that are picked are contiguous."""
    layouts = {"M": "ntn", "N": "ntt", "K": "tnn"}[axis]
    a, b, out = (_normal(torch.float16, side, side, layout=letter) for letter in layouts)
    picked = _some(side // 2, side)
    if axis == "K":
        inner = {"a_cols": picked, "b_rows": picked}
        along_k = {"index": lambda a, b: a.T[picked].T @ b[picked]}
        return Workload(gather_k_gemm, {"a": a, "b": b}, inner, along_k)

    def assign(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        if axis == "N":
            a, b, out = b.T, a.T, out.T
        return out.index_put_((picked,), a[picked] @ b)

    names = ("a_rows", "out_rows") if axis == "M" else ("b_cols", "out_cols")
    others = {**dict.fromkeys(names, picked), "unique": True}
    return Workload(
        gather_scatter_gemm, {"a": a, "b": b, "out": out}, others, {"index_put": assign}
    )


def _added(rows: Tensor, targets: Tensor, height: int, dtype: torch.dtype) -> Tensor:
    sums = rows.new_zeros((height, rows.shape[1]), dtype=dtype)
    return sums.index_add(0, targets, rows.to(dtype)).to(torch.bfloat16)


def _experts(half: str, tokens: int, top: int, experts: int, hidden: int, inner: int) -> Workload:
    normal = functools.partial(_normal, torch.bfloat16)
    scores, chosen = _normal(torch.float32, tokens, experts).topk(top)
    order, offsets = sort_groups(chosen, experts)
    owners, inverse = order // top, order.argsort()
    if half == "up":
        values = {"a": normal(tokens, hidden), "b": normal(experts, hidden, inner, layout="t")}
        up = {"grouped_mm": lambda a, b: F.grouped_mm(a[owners], b, offs=offsets)}
        return Workload(gather_scatter_gemm, values, {"a_rows": owners, "offsets": offsets}, up)

    def add(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        weighted = F.grouped_mm(a, b, offs=offsets) * weights[:, None]
        return _added(weighted, owners, tokens, torch.float32)

    def unsort(a: Tensor, b: Tensor, weights: Tensor) -> Tensor:
        weighted = F.grouped_mm(a, b, offs=offsets) * weights.to(a.dtype)[:, None]
        return weighted[inverse].view(tokens, top, hidden).sum(1)

    values = {"a": normal(tokens * top, inner), "b": normal(experts, inner, hidden, layout="t")}
    values["row_weights"] = scores.softmax(-1).flatten()[order]
    others = {"out_rows": owners, "offsets": offsets, "out_shape": (tokens, hidden)}
    return Workload(gather_scatter_gemm, values, others, {"index_add": add, "unsort": unsort})


def _edge_forms(
    sources: Tensor, targets: Tensor, offsets: Tensor, nodes: int
) -> dict[str, Callable[..., Tensor]]:
    def add(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        messages = F.grouped_mm(a[sources], b.view(len(offsets), -1, b.shape[-1]), offs=offsets)
        return _added(messages, targets, nodes, dtype)

    return {
        "index_add": lambda a, b: add(a, b, torch.float32),
        "bf16 index_add": lambda a, b: add(a, b, torch.bfloat16),
    }


def _convolution(voxels: int, channels: int) -> Workload:
    """Half of a cube's cells are filled, the same in each draw, so torch compiles for one size."""
    side = round((2 * voxels) ** (1 / 3))
    filled = torch.randperm(side**3, generator=torch.Generator().manual_seed(0))[:voxels]
    cells = torch.stack(torch.unravel_index(filled.to(_DEVICE).sort()[0], [side] * 3))
    grid = torch.full([side + 2] * 3, -1, dtype=torch.int32, device=_DEVICE)
    grid[tuple(cells + 1)] = torch.arange(voxels, dtype=torch.int32, device=_DEVICE)
    shifts = cells.new_tensor(list(itertools.product(range(3), repeat=3)))
    table = grid[tuple(cells[:, :, None] + shifts.T[:, None])].contiguous()
    slots, targets = (table.T >= 0).nonzero().T.contiguous()

    def join(a: Tensor, b: Tensor) -> Tensor:
        return F.pad(a, (0, 0, 0, 1))[table].flatten(1) @ b

    pairs = _edge_forms(table[targets, slots], targets, sort_groups(slots, 27)[1], voxels)
    normal = functools.partial(_normal, torch.bfloat16)
    values = {"a": normal(voxels, channels), "b": normal(27 * channels, channels)}
    return Workload(gather_scatter_gemm, values, {"a_rows": table}, {"join": join, **pairs})


def _graph_layer(nodes: int, edges: int, relations: int, channels: int) -> Workload:
    sources, targets = torch.randint(nodes, (2, edges), device=_DEVICE)
    _, offsets = sort_groups(torch.randint(relations, (edges,), device=_DEVICE), relations)
    normal = functools.partial(_normal, torch.bfloat16)
    values = {"a": normal(nodes, channels), "b": normal(relations, channels, channels)}
    others = {"a_rows": sources, "out_rows": targets, "offsets": offsets}
    forms = _edge_forms(sources, targets, offsets, nodes)
    return Workload(gather_scatter_gemm, values, {**others, "out_shape": (nodes, channels)}, forms)


def _sized(name: str, draw: Callable[..., Workload], m: int, n: int, k: int) -> GatherScatterCase:
    return GatherScatterCase(
        name.format(f"{m}x{n}x{k}"), 2 * m * n * k, functools.partial(draw, m, n, k)
    )


def _moe(*sizes: int, backward: bool = False) -> list[GatherScatterCase]:
    tokens, top, experts, hidden, inner = sizes
    return [
        GatherScatterCase(
            f"{half}{' backward' * backward}, {tokens} tokens, {top} of {experts}",
            2 * tokens * top * hidden * inner * (1 + backward),
            functools.partial(_experts, half, *sizes),
            backward,
        )
        for half in ("up", "down")
    ]


_ROW_SHAPES = ((32768, 4096, 4096), (65536, 1024, 1024), (524288, 256, 256), (1048576, 64, 64))
_SMALL_EXPERTS = (8, 128, 2048, 768)

GATHER_SCATTER_SUITES: dict[str, dict[str, list[GatherScatterCase]]] = {
    "gather": {
        "gather": [
            *(_sized("fp16 {}, rows", _half_the_rows, *shape) for shape in _ROW_SHAPES),
            _sized("fp64 {}, rows in place", _rows_in_place, 65536, 128, 128),
            _sized("fp64 {}, both axes in place", _schur_update, 4096, 4096, 256),
            *(
                GatherScatterCase(
                    f"fp16 2048x2048x2048, half of {axis}",
                    2048**3,
                    functools.partial(_half_of_an_axis, axis, 2048),
                )
                for axis in "MNK"
            ),
        ]
    },
    "grouped": {
        "experts, forward": [
            *_moe(8192, *_SMALL_EXPERTS),
            *_moe(16, *_SMALL_EXPERTS),
            *_moe(4096, 2, 8, 4096, 14336),
        ],
        "experts, backward": _moe(8192, *_SMALL_EXPERTS, backward=True),
        "sparse networks": [
            GatherScatterCase(
                "convolution, 250,000 voxels",
                2 * 250_000 * 27 * 64 * 64,
                functools.partial(_convolution, 250_000, 64),
            ),
            GatherScatterCase(
                "relational GNN, 1.8M edges",
                2 * 1_800_000 * 64 * 64,
                functools.partial(_graph_layer, 333_845, 1_800_000, 206, 64),
            ),
        ],
    },
}
