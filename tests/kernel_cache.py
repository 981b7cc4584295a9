"""For tests that watch compiles: Triton reports none for a kernel that it has in memory."""

import inspect
from collections import defaultdict

import triton

from tritongemm import kernels


def forget_kernels(patch):
    """As in a new process, until `patch` is undone."""
    for _, module in inspect.getmembers(kernels, inspect.ismodule):
        for kernel in vars(module).values():
            if isinstance(kernel, triton.JITFunction):
                patch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
