"""mbarrier and cluster instructions on raw shared-memory addresses.

Gluon's own barriers take one thread's arrival, within one program. These do the rest.
"""

import triton
import triton.language as tl


@triton.jit
def shared_memory_base() -> tl.tensor:
    """The address of the dynamic shared memory that Triton allocates from."""
    return tl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], tl.int32, True, 1)


@triton.jit
def static_shared_memory(BYTES: tl.constexpr) -> tl.tensor:
    """Declares shared memory that lies ahead of Triton's own, and gives its address."""
    return tl.inline_asm_elementwise(
        "{" + f" .shared .align {BYTES} .b8 reserved[{BYTES}]; mov.u32 $0, reserved; " + "}",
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
def init_barrier(barrier: tl.tensor, count: tl.tensor) -> None:
    run_asm(
        ".reg .b32 thread; mov.u32 thread, %tid.x; setp.eq.u32 p, thread, 0; "
        "@p mbarrier.init.shared::cta.b64 [$1], $2;",
        (barrier, count),
    )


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
def arrive_in_cluster(barrier: tl.tensor, programs: tl.tensor) -> None:
    """The warp arrives once at this barrier in each of the cluster's first `programs` programs."""
    run_asm(
        ".reg .b32 rank, remote; mov.u32 rank, %laneid; setp.lt.u32 p, rank, $2; "
        "@p mapa.shared::cluster.u32 remote, $1, rank; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote];",
        (barrier, programs),
    )


@triton.jit
def expect_bytes(barrier: tl.tensor, count: tl.tensor) -> None:
    """The warp arrives once, and tells the barrier how many bytes TMA will deliver."""
    run_asm(ONE_LANE + "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", (barrier, count))
