"""torch's own samples for its products give its results and its gradients."""

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE

OURS = {
    "matmul": tg.matmul,
    "mm": tg.matmul,
    "bmm": tg.matmul,
    "addmm": lambda c, a, b, **scalars: tg.gemm(a, b, c, **scalars),
}


@pytest.mark.sweep
def test_samples():
    # It takes seconds to import, so one test covers all four.
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name in OURS]
    assert {info.name for info in infos} == OURS.keys()
    for info in infos:
        for sample in info.sample_inputs(DEVICE, torch.float64):
            given = [x.detach().requires_grad_() for x in (sample.input, *sample.args)]
            case = f"{info.name}: {sample.summary()}"
            results = [f(*given, **sample.kwargs) for f in (OURS[info.name], info.op)]
            grad = torch.randn_like(results[1])
            got, expected = ((y, *torch.autograd.grad(y, given, grad)) for y in results)
            torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-10, msg=case)
