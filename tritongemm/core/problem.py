"""A product as the kernels see it. Its shape and its data are apart, so it is prepared once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tritongemm.core.conv_geometry import ConvGeometry
from tritongemm.core.hardware import Gpu
from tritongemm.core.layout import VECTOR_BYTES, WORD_BYTES, Layout
from tritongemm.core.packing import PackedDtype
from tritongemm.core.rounding import ceil_div, round_up

GROUP_MULTIPLE = 32  # of weights that share a scale, so that a group starts on a packed word
INT32_MAX = 2**31 - 1
_MAX_SPLITS = 128  # that a long integer sum is split into. Whole k-tiles can add a few more


class EpilogueInputs(NamedTuple):
    """The epilogue's tensors, each laid over the result."""

    a_scale: Layout | None = None
    b_scale: Layout | None = None
    bias: Layout | None = None
    c: Layout | None = None


class IndexLayout(NamedTuple):
    """A vector that a kernel reads: an index or offsets into `limit` lines, or weights."""

    dtype: torch.dtype
    strides: tuple[int, ...]  # a second is between the slots of a position
    limit: int
    along_k: bool = False
    width: int = 0  # with slots, the length of the rows that they join


class IndexLayouts(NamedTuple):
    a: IndexLayout | None = None
    b: IndexLayout | None = None
    offsets: IndexLayout | None = None  # with them, the first batch axis counts groups
    k_weights: IndexLayout | None = None
    out_rows: IndexLayout | None = None
    out_columns: IndexLayout | None = None


class Decoding(NamedTuple):
    """How b's integers become floats. Each term has a row for each of N, and a column a group."""

    scale: Layout | None  # with one group, the epilogue has it instead
    zero: Layout | None
    group_size: int  # 0 for all of K


class Problem(NamedTuple):
    """`out = epilogue(a @ b.T)`. With K along the columns of both, one loader serves both."""

    gpu: Gpu
    batch: tuple[int, ...]  # never empty
    a: Layout
    b: Layout
    out: Layout
    precision: str
    epilogue_dtype: torch.dtype
    terms: EpilogueInputs = EpilogueInputs()
    scaled: bool = False  # alpha is not 1
    activation: str | None = None
    splits: int = 1  # above 1, the last batch axis cuts K into this many spans
    path: str | None = None  # a tile's, once the operands are in the form that it needs
    indices: IndexLayouts = IndexLayouts()
    scales_bias: bool = False  # a_scale comes after the bias
    adds: bool = False  # to what out holds, atomically
    decoding: Decoding | None = None  # of a weights-only product
    conv: ConvGeometry | None = None  # of a convolution: a has a row a pixel, and b a row a tap
    metric: str | None = None  # turns the ones that two rows share into their score
    best_of: int = 0  # unless 0, out has the best score's key for each run of this many columns
    modular: bool = False  # out has residues, by the modulus that the first batch axis counts
    max_split_length: int = 0  # of K, that an int32 sum cannot overflow in; 0 if that is all of K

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
        """A pixel's share of K: its channels, in whole vectors, or whole words if they are few."""
        channels = max(1, self.a.columns)  # kernels divide by it, even where K is 0
        if self.has_packed_operand:
            return round_up(channels, 8 * VECTOR_BYTES if self.path == "planes" else 32)
        return round_up(channels, WORD_BYTES if channels <= 8 else VECTOR_BYTES)

    @property
    def has_short_taps(self) -> bool:
        return self.conv is not None and self.tap_length < VECTOR_BYTES

    @property
    def reduces(self) -> bool:
        """The epilogue makes one element of several."""
        return bool(self.out.packing or self.best_of or (self.conv and self.conv.pool))

    @property
    def accumulator(self) -> torch.dtype:
        return torch.int64 if self.sums_in_int64 else accumulator_of(self.factor_dtype)

    @property
    def sums_in_int64(self) -> bool:
        """The sum could overflow int32, and split-K cannot cut it into spans that do not."""
        if not self.max_split_length:
            return False
        splits = self.can_split and not self.indices.k_weights
        return not splits or self.k > _MAX_SPLITS * self.max_split_length

    @property
    def factor_dtype(self) -> torch.dtype:
        """What the loop multiplies: a float weight turns an integer into float32."""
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
    def can_split(self) -> bool:
        return not (self.row_groups or self.conv or self.best_of)

    @property
    def has_packed_operand(self) -> bool:
        return bool(self.a.packing or self.b.packing)

    @property
    def needs_path(self) -> bool:
        return self.has_packed_operand or self.decoding is not None

    @property
    def read(self) -> tuple[Layout | None, ...]:
        """What a loop may need a copy of: a, b, and any scale and zero that decode b."""
        return self.a, self.b, *(self.decoding or (None, None))[:2]

    @property
    def planes(self) -> tuple[int, int]:
        """Of a and of b. The loop makes a pass over K for each pair."""
        return (self.a.bits, self.b.bits) if self.path == "planes" else (1, 1)

    @property
    def bits_in_a_pass(self) -> tuple[int, int]:
        """What a pass over K loads of each value of a, and of b."""
        return (1, 1) if self.path == "planes" else (self.a.bits, self.b.bits)

    @property
    def sums(self) -> tuple[Layout | None, Layout | None]:
        """The row sums that the epilogue needs, each laid over the result."""
        if not self.metric and (self.path != "planes" or self.splits > 1):
            return None, None
        a, b = self.a.sums(self.batch), self.b.sums(self.batch).transposed
        if self.metric:  # a row's own ones add the same to each of its Hamming distances
            return None if self.best_of and self.metric == "hamming" else a, b
        if self.conv:
            a = a._replace(rows=self.m)
            b = Layout.dense(b.dtype, self.batch, self.n, self.conv.taps).transposed
        return a if self.b.integer_type.signed else None, b if self.a.integer_type.signed else None

    def count_tiles(self, block_m: int, block_n: int, cluster: int = 1) -> int:
        """In whole clusters. With groups of rows only the GPU knows: this is the likely count."""
        down = math.prod(self.batch) * round_up(ceil_div(self.m, block_m), cluster)
        if filled := min(self.row_groups, self.m):  # each ends in a tile that is half empty
            down = max(filled, ceil_div(self.m, block_m) + filled // 2)
        return down * ceil_div(self.n, block_n)

    def count_k_tiles(self, block_k: int) -> int:
        """Along one span of K, of an average group."""
        return ceil_div(self.k, block_k * self.splits * (self.k_groups or 1))

    @property
    def needs_int64(self) -> bool:
        return is_beyond_int32(self.m, self.n, self.k)


class Arguments(NamedTuple):
    """A problem's data. Kernels take only each tensor's address; the problem has the strides."""

    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor
    terms: tuple[torch.Tensor | None, ...] = EpilogueInputs()  # type: ignore[assignment]
    alpha: float = 1.0
    beta: float = 1.0
    sums: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None)  # of packed operands
    indices: tuple[torch.Tensor | None, ...] = IndexLayouts()  # type: ignore[assignment]
    decoding: tuple[torch.Tensor | None, ...] = (None, None)  # scale and zero


Runner = Callable[[Arguments], None]


def is_beyond_int32(*sizes: int) -> bool:
    """Indices, rounded up to whole tiles, may pass int32. Offsets are int64 regardless."""
    return max(sizes) >= 2**30


def max_split_length(a: Layout, b: Layout, k: int, weights: IndexLayout | None = None) -> int:
    """`Problem.longest_span`, for the operands as given. A copy into int8 forgets their range."""
    if a.dtype.is_floating_point or (weights and weights.dtype.is_floating_point):
        return 0
    types, weight = (a.integer_type, b.integer_type), 256**weights.dtype.itemsize if weights else 1
    largest = weight * math.prod(dtype.magnitude for dtype in types)
    if k * largest <= INT32_MAX:
        return 0
    if a.packing or b.packing:  # a span of planes sums unsigned codes, which can be larger
        largest = math.prod(2**dtype.bits - 1 for dtype in types)
    return max(1, INT32_MAX // largest)


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def type_name(dtype: torch.dtype | PackedDtype) -> str:
    return str(dtype).rpartition(".")[2]
