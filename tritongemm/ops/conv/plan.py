"""Everything about a convolution that follows from its tensors' descriptions, worked out once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tritongemm.core.conv_geometry import Pair, ConvGeometry
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import Layout
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.problem import Arguments, Problem, EpilogueInputs, max_split_length
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import PackedTensor, data_and_sums, from_content
from tritongemm.kernels.conv import pool
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import shapes, tensor_info, type_rules
from tritongemm.ops.common.plan import Call
from tritongemm.ops.common.tensor_info import Dtype, TensorInfo

IMAGES = ("x", "w", "residual")  # four axes each, and perhaps packed
_MAX_PIXELS = 2**29  # kernels count them in 32 bits


class Given(NamedTuple):
    x: Any
    w: Any
    scale: Any
    bias: Any
    residual: Any


class Options(NamedTuple):
    alpha: float  # a scale that is a number
    beta: float
    precision: None
    out_dtype: Dtype | None
    config: TileConfig | None
    activation: str | None
    pool: str | None
    stride: Pair
    padding: Pair
    pool_size: Pair
    pool_stride: Pair
    pool_padding: Pair


def describe(given: Given, fake: bool = False) -> dict[str, TensorInfo]:
    return {
        name: (tensor_info.describe_rows if name in IMAGES else tensor_info.describe)(
            name, tensor, fake
        )
        for name, tensor in given._asdict().items()
        if tensor is not None
    }


def has_floats(given: Given, options: Options) -> bool:
    float_scale = type_rules.is_float_scalar("scale", options.alpha)
    float_residual = type_rules.is_float_scalar("residual_scale", options.beta)
    return (
        float_scale
        or (float_residual and given.residual is not None)
        or any(term is not None and term.dtype.is_floating_point for term in given[2:])
        or options.activation not in (None, "relu")
        or options.pool == "avg"
    )


def result_type(given: Given, options: Options) -> Dtype:
    """Checks every type."""
    for name, tensor in zip(Given._fields, given, strict=True):
        if name in ("x", "w") and not type_rules.is_integer_operand(tensor.dtype):
            raise TypeError(f"{name} is {tensor.dtype}; it must be int8, uint8 or packed")
        if isinstance(tensor, torch.Tensor) and tensor.dtype.is_complex:
            raise TypeError(f"{name} is {tensor.dtype}; it must be real")
    return type_rules.result_dtype(
        given.x.dtype, has_floats(given, options), None, options.out_dtype
    )


def _fitting(conv: ConvGeometry, what: str) -> ConvGeometry:
    if any(count < 1 for count in conv.positions):
        raise ValueError(
            f"{what} is {list(conv.size)}, and must fit an image of {list(conv.image)} with "
            f"a padding of {list(conv.padding)}"
        )
    return conv


def check_shapes(given: Given, options: Options) -> tuple[ConvGeometry, ConvGeometry | None, shapes.Shape]:
    """Gives the filter, any pool, and the result's shape."""
    x, w = list(given.x.shape), list(given.w.shape)
    if len(x) != 4 or len(w) != 4 or x[3] != w[3]:
        raise ValueError(
            f"x has shape {x} and w {w}; they must be [N, H, W, C] and [O, R, S, C], with the "
            "channels last"
        )
    if w[1] == 0 or w[2] == 0:
        raise ValueError(f"w has shape {w}; a filter needs at least one tap")
    filters = ConvGeometry(x[0], (x[1], x[2]), (w[1], w[2]), options.stride, options.padding)
    unpooled = [x[0], *_fitting(filters, "w's filter").positions, w[0]]
    if given.residual is not None and list(given.residual.shape) != unpooled:
        raise ValueError(
            f"residual has shape {list(given.residual.shape)}; it must have the result's before "
            f"any pool, {unpooled}"
        )
    for name, term in (("scale", given.scale), ("bias", given.bias)):
        if term is not None:
            shapes.check_broadcast(name, term.shape, (1, 1, 1, w[0]), term.shape)
    if not options.pool:
        return filters, None, tuple(unpooled)
    pools = _fitting(ConvGeometry(x[0], filters.positions, *options[-3:]), "pool_size")
    return filters, pools, (x[0], *pools.positions, w[0])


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


class ConvCall(Call):
    def __init__(self, given: Given, options: Options, gpu: Gpu | None = None) -> None:
        infos = describe(given)
        self.dtype, self.has_floats = result_type(given, options), has_floats(given, options)
        self._place(infos, gpu)
        filters, pools, self.shape = check_shapes(given, options)
        if pools and pools[2:5] == ((2, 2), (2, 2), (0, 0)):
            filters, pools = filters._replace(pool=options.pool), None
        layouts = _layouts(infos, filters.rows)
        self.stored_shape, self.stored_dtype = shapes.stored(self.shape, self.dtype)

        strided = [x for x in IMAGES if x in infos and not _data(given, x).is_contiguous()]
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
        terms, scaled = (
            EpilogueInputs(None, layouts.get("scale"), layouts.get("bias"), c),
            options.alpha != 1,
        )
        span = max_split_length(layouts["x"], layouts["w"], filters.taps * layouts["x"].columns)
        may_overflow = scaled or any(terms) or span > 0
        wide = type_rules.epilogue_dtype(infos, self.dtype, self.has_floats, may_overflow)
        # A cast keeps the order of all values but NaN, so a maximum may follow it.
        may_hold_nan = c and c.dtype.is_floating_point and not self.dtype.is_floating_point
        early = wide if pools and (options.pool == "avg" or may_hold_nan) else self.dtype
        self._out = _pixels(early, filters.result_pixels, channels)
        if pools:
            result = _pixels(self.dtype, pools.result_pixels, channels)
            self._pool = pool.prepare(gpu, pools, str(options.pool), self._out, result)
        problem = Problem(
            *(gpu, (1,), layouts["x"], layouts["w"], self._out, "ieee"),
            epilogue_dtype=wide,
            terms=terms,
            has_alpha=bool(scaled),
            activation=options.activation,
            conv=filters,
            max_split_length=span,
        )
        self.product = TunedGemm(problem, options.config)

    def run(self, arguments: Arguments) -> None:
        if self._pool is None:
            return self.product.run(arguments)
        images = arguments.out.new_empty(
            self._out.rows * self._out.row_stride, dtype=self._out.dtype
        )
        self.product.run(arguments._replace(out=images))
        self._pool(images, arguments.out)

    def stage(self, given: Given, options: Options) -> tuple[Given, Options]:
        """The same convolution, on copies that kernels can load and to a type that they store."""
        readable = {name: self._staging.readable(x) for name, x in given._asdict().items()}
        readable |= {name: _contiguous(readable[name]) for name in IMAGES if name in self.staged}
        out_dtype = self._staging.dtype(self.stored_dtype) if "out" in self.staged else self.dtype
        return Given(**readable), options._replace(out_dtype=out_dtype)


def _data(given: Given, name: str) -> torch.Tensor:
    return data_and_sums(getattr(given, name))[0]
