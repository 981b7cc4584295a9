"""A persistent GEMM in plain Triton, fed by TMA: fp16, bf16, TF32 and TF32x3 from sm_90 on."""

import triton
import triton.language as tl

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import (
    Epilogue,
    Output,
    apply_epilogue,
    make_scalars,
    split_subtiles,
)
from tritongemm.device.epilogue.gating import result_tile
from tritongemm.device.epilogue.store import apply_epilogue_and_store
from tritongemm.device.loaders import load_tma
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, Tile, count_k_tiles, count_work, locate, part_at
from tritongemm.device.views import DescriptorOrView, MatrixStrides, TmaView, coordinates
from tritongemm.kernels.gemm.sm90_tma import configs, host
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel


@triton.jit
def _store_tile(acc: tl.tensor, out: Output, tile: Tile, SUBTILE_N: tl.constexpr) -> None:
    if out.matrix_strides is None:
        apply_epilogue_and_store(acc, out.target, out.epilogue, out.scalars, tile, SUBTILE_N)
    else:
        subtiles = split_subtiles(acc, SUBTILE_N)
        for i in tl.static_range(len(subtiles)):
            part = part_at(tile, 0, i * SUBTILE_N)
            values = apply_epilogue(subtiles[i], out.epilogue, out.scalars, part)
            part = result_tile(part, out.epilogue.traits.gated)
            corner = coordinates(
                TmaView(out.target, out.matrix_strides, False), tile.batch, part.row, part.column
            )
            block = values.reshape(1, values.shape[0], values.shape[1])
            tl.store_tensor_descriptor(out.target, corner, block)


@triton.jit
def _compute_tiles(
    a: TmaView, b: TmaView, out: Output, schedule: Schedule, TRAITS: tl.constexpr
) -> None:
    k_tiles = count_k_tiles(schedule)
    programs = tl.num_programs(0)
    # The stores have their own counter. Sharing `work` would tie them to the next tile's loads.
    finished = tl.program_id(0) - programs
    FLATTEN: tl.constexpr = schedule.triangle is None  # Triton fails on a triangle's inner loops
    for work in tl.range(tl.program_id(0), count_work(schedule), programs, flatten=FLATTEN):
        tile = locate(schedule, work)
        acc = tl.zeros((TRAITS.block_m, TRAITS.block_n), tl.float32)
        for k_tile in range(k_tiles):
            k = tile.k + k_tile * TRAITS.block_k
            a_block = load_tma(a, tile.batch, tile.row, k)
            b_block = load_tma(b, tile.batch, tile.column, k)
            acc = tl.dot(
                a_block, b_block.T, acc, input_precision=TRAITS.precision, out_dtype=tl.float32
            )
        finished += programs
        _store_tile(acc, out, locate(schedule, finished), TRAITS.subtile_n)


@triton.autotune(configs.CONFIGS, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(host.SPEC)
@triton.jit(do_not_specialize=SIZES)
def tma_gemm(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, out: DescriptorOrView,
    inputs: MainloopInputs, epilogue: Epilogue, alpha: tl.float64, beta: tl.float64,
    batch: tl.tuple, split_k_tiles: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    planes: tl.tuple, strides: MatrixStrides, TRAITS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes `out = epilogue(a @ b.T)` with TMA loads and `tl.dot`, one program on each SM.

    `a` is `[M, K]` and `b` is `[N, K]`, aligned to 16 bytes. Both are K-major, but 16-bit types may
    also be MN-major. The warps are not specialised: Triton pipelines the loop over tiles and the
    one over K as a whole, and picks the MMA instruction, which on sm_100 is `tcgen05.mma`.
    """
    pdl_wait(TRAITS.pdl)
    _compute_tiles(
        TmaView(descriptor=a, matrix_strides=strides.a, transposed=TRAITS.a_transposed),
        TmaView(descriptor=b, matrix_strides=strides.b, transposed=TRAITS.b_transposed),
        Output(
            target=out, matrix_strides=strides.out, epilogue=epilogue,
            scalars=make_scalars(alpha, beta),
        ),
        Schedule(
            batch=batch, m=m, n=n, k=k, split_k_tiles=split_k_tiles,
            block_m=TRAITS.block_m, block_n=TRAITS.block_n, block_k=TRAITS.block_k,
            triangle=inputs.triangle,
        ),
        TRAITS,
    )  # fmt: skip
    pdl_launch_dependents(TRAITS.pdl)
