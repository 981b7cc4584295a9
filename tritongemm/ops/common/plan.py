"""`CallPlan`: all that follows from a call's options and from its tensors' shapes and strides."""

import abc
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch

from tritongemm.autotune.selector import tune_mode
from tritongemm.core.hardware import Gpu, gpu_of
from tritongemm.core.problem import OperandTensors
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import tensor_info
from tritongemm.ops.common.aliasing import OutGuard
from tritongemm.ops.common.staging import Staging
from tritongemm.ops.common.tensor_info import TensorInfo


def operand(tensor: Any) -> OperandTensors:
    """One of the tensors that `CallPlan.launch` takes, packed or not."""
    return tensor if type(tensor) is OperandTensors else OperandTensors(tensor)


class CallPlan(abc.ABC):
    """Making one checks the call and reduces it to a `Problem`.

    The plan cache makes it with symbolic sizes, and records `launch` once. So a plan must take all
    sizes from `tensor_info.describe`, and its other methods must use none of its own.

    With a `gpu` it is only for `explain` to look at, and the tensors may be on any device.
    """

    dtype: Any  # the result's
    gemm: Any  # a `TunedGemm`, or whatever stands in for one
    staged: list[str]  # the arguments that must be copied first. With any, `run_staged` runs
    staged_form = "plain values of a type and layout that kernels take"
    in_integers = False  # the epilogue is, so alpha and beta must fit int32
    scalar_names = ("alpha", "beta")
    has_c = False
    is_differentiable = False
    has_symbolic_sizes = True  # otherwise each size has a plan of its own
    limits: Mapping[str, int] = {}  # how many rows or columns each index picks from
    c_may_be_out = False  # it has the layout of `out`

    @abc.abstractmethod
    def __init__(self, tensors: Any, options: Any, gpu: Gpu | None = None) -> None: ...

    @staticmethod
    def options_key(tensors: Any, options: Any) -> Hashable:
        """Whatever a plan depends on, besides the tensors' descriptions."""
        return options

    @staticmethod
    def option_sizes(options: Any) -> tuple[int, ...] | None:
        """Any sizes among the options. They are left out of `options_key`."""
        return None

    def out_guard(self, tensors: Any) -> OutGuard | None:
        return (
            None if getattr(tensors, "out", None) is None else OutGuard(tensors, self.c_may_be_out)
        )

    def check_values(self, tensors: Any, options: Any, limits: Mapping[str, int]) -> Any:
        """Checks the indices against `limits`. Gives options that skip that check."""
        return options

    @abc.abstractmethod
    def launch(self, tensors: Any, alpha: Any, beta: Any) -> Any:
        """Allocates the result and launches the kernels. Packed tensors come as `OperandTensors`.

        A packed result is its words.
        """

    @abc.abstractmethod
    def stage(self, tensors: Any, options: Any) -> tuple[Any, Any]:
        """The same call on copies that kernels can load, and to a type that they can store."""

    @abc.abstractmethod
    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Any, options: Any) -> Any:
        """Has `run` compute the staged call, and converts its result."""

    def _place(
        self, infos: Mapping[str, TensorInfo], gpu: Gpu | None, decoded: Collection[str] = ()
    ) -> None:
        """Checks the device. Until a subclass sets `gemm`, there is nothing to multiply."""
        tune_mode()
        self.device = next(iter(infos.values())).device if gpu else tensor_info.common_device(infos)
        self.is_meta = not gpu and self.device.type == "meta"
        self.gemm = TunedGemm(None, None)
        self._named_gpu, self._staging = gpu, Staging.on(gpu, decoded)

    @property
    def _gpu(self) -> Gpu:
        return self._named_gpu or gpu_of(self.device)


class FloatPlan(CallPlan):
    """For an operation on plain float tensors, with no `out`."""

    def result_dtypes(self, options: Any) -> list[torch.dtype]:
        return [self.dtype]

    def stage(self, tensors: Any, options: Any) -> tuple[Any, Any]:
        return self._staging.all_readable(tensors), options

    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Any, options: Any) -> Any:
        results, dtypes = run(*self.stage(tensors, options)), self.result_dtypes(options)
        if not isinstance(results, tuple):
            return results.to(dtypes[0])
        return tuple(x.to(dtype) for x, dtype in zip(results, dtypes, strict=True))
