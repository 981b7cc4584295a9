"""cuBLAS's int8 product, as a peer. `torch._int_mm` runs an sm_80 kernel even on Hopper."""

import ctypes
import functools

import torch

_PLAIN, _TRANSPOSED = 0, 1
_INT8, _INT32, _COMPUTE_INT32, _DEFAULT_ALGORITHM = 3, 10, 72, -1


@functools.cache
def _library() -> ctypes.CDLL:
    major = str(torch.version.cuda).partition(".")[0]
    return ctypes.CDLL(f"libcublas.so.{major}")  # torch has loaded it


def int8_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for operands that are both contiguous along K."""
    (m, k), n = a.shape, b.shape[1]
    out = torch.empty(m, n, dtype=torch.int32, device=a.device)
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
    a_at, b_at, out_at = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, out))
    one, zero = (ctypes.byref(ctypes.c_int(value)) for value in (1, 0))
    # cuBLAS is column-major, so it computes out.T = b.T @ a.T.
    status = _library().cublasGemmEx(
        *(handle, _TRANSPOSED, _PLAIN, n, m, k),
        *(one, b_at, _INT8, k, a_at, _INT8, k),
        *(zero, out_at, _INT32, n, _COMPUTE_INT32, _DEFAULT_ALGORITHM),
    )
    if status:
        raise RuntimeError(f"cublasGemmEx failed with status {status}")
    return out
