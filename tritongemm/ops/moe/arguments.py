"""The arguments of `moe`, and the checks on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tritongemm.core.argument_checks import dense_tensor
from tritongemm.core.dtypes import FLOAT_DTYPES
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.moe.routing import MAX_EXPERTS
from tritongemm.ops.common import checks, tensor_info, type_rules
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.gather_scatter import index_checks


class Tensors(NamedTuple):
    x: Any
    gate_up: Any
    down: Any
    ids: Any
    weights: Any
    gate_up_bias: Any = None
    down_bias: Any = None


class Options(NamedTuple):
    activation: str | None
    gated: str | None
    precision: str | None = None
    config: TileConfig | None = None
    keeps: bool = False  # see `Operation.can_keep`


def _check_types(infos: Mapping[str, TensorInfo]) -> None:
    x, gate_up, down = (infos[name].dtype for name in ("x", "gate_up", "down"))
    if not x == gate_up == down or x not in FLOAT_DTYPES:
        raise TypeError(
            f"x is {x}, gate_up is {gate_up} and down is {down}; all must be the same one of "
            "float16, bfloat16, float32, float64"
        )
    index_checks.check_dtype("ids", infos["ids"])
    for name in ("weights", "gate_up_bias", "down_bias"):
        if name in infos and infos[name].dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"{name} is {infos[name].dtype}; it must be float16, bfloat16, float32 or float64"
            )


def _check_shapes(infos: Mapping[str, TensorInfo], gated: str | None) -> None:
    forms = {"x": "[T, H]", "down": "[E, H, I]", "ids": "[T, top]"}
    for name, form in forms.items():
        if len(shape := infos[name].shape) != form.count(",") + 1:
            raise ValueError(f"{name} has shape {list(shape)}; it must be {form}")
    (tokens, hidden), (experts, _, inner) = infos["x"].shape, infos["down"].shape
    top, (wide, name_of_wide) = infos["ids"].shape[1], (2 * inner, "2I") if gated else (inner, "I")
    wanted = {
        "down": ("[E, H, I]", (experts, hidden, inner)),
        "gate_up": (f"[E, {name_of_wide}, H]", (experts, wide, hidden)),
        "ids": ("[T, top]", (tokens, top)),
        "weights": ("[T, top]", (tokens, top)),
        "gate_up_bias": (f"[E, {name_of_wide}]", (experts, wide)),
        "down_bias": ("[E, H]", (experts, hidden)),
    }
    for name, (form, shape) in wanted.items():
        if name in infos and tuple(infos[name].shape) != shape:
            raise ValueError(
                f"{name} has shape {list(infos[name].shape)}; it must be {form}, which is "
                f"{list(shape)} for x of {[tokens, hidden]} and down of {list(infos['down'].shape)}"
            )


def check_limits(infos: Mapping[str, TensorInfo]) -> None:
    """Apart from the other checks, since these would add guards to traced sizes."""
    (tokens, top), experts = infos["ids"].shape, infos["down"].shape[0]
    if experts > MAX_EXPERTS:
        raise ValueError(
            f"down has {experts:,} experts, and moe takes {MAX_EXPERTS:,}; for more, use "
            "sort_groups and gather_scatter_gemm"
        )
    if tokens * top >= 2**30:
        raise ValueError(f"ids has {tokens * top:,} elements; split the tokens to stay below 2^30")


def check_activation(activation: str | None, gated: str | None) -> None:
    checks.check_gate(activation, gated)
    if not (activation or gated):
        raise ValueError("activation and gated are both None; a layer of experts needs either")


def check(infos: Mapping[str, TensorInfo], options: Any) -> None:
    checks.check_options(None, options.precision, getattr(options, "config", None))
    check_activation(options.activation, options.gated)
    _check_types(infos)
    type_rules.check_precision(infos["x"].dtype, options.precision)
    _check_shapes(infos, options.gated)
    tensor_info.one_device(infos)


def checked(tensors: Any, options: Any, fake: bool = False) -> dict[str, TensorInfo]:
    """Describes the tensors that are present."""
    infos = {
        name: tensor_info.describe(name, tensor, fake)
        for name, tensor in tensors._asdict().items()
        if tensor is not None or not name.endswith("bias")
    }
    check(infos, options)
    return infos


def check_weights(gate_up: Any, down: Any, gate_up_bias: Any, down_bias: Any, gated: Any) -> None:
    """A layer's own tensors, as a call with no tokens would check them."""
    dense_tensor("down", down)
    x, weights = down.new_empty(0, *down.shape[1:2] or (0,)), down.new_empty(0, 1)
    tensors = Tensors(x, gate_up, down, weights.long(), weights, gate_up_bias, down_bias)
    checked(tensors, Options("relu", gated), fake=True)
