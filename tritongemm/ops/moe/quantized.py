"""A layer of experts with quantized weights. It is `moe`'s recording, with other operands.

Backward dequantizes the weights, and is then `moe`'s own. So gradients pass straight through any
rounding of the activations.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.packing import PACKED_BY_NAME, Packing
from tritongemm.core.problem import OperandTensors
from tritongemm.kernels.moe import routing
from tritongemm.ops.common import float_weights, tensor_info, unfused
from tritongemm.ops.common.autograd import Derivatives, Gradients, Recorded
from tritongemm.ops.common.operation import Operation, Result
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.moe import arguments, operation
from tritongemm.ops.moe.plan import LayerPlan, matrix
from tritongemm.ops.quantize import plan as quantize
from tritongemm.runtime.recording import allocate

_WEIGHTS = ("gate_up", "down")


class Tensors(NamedTuple):
    """Packed weights come as their words. Scales and zero points are `[E, groups, N]`.

    Global scales are `[E, N]`, and the epilogue applies them.
    """

    x: Any
    ids: Any
    weights: Any
    gate_up: Any
    gate_up_scale: Any
    gate_up_zero: Any
    gate_up_global: Any
    gate_up_bias: Any
    down: Any
    down_scale: Any
    down_zero: Any
    down_global: Any
    down_bias: Any


class Options(NamedTuple):
    activation: str | None
    gated: str | None
    packed_type: str | None
    group_size: int | None
    activation_dtype: torch.dtype | None
    precision: None = None


def _lengths(x: Any, gate_up: Any, options: Options) -> dict[str, int]:
    """The K of each GEMM."""
    return {"gate_up": x.shape[-1], "down": gate_up.shape[1] // (2 if options.gated else 1)}


def _checked(tensors: Tensors, options: Options, fake: bool = False) -> dict[str, TensorInfo]:
    given = {name: x for name, x in tensors._asdict().items() if x is not None}
    infos = {name: tensor_info.describe(name, x, fake) for name, x in given.items()}
    packing = Packing.of(PACKED_BY_NAME[options.packed_type]) if options.packed_type else None
    for name, k in _lengths(infos["x"], infos["gate_up"], options).items():
        infos[name] = infos[name]._replace(shape=(*infos[name].shape[:2], k), packing=packing)
    as_floats = {name: infos[name]._replace(dtype=infos["x"].dtype) for name in _WEIGHTS}
    arguments.check(infos | as_floats, options)
    return infos


class QuantizedPlan(LayerPlan):
    is_differentiable = True
    _checked = staticmethod(_checked)
    _decoded = (*_WEIGHTS, "gate_up_scale", "down_scale")

    def _add_layer(
        self, name: str, rows: TensorInfo, options: Options, **fields: Any
    ) -> TensorInfo:
        """One GEMM, and ahead of it any quantizing of its rows."""
        index, named = fields.pop("index", None), {"a": rows}
        if options.activation_dtype:
            how = quantize.Options(options.activation_dtype, options.group_size)
            quantizer = self._quantizers[name] = quantize.Quantizer(self._gpu, rows, how, not index)
            named = {"a": quantizer.values, "a_scale": quantizer.scale}
        infos = self._infos
        of_b = {"b_scale": infos[f"{name}_scale"], "b_zero": infos.get(f"{name}_zero")}
        given = {"b": infos[name].mT, "a_rows": index, "bias": infos.get(f"{name}_bias")}
        given["global_scale"] = infos.get(f"{name}_global")
        return self._add_gemm(name, named | of_b | given, group_size=options.group_size, **fields)

    def _prepare(self, infos: Mapping[str, TensorInfo], options: Options) -> None:
        self._quantizers: dict[str, quantize.Quantizer] = {}
        self._route = routing.prepare(self._gpu, matrix(infos["ids"]), self._experts)
        columns = 0 if options.activation_dtype else infos["gate_up"].shape[1]
        self._x = rows = self._gathered(infos["x"], columns)
        gate = {"activation": options.activation, "gated": options.gated}
        hidden = self._add_layer("gate_up", rows.info, options, index=rows.index, **gate)
        is_ready = self.gemms["gate_up"].tuned.problem is not None
        self._add_layer("down", hidden, options, offsets_are_ready=is_ready)
        self._combine = self._combining(infos["weights"])

    def _multiply(self, name: str, tensors: Tensors, rows: Any, *indices: Any) -> Any:
        parts = "scale", "zero", "global", "bias"
        scale, zero, global_scale, bias = (getattr(tensors, f"{name}_{x}") for x in parts)
        rows, row_scale = self._quantizers[name](rows) if self._quantizers else (rows, None)
        a, b = (
            OperandTensors(rows, None, row_scale),
            OperandTensors(getattr(tensors, name), None, scale, zero),
        )
        b_scale = global_scale if f"{name}_global" in self._infos else scale
        return self.gemms[name](a, b, *indices, b_scale=b_scale, bias=bias)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        offsets, tokens, rows, _ = self._route(tensors.ids, None)
        x, index = self._x(tensors.x, tokens, rows)
        hidden = self._multiply("gate_up", tensors, x, offsets, index)
        product = self._multiply("down", tensors, hidden, offsets)
        out = allocate(tensors.x, self._infos["x"].shape, self.dtype)
        self._combine((product, out, tensors.weights), rows)
        return out


def _as_floats(tensors: Tensors, name: str, k: int, options: Options) -> torch.Tensor:
    """`[E, N, K]`, in the dtype of x."""
    parts = "", "_scale", "_zero", "_global"
    data, scale, zero, global_scale = (getattr(tensors, name + part) for part in parts)
    if global_scale is not None:
        scale = scale.to(unfused.widened(tensors.x.dtype)) * global_scale[:, None]
    how = float_weights.Options(options.packed_type, k, options.group_size, tensors.x.dtype)
    return float_weights.from_data(float_weights.Tensors(data, scale, zero), how)


def _gradients(call: Recorded, grad: torch.Tensor, wanted: Collection[str]) -> Gradients:
    tensors, options = Tensors(**call.values), call.options
    lengths = _lengths(tensors.x, tensors.gate_up, options)
    values = {name: call.values[name] for name in arguments.Tensors._fields}
    values |= {name: _as_floats(tensors, name, k, options) for name, k in lengths.items()}
    on_floats = call._replace(options=arguments.Options(*options[:2]), values=values)
    return operation.gradients(on_floats, grad, wanted)


class QuantizedMoe(Operation):
    name = "quantized_moe"
    arguments = """
        Tensor x, Tensor ids, Tensor weights,
        Tensor gate_up, Tensor gate_up_scale, Tensor? gate_up_zero, Tensor? gate_up_global,
        Tensor? gate_up_bias,
        Tensor down, Tensor down_scale, Tensor? down_zero, Tensor? down_global, Tensor? down_bias,
        str? activation, str? gated, str? packed_type, int? group_size, ScalarType? activation_dtype
    """
    tensors_type, options_type, plan_type = Tensors, Options, QuantizedPlan
    derivatives = Derivatives(lambda *_: Tensors._fields, _gradients)

    def results(self, tensors: Tensors, options: Options) -> list[Result]:
        _checked(tensors, options, fake=True)
        return [Result(tensors.x.shape, tensors.x.dtype)]

    def multiply_adds(self, tensors: Tensors, options: Options) -> int:
        lengths = _lengths(tensors.x, tensors.gate_up, options)
        each = sum(getattr(tensors, name).shape[1] * k for name, k in lengths.items())
        return tensors.ids.numel() * each


QUANTIZED_MOE = QuantizedMoe()
QUANTIZED_MOE.bypass_dispatcher()
