"""The products that the commands run."""

from typing import Any, NamedTuple

import torch

TYPES = {
    "fp16": (torch.float16, None),
    "bf16": (torch.bfloat16, None),
    "fp32": (torch.float32, "ieee"),
    "tf32": (torch.float32, "tf32"),
    "tf32x3": (torch.float32, "tf32x3"),
    "fp64": (torch.float64, None),
    "int8": (torch.int8, None),
}
OUT_TYPES = {
    **{name: TYPES[name][0] for name in ("fp16", "bf16", "fp32", "fp64", "int8")},
    **{name: getattr(torch, name) for name in ("uint8", "int16", "int32")},
}
LAYOUTS = ("nn", "nt", "tn", "tt")  # a letter each for A and B: n is row-major, t transposed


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

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self.type][0]

    @property
    def precision(self) -> str | None:
        return TYPES[self.type][1]

    @property
    def out_dtype(self) -> torch.dtype:
        default = self.dtype if self.dtype.is_floating_point else torch.int32
        return OUT_TYPES[self.out_type] if self.out_type else default

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "out_dtype": self.out_dtype}

    @property
    def input_bytes(self) -> int:
        return self.batch * (self.m + self.n) * self.k * self.dtype.itemsize

    @property
    def total_bytes(self) -> int:
        return self.input_bytes + self.batch * self.m * self.n * self.out_dtype.itemsize

    def __str__(self) -> str:
        out = f" to {self.out_type}" if self.out_type else ""
        batch = f"{self.batch} of " if self.batch > 1 else ""
        fused = ", bias, GELU" if self.bias_gelu else ""
        return f"{self.type}{out} {batch}{self.m}x{self.n}x{self.k} {self.layout}{fused}"

    def random(self, *shape: int, device: str) -> torch.Tensor:
        if self.dtype == torch.int8:
            return torch.randint(-128, 128, shape, dtype=self.dtype, device=device)
        return torch.randn(shape, dtype=self.dtype, device=device)

    def operands(self, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        batch = (self.batch,) if self.batch > 1 else ()

        def matrix(rows: int, columns: int, letter: str) -> torch.Tensor:
            if letter == "t":
                return self.random(*batch, columns, rows, device=device).mT
            return self.random(*batch, rows, columns, device=device)

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])


def _large(kind: str) -> list[Case]:
    return [
        Case(kind, 2048, 2048, 2048),
        *(Case(kind, 4096, 4096, 4096, layout) for layout in LAYOUTS),
        Case(kind, 8192, 8192, 8192),
        Case(kind, 4096, 14336, 4096),
        Case(kind, 4096, 4096, 14336),
        Case(kind, 8192, 8192, 512),
        Case(kind, 1024, 1024, 128, batch=64),
        Case(kind, 4096, 14336, 4096, bias_gelu=True),
    ]


_SKINNY = (
    (1, 8192, 8192),
    (16, 4096, 4096),
    (16, 14336, 4096),
    (128, 4096, 4096),
    (512, 512, 512),
    (1024, 1024, 1024),
    (64, 64, 262144),
)
_ODD = ((4095, 4097, 4099), (4096, 50257, 768), (1001, 1001, 1001))
_INT8 = ((4096, 4096, 4096), (8192, 8192, 8192), (4096, 14336, 4096), (32, 8192, 8192))

# Each suite has groups of cases, and each group is summed up by itself.
SUITES: dict[str, dict[str, list[Case]]] = {
    "large": {"large": _large("fp16") + _large("bf16")},
    "skinny": {"skinny": [Case("fp16", *s, layout) for s in _SKINNY for layout in ("nn", "nt")]},
    "odd": {"odd": [Case("fp16", *shape) for shape in _ODD]},
    "int8": {
        "int8, B as [N, K]": [Case("int8", *shape, "nt") for shape in _INT8],
        "int8, B row-major": [Case("int8", *shape) for shape in _INT8],
    },
    "fp64": {"fp64": [Case("fp64", side, side, side) for side in (2048, 4096, 8192)]},
    "fp32": {
        kind: [Case(kind, 4096, 4096, 4096, layout) for layout in ("nn", "nt")]
        for kind in ("fp32", "tf32", "tf32x3")
    },
    "launch": {
        "launch": [Case("fp16", side, side, side, graphed=False) for side in (96, 256, 512)]
    },
}
