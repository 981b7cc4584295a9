"""Names each axis of a dense call's tensors, for the rules that map or shard along one."""

from typing import Any

from tritongemm.core.dtypes import FLOAT8_DTYPES
from tritongemm.ops.dense.plan import INPUTS, Options, Tensors

# "m", "n", "k", "group", "block", or a batch axis counted from the last, which is -1.
Axis = int | str
Axes = tuple[Axis, ...]


def with_batch(count: int, *matrix: str) -> Axes:
    return (*range(-count, 0), *matrix)


def present_inputs(tensors: Tensors) -> dict[str, Any]:
    return {name: x for name in INPUTS if (x := getattr(tensors, name)) is not None}


def has_groups_of_a(tensors: Tensors, options: Options) -> bool:
    # In a rule for sharding, a tensor is only described.
    dtype = getattr(tensors.a, "tensor_meta", tensors.a).dtype
    return bool(options.group_size) and dtype in FLOAT8_DTYPES


def name_axes(tensors: Tensors, options: Options) -> dict[str, Axes]:
    """The axes of each input that is present, and of "out"."""
    ranks = {name: len(x.shape) for name, x in present_inputs(tensors).items()}
    batch = max(2, ranks["a"], ranks["b"]) - 2
    result = with_batch(batch, *"m" * (ranks["a"] > 1), *"n" * (ranks["b"] > 1))
    whole = {"a": with_batch(batch, "m", "k"), "b": with_batch(batch, "k", "n"), "c": result}
    vectors = {"a": "k", "b": "k", "a_scale": "m"}
    if options.group_size:
        of_b = tensors.b_zero if tensors.b_scale is None else tensors.b_scale
        is_whole = of_b is None or of_b.shape[-1:] == tensors.b.shape[-1:]
        whole |= dict.fromkeys(("b_scale", "b_zero"), ("group", "n" if is_whole else "block"))
    if has_groups_of_a(tensors, options):
        whole["a_scale"], vectors["a_scale"] = with_batch(batch, "m", "group"), "group"

    def axes_of(name: str, rank: int) -> Axes:
        if rank == 1 and name in vectors:
            return (vectors[name],)
        axes = whole.get(name, with_batch(batch, "m", "n"))
        if rank > len(axes):
            raise ValueError(f"{name} has {rank} axes, and may have at most {len(axes)} here")
        return axes[len(axes) - rank :]

    return {name: axes_of(name, rank) for name, rank in ranks.items()} | {"out": result}
