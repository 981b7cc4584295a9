"""Split-K within a cluster: its programs sum their parts through each other's shared memory.

That takes no workspace and no second kernel. Each program has one tile, so its stages are free
after the main loop, and receive the partial sums. The programs own a tile's subtiles in turn. An
owner adds the splits in their order, so results are repeatable, and then runs the epilogue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.ptx.async_copies import load_vectors, send_vectors
from tritongemm.device.ptx.barriers import (
    address_in,
    arrive_in_cluster,
    expect_bytes,
    wait_barrier,
)
from tritongemm.device.scheduler import Cluster, Tile, place_in_cluster
from tritongemm.device.views import positions
from tritongemm.kernels.gemm.sm90_wgmma.epilogue_store import Destination, write_subtile
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import Pipeline, partials_barriers


@gluon.jit
def fragment_offsets(subtile: gl.tensor) -> gl.tensor:
    """Where each 16 bytes of a subtile go. A thread holds that much of every 16x8 block."""
    rows, columns = positions(0, 0, subtile)
    block = columns // 8 * (subtile.shape[0] // 16) + rows // 16
    return (block * 32 + rows % 8 * 4 + columns % 8 // 2) * 16


@gluon.jit
def sum_and_write(
    acc: gl.tuple, pipeline: Pipeline, cluster: Cluster, to: Destination, part: Tile,
    width: gl.tensor, CONSUMER: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    SUBTILE: gl.constexpr = TRAITS.store.subtile
    BYTES: gl.constexpr = 4 * acc[0].numel
    PITCH: gl.constexpr = BYTES * TRAITS.warpgroups  # from one split's subtile to the next
    down, across, split = place_in_cluster(cluster)
    splits, offsets = cluster[2], fragment_offsets(acc[0])
    count = (gl.maximum(width, 0) + (SUBTILE - 1)) // SUBTILE
    start = (pipeline.b.start if TRAITS.swap else pipeline.a.start) + CONSUMER * BYTES
    received, drained = partials_barriers(pipeline, CONSUMER)

    owned = (count - split + splits - 1) // splits
    expect_bytes(received, owned * splits * (BYTES // 4))  # each of four warps expects a share
    arrive_in_cluster(drained, 0, pipeline.programs * splits)
    wait_barrier(drained, 0)
    owner = 0
    target = start + split * PITCH
    for i in gl.static_range(len(acc)):
        if i < count:
            rank = down + (across << cluster[0]) + owner * pipeline.programs
            send_vectors(acc[i], address_in(rank, target) + offsets, address_in(rank, received))
            target += gl.where(owner == splits - 1, splits * PITCH, 0)
            owner = gl.where(owner == splits - 1, 0, owner + 1)

    wait_barrier(received, 0)
    for number in range(owned):
        first = start + number * splits * PITCH
        total = load_vectors(first + offsets, TRAITS.accumulator)
        for other in range(1, splits):
            total += load_vectors(first + other * PITCH + offsets, TRAITS.accumulator)
        index = split + number * splits
        write_subtile(total, pipeline, to, part, width, number, index, CONSUMER, TRAITS)
