"""The benchmark's suites. Each has groups of cases, and each group is summed up by itself."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tritongemm.bench.binary import (
    BINARY_SUITES,
    Convolution,
    Range,
    Search,
    measure_convolution,
    measure_range,
    measure_search,
)
from tritongemm.bench.cases import LAYOUTS, Case
from tritongemm.bench.dense import measure
from tritongemm.bench.float8 import (
    FLOAT8_SUITE,
    ExpertsCase,
    GroupedCase,
    measure_experts,
    measure_float8,
    measure_grouped,
)
from tritongemm.bench.gather_scatter import measure_gather_scatter
from tritongemm.bench.gather_scatter_cases import GATHER_SCATTER_SUITES, GatherScatterCase
from tritongemm.bench.measurement import AnyCase, Measurement
from tritongemm.bench.moe import MOE_SUITE, MoeCase, measure_moe
from tritongemm.bench.quantized import measure_quantizing, measure_weight_only
from tritongemm.bench.random_cases import random_suite
from tritongemm.bench.symmetric import (
    SYRK_SUITE,
    Gram,
    NewtonSchulz,
    measure_gram,
    measure_newton_schulz,
)
from tritongemm.bench.wall_time import GENERATION_SUITE, PROGRAM_SUITE, ProgramCase, measure_program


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
_CUBE = (8192, 8192, 8192)
_LAYERS = ((28672, 8192), (4096, 4096))


DENSE_SUITES: dict[str, dict[str, list[Case]]] = {
    "large": {"large": _large("fp16") + _large("bf16")},
    "skinny": {"skinny": [Case("fp16", *s, layout) for s in _SKINNY for layout in ("nn", "nt")]},
    "odd": {"odd": [Case("fp16", *shape) for shape in _ODD]},
    "int8": {
        "int8, B as [N, K]": [Case("int8", *shape, "nt") for shape in _INT8],
        "int8, B row-major": [Case("int8", *shape) for shape in _INT8],
    },
    "packed": {
        "1-bit": [
            *(Case("uint1", *_CUBE, "nt", out_type=out) for out in (None, "int16", "uint1")),
            *(Case(kind, 8192, 8192, 65536, "nt") for kind in ("uint1", "int1")),
        ],
        "several planes": [
            Case(kind, 8192, 8192, 32768, "nt") for kind in ("w1a2", "w2a2", "w1a4")
        ],
        "int4": [Case("int4", *shape, "nt") for shape in (_CUBE, (16, 28672, 8192))],
        "w1a2, small": [Case("w1a2", 64, side, side, "nt") for side in range(128, 1025, 128)],
    },
    "weights": {
        "int4 weights": [
            Case("int4-fp16", m, n, k, "nt") for n, k in _LAYERS for m in (1, 16, 64, 256, 4096)
        ],
        "float weights": [
            Case(f"{kind}-bf16", m, *_LAYERS[0], "nt")
            for kind in ("e4m3", "mxfp4", "nvfp4")
            for m in (16, 64)
        ],
        "W8A8": [Case("int8", 4096, *nk, "nt", out_type="fp16", quantizes=True) for nk in _LAYERS],
    },
    "fp64": {
        "fp64": [Case("fp64", side, side, side) for side in (2048, 4096, 8192)],
        "complex": [
            Case("complex128", 4096, 4096, 4096),
            Case("complex128", 4096, 4096, 256, updates=True),
        ],
        "dot product": [Case("fp64", 1, 1, 10**7)],
    },
    "fp32": {
        kind: [Case(kind, 4096, 4096, 4096, layout) for layout in ("nn", "nt")]
        for kind in ("fp32", "tf32", "tf32x3")
    },
    "emulated": {
        "emulated fp32": [
            *(Case("fp32 emulated", n, n, n) for n in (2048, 4096, 8192)),
            Case("fp32 emulated", 4096, 4096, 4096, graphed=False),
        ],
        "emulated fp64": [Case("fp64 emulated", n, n, n) for n in (8192, 16384)],
        "emulation refused": [
            Case(f"fp{bits} emulated", *_CUBE, imbalance=40) for bits in (32, 64)
        ],
    },
    "launch": {
        "launch": [Case("fp16", side, side, side, graphed=False) for side in (96, 256, 512)]
    },
}

Groups = Mapping[str, Sequence[AnyCase]]

_MEASURES: dict[type, Callable[[Any, int], Measurement]] = {
    GatherScatterCase: measure_gather_scatter,
    Convolution: measure_convolution,
    MoeCase: measure_moe,
    GroupedCase: measure_grouped,
    ExpertsCase: measure_experts,
    Search: measure_search,
    Range: measure_range,
    Gram: measure_gram,
    NewtonSchulz: measure_newton_schulz,
    ProgramCase: measure_program,
}


def suites(seed: int = 0) -> dict[str, Groups]:
    return {
        "programs": PROGRAM_SUITE,
        **({"transformers": GENERATION_SUITE} if importlib.util.find_spec("transformers") else {}),
        "random": random_suite(seed),
        **DENSE_SUITES,
        "syrk": SYRK_SUITE,
        **GATHER_SCATTER_SUITES,
        "moe": MOE_SUITE,
        "fp8": FLOAT8_SUITE,
        **BINARY_SUITES,
    }


def measure_case(case: AnyCase, rounds: int) -> Measurement:
    """Checks any kind of case, and times it beside its peers."""
    if not isinstance(case, Case):
        return _MEASURES[type(case)](case, rounds)
    if case.is_weight_only:
        return measure_weight_only(case, rounds)
    if case.quantizes:
        return measure_quantizing(case, rounds)
    return (measure_float8 if case.is_float8 else measure)(case, rounds)
