"""`syrk` under autograd, `torch.func` and `torch.compile`, beside the same formula in torch."""

import pytest
import torch

import tritongemm as tg
from tests.ops.syrk.calls import filled, matrix
from tests.support import random
from tritongemm.core.triangle import FILLS

F64 = torch.float64


def in_torch(a, c, alpha=1, beta=1, fill="both"):
    c = c.to(a.dtype)
    return (alpha * (a @ a.mH) + beta * c).where(filled(a.shape[-2], fill), c)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(
    ("dtype", "c_dtype", "alpha", "beta"),
    [
        (F64, F64, 0.5, -2),
        (torch.complex128, torch.complex128, 1 - 2j, 3j),
        (torch.complex128, F64, 2, 0),
    ],
)
def test_both_modes_and_second_derivatives(dtype, c_dtype, alpha, beta, fill):
    leaves = matrix(dtype, 2, 5, 3).requires_grad_(), matrix(c_dtype, 5, 5).requires_grad_()
    grad, tangents = matrix(dtype, 2, 5, 5), tuple(map(torch.randn_like, leaves))

    def derivatives(function):
        def call(a, c):
            return function(a, c, alpha=alpha, beta=beta, fill=fill)

        first = torch.autograd.grad(call(*leaves), leaves, grad, create_graph=True)
        second = torch.autograd.grad(first[0].abs().sum(), leaves[0])
        return first, second, torch.func.jvp(call, leaves, tangents)

    torch.testing.assert_close(derivatives(tg.syrk), derivatives(in_torch))


def test_a_float16_gradient_near_the_largest():
    a = (random(4, 3) / 64).half().requires_grad_()
    (got,) = torch.autograd.grad(y := tg.syrk(a), a, torch.full_like(y, 60000))
    torch.testing.assert_close(got, (120000 * a.float().sum(0)).half().expand(4, 3))


def test_float8_and_integer_operands():
    a, c = random(4, 16).to(torch.float8_e4m3fn).requires_grad_(), random(4).requires_grad_()
    tg.syrk(a, out_dtype=torch.float32).trace().backward()
    assert torch.equal(a.grad.float(), 2 * a.float())
    tg.syrk(matrix(tg.int2, 4, 9), c, beta=0.5).sum().backward()
    assert c.grad.tolist() == [2] * 4


@pytest.mark.parametrize("axes", [(1, None), (None, 0), (0, 1)])
def test_vmap(axes):
    a = random(*(3, 3) if axes[0] is not None else (3,), 4, 2, dtype=F64)
    c = random(*{None: (4,), 0: (3, 4), 1: (4, 3, 4)}[axes[1]], dtype=F64)
    ours, theirs = (torch.vmap(f, axes)(a, c, fill="upper") for f in (tg.syrk, in_torch))
    torch.testing.assert_close(ours, theirs)


def test_one_compiled_graph_serves_all_sizes():
    def update(a, c, out):
        return tg.syrk(a, c, beta=2), tg.syrk(a.detach(), fill="lower", out=out)

    torch.compiler.reset()
    compiled = torch.compile(update, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (5, 7):
            a, c = random(n, 3, dtype=F64).requires_grad_(), random(n, n, dtype=F64)
            got, _ = compiled(a, c, out := c.clone())
            expected = in_torch(a, c, beta=2)
            torch.testing.assert_close((got, out), (expected, in_torch(a, c, 1, 0, "lower")))
            torch.testing.assert_close(*(torch.autograd.grad(y, a, c) for y in (got, expected)))
