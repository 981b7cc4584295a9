"""`Activation`: a `@triton.jit` function that the epilogue applies, and its derivative.

Operators take only plain values, so below the public functions an activation goes by its name.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritongemm.device.traits import Traits
from tritongemm.runtime.triton_internals import is_jit_function, source_hash

_by_name: dict[str, "Activation"] = {}


class Activation:
    """Your own function in a GEMM's epilogue. Make it once, outside compiled code.

    Args:
        function: an elementwise `@triton.jit` function of one block, or with `gated` of
            `(gate, up)`. Blocks are float32, or float64 where the epilogue is.
        derivative: takes the same arguments, and returns one slope for each block. Without it,
            a call that needs a gradient is a `ValueError`.
        constants: numbers that both functions get after the blocks, as constexprs.

    Example:
        >>> from tritongemm.integrations.gpt_oss import clamped_swiglu, clamped_swiglu_slopes
        >>> swiglu = tg.Activation(clamped_swiglu, clamped_swiglu_slopes, constants=(1.702, 7.0))
        >>> a, b = torch.ones(1, 1, device="cuda"), torch.tensor([[9.0, 1.0]], device="cuda")
        >>> round(tg.gemm(a, b, activation=swiglu, gated="interleaved").item(), 2)
        14.0
    """

    def __init__(
        self, function: Any, derivative: Any = None, *, constants: Sequence[float] = ()
    ) -> None:
        if not is_jit_function(function):
            raise TypeError(f"function must be decorated with @triton.jit, got {function!r}")
        if derivative is not None and not is_jit_function(derivative):
            raise TypeError(f"derivative must be decorated with @triton.jit, got {derivative!r}")
        is_sequence = isinstance(constants, tuple | list)
        if not (is_sequence and all(isinstance(x, int | float) for x in constants)):
            raise TypeError(f"constants must be a tuple of Python numbers, got {constants!r}")
        self.function, self.derivative, self.constants = function, derivative, tuple(constants)
        count = len(function.arg_names)
        self.blocks = count - len(self.constants)
        if self.blocks not in (1, 2):
            raise ValueError(
                f"function has {count} parameters; it must take one block, or (gate, up), and "
                f"then the {len(self.constants)} constants"
            )
        if derivative is not None and len(derivative.arg_names) != count:
            raise ValueError(
                f"derivative has {len(derivative.arg_names)} parameters; it must take the "
                f"function's {count}"
            )
        self.name = self._unique_name()
        _by_name.setdefault(self.name, self)

    def _unique_name(self) -> str:
        """It follows from the source, so an exported program finds it in another process."""
        hashes = [source_hash(each) for each in (self.function, self.derivative) if each]
        digest = hashlib.sha256(repr((hashes, self.constants)).encode()).hexdigest()
        return f"{self.function.__name__}#{digest[:16]}"

    def __repr__(self) -> str:
        return f"Activation({self.function.__name__})"

    def __deepcopy__(self, _: Any) -> "Activation":
        """So that a module can hold one. Triton's functions cannot be copied."""
        return self


def activation_named(name: str) -> Activation:
    if name not in _by_name:
        raise ValueError(
            f"activation {name!r} is unknown here; make that Activation before running the program"
        )
    return _by_name[name]


class ActivationTraits(Traits):
    """An activation, as kernels take it."""

    function: Any = None  # None is the identity
    derivative: Any = None
    constants: tuple[float, ...] = ()
    count: int = 0  # of the constants
    blocks: int = 1
    gated: str | None = None


def activation_traits(name: str | None, gated: str | None) -> ActivationTraits:
    if name is None:
        return ActivationTraits(gated=gated)
    found = activation_named(name)
    return ActivationTraits(
        function=found.function, derivative=found.derivative, constants=found.constants,
        count=len(found.constants), blocks=found.blocks, gated=gated,
    )  # fmt: skip


@triton.jit
def _call(FUNCTION: tl.constexpr, blocks: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.count == 0:
        return FUNCTION(*blocks)
    else:
        return FUNCTION(*blocks, *tl.tuple(ACTIVATION.constants))


@triton.jit
def activate(blocks: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`blocks` is `(values,)`, or `(gate, up)`."""
    result = blocks[0]
    if ACTIVATION.function is not None:
        result = _call(ACTIVATION.function, blocks[: ACTIVATION.blocks], ACTIVATION)
    if len(blocks) > ACTIVATION.blocks:
        result *= blocks[1]
    return result.to(blocks[0].dtype)


@triton.jit
def times_slopes(grad: tl.tensor, blocks: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The gradient of each of `activate`'s blocks, from that of its result."""
    if ACTIVATION.function is None:
        return grad * blocks[1], grad * blocks[0]
    elif ACTIVATION.blocks == 2:
        of_gate, of_up = _call(ACTIVATION.derivative, blocks, ACTIVATION)
        return grad * of_gate, grad * of_up
    elif len(blocks) == 2:
        slope = _call(ACTIVATION.derivative, blocks[:1], ACTIVATION)
        return grad * blocks[1] * slope, grad * _call(ACTIVATION.function, blocks[:1], ACTIVATION)
    else:
        return (grad * _call(ACTIVATION.derivative, blocks, ACTIVATION),)
