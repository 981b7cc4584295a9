"""A `QuantLinear`'s buffers: how they are cast, loaded and unpickled, from format 1 too.

A state may come in shards, so each tensor is judged by what it and the layer say. Only `format`
tells that the saved layer had no `zero` or no `perm`.
"""

from collections.abc import Callable
from typing import Any

import torch

from tritongemm.core.minifloats import MINIFLOATS
from tritongemm.core.packing import PackedDtype
from tritongemm.formats import state
from tritongemm.formats.quantized import QuantizedMatrix, packed_type, stored
from tritongemm.formats.state import Format
from tritongemm.formats.tensor import (
    content_of,
    data_and_sums,
    from_content,
    pack,
    read_stored,
)
from tritongemm.nn import dequantized_weight
from tritongemm.ops.common import graph_capture
from tritongemm.ops.common.tensor_info import Dtype
from tritongemm.runtime.torch_internals import (
    buffers_of,
    children_of,
    remove_state_hook,
    set_buffers,
)

Tensor = torch.Tensor
Tensors = dict[str, Tensor]

BUFFERS = ("format", "qdata", "sums", "scale", "zero", "perm", "global_scale")
_SCALE_ERROR = 2**-8  # that a cast may cause: bfloat16's own rounding


class QuantState(state.CheckedModule):
    """The buffers are the `state_dict`, and what the kernels read."""

    in_features: int
    out_features: int
    weight_dtype: Dtype
    activation_dtype: Dtype | None
    group_size: int | None

    format: Tensor
    qdata: Tensor  # the words of packed weights, or bytes [N, K]
    sums: Tensor | None  # of each row of packed weights
    scale: Tensor  # [groups, N], or for square blocks [groups, blocks]
    zero: Tensor | None
    perm: Tensor | None
    global_scale: Tensor | None  # float32, which multiplies float8_e4m3fn scales
    bias: torch.nn.Parameter | None

    _KEYS = (*BUFFERS, "bias", "qweight")  # the last is format 1's
    # Which of zero and perm have come in a shard without a `format`, since the last with one.
    _loaded_apart: frozenset[str] = frozenset()
    _own_dtype: torch.dtype | None = None  # the layer's, if its scales keep a type of their own

    def __init__(self) -> None:
        super().__init__()
        for name in BUFFERS:
            self.register_buffer(name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "qweight"):
            dequantized_weight.refuse_write()
        super().__setattr__(name, value)
        if name in ("zero", "perm"):
            self._record_format()

    @property
    def float_dtype(self) -> torch.dtype:
        """The type that the layer was made for, or last cast to."""
        return self._own_dtype or self.scale.dtype

    def like_input(self) -> Tensor:
        """A tensor of that type, on the layer's device."""
        return self.scale.new_empty(0, dtype=self._own_dtype) if self._own_dtype else self.scale

    def _hold(self, matrix: QuantizedMatrix) -> None:
        self.qdata, self.sums = stored(matrix.values)
        self.register_buffer("format", None)  # to be made again, on their device
        self.scale, self.global_scale = matrix.scale, matrix.global_scale
        self.zero, self.perm = matrix.zero, matrix.perm

    def _record_format(self) -> None:
        k, size = self.in_features, self.group_size
        extras = self.zero is not None, self.perm is not None
        form = Format(packed_type(self.weight_dtype), k, size if size and size < k else 0, *extras)
        if isinstance(self.weight_dtype, torch.dtype):
            form = form._replace(float8=MINIFLOATS.get(self.weight_dtype))
        form = form._replace(has_global_scale=self.global_scale is not None)
        if self.format is None or Format.of(self.format) != form:
            self.format = form.as_tensor(self.qdata)

    def conversion_for(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """A cast must not reach the values, nor flush the scales."""
        if self._own_dtype:
            self._own_dtype = convert(self.like_input()).dtype
        scale, fixed = self.scale, [getattr(self, name) for name in BUFFERS if name != "scale"]

        def guarded(tensor: Tensor) -> Tensor:
            stays = any(tensor is each for each in fixed)
            if tensor is scale:
                stays = bool(self._own_dtype) or not can_cast(
                    scale, convert(scale.new_empty(0)).dtype
                )
            return state.only_moved(convert, tensor) if stays else convert(tensor)

        return guarded

    def before_load(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        # `save_pretrained` adds an empty `weight`, so that a float layer refuses the file.
        if getattr(state_dict.get(f"{prefix}weight"), "shape", None) == (0,):
            del state_dict[f"{prefix}weight"]
        super().before_load(state_dict, prefix, assign)

    def _prepare_load(self, own: Tensors, assign: bool) -> Tensors:
        own = _fitted(self, own, assign)
        for name, buffer in _new_buffers(self, own, assign).items():
            setattr(self, name, buffer)
        apart = self._loaded_apart | (own.keys() & {"zero", "perm"})
        self._loaded_apart = frozenset() if "format" in own else apart
        return own

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        if "format" not in buffers_of(self):
            _upgrade_pickled(self)
            self._record_format()
        Format.of(self.format)  # refuses a later format


def can_cast(scale: Tensor, dtype: torch.dtype) -> bool:
    """float16 would flush small scales, and with them every weight of their groups."""
    if dtype == scale.dtype or scale.is_meta:
        return True
    exact = scale.double()
    return not ((scale.to(dtype).double() - exact).abs() > _SCALE_ERROR * exact.abs()).any()


def _from_format_1(layer: QuantState, own: Tensors, assign: bool) -> Tensors:
    """It has `qweight` as bytes, and no `format`: weights are unsigned where `zero` is uint8."""
    form, zero = Format.of(layer.format), own.get("zero")
    if zero is None and not form.dtype.signed:
        raise ValueError(
            "zero is missing, so this state of format 1 may have signed weights or be a shard. "
            f"Load it whole, or if it has no zero, into a layer of int{form.dtype.bits}"
        )
    if apart := sorted(layer._loaded_apart - own.keys()):
        raise ValueError(
            f"{apart[0]} was loaded apart from qweight, and format 1 cannot tell whether they "
            "belong together; load the layer's tensors in one call"
        )
    own, dtype = dict(own), form.dtype
    own["qdata"] = own.pop("qweight")
    if isinstance(layer.weight_dtype, PackedDtype):
        dtype = PackedDtype(dtype.bits, signed=zero is None or zero.dtype != torch.uint8)
        shape, device = (layer.out_features, form.length), None if assign else layer.qdata.device
        own |= read_stored("qweight", own["qdata"], dtype, shape, device)
    form = form._replace(dtype=dtype, has_zero="zero" in own, has_perm="perm" in own)
    return own | {"format": form.as_tensor(own["qdata"])}


def _with_sign_of(layer: QuantState, own: Tensors, saved: Format) -> Tensors:
    """Moves weights and zero points together, by half their range."""
    dtype = packed_type(layer.weight_dtype)
    if missing := {"qdata", "sums", *["zero"] * saved.has_zero} - own.keys():
        raise ValueError(
            f"{min(missing)} is missing. {saved.dtype.name} weights load into a layer of "
            f"{dtype.name} only with format, qdata, sums and any zero in one call"
        )
    shift, device = dtype.min - saved.dtype.min, own["qdata"].device
    words = state.aligned(own["qdata"])
    values = from_content(words, own["sums"], saved.dtype, saved.length).unpack()
    words, sums = content_of(pack(values + shift, dtype))
    zero = own.get("zero", torch.zeros(layer.scale.shape, device=device)).float() + shift
    narrow = zero.to(torch.int8 if dtype.signed else torch.uint8)
    if not zero.is_meta and not torch.equal(narrow.float(), zero):
        raise ValueError(f"zero has values that a layer of {dtype.name} cannot hold")
    form = saved._replace(dtype=dtype, has_zero=True).as_tensor(words)
    return own | {"format": form, "qdata": words, "sums": sums, "zero": narrow}


def _check_zero(layer: QuantState, zero: Tensor) -> None:
    if (zero.dtype == torch.uint8) == Format.of(layer.format).dtype.signed:
        raise TypeError(
            f"zero is {zero.dtype} and the layer's weights are {layer.weight_dtype}; it must be "
            "torch.uint8 for unsigned weights, and only for those"
        )


def _checked_perm(perm: Tensor, k: int) -> Tensor:
    in_order = torch.arange(k, device=perm.device)
    if perm.shape != (k,) or not (perm.is_meta or (perm.sort().values == in_order).all()):
        raise ValueError(f"perm must hold each of 0 to {k - 1} once")
    return perm.int()


def _fitted(layer: QuantState, own: Tensors, assign: bool) -> Tensors:
    """The state's tensors as the layer's buffers take them. It changes nothing."""
    if "qweight" in own:
        own = _from_format_1(layer, own, assign)
    form = Format.of(layer.format)
    saved = Format.of(own["format"]) if "format" in own else form
    can_change_sign = saved.dtype.bits == form.dtype.bits and layer.sums is not None
    can_change_sign &= not (saved.dtype.is_floating_point or form.dtype.is_floating_point)
    form.check(saved._replace(dtype=form.dtype) if can_change_sign else saved)
    held = {
        name: getattr(layer, name) for name in ("qdata", "sums", "scale", "global_scale", "bias")
    }
    if "scale" in own and own["scale"].dtype in MINIFLOATS and not layer._own_dtype:
        own = own | {"scale": own["scale"].float()}  # with `assign`, it would be the layer's dtype
    if "zero" in own:
        held["zero"] = torch.empty(layer.scale.shape, dtype=own["zero"].dtype, device="meta")
    state.check_fit(own, held)
    if saved.dtype != form.dtype:
        own = _with_sign_of(layer, own, saved)
    if "zero" in own:
        _check_zero(layer, own["zero"])
    if "perm" in own:
        own = own | {"perm": _checked_perm(own["perm"], layer.in_features)}
    if layer.sums is not None:
        own = own | {name: state.aligned(own[name]) for name in own.keys() & {"qdata", "sums"}}
    return own


def _new_buffers(layer: QuantState, own: Tensors, assign: bool) -> dict[str, Tensor | None]:
    """Those that the layer must gain, lose or widen, to hold these fitted tensors."""
    scale, form = layer.scale, Format.of(own.get("format", layer.format))
    has_zero, has_perm = form.has_zero or "zero" in own, form.has_perm or "perm" in own
    if "format" in own and (has_zero, has_perm) != (form.has_zero, form.has_perm):
        raise ValueError("format is that of a layer without the state's zero or perm")
    if has_zero and layer.activation_dtype is not None:
        raise ValueError("zero cannot be used with activation_dtype")
    new: dict[str, Tensor | None] = {}
    held = None if layer.zero is None else layer.zero.dtype
    dtype = own["zero"].dtype if "zero" in own else (held or torch.int8) if has_zero else None
    if dtype != held:
        new["zero"] = None if dtype is None else torch.zeros_like(scale, dtype=dtype)
    if has_perm != (layer.perm is not None):
        in_order = torch.arange(layer.in_features, dtype=torch.int32, device=scale.device)
        new["perm"] = in_order if has_perm else None
    if "scale" in own and not assign and not can_cast(own["scale"], scale.dtype):
        new["scale"] = torch.empty_like(scale, dtype=own["scale"].dtype)
    if new and not assign and graph_capture.has_captured(scale):
        raise ValueError(
            f"{min(new)} is present in only one of the state and the layer, or needs another "
            "type, and a CUDA graph that has captured the layer would not see that. Load with "
            "assign=True, and capture again"
        )
    return new


def format_1_hook(*_: Any) -> None:
    """Layers that were pickled in format 1 name three hooks, which `_upgrade_pickled` removes."""


def _upgrade_pickled(layer: QuantState) -> None:
    """Converts a layer of format 1. Its tensors may not have been read yet, so none is copied."""
    buffers = buffers_of(layer)
    weights = (buffers if "qweight" in buffers else children_of(layer)).pop("qweight")
    qdata, sums = data_and_sums(weights)
    set_buffers(
        layer, {"format": None, "qdata": qdata, "sums": sums, **buffers, "global_scale": None}
    )
    remove_state_hook(layer, format_1_hook)
