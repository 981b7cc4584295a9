"""Programmatic dependent launch (PDL): from sm_90 on, a kernel starts while the last one ends."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Waits for the previous kernel. A kernel must call this before it touches global memory."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Lets the next kernel start its set-up. Its `pdl_wait` still covers all our writes."""
    if PDL:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )
