"""Records a plan's allocations and launches once, to replay them with other tensors and sizes.

It is like a CUDA graph whose sizes and addresses are arguments. The plan's launching code runs
once, on placeholders, and launches nothing. Each thing that it does becomes a step. A replay runs
the steps on a frame, which is one list:

    the stream, alpha, beta, the inputs' addresses, the inputs, and then the steps' own entries

Those entries are tensors that the steps allocate, and whatever follows from the sizes alone, such
as tensor maps. So a new size fills them in once, and a call only adds its addresses.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from tritongemm.core import symbolic
from tritongemm.core.layout import VECTOR_BYTES, contiguous_strides
from tritongemm.runtime import torch_internals
from tritongemm.runtime.torch_internals import current_device, current_raw_stream

Frame = list[Any]
Step = Callable[[Frame], None]

STREAM = 0
_active: ContextVar["Recording | None"] = ContextVar("recording", default=None)


class Unrecordable(Exception):
    """The call needs its real tensors. Unless this is `for_now`, so will every call like it.

    A step of a replay may raise it too, if nothing has been written yet.
    """

    def __init__(self, for_now: bool = False) -> None:
        self.for_now = for_now


@dataclasses.dataclass(slots=True)
class Scalar:
    """Stands for alpha or beta."""

    at: int


@dataclasses.dataclass(slots=True)
class Placeholder:
    """Stands for a tensor. It has no values and no operations, so none can go unrecorded."""

    at: int  # in the frame
    address_at: int
    dtype: torch.dtype
    device: torch.device
    is_aligned: bool = True

    def data_ptr(self) -> int:
        """For Triton, which specialises on its alignment."""
        return 0 if self.is_aligned else 1


class Recording:
    def __init__(self, tape: symbolic.Tape, tensors: Sequence[torch.Tensor]) -> None:
        self.tape, self.device, count = tape, tensors[0].device, len(tensors)
        self.alpha, self.beta, first = Scalar(1), Scalar(2), 3
        self.inputs = [
            Placeholder(at + count, at, x.dtype, x.device, x.data_ptr() % VECTOR_BYTES == 0)
            for at, x in enumerate(tensors, first)
        ]
        self.steps: list[Step] = []
        # Each says whether the recording has a stand-in kernel that should now be replaced.
        self.expiries: list[Callable[[], bool]] = []
        self._first_entry = first + 2 * count
        self._entries: list[Any] = []
        self._sized: list[tuple[int, Callable[..., Any], Callable[..., Any]]] = []
        self._layouts: dict[int, int] = {}  # from a tensor's place, that of its shape and strides

    def constant(self, value: Any = None) -> int:
        """Adds an entry to the frame, and gives its place."""
        self._entries.append(value)
        return self._first_entry + len(self._entries) - 1

    def from_sizes(self, function: Callable[..., Any], sizes: Sequence[Any]) -> int:
        """Adds an entry that is `function(*sizes)`."""
        if symbolic.Size not in map(type, sizes):
            return self.constant(function(*sizes))
        pick = symbolic.picker([self.tape.position(size) for size in sizes])
        self._sized.append((len(self._entries), function, pick))
        return self.constant()

    def _new_tensor(self, dtype: torch.dtype) -> Placeholder:
        return Placeholder(self.constant(), self.constant(), dtype, self.device)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Placeholder:
        tensor, layout_at = self._new_tensor(dtype), self.from_sizes(_contiguous, shape)
        at, address_at, empty = tensor.at, tensor.address_at, _allocator(self.device)

        def step(frame: Frame) -> None:
            shape, strides = frame[layout_at]
            frame[at] = made = empty(shape, strides, dtype)
            frame[address_at] = made.data_ptr()

        self.steps.append(step)
        self._layouts[at] = layout_at
        return tensor

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], dtypes: Sequence[torch.dtype]
    ) -> list[Placeholder]:
        pick = symbolic.picker([self.place_of(x) for x in arguments])
        results = [self._new_tensor(dtype) for dtype in dtypes]

        def step(frame: Frame) -> None:
            for place, tensor in zip(results, function(*pick(frame)), strict=True):
                frame[place.at], frame[place.address_at] = tensor, tensor.data_ptr()

        self.steps.append(step if results else lambda frame: function(*pick(frame)))
        return results

    def place_of(self, value: Any) -> int:
        """Where the frame has this placeholder, size or constant."""
        if type(value) in (Placeholder, Scalar):
            return value.at
        return (
            self.from_sizes(int, [value]) if type(value) is symbolic.Size else self.constant(value)
        )

    def finish(self, results: Placeholder | tuple[Placeholder, ...]) -> "Program":
        places = [x.at for x in (results if isinstance(results, tuple) else (results,))]
        layout_at = self._layouts.get(places[0], 0) - self._first_entry
        return Program(self.device, self.steps, self._entries, self._sized, places, layout_at)


def _contiguous(*shape: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return shape, contiguous_strides(shape)


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """A function of a shape, strides and a dtype, for use while `device` is current."""
    if device.type == "cuda":
        return torch_internals.empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


# Takes a call's tensors, their addresses, alpha and beta, and gives its results.
Replay = Callable[[Sequence[torch.Tensor], Sequence[int], float, float], Any]
address_of = torch.Tensor.data_ptr


@dataclasses.dataclass
class Program:
    """A finished recording."""

    device: torch.device
    steps: list[Step]
    entries: list[Any]
    sized: list[tuple[int, Callable[..., Any], Callable[..., Any]]]
    results: list[int]
    result_layout: int  # among the entries

    def entries_for(self, values: Sequence[Any]) -> list[Any]:
        """`values` are those of the tape, for a call's sizes."""
        entries = self.entries.copy()
        for at, function, pick in self.sized:
            entries[at] = function(*pick(values))
        return entries

    def reshaped(self, entries: Sequence[Any], shape: Sequence[int]) -> list[Any]:
        """With another shape for the result, which saves a call the cost of a view."""
        changed = list(entries)
        changed[self.result_layout] = _contiguous(*shape)
        return changed

    def replay(self, entries: list[Any]) -> Replay:
        steps, device, index = self.steps, self.device, self.device.index
        result, pick = self.results[0], len(self.results) > 1 and symbolic.picker(self.results)

        def run(
            tensors: Sequence[torch.Tensor], addresses: Sequence[int], alpha: float, beta: float
        ) -> Any:
            if index is None:
                stream = 0
            elif index == current_device():
                stream = current_raw_stream(index)
            else:
                with torch.cuda.device(device):
                    return run(tensors, addresses, alpha, beta)
            frame = [stream, alpha, beta, *addresses, *tensors, *entries]
            for step in steps:
                step(frame)
            return pick(frame) if pick else frame[result]

        return run


@contextlib.contextmanager
def record(tape: symbolic.Tape, tensors: Sequence[torch.Tensor]) -> Iterator[Recording]:
    token = _active.set(recording := Recording(tape, tensors))
    try:
        with on_device(recording.device):
            yield recording
    finally:
        _active.reset(token)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def active() -> Recording | None:
    return _active.get()


def refuse(for_now: bool = False) -> None:
    """Ends any recording, ahead of code that needs real tensors."""
    if active():
        raise Unrecordable(for_now)


def allocate(like: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A contiguous tensor on the device of `like`."""
    if type(like) is Placeholder:
        return _active.get().allocate(shape, dtype)  # type: ignore[union-attr]
    return torch.empty(shape, dtype=dtype, device=like.device)


def in_torch(
    function: Callable[..., Any], *arguments: Any, gives: Sequence[torch.dtype] = ()
) -> Any:
    """Calls a function of real tensors, as a step of any recording.

    It may return new tensors, of the dtypes in `gives`.
    """
    if Placeholder in map(type, arguments):
        return _active.get().call(function, arguments, gives)  # type: ignore[union-attr]
    return function(*arguments)


def zeros(like: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    in_torch(torch.Tensor.zero_, tensor := allocate(like, shape, dtype))
    return tensor
