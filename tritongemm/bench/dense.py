"""Checks one case, and times it beside its peers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from tritongemm.bench import cublas, timing
from tritongemm.bench.cases import Case, random
from tritongemm.core.hardware import gpu_of
from tritongemm.formats.tensor import plain
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.common.type_rules import is_integer_operand
from tritongemm.ops.dense.api import gemm, matmul
from tritongemm.ops.explain.api import explain
from tritongemm.testing import accuracy

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_CHECKED_ROWS = 256
MAX_INPUT_SETS = 256


class AnyCase(Protocol):
    """Its `str` is its name."""

    @property
    def operations(self) -> int: ...


class Measurement(NamedTuple):
    case: AnyCase
    tile: str
    error: float  # in allowances: above 1 is wrong
    microseconds: float
    peers: dict[str, float]  # microseconds; the first is eager torch
    peak_bytes: dict[str, int] | None = None  # of "ours" and each peer, with the result

    @property
    def peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return min(self.peers.values(), default=math.nan) / self.microseconds


def _peers(case: Case, bias: torch.Tensor | None) -> dict[str, Product]:
    aligned = case.n % 8 == case.k % 8 == 0 and (case.layout[0] == "n" or case.m % 8 == 0)
    if is_integer_operand(case.dtype):
        peers: dict[str, Product] = {}
        if (
            not case.is_packed
            and case.batch == 1
            and case.m > 16
            and case.layout[0] == "n"
            and aligned
        ):
            peers["torch._int_mm"] = torch._int_mm
        if case.batch == 1 and case.layout == "nt" and case.n % 4 == case.k % 4 == 0:
            peers["cublasGemmEx"] = cublas.int8_matmul
        return peers

    def eager(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.matmul(a, b) if bias is None else F.gelu(F.linear(a, b.mT, bias))

    if bias is None and aligned:  # compiling would have nothing to fuse or to pad
        return {"torch": eager}
    torch.compiler.reset()  # past a few shapes it would give up and run eagerly
    return {"torch": eager, "torch.compile": torch.compile(eager, dynamic=False)}


@contextlib.contextmanager
def _torch_precision(precision: str | None) -> Iterator[None]:
    """torch has no TF32x3, which stands in for full float32 and is timed against that."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def count_input_sets(input_bytes: int, device: str = "cuda") -> int:
    """Enough that, taken in turns, none is still in L2."""
    return math.ceil(3 * gpu_of(torch.device(device)).l2_bytes / input_bytes)


def peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def input_sets(
    case: Case, device: str = "cuda", most: int = MAX_INPUT_SETS
) -> list[tuple[Any, Any]]:
    sets = count_input_sets(case.input_bytes, device)
    return [case.operands(device) for _ in range(min(sets, most))]


def judge_rows(dtype: Dtype, a: Operand, b: Operand, **options: Any) -> Callable[[Operand], float]:
    """`accuracy.judge` on rows from all over the result, which spares time and memory."""
    rows = torch.linspace(0, a.shape[-2] - 1, _CHECKED_ROWS, dtype=torch.float64)
    rows = rows.long().unique().to(a.device)
    if "a_scale" in options:
        options["a_scale"] = options["a_scale"][rows]
    judge = accuracy.judge(dtype, plain(a)[..., rows, :], plain(b), **options)
    return lambda got: judge(plain(got)[..., rows, :])


def _as_int8(operand: Operand) -> torch.Tensor:
    """The peers have no other integer type. For uint8 they get the same bits."""
    return plain(operand).view(torch.int8)


def measure(case: Case, rounds: int = timing.ROUNDS) -> Measurement:
    inputs = input_sets(case)
    options: dict[str, Any] = {"precision": case.precision}
    if case.bias_gelu:
        options.update(bias=random(case.dtype, case.n, device="cuda"), activation="gelu")
    operation: Callable[..., Operand] = gemm if case.bias_gelu else matmul
    ours = functools.partial(operation, out_dtype=case.out_type and case.out_dtype, **options)

    integers = is_integer_operand(case.dtype)
    theirs = [(_as_int8(a), _as_int8(b)) for a, b in inputs] if integers else inputs
    calls: dict[str, timing.Calls] = {"ours": [functools.partial(ours, *x) for x in inputs]}
    for name, peer in _peers(case, options.get("bias")).items():
        calls[name] = [functools.partial(peer, *x) for x in theirs]
    with _torch_precision(case.precision):
        times = (timing.race if case.graphed else timing.time_plain_calls)(calls, rounds)

    got = ours(*inputs[-1])
    error = judge_rows(got.dtype, *inputs[-1], **options)(got)
    plan = explain(*inputs[-1], out_dtype=case.out_dtype, **options)
    tile = f"{'int8, or ' * bool(plan.most_moduli)}{plan.config}"
    return Measurement(case, tile, error, times.pop("ours"), times)
