"""Plans a layer of experts as one recording: route, up with the gate, down, and combine."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from tritongemm.core.hardware import Gpu
from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.layout import Layout
from tritongemm.core.problem import (
    Arguments,
    EpilogueInputs,
    IndexInputs,
    Problem,
    max_split_length,
)
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch.tuned import TunedGemm
from tritongemm.kernels.moe import combine, dispatch, routing
from tritongemm.ops.common import shapes, type_rules, unfused
from tritongemm.ops.common.plan import FloatPlan, operand
from tritongemm.ops.common.tensor_info import TensorInfo
from tritongemm.ops.gather_scatter import layouts
from tritongemm.ops.moe import arguments
from tritongemm.ops.moe.arguments import Options, Tensors
from tritongemm.runtime.launch import Launch
from tritongemm.runtime.recording import allocate

# The Hopper kernel is about 8% faster on rows that TMA can load. So a gathered copy pays if GEMMs
# then multiply it into this many columns, and into enough rows of each expert to be worth a launch.
_WIDE, _TALL = 3072, 256


def matrix(info: TensorInfo) -> Layout:
    return shapes.spread(info, info.shape)


class ExpertGemm:
    """One grouped GEMM of a layer. Rows that no expert has are neither read nor written."""

    def __init__(self, problem: Problem, out: TensorInfo, config: TileConfig | None) -> None:
        self._out = out
        self.tuned = TunedGemm(None if 0 in (*out.shape, *problem.batch) else problem, config, True)

    def __call__(
        self, a: Any, b: Any, offsets: Any, a_index: Any = None, b_index: Any = None, **inputs: Any
    ) -> Any:
        a, b = operand(a), operand(b)
        out = allocate(a.data, self._out.shape, self._out.dtype)
        epilogue = EpilogueInputs(a.scale, b.scale)._replace(**inputs)
        self.tuned.run(
            Arguments(a, b, out, epilogue, 1.0, 0.0, IndexInputs(a_index, b_index, offsets))
        )
        return out


class Gathered:
    """A row for each slot, from a matrix with one for each token: an index, or else a copy."""

    def __init__(
        self, gpu: Gpu, source: TensorInfo, tokens: TensorInfo, top: int, copies: bool
    ) -> None:
        self.info, self.index = source, None if copies else tokens
        if copies:
            shape = tokens.shape[0], source.shape[1]
            self.info = TensorInfo.allocated(shape, source.dtype, source.device)
            self._copy = dispatch.prepare(gpu, matrix(source), matrix(self.info), top)

    def __call__(self, source: Any, tokens: Any, rows: Any) -> tuple[Any, Any]:
        if self.index:
            return source, tokens
        self._copy((source, copy := allocate(source, self.info.shape, self.info.dtype)), rows)
        return copy, None


class LayerPlan(FloatPlan):
    """What the plans of the forward and the backward pass share."""

    _checked: Any = staticmethod(arguments.checked)
    _decoded: tuple[str, ...] = ()  # see `Staging`

    def __init__(self, tensors: Any, options: Any, gpu: Gpu | None = None) -> None:
        self._infos = infos = self._checked(tensors, options)
        arguments.check_limits(infos)
        self._place(infos, gpu, self._decoded)
        self.dtype, self.staged = infos["x"].dtype, self._staging.needed_by(infos)
        self._precision = type_rules.check_precision(self.dtype, options.precision)
        self._config, self._experts = getattr(options, "config", None), infos["down"].shape[0]
        self._slots = infos["ids"].shape[0] * infos["ids"].shape[1]
        self._tokens = self._new(self._slots, dtype=torch.int32)
        self.gemms: dict[str, ExpertGemm] = {}
        if not (self.is_meta or self.staged):
            self._prepare(infos, options)

    def _prepare(self, infos: Mapping[str, TensorInfo], options: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def options_key(tensors: Any, options: Any) -> Hashable:
        return options, tensors.x.dtype is torch.float32 and type_rules.torch_precision()

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> TensorInfo:
        return TensorInfo.allocated(shape, dtype or self.dtype, self.device)

    def _gathered(self, source: TensorInfo, columns: int) -> Gathered:
        is_large = columns >= _WIDE and self._slots >= _TALL * max(1, self._experts)
        copies = is_large and self._gpu.wgmma and self.dtype.itemsize == 2
        return Gathered(self._gpu, source, self._tokens, self._infos["ids"].shape[1], copies)

    def _combining(self, weights: TensorInfo | None) -> Launch:
        x, top = self._infos["x"], self._infos["ids"].shape[1]
        rows = Layout.dense(self.dtype, (), *x.shape)
        return combine.prepare(self._gpu, rows, rows, top, weights and matrix(weights))

    def _add_gemm(
        self, name: str, infos: Mapping[str, TensorInfo | None], *, along_k: bool = False,
        beside: Mapping[str, TensorInfo] = {}, dtype: torch.dtype | None = None,
        group_size: int | None = None, **fields: Any,
    ) -> TensorInfo:  # fmt: skip
        """Gives its result. `infos` has the gather-scatter operations' arguments.

        It may also have a "global_scale" `[E, N]`, for weights whose own scales are by group.
        `beside` has other `EpilogueInputs` with a row for each slot, and `fields` are `Problem`'s.
        """
        given = {name: info for name, info in infos.items() if info}
        given["offsets"] = self._new(self._experts, dtype=torch.int32)
        batch, a, b, epilogue, indices, shape = (
            layouts.gather_k(given)
            if along_k
            else layouts.gather_scatter(given, None, fields.get("gated"), group_size)
        )

        def laid_out(info: TensorInfo) -> Layout:
            return shapes.spread(info, (*batch, *info.shape[-2:]))._replace(
                indexed_rows=not along_k
            )

        if global_scale := given.get("global_scale"):
            by_column = shapes.spread(shapes.with_axis(global_scale, 1), (*batch, a.rows, b.rows))
            epilogue = epilogue._replace(b_scale=by_column._replace(indexed_rows=True))
        out = self._new(*shape, dtype=dtype)
        problem = Problem(
            self._gpu, batch, a, b, laid_out(out), self._precision,
            unfused.widened(*(info.dtype for info in (out, *given.values()))),
            epilogue._replace(**{name: laid_out(info) for name, info in beside.items()}),
            indices=indices, max_split_length=max_split_length(a, b, a.columns),
            invariant=is_batch_invariant(), **fields,
        )  # fmt: skip
        self.gemms[name] = ExpertGemm(problem, out, self._config)
        return out


class MoePlan(LayerPlan):
    is_differentiable = True

    def _prepare(self, infos: Mapping[str, TensorInfo], options: Options) -> None:
        x, gate_up, down, ids, weights = (infos[name] for name in Tensors._fields[:5])
        self._kept = self._new(self._slots, gate_up.shape[1]) if options.keeps else None
        self._route = routing.prepare(self._gpu, matrix(ids), self._experts)
        self._x = rows = self._gathered(x, gate_up.shape[1])
        hidden = self._add_gemm(
            "up",
            {
                "a": rows.info,
                "b": gate_up.mT,
                "a_rows": rows.index,
                "bias": infos.get("gate_up_bias"),
            },
            beside={"pre_activation": self._kept} if self._kept else {},
            activation=options.activation,
            gated=options.gated,
        )
        self._add_gemm(
            "down",
            {"a": hidden, "b": down.mT, "bias": infos.get("down_bias")},
            # Every grouped GEMM waits for the routing before it lets the next kernel start.
            offsets_are_ready=self.gemms["up"].tuned.problem is not None,
        )
        self._combine = self._combining(weights)

    def result_dtypes(self, options: Options) -> list[torch.dtype]:
        return [self.dtype] * (1 + options.keeps)

    def launch(self, tensors: Tensors, alpha: Any, beta: Any) -> Any:
        x, gate_up, down, ids, weights, gate_up_bias, down_bias = tensors
        offsets, tokens, rows, _ = self._route(ids, None)
        kept = self._kept and allocate(x, self._kept.shape, self.dtype)
        a, index = self._x(x, tokens, rows)
        hidden = self.gemms["up"](
            a, gate_up, offsets, index, bias=gate_up_bias, pre_activation=kept
        )
        product = self.gemms["down"](hidden, down, offsets, bias=down_bias)
        out = allocate(x, self._infos["x"].shape, self.dtype)
        self._combine((product, out, weights), rows)
        return out if kept is None else (out, kept)
