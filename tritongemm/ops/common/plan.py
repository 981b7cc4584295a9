"""What every operation's prepared call has, and the checks that they all make."""

import abc
from collections.abc import Mapping
from typing import Any, Self

from tritongemm.autotune.selector import tune_mode
from tritongemm.core.hardware import Gpu, gpu_of
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.ops.common import tensor_info
from tritongemm.ops.common.plan_cache import known_call
from tritongemm.ops.common.staging import Staging
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.dense.emulation import Emulation


class Call(abc.ABC):
    """Everything that follows from a call's options and its tensors' descriptions.

    Making one checks the call. With a `gpu`, it is only for looking at, on any device.
    """

    staged: list[str]  # the arguments that must be copied; with any, `stage` gives what runs
    staged_form = "plain values of a type and layout that kernels take"
    product: TunedGemm | Emulation

    @abc.abstractmethod
    def __init__(self, given: Any, options: Any, gpu: Gpu | None = None) -> None: ...

    @abc.abstractmethod
    def stage(self, given: Any, options: Any) -> tuple[Any, Any]: ...

    @classmethod
    def known(cls, given: Any, options: Any) -> Self:
        """The same one for every call that is alike."""
        return known_call(cls, given, options)

    def _place(self, infos: Mapping[str, TensorInfo], gpu: Gpu | None) -> None:
        """Checks where it runs. So far it has nothing to multiply."""
        tune_mode()
        self.device = next(iter(infos.values())).device if gpu else tensor_info.common_device(infos)
        self.is_meta = not gpu and self.device.type == "meta"
        self.product = TunedGemm(None, None)
        self._given_gpu, self._staging = gpu, Staging.on(gpu)

    @property
    def _gpu(self) -> Gpu:
        return self._given_gpu or gpu_of(self.device)
