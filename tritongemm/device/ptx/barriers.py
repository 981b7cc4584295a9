"""mbarrier and cluster instructions on raw shared-memory addresses.

Gluon's own barriers take one thread's arrival, within one program, and their count is fixed at
compile time. These do the rest.
"""

import triton
import triton.language as tl


@triton.jit
def shared_memory_end() -> tl.tensor:
    """The address past the launch's dynamic shared memory. Triton allocates from its start."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 start; mov.u32 start, global_smem; mov.u32 $0, %dynamic_smem_size; "
        "add.u32 $0, $0, start; }",
        "=r", [], tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def warp_in_warpgroup() -> tl.tensor:
    """The shuffle tells ptxas that it is uniform. A loop that branches on it then stays so too."""
    return tl.inline_asm_elementwise(
        "mov.u32 $0, %tid.x; bfe.u32 $0, $0, 5, 2; shfl.sync.idx.b32 $0, $0, 0, 31, 0xffffffff;",
        "=r", [], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def run_asm(TEXT: tl.constexpr, operands: tl.tuple) -> None:
    """Runs PTX statements on int32 scalars, which are $1 and up. They may use a predicate `p`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; " + TEXT + " }",
        "=r" + ",r" * len(operands) + ",~{memory}",
        [tl.cast(operand, tl.int32) for operand in operands],
        tl.int32,
        False,
        1,
    )


ONE_LANE = tl.constexpr("elect.sync _|p, 0xffffffff; @p ")


@triton.jit
def init_barrier(barrier: tl.tensor, arrivals: tl.tensor) -> None:
    run_asm(ONE_LANE + "mbarrier.init.shared::cta.b64 [$1], $2;", (barrier, arrivals))


@triton.jit
def cluster_sync() -> None:
    """Makes newly initialised barriers visible across the cluster. Every warp must call it."""
    run_asm(
        "fence.mbarrier_init.release.cluster; "
        "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;",
        (),
    )


@triton.jit
def wait_barrier(barrier: tl.tensor, phase: tl.tensor) -> None:
    run_asm(
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again;",
        (barrier, phase),
    )


@triton.jit
def arrive(barrier: tl.tensor) -> None:
    """Each thread arrives once, after its earlier reads and writes."""
    run_asm("mbarrier.arrive.shared::cta.b64 _, [$1];", (barrier,))


@triton.jit
def arrive_as_warp(barrier: tl.tensor, pred: tl.tensor) -> None:
    """The warp arrives once, if `pred` holds."""
    run_asm(
        "elect.sync _|p, 0xffffffff; setp.ne.and.u32 p, $2, 0, p; "
        "@p mbarrier.arrive.shared::cta.b64 _, [$1];",
        (barrier, pred),
    )


@triton.jit
def arrive_after_copies(barrier: tl.tensor) -> None:
    """Each thread arrives once, when its earlier `cp.async` copies have landed."""
    run_asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", (barrier,))


@triton.jit
def arrive_in_cluster(barrier: tl.tensor, first: tl.tensor, programs: tl.tensor) -> None:
    """The warp arrives once at this barrier in each of `programs` programs, from rank `first`."""
    run_asm(
        ".reg .b32 rank, remote; mov.u32 rank, %laneid; setp.lt.u32 p, rank, $3; "
        "add.u32 rank, rank, $2; @p mapa.shared::cluster.u32 remote, $1, rank; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote];",
        (barrier, first, programs),
    )


@triton.jit
def address_in(rank: tl.tensor, address: tl.tensor) -> tl.tensor:
    """The same place in the shared memory of another program of the cluster."""
    return tl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, rank], tl.int32, True, 1
    )


@triton.jit
def expect_bytes(barrier: tl.tensor, count: tl.tensor) -> None:
    """The warp arrives once, and tells the barrier how many bytes TMA will deliver."""
    run_asm(ONE_LANE + "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", (barrier, count))


@triton.jit
def cluster_size() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %cluster_nctarank;", "=r", [], tl.int32, True, 1)


@triton.jit
def is_first_warp() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1) < 32
