"""The public function `syrk`."""

from typing import Any

import torch

from tritongemm.core.tile_config import TileConfig
from tritongemm.core.triangle import FILLS
from tritongemm.ops.common import checks
from tritongemm.ops.common.autocast import cast
from tritongemm.ops.common.tensor_info import Dtype, Operand
from tritongemm.ops.dense.plan import Options, Tensors
from tritongemm.ops.syrk.operation import SYRK


def syrk(
    a: Operand,
    c: torch.Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    fill: str = "both",
    out: torch.Tensor | None = None,
    out_dtype: Dtype | None = None,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> Any:
    """`alpha * a @ a.mH + beta * c`, in half of `gemm`'s arithmetic.

    The product is exactly symmetric, or Hermitian. `c` need not be. The arguments that `gemm` has
    mean the same here.

    Args:
        a: `[..., N, K]`, of any type that `matmul` can multiply by itself. For `a.mH @ a`, pass
            `a.mH`.
        fill: with `"lower"` or `"upper"`, only that triangle and the diagonal are computed. The
            rest is `c`'s, unscaled. Without `c` it keeps `out`'s values, or else is zero.

    Example:
        >>> a = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
        >>> tg.syrk(a).tolist(), tg.syrk(a, fill="lower").tolist()
        ([[5.0, 11.0], [11.0, 25.0]], [[5.0, 0.0], [11.0, 25.0]])
    """
    if out is None and precision is None:
        a = cast(a)
    return SYRK.call(*call_of(a, c, alpha, beta, fill, out, out_dtype, precision, config))


def call_of(
    a: Any, c: Any, alpha: Any, beta: Any, fill: Any, out: Any, out_dtype: Any, precision: Any,
    config: Any,
) -> tuple[Tensors, Options]:  # fmt: skip
    if not isinstance(fill, str) or fill not in FILLS:
        raise ValueError(f"fill must be one of {FILLS}, got {fill!r}")
    if (
        fill != "both" and c is None and out is not None
    ):  # then out stands for a c that adds nothing
        checks.check_beta(beta, c, out)
        c, beta = out, 0
    options = Options(alpha, beta, precision, out_dtype, config, fill=fill)
    return Tensors(a, None, c=c, out=out), options
