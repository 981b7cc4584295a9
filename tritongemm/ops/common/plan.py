"""`CallPlan`: all that follows from a call's options and from its tensors' shapes and strides."""

import abc
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tritongemm.autotune.selector import tune_mode
from tritongemm.core.hardware import Gpu, gpu_of
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import tensor_info
from tritongemm.ops.common.aliasing import OutGuard
from tritongemm.ops.common.staging import Staging
from tritongemm.ops.common.tensor_info import TensorInfo


class CallPlan(abc.ABC):
    """Making one checks the call and reduces it to a `Problem`. It is cached, and run many times.

    With a `gpu` it is only for `explain` to look at, and the tensors may be on any device.
    """

    gemm: Any  # a `TunedGemm`, or whatever stands in for one
    staged: list[str]  # the arguments that must be copied first. With any, `run_staged` runs
    staged_form = "plain values of a type and layout that kernels take"
    in_integers = False  # the epilogue is, so alpha and beta must fit int32
    scalar_names = ("alpha", "beta")
    has_c = False
    requires_grad = False
    checks_values = False  # `check_values` has something to do
    out_guard: OutGuard | None = None  # for a call with `out`

    @abc.abstractmethod
    def __init__(self, tensors: Any, options: Any, gpu: Gpu | None = None) -> None: ...

    @staticmethod
    def options_key(tensors: Any, options: Any) -> Hashable:
        """Whatever a plan depends on, besides the tensors' descriptions."""
        return options

    def check_values(self, tensors: Any, options: Any) -> Any:
        """Checks what only the tensors' values tell. Gives options that skip that check."""
        return options

    @abc.abstractmethod
    def run(self, tensors: Any, options: Any) -> Any:
        """Allocates the result and launches the kernels."""

    @abc.abstractmethod
    def stage(self, tensors: Any, options: Any) -> tuple[Any, Any]:
        """The same call on copies that kernels can load, and to a type that they can store."""

    @abc.abstractmethod
    def run_staged(self, run: Callable[[Any, Any], Any], tensors: Any, options: Any) -> Any:
        """Has `run` compute the staged call, and converts its result."""

    def _place(self, infos: Mapping[str, TensorInfo], gpu: Gpu | None) -> None:
        """Checks the device. Until a subclass sets `gemm`, there is nothing to multiply."""
        tune_mode()
        self.device = next(iter(infos.values())).device if gpu else tensor_info.common_device(infos)
        self.is_meta = not gpu and self.device.type == "meta"
        self.gemm = TunedGemm(None, None)
        self._named_gpu, self._staging = gpu, Staging.on(gpu)

    @property
    def _gpu(self) -> Gpu:
        return self._named_gpu or gpu_of(self.device)
