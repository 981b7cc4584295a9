"""For tests that watch compiles: Triton hears nothing of a kernel that is in memory."""

from tritongemm.kernels.dispatch import precompile, stand_in
from tritongemm.runtime import binaries


def forget_kernels(patch):
    """As in a new process, until `patch` is undone."""
    patch.setattr(binaries, "compiled", {})
    patch.setattr(precompile, "_requested", {})
    patch.setattr(stand_in, "_have_run", {})
