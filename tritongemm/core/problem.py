"""`Problem`, the one description of a GEMM that every kernel takes, and `Arguments`, its tensors.

Each operation in `ops/` reduces its call to a `Problem`. A problem holds no tensor, so it is
planned once and then run with any number of `Arguments`.
"""

import functools
import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

from tritongemm.core import symbolic, triangle
from tritongemm.core.conv_geometry import ConvGeometry
from tritongemm.core.dtypes import accumulator_of
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import VECTOR_BYTES, WORD_BYTES, Layout
from tritongemm.core.rounding import ceil_div, round_up
from tritongemm.core.triangle import Triangle

GROUP_MULTIPLE = 16  # of a quantization group: the K of a 16-bit MMA
FLOAT8_GROUP_MULTIPLE = 32  # and of a float8 one
_PROMOTION_DEPTH = 128
HALF_MULTIPLE = 16  # of N/2, for vectors along N to be aligned in both halves of a gated GEMM
INT32_MAX = 2**31 - 1
_MAX_SPLITS = 128  # of a long integer sum. Rounding to whole k-tiles can add a few more
_INVARIANT_SPLIT_MULTIPLE = 256
T = TypeVar("T")


class EpilogueInputs(NamedTuple, Generic[T]):
    """The tensors that the epilogue reads or also writes, or their layouts over the product."""

    a_scale: T | None = None
    b_scale: T | None = None
    bias: T | None = None
    c: T | None = None
    row_weights: T | None = None  # unlike `a_scale`, these multiply the bias too
    pre_activation: T | None = None  # written for backward, and then read there
    pre_activation_grad: T | None = None  # these two are written in backward
    row_dots: T | None = None


class Derivative(NamedTuple):
    """Says that a product is the gradient of this activation's result."""

    activation: str | None
    gated: str | None


class IndexLayout(NamedTuple):
    """Describes a vector of indices, group offsets or weights."""

    dtype: torch.dtype
    strides: tuple[int, ...]  # two for a table `[M, V]` that joins V gathered rows into one
    limit: int  # how many rows or columns it picks from
    along_k: bool = False
    width: int = 0  # for such a table, the length of each gathered row


class IndexInputs(NamedTuple, Generic[T]):
    """The index tensors of a gather-scatter GEMM, or their layouts."""

    a: T | None = None
    b: T | None = None
    offsets: T | None = None  # with offsets, the first batch axis counts groups
    k_weights: T | None = None
    out_rows: T | None = None
    out_columns: T | None = None


class Problem(NamedTuple):
    """`out = epilogue(a @ b.T)` over a batch.

    `a` is `[M, K]` and `b` is `[N, K]`, so that one loader serves both.
    """

    gpu: Gpu
    batch: tuple[int, ...]  # never empty
    a: Layout
    b: Layout
    out: Layout
    precision: str
    epilogue_dtype: torch.dtype
    epilogue: EpilogueInputs[Layout] = EpilogueInputs()
    has_alpha: bool = False  # alpha is not 1
    activation: str | None = None
    gated: str | None = None  # "halves" or "interleaved". `out` then has N/2 columns
    adds_c_last: bool = False  # after the activation, as a scatter does
    derivative: Derivative | None = None  # see `device/epilogue/backward.py`
    splits: int = 1  # above 1, the last batch axis counts this many K splits
    path: str | None = None  # `TileConfig.path`, once the operands are in the form that it needs
    indices: IndexInputs[IndexLayout] = IndexInputs()
    # They were written before the previous kernel began, so with PDL this one may read them early.
    offsets_are_ready: bool = False
    atomic_add: bool = False  # the epilogue adds to `out` instead of storing
    conv: ConvGeometry | None = None  # with one, `a` has a row per pixel and `b` a row per tap
    # Turns the count of bits that two rows share into their score. A packed `out` gets whether
    # that passes a threshold.
    metric: str | None = None
    best_of: int = 0  # unless 0, `out` gets only the best score of each run of this many columns
    modular: bool = False  # `out` gets residues, and the first batch axis selects the modulus
    max_split_length: int = 0  # the longest K that cannot overflow int32; 0 if all of K is safe
    invariant: bool = False  # the order of each sum must not depend on M
    triangle: Triangle | None = None
    limited: bool = False  # see `Arguments.limit`

    @property
    def m(self) -> int:
        return self.conv.rows if self.conv else self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows // self.conv.taps if self.conv else self.b.rows

    @property
    def k(self) -> int:
        if not self.conv:
            return self.a.columns
        return self.conv.taps * self.tap_length if self.a.rows and self.a.columns else 0

    @property
    def tap_length(self) -> int:
        """How much of K one filter tap takes: its channels, padded to vectors or to words."""
        channels = max(1, self.a.columns)  # kernels divide by it, even where K is 0
        if self.has_packed_operand:
            return round_up(channels, 8 * VECTOR_BYTES if self.path == "planes" else 32)
        return round_up(channels, WORD_BYTES if channels <= 8 else VECTOR_BYTES)

    @property
    def has_short_taps(self) -> bool:
        return self.conv is not None and self.tap_length < VECTOR_BYTES

    @property
    def reduces(self) -> bool:
        """Whether the epilogue combines several elements into one."""
        return bool(self.out.packing or self.best_of or (self.conv and self.conv.pool))

    @property
    def is_search(self) -> bool:
        return self.metric is not None and self.reduces

    @property
    def compiled_activation(self) -> str | None:
        """The one that the epilogue applies or differentiates."""
        return (self.derivative or self).activation

    @property
    def in_halves(self) -> bool:
        return self.gated == "halves"

    @property
    def has_unaligned_halves(self) -> bool:
        return self.in_halves and self.n // 2 % HALF_MULTIPLE != 0

    @property
    def accumulator(self) -> torch.dtype:
        return torch.int64 if self.sums_in_int64 else accumulator_of(self.factor_dtype)

    @property
    def sums_in_int64(self) -> bool:
        """Whether the sum could overflow int32 in a way that split-K cannot prevent."""
        if not self.max_split_length:
            return False
        splits = self.can_split and not self.indices.k_weights
        return not splits or self.k > _MAX_SPLITS * self.max_split_length

    @property
    def factor_dtype(self) -> torch.dtype:
        """The type that the MMA multiplies. A float weight turns int8 into float32."""
        weights = self.indices.k_weights
        widened = weights and weights.dtype.is_floating_point and self.a.dtype == torch.int8
        return torch.float32 if widened else self.a.dtype

    @property
    def is_gather_scatter(self) -> bool:
        return any(self.indices)

    @property
    def row_groups(self) -> int:
        """How many groups offsets cut the rows into; 0 if they do not."""
        return self.batch[0] if (ends := self.indices.offsets) and not ends.along_k else 0

    @property
    def k_groups(self) -> int:
        return self.batch[0] if (ends := self.indices.offsets) and ends.along_k else 0

    @property
    def is_plain(self) -> bool:
        """Whether it is a dense GEMM of unpacked tensors, with a value for each result."""
        return not (self.is_gather_scatter or self.conv or self.needs_path or self.reduces)

    @property
    def has_tiny_groups(self) -> bool:
        """Whether 16-bit groups average four rows or fewer, as experts do in decoding."""
        return self.row_groups > 0 and self.a.bits == 16 and self.m <= 4 * self.row_groups

    @property
    def can_split(self) -> bool:
        return not (self.row_groups or self.conv or self.is_search)

    @property
    def has_packed_operand(self) -> bool:
        return bool(self.a.packing or self.b.packing)

    @property
    def needs_path(self) -> bool:
        return self.has_packed_operand or self.is_weight_only

    @property
    def is_float8(self) -> bool:
        return self.a.minifloat is not None

    @property
    def is_weight_only(self) -> bool:
        return self.b.quantization is not None and not self.is_float8

    @property
    def group_size(self) -> int:
        """The K that shares a scale, in either operand; 0 for all of it."""
        quantization = self.a.quantization or self.b.quantization
        return quantization.group_size if quantization else 0

    @property
    def promotion_depth(self) -> int:
        """The K after which float8 sums move from the tensor core to float32; 0 for never."""
        if not self.is_float8 or (self.precision == "fast" and not self.group_size):
            return 0
        return math.gcd(self.group_size, _PROMOTION_DEPTH)

    @property
    def inputs(self) -> dict[str, Layout]:
        """What the main loop reads, by `gemm`'s names: operands, scales and zero points."""
        found = {}
        for name, operand in (("a", self.a), ("b", self.b)):
            found[name] = operand.values
            if quantization := operand.quantization:
                found |= {f"{name}_{part}": x for part, x in quantization.tensors.items()}
        return found

    @property
    def planes(self) -> tuple[int, int]:
        """The bit planes of a and of b. The main loop makes one pass over K for each pair."""
        return (self.a.bits, self.b.bits) if self.path == "planes" else (1, 1)

    @property
    def bits_in_a_pass(self) -> tuple[int, int]:
        """The bits of each value of a, and of b, that one pass over K loads."""
        return (1, 1) if self.path == "planes" else (self.a.bits, self.b.bits)

    @property
    def sums(self) -> tuple[Layout | None, Layout | None]:
        """The layouts of the row sums of a and of b, where the epilogue needs them."""
        if not self.metric and (self.path != "planes" or self.splits > 1):
            return None, None
        a, b = self.a.sums(self.batch), self.b.sums(self.batch).transposed
        if self.metric:  # a query's own bit count does not change the order of its distances
            return None if self.best_of and self.metric == "hamming" else a, b
        if self.conv:
            a = a._replace(rows=self.m)
            b = Layout.dense(b.dtype, self.batch, self.n, self.conv.taps).transposed
        return a if self.b.integer_type.signed else None, b if self.a.integer_type.signed else None

    def count_tiles(self, block_m: int, block_n: int, cluster: int = 1, cluster_n: int = 1) -> int:
        """Rounded up to whole clusters. For groups of rows it is an estimate."""
        if self.triangle:
            clusters = self.count_in_triangle(block_m * cluster, block_n * cluster_n)
            return math.prod(self.batch) * clusters * cluster * cluster_n
        down = math.prod(self.batch) * round_up(ceil_div(self.m, block_m), cluster)
        if filled := min(self.row_groups, self.m):  # a group's last tile is half empty
            down = max(filled, ceil_div(self.m, block_m) + filled // 2)
        return down * round_up(ceil_div(self.n, block_n), cluster_n)

    def count_in_triangle(self, height: int, width: int) -> int:
        """The tiles of one matrix."""
        return symbolic.apply(functools.partial(triangle.count_tiles, height, width), self.m)

    def count_k_tiles(self, block_k: int, splits: int = 0) -> int:
        """The main loop's iterations in one K split of an average group."""
        splits = splits or self.splits
        length = ceil_div(self.k, splits * (self.k_groups or 1))
        if self.invariant and splits > 1:  # every `block_k` must cut K at the same place
            length = round_up(length, _INVARIANT_SPLIT_MULTIPLE)
        return ceil_div(length, block_k)

    @property
    def needs_int64(self) -> bool:
        return is_beyond_int32(self.m, self.n, self.k)


class OperandTensors(NamedTuple):
    """An operand's data, and the tensors that say what it stands for."""

    data: torch.Tensor
    sums: torch.Tensor | None = None  # of each packed row
    scale: torch.Tensor | None = None
    zero: torch.Tensor | None = None


class Arguments(NamedTuple):
    """A problem's tensors. Kernels take only their addresses, since the problem has the strides."""

    a: OperandTensors
    b: OperandTensors
    out: torch.Tensor
    epilogue: EpilogueInputs[torch.Tensor] = EpilogueInputs()
    alpha: float = 1.0
    beta: float = 1.0
    indices: IndexInputs[torch.Tensor] = IndexInputs()
    # An int32 on the GPU: how much of the first batch axis to compute. With it, an earlier kernel
    # can call off a GEMM while the host waits for nothing.
    limit: torch.Tensor | None = None


Runner = Callable[[Arguments], None]


def is_beyond_int32(*sizes: int) -> bool:
    """Whether indices, rounded up to whole tiles, need int64. Offsets always use it."""
    return any(size >= 2**30 for size in sizes)


def max_split_length(a: Layout, b: Layout, k: int, weights: IndexLayout | None = None) -> int:
    """`Problem.max_split_length`. Pass the original operands: an int8 copy hides their range."""
    if a.dtype.is_floating_point or (weights and weights.dtype.is_floating_point):
        return 0
    types, weight = (a.integer_type, b.integer_type), 256**weights.dtype.itemsize if weights else 1
    largest = weight * math.prod(dtype.magnitude for dtype in types)
    if k * largest <= INT32_MAX:
        return 0
    if a.packing or b.packing:  # bit planes multiply unsigned codes, which can be larger
        largest = math.prod(2**dtype.bits - 1 for dtype in types)
    return max(1, INT32_MAX // largest)
