"""Quantized weights as floats in memory. Backward needs them, since it sums along N and not K."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout, Quantization
from tritongemm.core.packing import FLOAT4, PACKED_BY_NAME, PackedDtype, Packing
from tritongemm.core.problem import OperandTensors
from tritongemm.formats.tensor import PackedTensor, content_of, plain
from tritongemm.kernels.convert import dequantize
from tritongemm.ops.common import shapes, unfused
from tritongemm.ops.common.plan import CallPlan
from tritongemm.ops.common.plan_cache import cached_plan
from tritongemm.ops.common.tensor_info import Dtype, Operand, describe
from tritongemm.runtime.operators import define, is_plain
from tritongemm.runtime.torch_internals import carries_tangents, functorch_is_active

Tensor = torch.Tensor

_TOP_EXPONENT = 14  # one below float16's, so that rounding cannot overflow


class Tensors(NamedTuple):
    data: Any  # [..., N, K], or the words of that
    scale: Any  # [..., groups, N], or one for each square block
    zero: Any


class Options(NamedTuple):
    packed_type: str | None
    length: int
    group_size: int | None
    dtype: torch.dtype


class _Plan(CallPlan):
    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        infos = {name: describe(name, x) for name, x in tensors._asdict().items() if x is not None}
        self._place(infos, gpu, ("data", "scale"))
        self.dtype = self._staging.dtype(options.dtype)
        self.staged = self._staging.needed_by(infos)
        *outer, n, _ = infos["data"].shape
        batch, size = tuple(outer) or (1,), options.group_size or 0
        packing = Packing.of(PACKED_BY_NAME[options.packed_type]) if options.packed_type else None
        values = infos["data"]._replace(shape=(*outer, n, options.length), packing=packing)
        scale, zero = (
            x and shapes.spread(x, (*batch, *x.shape[-2:])).transposed
            for x in (infos.get("scale"), infos.get("zero"))
        )
        block_rows = size if size and scale and scale.rows != n else 1
        source = shapes.spread(values, (*batch, n, options.length))
        source = source._replace(quantization=Quantization(scale, zero, size, block_rows))
        target = Layout.dense(self.dtype, batch, n, options.length)
        if not self.staged:
            self._copy = dequantize.prepare(self._gpu, batch, source, target)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        return self._copy(OperandTensors(tensors.data, None, tensors.scale, tensors.zero)).data

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        return self._staging.all_readable(tensors), options

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Any, options: Any) -> Any:
        return run(*self.stage(tensors, options))


def _blank(tensors: Tensors, options: Options) -> Tensor:
    return tensors.data.new_empty((*tensors.data.shape[:-1], options.length), dtype=options.dtype)


def _run(tensors: Tensors, options: Options) -> Tensor:
    if tensors.data.is_meta or not tensors.data.numel():
        return _blank(tensors, options)
    sized = cached_plan(_Plan, tensors, options)
    if sized.plan.staged:
        return sized.plan.run_staged(_run, tensors, options)
    present = [x for x in tensors if x is not None]
    floats = sized.run(present, [x.data_ptr() for x in present], 1.0, 0.0)
    return floats.view(*tensors.data.shape[:-1], options.length).to(options.dtype)


_OPERATOR = define(
    "dequantize",
    lambda *given: _run(Tensors(*given[:3]), Options(*given[3:])),
    lambda *given: _blank(Tensors(*given[:3]), Options(*given[3:])),
    schema="(Tensor data, Tensor? scale, Tensor? zero, str? packed_type, SymInt length, "
    "int? group_size, ScalarType dtype) -> Tensor",
)


def from_data(tensors: Tensors, options: Options) -> Tensor:
    """`[..., N, K]`, in one kernel. It has no gradient."""
    return _run(tensors, options) if is_plain(tensors) else _OPERATOR(*tensors, *options)


def _needs_torch(*given: Any) -> bool:
    """For a derivative of the weights themselves, and for DTensor."""
    tensors = [x for x in given if isinstance(x, Tensor)]
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    is_sharded = any(hasattr(x, "placements") for x in tensors)
    return is_recorded or is_sharded or functorch_is_active() or carries_tangents()


def _in_float16_range(values: Dtype, scale: Tensor) -> bool:
    return scale.dtype == torch.float16 or (values, scale.dtype) == (FLOAT4, torch.float8_e4m3fn)


def _normalized(values: Dtype, scale: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scales that put each group's largest weight near float16's top, and a factor for each."""
    if isinstance(values, PackedDtype):
        most: Any = values.magnitude
    else:
        most = torch.finfo(values).max if values.is_floating_point else 2**7
    scale = scale.to(unfused.widened(scale.dtype))
    largest = scale.abs() * (most if zero is None else most + zero.to(scale.dtype).abs())
    exponent = largest.detach().amax(-1, keepdim=True).log2().floor() - _TOP_EXPONENT
    factor = exponent.clamp(-126, 127).exp2()
    return scale / factor, factor


def for_backward(
    b: Operand, dtype: torch.dtype, scale: Tensor | None, zero: Tensor | None,
    group_size: int | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The transpose of the weights `[..., K, N]`, and any factor that its columns still need.

    Without that factor, float16 would flush the weights that a wider scale makes small.
    """
    (*batch, k, n), factor = b.shape, None
    if not group_size:
        scale, zero = (x if x is None else x.expand(*x.shape[:-2], 1, n) for x in (scale, zero))
    if dtype == torch.float16 and n and not (scale is None or _in_float16_range(b.dtype, scale)):
        scale, factor = _normalized(b.dtype, scale, zero)
        factor = factor.repeat_interleave(group_size or k, -2)[..., :k, :].mT
    terms = [x for x in (scale, zero) if x is not None]
    if _needs_torch(b, *terms) or any(x.shape[:-2] not in ((), tuple(batch)) for x in terms):
        floats = unfused.dequantized(plain(b), unfused.widened(dtype), scale, zero, group_size)
        return floats.mT.to(dtype), factor
    data, name = (
        (content_of(b).words, b.dtype.name) if isinstance(b, PackedTensor) else (b.mT, None)
    )
    return from_data(Tensors(data, scale, zero), Options(name, k, group_size, dtype)), factor
