"""`Case`: a dense GEMM by its types and sizes, as the commands name it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tritongemm.core.dtypes import FLOAT8_DTYPES, OPERAND_TYPES
from tritongemm.core.packing import FLOAT4, PACKED_DTYPES, PackedDtype
from tritongemm.core.rounding import ceil_div
from tritongemm.formats.tensor import PackedTensor, pack
from tritongemm.ops.common import type_rules
from tritongemm.ops.common.tensor_info import Dtype, Operand


def _plain_types() -> Iterator[tuple[str, tuple[torch.dtype, str | None]]]:
    """Each operand type but uint8, and float32 once for each precision of its native kernels."""
    for dtype, operand in OPERAND_TYPES.items():
        if dtype is torch.float32:
            for precision in (each for each in operand.precisions if each != "emulated"):
                yield operand.name if precision == "ieee" else precision, (dtype, precision)
        elif dtype is not torch.uint8:
            yield operand.name, (dtype, None)


TYPES = dict(_plain_types())
# Each of these is made of other kinds' products, so it has no tiles of its own.
_COMPOSED = {
    "fp32 emulated": (torch.float32, "emulated"),
    "fp64 emulated": (torch.float64, "emulated"),
    "complex128": (torch.complex128, None),
}
# e4m3 with scales: for each row and column, the same with fast sums, and for square blocks.
_SCALED = {
    f"fp8-{x}": (torch.float8_e4m3fn, "fast" if x == "fast" else None)
    for x in ("rows", "fast", "blocks")
}
_PLAIN = TYPES | _COMPOSED | _SCALED
_INTEGERS: dict[str, Dtype] = {**PACKED_DTYPES, "int8": torch.int8, "uint8": torch.uint8}
# The types of a and b. In wXaY the weights, b, are signed, and the activations are not unless int8.
INTEGER_PAIRS = {
    **{name: (dtype, dtype) for name, dtype in _INTEGERS.items() if name not in TYPES},
    **{
        f"w{w}a{a}": (_INTEGERS["int8" if a == 8 else f"uint{a}"], _INTEGERS[f"int{w}"])
        for w in range(1, 8)
        for a in range(1, 9)
    },
}
_FLOAT_WEIGHTS: dict[str, Dtype] = {
    **{OPERAND_TYPES[dtype].name: dtype for dtype in FLOAT8_DTYPES},
    **dict.fromkeys(("mxfp4", "nvfp4"), FLOAT4),
}
# Weights, then activations. The weights have group scales and, if unsigned, zero points.
WEIGHTS_ONLY = {
    f"{name}-{half}": (TYPES[half][0], dtype)
    for half in ("fp16", "bf16")
    for name, dtype in (_INTEGERS | _FLOAT_WEIGHTS).items()
    if dtype is not torch.uint8
}
GROUP_SIZE = 128
# The formats that have their own size of group, and type of scale.
_GROUPS = {"mxfp4": (32, torch.float8_e8m0fnu), "nvfp4": (16, torch.float8_e4m3fn)}
KINDS = (*TYPES, *_SCALED, *INTEGER_PAIRS, *WEIGHTS_ONLY)
OUT_TYPES: dict[str, Dtype] = {
    **{name: TYPES[name][0] for name in ("fp16", "bf16", "fp32", "fp64", "int8")},
    **{name: getattr(torch, name) for name in ("uint8", "int16", "int32", "int64")},
    **PACKED_DTYPES,
}
LAYOUTS = ("nn", "nt", "tn", "tt")  # a letter each for A and B: n is row-major, t transposed


def _bits(dtype: Dtype) -> int:
    return dtype.bits if isinstance(dtype, PackedDtype) else 8 * dtype.itemsize


def random(dtype: Dtype, *shape: int, device: str) -> Operand:
    """Normal floats, or integers from the whole range."""
    if dtype == FLOAT4:
        return pack(2 * torch.randn(shape, device=device), FLOAT4, check_range=False)
    if isinstance(dtype, PackedDtype):
        codes = torch.randint(2**dtype.bits, shape, dtype=torch.int8, device=device)
        return pack(codes.mul_(dtype.step).add_(dtype.min), dtype, check_range=False)
    if dtype.is_floating_point or dtype.is_complex:
        drawn = dtype if dtype.itemsize > 1 else torch.float16
        return torch.randn(shape, dtype=drawn, device=device).to(dtype)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.randint(low, high + 1, shape, dtype=dtype, device=device)


class Case(NamedTuple):
    type: str
    m: int
    n: int
    k: int
    layout: str = "nn"
    batch: int = 1
    bias_gelu: bool = False
    graphed: bool = True  # False times plain calls, so Python's cost counts
    out_type: str | None = None
    quantizes: bool = False  # a comes in the result's type, and each call quantizes it
    imbalance: int = 0  # a's columns are scaled by up to 2^±imbalance, and b's rows inversely
    invariant: bool = False  # it runs under `batch_invariant`
    updates: bool = False  # it is `c -= a @ b`, in place
    scales_along_k: bool = False  # as `quantize` gives them; torch takes them only along M
    eager_peer: bool = False  # compiled torch is no peer, even where it would pad

    @property
    def dtypes(self) -> tuple[Dtype, Dtype]:
        pair = INTEGER_PAIRS.get(self.type) or WEIGHTS_ONLY.get(self.type)
        return pair or (_PLAIN[self.type][0], _PLAIN[self.type][0])

    @property
    def dtype(self) -> Dtype:
        return self.dtypes[0]

    @property
    def is_packed(self) -> bool:
        return any(isinstance(dtype, PackedDtype) for dtype in self.dtypes)

    @property
    def is_weight_only(self) -> bool:
        return self.type in WEIGHTS_ONLY

    @property
    def is_float8(self) -> bool:
        return self.dtype in FLOAT8_DTYPES

    @property
    def is_scaled(self) -> bool:
        return self.is_weight_only or self.type in _SCALED

    @property
    def precision(self) -> str | None:
        return _PLAIN[self.type][1] if self.type in _PLAIN else None

    @property
    def out_dtype(self) -> Dtype:
        default = type_rules.result_dtype(self.dtype, False, None, None)
        return OUT_TYPES[self.out_type] if self.out_type else default

    @property
    def options(self) -> dict[str, Any]:
        """For a call that is only described."""
        return {
            "precision": self.precision,
            "out_dtype": self.out_dtype,
            **self.quantization("meta"),
        }

    @property
    def operations(self) -> int:
        return (8 if self.dtype == torch.complex128 else 2) * self.batch * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        a_bits, b_bits = map(_bits, self.dtypes)
        return ceil_div(self.batch * (self.m * a_bits + self.n * b_bits) * self.k, 8)

    @property
    def total_bytes(self) -> int:
        return self.input_bytes + self.batch * self.m * self.n * _bits(self.out_dtype) // 8

    def __str__(self) -> str:
        out = f" to {self.out_type}" if self.out_type else ""
        batch = f"{self.batch} of " if self.batch > 1 else ""
        fused = ", bias, GELU" * self.bias_gelu + ", quantizing" * self.quantizes
        fused += ", in place" * self.updates + ", scales along K" * self.scales_along_k
        fused += ", plain calls" * (self.precision == "emulated" and not self.graphed)
        fused += f", scaled by 2^±{self.imbalance}" * bool(self.imbalance)
        return f"{self.type}{out} {batch}{self.m}x{self.n}x{self.k} {self.layout}{fused}"

    def quantization(self, device: str) -> dict[str, Any]:
        """The scales, and any zero points."""

        def scales(*shape: int) -> torch.Tensor:
            return (1 + torch.rand(shape, device=device)) / 256

        if self.type == "fp8-blocks":
            groups, blocks = (ceil_div(size, GROUP_SIZE) for size in (self.k, self.n))
            of_a = scales(self.m, groups) if self.scales_along_k else scales(groups, self.m).T
            by_group = {"a_scale": of_a, "b_scale": scales(blocks, groups).T}
            return {**by_group, "group_size": GROUP_SIZE}
        if self.type in _SCALED:
            return {"a_scale": scales(self.m, 1), "b_scale": scales(1, self.n)}
        if not self.is_weight_only:
            return {}
        half, weights = WEIGHTS_ONLY[self.type]
        size, dtype = _GROUPS.get(self.type.partition("-")[0], (GROUP_SIZE, half))
        scale = scales(ceil_div(self.k, size), self.n).to(dtype)
        terms: dict[str, Any] = {"b_scale": scale, "group_size": size}
        if isinstance(weights, PackedDtype) and not weights.signed:
            terms["b_zero"] = torch.randint_like(scale, weights.max + 1, dtype=torch.uint8)
        return terms

    def operands(self, device: str) -> tuple[Any, Any]:
        def matrix(dtype: Dtype, rows: int, columns: int, is_b: bool) -> Operand:
            shared = self.batch == 1 or (self.is_scaled and is_b)
            batch = () if shared else (self.batch,)
            if self.layout[is_b] == "n":
                return random(dtype, *batch, rows, columns, device=device)
            made = random(dtype, *batch, columns, rows, device=device)
            return made.T if isinstance(made, PackedTensor) else made.mT

        a: Any = matrix(self.dtypes[0], self.m, self.k, False)
        b: Any = matrix(self.dtypes[1], self.k, self.n, True)
        if self.imbalance:
            scales = a.new_empty(self.k).uniform_(-self.imbalance, self.imbalance).exp2()
            a, b = a.mul_(scales), b.div_(scales[:, None])
        return a, b
