"""All inline assembly: one small wrapper per instruction."""

import triton
import triton.language as tl


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """A kernel that may start early must call this before it touches global memory."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next_kernel(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel set itself up. Its own wait still covers all of this one's writes."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def here(value: tl.tensor) -> tl.tensor:
    """The same int32. Nothing that is computed from it can be hoisted above this point."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, False, 1)


@triton.jit
def mma_m16n8k8_f64(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """One MMA for every four elements of a lane, in the layouts of `device.fragments`."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
        "{$0,$1,$2,$3}, {$4,$6,$5,$7}, {$8,$9}, {$12,$13,$14,$15};",
        "=d,=d,=d,=d,d,d,d,d,d,d,d,d,d,d,d,d",
        [a, b, acc],
        tl.float64,
        False,
        4,
    )
