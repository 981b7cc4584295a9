"""Copies from global to shared memory that Gluon lacks: TMA multicast, and a leaner `cp.async`."""

import triton
import triton.language as tl

from tritongemm.device.ptx.barriers import ONE_LANE, run_asm


@triton.constexpr_function
def _tma_text(descriptor: str, programs: int) -> str:
    multicast, mask = (".multicast::cluster", f", {2**programs - 1}") if programs > 1 else ("", "")
    return (
        f".reg .b64 map; mov.b64 map, {descriptor}; cvta.param.u64 map, map; {ONE_LANE.value}"
        f"cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} "
        f"[$4], [map, {{$3, $2, $1}}], [$5]{mask};"
    )


@triton.jit
def tma_load_multicast(
    DESCRIPTOR: tl.constexpr, corner: tl.tuple, target: tl.tensor, barrier: tl.tensor,
    PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """The warp issues one TMA load. Each of PROGRAMS gets the box, and the barrier's signal."""
    run_asm(_tma_text(DESCRIPTOR, PROGRAMS), corner + (target, barrier))


@triton.constexpr_function
def _copy_text(run: int) -> str:
    target, first, line, pitch, present = (f"${i * run}" for i in range(1, 6))
    return f"""{{
    .reg .b64 source;
    .reg .pred absent;
    mad.wide.u32 source, {line}, {pitch}, {first};
    setp.eq.u32 absent, {present}, 0;
    cp.async.ca.shared.global [{target}], [source], 16, absent;
    }}"""


@triton.jit
def copy_vectors(
    targets: tl.tensor, firsts: tl.tensor, lines: tl.tensor, pitch: tl.tensor, mask: tl.tensor
) -> None:
    """Starts 16-byte copies from `firsts + lines * pitch`, and fills masked vectors with zeros.

    They pass through L1, since a convolution reads each pixel many times.
    """
    RUN: tl.constexpr = 128 // firsts.dtype.element_ty.primitive_bitwidth
    tl.inline_asm_elementwise(
        _copy_text(RUN),
        "=r," * RUN + "r," * RUN + "l," * RUN + "r," * (3 * RUN - 1) + "r",
        [targets, firsts, lines, tl.cast(pitch, tl.uint32), mask.to(tl.int32)],
        tl.int32,
        False,
        RUN,
    )
