"""Plans a convolution as an implicit GEMM: a row for each output pixel, with K over the taps."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.conv_geometry import ConvGeometry, Pair
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.problem import (
    Arguments,
    EpilogueInputs,
    Problem,
    max_split_length,
)
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activations import needs_floats
from tritongemm.formats.tensor import PackedTensor, data_and_sums, from_content
from tritongemm.kernels.conv import pool
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import shapes, tensor_info, type_rules
from tritongemm.ops.common.plan import CallPlan, operand
from tritongemm.ops.common.plan_cache import fields_except, gemm_key
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo
from tritongemm.runtime.recording import allocate

IMAGES = ("x", "w", "residual")  # four axes each, and perhaps packed
_MAX_PIXELS = 2**29  # kernels count them in 32 bits


class Tensors(NamedTuple):
    x: Any
    w: Any
    scale: Any = None
    bias: Any = None
    residual: Any = None


class Options(NamedTuple):
    alpha: float  # a scale that is a number
    beta: float

    out_dtype: Dtype | None
    config: TileConfig | None
    activation: str | None
    pool: str | None
    stride: Pair
    padding: Pair
    pool_size: Pair
    pool_stride: Pair
    pool_padding: Pair


_fixed_options = fields_except(Options, "alpha", "beta")


def epilogue_inputs(tensors: Tensors) -> tuple[Any, ...]:
    return tensors.scale, tensors.bias, tensors.residual


def describe(tensors: Tensors, fake: bool = False) -> dict[str, TensorInfo]:
    return {
        name: (tensor_info.describe_rows if name in IMAGES else tensor_info.describe)(
            name, tensor, fake
        )
        for name, tensor in tensors._asdict().items()
        if tensor is not None
    }


def has_floats(tensors: Tensors, options: Options) -> bool:
    float_scale = type_rules.is_float_scalar("scale", options.alpha)
    float_residual = type_rules.is_float_scalar("residual_scale", options.beta)
    return (
        float_scale
        or (float_residual and tensors.residual is not None)
        or any(
            term is not None and term.dtype.is_floating_point for term in epilogue_inputs(tensors)
        )
        or needs_floats(options.activation)
        or options.pool == "avg"
    )


def result_type(tensors: Tensors, options: Options) -> Dtype:
    """Checks every type."""
    for name, tensor in zip(Tensors._fields, tensors, strict=True):
        if name in ("x", "w") and not type_rules.is_integer_operand(tensor.dtype):
            raise TypeError(f"{name} is {tensor.dtype}; it must be int8, uint8 or packed")
        if isinstance(tensor, torch.Tensor) and tensor.dtype.is_complex:
            raise TypeError(f"{name} is {tensor.dtype}; it must be real")
    return type_rules.result_dtype(
        tensors.x.dtype, has_floats(tensors, options), None, options.out_dtype
    )


def _fitting(conv: ConvGeometry, what: str) -> ConvGeometry:
    if any(count < 1 for count in conv.positions):
        raise ValueError(
            f"{what} is {list(conv.size)}, and must fit an image of {list(conv.image)} with "
            f"a padding of {list(conv.padding)}"
        )
    return conv


def check_shapes(
    tensors: Tensors, options: Options
) -> tuple[ConvGeometry, ConvGeometry | None, shapes.Shape]:
    """Gives the filter, any pool, and the result's shape."""
    x, w = list(tensors.x.shape), list(tensors.w.shape)
    if len(x) != 4 or len(w) != 4 or x[3] != w[3]:
        raise ValueError(
            f"x has shape {x} and w {w}; they must be [N, H, W, C] and [O, R, S, C], with the "
            "channels last"
        )
    if w[1] == 0 or w[2] == 0:
        raise ValueError(f"w has shape {w}; a filter needs at least one tap")
    (images, height, width, _), (outputs, *size, _) = x, w
    filters = ConvGeometry(images, (height, width), tuple(size), options.stride, options.padding)
    unpooled = [images, *_fitting(filters, "w's filter").positions, outputs]
    if tensors.residual is not None and list(tensors.residual.shape) != unpooled:
        raise ValueError(
            f"residual has shape {list(tensors.residual.shape)}; it must have the result's before "
            f"any pool, {unpooled}"
        )
    for name, term in (("scale", tensors.scale), ("bias", tensors.bias)):
        if term is not None:
            shapes.check_broadcast(name, term.shape, (1, 1, 1, outputs), term.shape)
    if not options.pool:
        return filters, None, tuple(unpooled)
    window = options.pool_size, options.pool_stride, options.pool_padding
    pools = _fitting(ConvGeometry(images, filters.positions, *window), "pool_size")
    return filters, pools, (images, *pools.positions, outputs)


def _pixels(dtype: Dtype, count: int, channels: int) -> Layout:
    if isinstance(dtype, PackedDtype):
        return Layout.packed(Packing.of(dtype), (1,), count, channels)
    return Layout.dense(dtype, (1,), count, channels)


def _layouts(infos: Mapping[str, TensorInfo], rows: int) -> dict[str, Layout]:
    filters, layouts = infos["w"].shape[0], {}
    for name, info in infos.items():
        if name in IMAGES:
            dense = _pixels(info.value_type, math.prod(info.shape[:3]), info.shape[3])
            layouts[name] = dense._replace(base_aligned=info.aligned)
        else:
            layouts[name] = shapes.spread(info, (1, 1, rows, filters))._replace(batch_strides=(0,))
    return layouts


def _contiguous(tensor: Any) -> Any:
    if not isinstance(tensor, PackedTensor):
        return tensor.contiguous()
    words, sums = data_and_sums(tensor)
    assert sums is not None
    return from_content(words.contiguous(), sums, tensor.dtype, tensor.shape[-1])


class ConvPlan(CallPlan):
    scalar_names = ("scale", "residual_scale")
    has_symbolic_sizes = False

    def __init__(self, tensors: Tensors, options: Options, gpu: Gpu | None = None) -> None:
        infos = describe(tensors)
        self.dtype, floats = result_type(tensors, options), has_floats(tensors, options)
        self.in_integers, self.has_c = not floats, "residual" in infos
        self._place(infos, gpu)
        filters, pools, self.shape = check_shapes(tensors, options)
        if pools and (pools.size, pools.stride, pools.padding) == ((2, 2), (2, 2), (0, 0)):
            filters, pools = filters._replace(pool=options.pool), None
        layouts = _layouts(infos, filters.rows)
        self.stored_shape, self.stored_dtype = shapes.stored(self.shape, self.dtype)

        strided = [x for x in IMAGES if x in infos and not _data(tensors, x).is_contiguous()]
        self.staged = list(dict.fromkeys([*self._staging.needed_by(infos), *strided]))
        self.staged += ["out"] * (self._staging.dtype(self.stored_dtype) != self.stored_dtype)
        self._pool = None
        if 0 in self.shape or self.is_meta or self.staged:
            return
        unpooled = filters.images * math.prod(filters.positions)
        if (most := max(layouts["x"].rows, layouts["w"].rows, unpooled)) >= _MAX_PIXELS:
            raise ValueError(
                f"x, w or the result has {most:,} pixels, and may have fewer than 2^29; convolve "
                "a part of the batch at a time"
            )

        gpu, channels = self._gpu, self.shape[3]
        c = layouts.get("residual") if options.beta != 0 else None
        epilogue = EpilogueInputs(b_scale=layouts.get("scale"), bias=layouts.get("bias"), c=c)
        has_alpha = bool(options.alpha != 1)
        safe_length = max_split_length(
            layouts["x"], layouts["w"], filters.taps * layouts["x"].columns
        )
        may_overflow = has_alpha or any(epilogue) or safe_length > 0
        wide = type_rules.epilogue_dtype(infos, self.dtype, floats, may_overflow)
        # A cast keeps the order of all values but NaN, so a maximum may follow it.
        may_hold_nan = c and c.dtype.is_floating_point and not self.dtype.is_floating_point
        early = wide if pools and (options.pool == "avg" or may_hold_nan) else self.dtype
        self._out = _pixels(early, filters.result_pixels, channels)
        if pools:
            result = _pixels(self.dtype, pools.result_pixels, channels)
            self._pool = pool.prepare(gpu, pools, str(options.pool), self._out, result)
        problem = Problem(
            gpu=gpu,
            batch=(1,),
            a=layouts["x"],
            b=layouts["w"],
            out=self._out,
            precision="ieee",
            epilogue_dtype=wide,
            epilogue=epilogue,
            has_alpha=has_alpha,
            activation=options.activation,
            conv=filters,
            max_split_length=safe_length,
        )
        self.gemm = TunedGemm(problem, options.config)

    @staticmethod
    def options_key(tensors: Tensors, options: Options) -> Hashable:
        return _fixed_options(options), gemm_key(tensors.x, options)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        x, w = operand(tensors.x), operand(tensors.w)
        out = written = allocate(x.data, self.stored_shape, self.stored_dtype)
        if self._pool:
            written = allocate(out, (self._out.rows * self._out.row_stride,), self._out.dtype)
        residual = operand(tensors.residual).data
        epilogue = EpilogueInputs(b_scale=tensors.scale, bias=tensors.bias, c=residual)
        self.gemm.run(Arguments(x, w, written, epilogue, alpha, beta))
        if self._pool:
            self._pool(written, out)
        return out

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Tensors, options: Options) -> Any:
        result = run(*self.stage(tensors, options))
        return result.to(self.dtype) if "out" in self.staged else result

    def stage(self, tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
        readable = {name: self._staging.readable(x) for name, x in tensors._asdict().items()}
        readable |= {name: _contiguous(readable[name]) for name in IMAGES if name in self.staged}
        out_dtype = self._staging.dtype(self.stored_dtype) if "out" in self.staged else self.dtype
        return Tensors(**readable), options._replace(out_dtype=out_dtype)


def _data(tensors: Tensors, name: str) -> torch.Tensor:
    data, _ = data_and_sums(getattr(tensors, name))
    return data
