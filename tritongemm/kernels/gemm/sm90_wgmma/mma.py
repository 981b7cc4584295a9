"""A consumer's MMAs on one stage, through Gluon or, for 1-bit and uint8, through inline asm."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from tritongemm.device.gluon_compat import barrier
from tritongemm.device.ptx.wgmma_int1_uint8 import (
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_result,
    wgmma_wait,
)
from tritongemm.device.views import as_matrix, positions
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import Pipeline, first_panel, row_address


@gluon.constexpr_function
def _accumulator_layout(block_n: int, operand_bits: int, widest: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, min(block_n, widest), 256 // operand_bits]
    )


@gluon.jit
def zero_accumulators(
    pipeline: Pipeline, ROWS: gl.constexpr, COLUMNS: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tuple:
    """One for each panel."""
    WIDTH: gl.constexpr = first_panel(COLUMNS)
    BITS: gl.constexpr = pipeline.a.dtype.primitive_bitwidth if TRAITS.asm_types is None else 8
    LAYOUT: gl.constexpr = _accumulator_layout(WIDTH, BITS, TRAITS.max_mma_n)
    acc = (gl.zeros([ROWS, WIDTH], TRAITS.accumulator, LAYOUT),)
    if WIDTH == COLUMNS:
        return acc
    else:
        return acc + zero_accumulators(pipeline, ROWS, COLUMNS - WIDTH, TRAITS)


@gluon.jit
def begin_mmas(acc: gl.tuple, TRAITS: gl.constexpr) -> gl.tuple:
    """The accumulators in the form that `multiply_stage` takes and gives."""
    if TRAITS.asm_types is None:
        return [hopper.warpgroup_mma_init(panel) for panel in acc]
    else:
        return acc


@gluon.jit
def _wait(pending: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    acc = hopper.warpgroup_mma_wait(IN_FLIGHT * len(pending), deps=pending)
    return (acc,) if len(pending) == 1 else acc


@gluon.jit
def _issue_asm(
    acc: gl.tuple, pipeline: Pipeline, stage: gl.tensor, GROUP: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tuple:
    ROW_BYTES: gl.constexpr = pipeline.a.shape[3] * pipeline.a.dtype.primitive_bitwidth // 8
    MMA_N: gl.constexpr = TRAITS.max_mma_n
    b_start = row_address(pipeline, stage, 0, TRAITS)
    a_start = b_start + (TRAITS.block_n + GROUP * acc[0].shape[0]) * ROW_BYTES
    issued: gl.tuple = ()
    wgmma_fence()
    for i in gl.static_range(len(acc)):
        rows, columns = positions(0, 0, acc[i])
        a = a_start + rows // 64 * 64 * ROW_BYTES
        b = b_start + (i * acc[0].shape[1] + columns // MMA_N * MMA_N) * ROW_BYTES
        issued += (wgmma(a, b, acc[i], TRAITS.asm_types, MMA_N, ROW_BYTES),)
    wgmma_commit()
    return issued


@gluon.jit
def multiply_stage(
    pending: gl.tuple, pipeline: Pipeline, stage: gl.tensor, GROUP: gl.constexpr,
    TRAITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Issues one k-tile's MMAs. On return, all but the last `mmas_in_flight` stages are read."""
    GATHERS: gl.constexpr = TRAITS.a.copy_layout is not None or TRAITS.b.copy_layout is not None
    if GATHERS and pipeline.a.dtype == gl.float32:
        # This orders the producer's stores of rounded values before the MMA. In the producer,
        # the fence would also wait for the next stage's copies.
        hopper.fence_async_shared()
    if TRAITS.asm_types is None:
        a = as_matrix(pipeline.a.index(stage * TRAITS.warpgroups + GROUP), TRAITS.a.transposed)
        issued: gl.tuple = ()
        for i in gl.static_range(len(pipeline.b)):
            b = as_matrix(pipeline.b[i].index(stage), not TRAITS.b.transposed)
            issued += (hopper.warpgroup_mma(a, b, pending[i], is_async=True),)
        return begin_mmas(_wait(issued, TRAITS.mmas_in_flight), TRAITS)
    else:
        issued = _issue_asm(pending, pipeline, stage, GROUP, TRAITS)
        wgmma_wait(TRAITS.mmas_in_flight)
        if TRAITS.multicast is None:
            barrier()  # one thread releases the stage for all four warps
        return issued


@gluon.jit
def complete_mmas(pending: gl.tuple, TRAITS: gl.constexpr) -> gl.tuple:
    """Waits for every MMA, and gives the accumulators."""
    if TRAITS.asm_types is None:
        return _wait(pending, 0)
    else:
        acc = [wgmma_result(panel) for panel in pending]
        if TRAITS.mmas_in_flight and TRAITS.multicast is None:
            barrier()
        return acc
