"""What every kind of case shares: its result, its inputs and its check."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from tritongemm.bench.cases import Case
from tritongemm.core.hardware import gpu_of
from tritongemm.formats.tensor import plain
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.testing import accuracy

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
