"""The `binary` suite: low-bit convolutions and searches, checked and timed beside float16 torch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm.bench import timing
from tritongemm.bench.measurement import MAX_INPUT_SETS, Measurement, count_input_sets, peak_bytes
from tritongemm.core.packing import PACKED_DTYPES
from tritongemm.formats.tensor import PackedTensor, pack, plain
from tritongemm.ops.binary.api import binary_range, binary_topk
from tritongemm.ops.conv.api import conv2d
from tritongemm.ops.explain.api import explain
from tritongemm.testing import accuracy, reference

_UINT1, _INT1, _UINT2 = (PACKED_DTYPES[name] for name in ("uint1", "int1", "uint2"))
_CHECKED = 4  # images or queries, from all over the batch
_CHUNK_QUERIES, _CHUNK_ROWS = 1024, 2**20  # that torch scores at a time
_PLAIN_CALLS = 16  # for each input set


class Convolution(NamedTuple):
    """w1a2, 3x3, with as many channels out as in. A packed result has a scale and a bias."""

    images: int
    side: int
    channels: int
    packs: bool = False

    def __str__(self) -> str:
        shape = f"{self.images}x{self.side}x{self.side}x{self.channels}"
        return f"w1a2 3x3 over {shape} to {'uint2' if self.packs else 'int32'}"

    @property
    def operations(self) -> int:
        return 2 * 9 * self.images * (self.side * self.channels) ** 2


class Search(NamedTuple):
    queries: int
    rows: int
    bits: int = 1024
    k: int = 10

    def __str__(self) -> str:
        return f"top {self.k} of {self.rows:,}x{self.bits} for {self.queries}"

    @property
    def operations(self) -> int:
        return 2 * self.queries * self.rows * self.bits


class Range(NamedTuple):
    """Its threshold gives a query about `hits` rows. The peer is our search for that many."""

    queries: int
    rows: int
    metric: str
    bits: int = 1024
    hits: int = 100

    def __str__(self) -> str:
        return f"{self.metric} range in {self.rows:,}x{self.bits} for {self.queries}"

    @property
    def operations(self) -> int:
        return 2 * self.queries * self.rows * self.bits


BINARY_SUITES: dict[str, dict[str, list[Any]]] = {
    "binary": {
        "convolution": [Convolution(64, 56, 256, packs=True)],
        "convolution, batch 1": [Convolution(1, 16, 128 * i) for i in range(1, 9)],
        "search": [*(Search(m, 10**6) for m in (1, 256, 4096)), Search(256, 10**7)],
        "range": [Range(256, 10**6, metric) for metric in ("hamming", "tanimoto")],
    }
}


def _spread_over(count: int) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, _CHECKED), device="cuda").long()


def _integers(high: int, *shape: int) -> torch.Tensor:
    return torch.randint(high, shape, dtype=torch.uint8, device="cuda")


def measure_convolution(case: Convolution, rounds: int = timing.ROUNDS) -> Measurement:
    images, side, channels, packs = case
    options: dict[str, Any] = {"padding": 1}
    if packs:
        scale = torch.full((channels,), (9 * 3.5 * channels) ** -0.5, device="cuda")
        options |= {"scale": scale, "bias": 1 + torch.rand_like(scale), "activation": "relu"}
    out_dtype = _UINT2 if packs else None
    ours: Callable[..., Any] = functools.partial(conv2d, out_dtype=out_dtype, **options)

    calls: dict[str, list[Any]] = {"ours": [], "cuDNN": []}
    packed_bytes = (2 * images * side * side + 9 * channels) * channels // 8
    for _ in range(min(count_input_sets(packed_bytes), MAX_INPUT_SETS)):
        x = pack(_integers(4, images, side, side, channels), _UINT2)
        w = pack(_integers(2, channels, 3, 3, channels).bool(), _INT1)
        half_x, half_w = (plain(each).half().permute(0, 3, 1, 2) for each in (x, w))
        calls["ours"].append(functools.partial(ours, x, w))
        calls["cuDNN"].append(functools.partial(F.conv2d, half_x, half_w, padding=1))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        times = timing.time_in_graphs(calls, rounds)

    got, some = ours(x, w), _spread_over(images)
    error = accuracy.judge_conv2d(got.dtype, plain(x)[some], plain(w), **options)(plain(got)[some])
    tile = str(explain(x, w, of=conv2d, out_dtype=out_dtype, **options).config)
    return Measurement(case, tile, error, times.pop("ours"), times)


def _bits(data: torch.Tensor) -> PackedTensor:
    return PackedTensor.from_bytes(data, _UINT1, copy=False)


def _signs(data: torch.Tensor, chunk: int) -> list[torch.Tensor]:
    return [_bits(part).unpack().half() * 2 - 1 for part in data.split(chunk)]


def _torch_search(queries: list[torch.Tensor], database: list[torch.Tensor], k: int) -> list[Any]:
    """Merging the chunks' winners is left out, in torch's favour."""
    return [(some @ rows.T).topk(k) for rows in database for some in queries]


def _is_exact(found: Any, queries: torch.Tensor, database: torch.Tensor, k: int) -> bool:
    some = _spread_over(len(queries))
    wanted = _bits(queries[some]).unpack()
    parts = [reference.binary_scores(wanted, _bits(x).unpack()) for x in database.split(2**18)]
    ordered = torch.cat(parts, 1).sort(dim=1, stable=True)
    return all(torch.equal(x[some], y[:, :k]) for x, y in zip(found, ordered, strict=True))


def measure_search(case: Search, rounds: int = timing.ROUNDS) -> Measurement:
    calls: dict[str, list[Any]] = {"ours": [], "torch": []}
    for _ in range(count_input_sets(case.rows * case.bits // 8)):
        data = [_integers(256, count, case.bits // 8) for count in (case.queries, case.rows)]
        queries, database = map(_bits, data)
        calls["ours"].append(functools.partial(binary_topk, queries, database, case.k))
        chunks = _signs(data[0], _CHUNK_QUERIES), _signs(data[1], _CHUNK_ROWS)
        calls["torch"].append(functools.partial(_torch_search, *chunks, case.k))
    times = timing.time_in_graphs(calls, rounds)
    memory = {name: peak_bytes(each[0]) for name, each in calls.items()}
    error = 0.0 if _is_exact(calls["ours"][-1](), data[0], data[1], case.k) else float("inf")
    tile = str(explain(queries, database, of=binary_topk, k=case.k).config)
    return Measurement(case, tile, error, times.pop("ours"), times, memory)


def _has_every_hit(
    found: Any, queries: PackedTensor, database: PackedTensor, threshold: float, metric: str
) -> bool:
    offsets, *hits = found
    rows = database.unpack()
    for i in _spread_over(len(queries)).tolist():
        _, *expected = reference.binary_range(queries[i : i + 1].unpack(), rows, threshold, metric)
        if not all(map(torch.equal, [x[offsets[i] : offsets[i + 1]] for x in hits], expected)):
            return False
    return True


def measure_range(case: Range, rounds: int = timing.ROUNDS) -> Measurement:
    """It waits for the GPU, so both sides are plain calls."""
    calls: dict[str, list[Any]] = {"ours": [], "binary_topk": []}
    for _ in range(count_input_sets(case.rows * case.bits // 8)):
        queries, database = (_bits(_integers(256, count, case.bits // 8)) for count in case[:2])
        best = functools.partial(binary_topk, queries, database, case.hits, metric=case.metric)
        threshold = best()[0][:, -1].median().item()
        within = functools.partial(binary_range, queries, database, threshold, metric=case.metric)
        within()  # tunes
        calls["ours"].append(within)
        calls["binary_topk"].append(best)
    times = timing.time_plain_calls({name: x * _PLAIN_CALLS for name, x in calls.items()}, rounds)
    memory = {name: peak_bytes(each[0]) for name, each in calls.items()}
    is_exact = _has_every_hit(within(), queries, database, threshold, case.metric)
    tile = explain(
        queries, database, of=binary_range, threshold=threshold, metric=case.metric
    ).config
    error = 0.0 if is_exact else float("inf")
    return Measurement(case, str(tile), error, times.pop("ours"), times, memory)
