"""For tests that watch compiles: Triton reports none for a kernel that it has in memory."""

from collections import defaultdict

from tritongemm.runtime.triton_internals import jit_functions


def forget_kernels(patch):
    """As in a new process, until `patch` is undone."""
    for kernel in jit_functions():
        patch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
