"""Copies into shared memory, as inline asm on raw addresses: TMA, `cp.async` and `st.async`."""

import triton
import triton.language as tl

from tritongemm.device.ptx.barriers import ONE_LANE, run_asm

# The high words of the two L2 cache policies, as `createpolicy` encodes them.
EVICT_NORMAL, EVICT_FIRST = tl.constexpr(0x10000000), tl.constexpr(0x12F00000)


@triton.constexpr_function
def _load_text(descriptors: tuple[str, ...], multicast: bool) -> str:
    """The descriptors are names of kernel parameters, since Triton does not give their address."""
    qualifier, mask = (".multicast::cluster", "mask, ") if multicast else ("", "")
    return (
        f".reg .b64 map, other, policy; mov.b64 map, {descriptors[0]}; "
        f"mov.b64 other, {descriptors[-1]}; setp.ne.u32 p, $8, 0; selp.b64 map, other, map, p; "
        "cvta.param.u64 map, map; mov.b64 policy, {0, $6}; .reg .b16 mask; cvt.u16.u32 mask, $7; "
        f"{ONE_LANE.value}cp.async.bulk.tensor.3d.shared::cluster.global"
        f".mbarrier::complete_tx::bytes{qualifier}.L2::cache_hint "
        f"[$4], [map, {{$3, $2, $1}}], [$5], {mask}policy;"
    )


@triton.jit
def tma_load(
    DESCRIPTORS: tl.constexpr, is_last: tl.tensor, corner: tl.tuple, target: tl.tensor,
    barrier: tl.tensor, policy: tl.tensor, programs: tl.tensor, MULTICAST: tl.constexpr,
) -> None:  # fmt: skip
    """The warp issues one TMA load, through the first of the descriptors or the last.

    With multicast, `programs` is a mask of those that get the box.
    """
    operands = corner + (target, barrier, policy, programs, is_last)
    run_asm(_load_text(DESCRIPTORS, MULTICAST), operands)


@triton.jit
def commit_no_store() -> None:
    """Commits an empty group of TMA stores."""
    run_asm("cp.async.bulk.commit_group;", ())


@triton.constexpr_function
def _prefetches(descriptors: tuple[str, ...]) -> str:
    return ".reg .b64 map; " + " ".join(
        f"mov.b64 map, {each}; cvta.param.u64 map, map; {ONE_LANE.value}prefetch.tensormap [map];"
        for each in descriptors
    )


@triton.jit
def prefetch_descriptors(DESCRIPTORS: tl.constexpr) -> None:
    run_asm(_prefetches(DESCRIPTORS), ())


@triton.constexpr_function
def _constraints(run: int, *kinds: str) -> str:
    """For asm that takes a vector of `run` elements of each input, and uses only the first."""
    return ",".join(kind for kind in ("=r", *kinds) for _ in range(run))


@triton.constexpr_function
def _copy_text(run: int, cache: str, by_line: bool) -> str:
    target, present, source, line, pitch = (f"${i * run}" for i in range(1, 6))
    address = f"mad.wide.u32 source, {line}, {pitch}," if by_line else "mov.b64 source,"
    return (
        f"{{ .reg .b64 source; .reg .pred absent; {address} {source}; "
        f"setp.eq.u32 absent, {present}, 0; "
        f"cp.async.{cache}.shared.global [{target}], [source], 16, absent; }}"
    )


@triton.jit
def copy_vectors(targets: tl.tensor, sources: tl.tensor, mask: tl.tensor) -> None:
    """Starts 16-byte copies, and fills masked vectors with zeros."""
    RUN: tl.constexpr = 128 // sources.dtype.element_ty.primitive_bitwidth
    tl.inline_asm_elementwise(
        _copy_text(RUN, "cg", False), _constraints(RUN, "r", "r", "l"),
        [targets, mask.to(tl.int32), sources], tl.int32, False, RUN,
    )  # fmt: skip


@triton.jit
def copy_pixel_vectors(
    targets: tl.tensor, firsts: tl.tensor, lines: tl.tensor, pitch: tl.tensor, mask: tl.tensor
) -> None:
    """`copy_vectors` from `firsts + lines * pitch`, which takes one instruction for each address.

    The copies pass through L1, since a convolution reads each pixel many times.
    """
    RUN: tl.constexpr = 128 // firsts.dtype.element_ty.primitive_bitwidth
    tl.inline_asm_elementwise(
        _copy_text(RUN, "ca", True), _constraints(RUN, "r", "r", "l", "r", "r"),
        [targets, mask.to(tl.int32), firsts, lines, tl.cast(pitch, tl.uint32)],
        tl.int32, False, RUN,
    )  # fmt: skip


@triton.jit
def copy_words(
    targets: tl.tensor, first: tl.tensor, lines: tl.tensor, pitch: tl.tensor, mask: tl.tensor,
    is_wanted: tl.tensor,
) -> None:  # fmt: skip
    """Starts 4-byte copies from `first + lines * pitch`, where wanted. Masked words get zeros."""
    flags = mask.to(tl.int32), is_wanted.to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .b64 source; .reg .pred absent, wanted; mad.wide.u32 source, $3, $4, $2; "
        "setp.eq.u32 absent, $5, 0; setp.ne.u32 wanted, $6, 0; "
        "@wanted cp.async.ca.shared.global [$1], [source], 4, absent; } // $0",
        "=r,r,l,r,r,r,r", (targets, first, lines, tl.cast(pitch, tl.uint32)) + flags,
        tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def round_vectors_to_tf32(targets: tl.tensor) -> None:
    """Rounds float32 vectors in shared memory in place."""
    tl.inline_asm_elementwise(
        "{ ld.shared.v4.b32 {$0, $1, $2, $3}, [$4]; "
        "cvt.rn.tf32.f32 $0, $0; cvt.rn.tf32.f32 $1, $1; "
        "cvt.rn.tf32.f32 $2, $2; cvt.rn.tf32.f32 $3, $3; "
        "st.shared.v4.b32 [$4], {$0, $1, $2, $3}; }",
        _constraints(4, "r"), [targets], tl.int32, False, 4,
    )  # fmt: skip


@triton.jit
def send_vectors(values: tl.tensor, targets: tl.tensor, barrier: tl.tensor) -> None:
    """Writes 32-bit values, four at a time, into the shared memory of a program of the cluster.

    Their bytes count towards `barrier`, which lies in that program too.
    """
    tl.inline_asm_elementwise(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[$8], {$4, $5, $6, $7}, [$12];",
        _constraints(4, "r", "r", "r"), [values.to(tl.int32, bitcast=True), targets, barrier],
        tl.int32, False, 4,
    )  # fmt: skip


@triton.jit
def load_vectors(addresses: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Reads 32-bit values from shared memory, four at a time."""
    return tl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
        _constraints(4, "r"),
        [addresses],
        tl.int32,
        False,
        4,
    ).to(DTYPE, bitcast=True)
