"""The form in which a kernel reads each operand, and the copies that give it that form."""

import math
from collections.abc import Callable

import torch

from tritongemm.core.layout import Layout
from tritongemm.core.packing import PackedDtype, Packing
from tritongemm.core.problem import OperandTensors, Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.convert import dequantize, recode, repack, row_sums
from tritongemm.kernels.gemm.spec import KernelSpec
from tritongemm.runtime.recording import allocate

# It also takes `Arguments.limit`. Only plain operands have one.
Copy = Callable[[OperandTensors, torch.Tensor | None], OperandTensors]


def _packing(operand: Layout, path: str | None, spec: KernelSpec) -> Packing | None:
    if path == "planes":
        return Packing(operand.integer_type, "planes")
    if path == "int4":
        return Packing(PackedDtype(4, operand.integer_type.signed), "nibbles")
    in_registers = path == "widen" and operand.packing and operand.packing.order in spec.widens
    return operand.packing if in_registers else None


def _dequantized(problem: Problem) -> Layout:
    """The layout of b as floats. A zero point may vary along a batch axis that b does not."""
    strides, quantization = problem.b.batch_strides, problem.b.quantization
    if quantization and quantization.zero:
        strides = tuple(map(max, strides, quantization.zero.batch_strides))
    varying = problem.b._replace(dtype=problem.a.dtype, batch_strides=strides)
    return repack.aligned_layout(varying, problem.batch)


def on_path(problem: Problem, spec: KernelSpec, path: str | None) -> Problem:
    """The problem with each operand packed as the path needs, and its scales as they are read."""

    def recoded(operand: Layout) -> Layout:
        quantization, batch = operand.quantization, problem.batch
        if path is None or (packing := _packing(operand, path, spec)) == operand.packing:
            values = operand
        elif packing:
            values = Layout.packed(packing, operand.own_batch(batch), operand.rows, operand.columns)
        else:
            values = repack.aligned_layout(operand._replace(dtype=torch.int8), batch)
        if not quantization:
            return values
        return values._replace(quantization=spec.scales_as_read(problem, operand, quantization))

    if path is None and not problem.group_size:
        return problem
    if path == "float":
        return problem._replace(b=_dequantized(problem))
    return problem._replace(a=recoded(problem.a), b=recoded(problem.b), path=path)


def as_read(problem: Problem, spec: KernelSpec, tile: TileConfig) -> Problem:
    """The problem with its operands as the kernel reads them."""
    problem = on_path(problem, spec, tile.path)

    def readable(operand: Layout, is_mma_a: bool) -> Layout:
        """The operand itself, else a copy: if possible one that is not transposed."""
        transposes = is_mma_a and spec.can_transpose(problem, operand, tile)
        if operand.packing or transposes or spec.can_read(problem, operand):
            return operand
        along_k = repack.aligned_layout(operand, problem.batch)
        along_outer = repack.aligned_layout(operand.transposed, problem.batch).transposed
        copies = (along_outer, along_k) if operand.row_stride == 1 else (along_k, along_outer)
        if problem.has_short_taps:
            copies = (along_k._replace(row_stride=problem.tap_length), along_k)
        copy = next(layout for layout in copies if spec.can_read(problem, layout))
        return copy._replace(quantization=operand.quantization)

    return problem._replace(a=readable(problem.a, not tile.swap), b=readable(problem.b, tile.swap))


def _recoding(problem: Problem, source: Layout, target: Layout, needs_sums: bool) -> Copy:
    batch = source.own_batch(problem.batch)
    rows = math.prod(batch) * target.rows
    convert = recode.prepare(problem.gpu, batch, source, target)
    add_up = needs_sums and not source.packing and row_sums.prepare(problem.gpu, batch, target)

    def run(tensors: OperandTensors, _: torch.Tensor | None) -> OperandTensors:
        copy = allocate(tensors.data, (rows * target.row_stride,), target.dtype)
        convert((tensors.data, copy), None)
        if not add_up:
            return tensors._replace(data=copy)
        add_up((copy, sums := allocate(copy, (rows,), target.dtype)))
        return tensors._replace(data=copy, sums=sums)

    return run


def _repacking(
    problem: Problem, name: str, source: Layout, target: Layout, repeat: int = 1
) -> Copy:
    """Copies the field `name` of an operand's tensors."""
    copy = repack.prepare(problem, source, target, repeat)
    return lambda tensors, limit: tensors._replace(**{name: copy(getattr(tensors, name), limit)})


def prepare(problem: Problem, source: Layout, target: Layout, needs_sums: bool) -> Copy:
    """Gives a function that turns the tensors of `source` into those of `target`."""
    if source.quantization and not target.quantization:
        to_floats = dequantize.prepare(problem.gpu, problem.batch, source, target)
        return lambda tensors, _: to_floats(tensors)
    copies = []
    if source.packing != target.packing:
        copies.append(_recoding(problem, source, target, needs_sums))
    elif source.values != target.values:
        copies.append(_repacking(problem, "data", source, target))
    if source.quantization and target.quantization:
        targets = target.quantization.tensors
        repeat = source.quantization.block_rows // target.quantization.block_rows
        for name, layout in source.quantization.tensors.items():
            if layout != targets[name]:
                copies.append(_repacking(problem, name, layout, targets[name], repeat))

    def run(tensors: OperandTensors, limit: torch.Tensor | None) -> OperandTensors:
        for copy in copies:
            tensors = copy(tensors, limit)
        return tensors

    return run
