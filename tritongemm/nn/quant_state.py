"""A `QuantLinear`'s `state_dict`. Users store it, so its keys and their meanings never change.

Weights are unsigned exactly where there is a `zero` of uint8, so a state tells which it holds.
"""

from typing import Any

import torch

from tritongemm.formats.tensor import PackedTensor, pack
from tritongemm.packing import PackedDtype

State = dict[str, Any]

_OWN_KEY, _MEMBER_KEY = "qweight", "qweight.bytes"


def _after_saving(layer: Any, state: State, prefix: str, metadata: Any) -> None:
    if prefix + _MEMBER_KEY in state:
        state[prefix + _OWN_KEY] = state.pop(prefix + _MEMBER_KEY)


def _match_signs(layer: Any, own: State) -> None:
    """Moves weights and zero points together, by half their range."""
    dtype, zero = layer.weight_dtype, own.get("zero")
    saved_signed = zero is None or zero.dtype != torch.uint8
    if not isinstance(dtype, PackedDtype) or dtype.signed == saved_signed:
        return
    saved = PackedDtype(dtype.bits, saved_signed)
    values = PackedTensor.from_bytes(own["qweight"], saved, length=layer.in_features).unpack()
    shift = dtype.min - saved.min
    own["qweight"] = pack(values + shift, dtype).to_bytes()
    zero = torch.zeros_like(layer.scale, device=values.device) if zero is None else zero
    own["zero"] = (zero.int() + shift).to(torch.int8 if dtype.signed else torch.uint8)


def _check_fit(layer: Any, own: State) -> None:
    for name in own.keys() & {"scale", "zero"}:
        if own[name].shape != layer.scale.shape:
            raise ValueError(
                f"{name} has shape {list(own[name].shape)}; in groups of {layer.group_size} it "
                f"must be {list(layer.scale.shape)}"
            )
    if "zero" in own and layer.activation_dtype is not None:
        raise ValueError("zero cannot be used with activation_dtype")
    if "perm" in own and own["perm"].sort().values.tolist() != list(range(layer.in_features)):
        raise ValueError(f"perm must hold each of 0 to {layer.in_features - 1} once")


def _before_loading(
    layer: Any, state: State, prefix: str, metadata: Any, strict: bool,
    missing: list[str], unexpected: list[str], errors: list[str],
) -> None:  # fmt: skip
    if prefix + _OWN_KEY not in state:
        return
    names = ("qweight", "scale", "zero", "perm")
    own = {name: state.pop(prefix + name) for name in names if prefix + name in state}
    try:
        _check_fit(layer, own)
        _match_signs(layer, own)
    except (TypeError, ValueError) as error:
        errors.append(f"{prefix}{error}")
        return
    for name in ("zero", "perm"):  # whether they exist is the saved layer's to say
        room = torch.empty_like(own[name], device=layer.scale.device) if name in own else None
        setattr(layer, name, room)
    if isinstance(layer.qweight, PackedTensor):
        own[_MEMBER_KEY] = own.pop(_OWN_KEY)
    state.update({prefix + name: tensor for name, tensor in own.items()})


def _after_loading(layer: Any, keys: Any) -> None:
    missing = keys.missing_keys
    missing[:] = [x.removesuffix(".bytes") if x.endswith(_MEMBER_KEY) else x for x in missing]


def register_hooks(layer: torch.nn.Module) -> None:
    layer.register_state_dict_post_hook(_after_saving)
    layer.register_load_state_dict_pre_hook(_before_loading)
    layer.register_load_state_dict_post_hook(_after_loading)
