"""Split-K within a cluster, for the weight-only kernels on Hopper. It saves a second launch.

The tiles are a few rows high, so one program can sum them all. The others send their parts into
its shared memory, past Triton's own, and end. It adds the splits in their order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.epilogue.apply import Output
from tritongemm.device.ptx.async_copies import load_vectors, send_vectors
from tritongemm.device.ptx.barriers import (
    address_in,
    cluster_size,
    cluster_sync,
    expect_bytes,
    init_barrier,
    is_first_warp,
    shared_memory_end,
    wait_barrier,
)
from tritongemm.device.scheduler import Cluster, Tile
from tritongemm.kernels.gemm.sm90_wgmma.cluster_split_k import fragment_offsets
from tritongemm.kernels.gemm.weight_only.mainloop import store_tile

BARRIER_BYTES = gl.constexpr(16)  # which keeps the parts before it aligned


@gluon.jit
def splits_as_cluster(m: gl.tensor, n: gl.tensor, TRAITS: gl.constexpr) -> Cluster:
    down, across = gl.cdiv(m, TRAITS.block_m), gl.cdiv(n, TRAITS.block_n)
    return Cluster(0, 0, cluster_size(), (down, across, down))


@gluon.jit
def prepare_to_receive() -> None:
    """Every warp of the program must call this, ahead of the main loop."""
    if is_first_warp():
        init_barrier(shared_memory_end() - BARRIER_BYTES, 1)
    cluster_sync()


@gluon.jit
def sum_and_store(
    acc: gl.tensor, out: Output, tile: Tile, CONSUMER: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    TILE_BYTES: gl.constexpr = 4 * TRAITS.block_m * TRAITS.block_n
    received, split = shared_memory_end() - BARRIER_BYTES, gl.program_id(0) % cluster_size()
    offsets = CONSUMER * 4 * acc.numel + fragment_offsets(acc)
    if split > 0:
        first = gl.to_tensor(0)
        target = address_in(first, received - split * TILE_BYTES)
        send_vectors(acc, target + offsets, address_in(first, received))
    else:
        if is_first_warp():
            expect_bytes(received, (cluster_size() - 1) * TILE_BYTES)
        wait_barrier(received, 0)
        for other in range(1, cluster_size()):
            acc += load_vectors(received - other * TILE_BYTES + offsets, gl.float32)
        store_tile(acc, out, tile, CONSUMER, TRAITS)
