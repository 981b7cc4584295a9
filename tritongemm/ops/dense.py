"""`matmul` and `gemm`."""

import functools
from typing import Any

import torch

from tritongemm.ops import checks
from tritongemm.ops.gradients import DifferentiableGemm
from tritongemm.ops.plan import INPUTS, Options, Plan, kernel_dtype, plan_for
from tritongemm.problem import Arguments
from tritongemm.tuning.tile import TileConfig


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> torch.Tensor:
    """`a @ b`, with `torch.matmul`'s rules for vectors and batches.

    Args:
        a, b: both float16, bfloat16, float32, float64 or int8, with any strides.
        out: where to write; it must have the result's shape and overlap no input.
        out_dtype: by default the operands' type, and int32 for int8.
        precision: for float32, `"ieee"`, `"tf32"` or `"tf32x3"`. None follows
            `torch.backends.cuda.matmul.fp32_precision`.
        config: a tile to use instead of the tuned one.

    Example:
        >>> tg.matmul(x, weight.T)
    """
    return gemm(a, b, out=out, out_dtype=out_dtype, precision=precision, config=config)


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    a_scale: torch.Tensor | None = None,
    b_scale: torch.Tensor | None = None,
    b_zero: torch.Tensor | None = None,
    group_size: int | None = None,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> torch.Tensor:
    """`cast(activation(alpha * a_scale * (a @ b) * b_scale + bias + beta * c))`, fused.

    The epilogue runs in float32, in float64 for float64 operands, and in integers when every
    term is an integer. A cast to an integer type rounds half to even, saturates, and turns NaN
    into 0. The arguments that `matmul` has mean the same here.

    Args:
        c: broadcasts to the result, and may be `out`. With `beta=0` it is never read.
        a_scale: broadcasts to `[..., M, 1]`; a 1-D one is per row.
        b_scale, bias: broadcast to `[..., 1, N]`.
        b_zero, group_size: only for quantized weights; dense operands take neither.
        activation: None, `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.

    Example:
        >>> tg.gemm(x, weight.T, bias=bias, activation="gelu")
    """
    if torch.compiler.is_compiling():  # planning cannot be traced, so run between two graphs
        return torch.compiler.disable(gemm)(
            a, b, c, alpha=alpha, beta=beta, a_scale=a_scale, b_scale=b_scale, b_zero=b_zero,
            group_size=group_size, bias=bias, activation=activation, out=out, out_dtype=out_dtype,
            precision=precision, config=config,
        )  # fmt: skip
    inputs = (a, b, a_scale, b_scale, bias, c)
    if b_zero is not None or group_size is not None:
        name = "group_size" if b_zero is None else "b_zero"
        raise ValueError(f"{name} is for weights-only products; with dense operands leave it out")
    plan = make_plan(inputs, alpha, beta, activation, out, out_dtype, precision, config)

    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*inputs, out)):
        if out is not None:
            raise ValueError("out cannot record gradients; leave it out, or use torch.no_grad()")
        options: dict[str, Any] = {"alpha": alpha, "beta": beta, "activation": activation}
        forward = functools.partial(
            gemm, **options, out_dtype=out_dtype, precision=precision, config=config
        )
        return DifferentiableGemm.apply(
            forward, functools.partial(matmul, precision=precision), options, *inputs
        )

    if out is None:
        out = torch.empty_strided(plan.shape, plan.strides, dtype=plan.dtype, device=plan.device)
    else:
        plan.check_overlap(inputs, out)
        torch.autograd.graph.increment_version(out)

    if plan.staged:
        staged: dict[str, Any] = {
            name: _readable(t) for name, t in zip(INPUTS, inputs, strict=True) if t is not None
        }
        if staged["a"].dtype != a.dtype:
            precision = "tf32"  # holds every bfloat16 exactly
        result = gemm(
            **staged,
            alpha=alpha,
            beta=beta,
            activation=activation,
            out_dtype=kernel_dtype(plan.dtype),
            precision=precision,
            config=config,
        )
        return out.copy_(result)
    arguments = Arguments(
        a, b, out, inputs[2:], float(alpha), float(beta) if c is not None else 0.0
    )
    if plan.device.index is None or plan.device.index == torch.cuda.current_device():
        plan.run(arguments)
    else:
        with torch.cuda.device(plan.device):
            plan.run(arguments)
    return out


def make_plan(
    inputs: tuple[torch.Tensor | None, ...],
    alpha: float = 1,
    beta: float = 1,
    activation: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: TileConfig | None = None,
) -> Plan:
    checks.check_options(activation, out_dtype, precision, config)
    a, b = checks.describe("a", inputs[0]), checks.describe("b", inputs[1])
    terms = [
        None if t is None else checks.describe(n, t)
        for n, t in zip(INPUTS[2:], inputs[2:], strict=True)
    ]
    if precision is None and a.dtype is torch.float32:
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    options = Options(
        checks.is_float_scalar("alpha", alpha),
        checks.is_float_scalar("beta", beta),
        bool(alpha != 1),
        bool(beta != 0),
        activation,
        out_dtype,
        precision,
        config,
        torch.are_deterministic_algorithms_enabled(),
    )
    plan = plan_for((a, b, *terms), None if out is None else checks.describe("out", out), options)
    if plan.in_integers and max(abs(alpha), abs(beta) if terms[-1] else 0) >= 2**31:
        raise ValueError(
            f"alpha is {alpha} and beta is {beta}; an integer epilogue needs both within int32, "
            "so pass larger ones as floats"
        )
    return plan


def last_tile(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, **options: Any
) -> TileConfig | None:
    """The tile that `gemm` last ran with for arguments like these."""
    if a.dtype != kernel_dtype(a.dtype):
        a, b, options = (
            _readable(a),
            _readable(b),
            {"precision": "tf32", "out_dtype": torch.float32},
        )
    return make_plan((a, b, None, None, bias, None), **options).tile


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a form that kernels can load, still broadcast where they were."""
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return distinct.resolve_neg().to(kernel_dtype(tensor.dtype)).expand(tensor.shape)
