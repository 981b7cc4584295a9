"""The switch for batch-invariant mode. `kernels/dispatch/invariant.py` chooses its tiles."""

import contextlib
import threading
from collections.abc import Iterator

from tritongemm.core import environment

# One count for the whole process, since autograd runs a backward pass on threads of its own.
_depth = int(environment.is_on("TRITONGEMM_BATCH_INVARIANT", default=False))
_lock = threading.Lock()


def is_batch_invariant() -> bool:
    return _depth > 0


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """Within this block, a result's row has the same bits whatever M, its place and the other rows.

    That holds for dense, weight-only and grouped GEMMs, on one model of GPU and one release of
    Triton. The mode applies to every thread. `TRITONGEMM_BATCH_INVARIANT=1` turns it on for a whole
    program.

    Example:
        >>> x = torch.randn(100, 512, dtype=torch.float16, device="cuda")
        >>> w = torch.randn(512, 64, dtype=torch.float16, device="cuda")
        >>> with tg.batch_invariant():
        ...     torch.equal(tg.matmul(x, w)[:3], tg.matmul(x[:3], w))
        True
    """
    global _depth
    with _lock:
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
