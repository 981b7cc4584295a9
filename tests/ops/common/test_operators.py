"""Each registered operator keeps its schema's promises, and plain calls go around them."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tritongemm as tg
from tests.integers import draw
from tests.support import DEVICE, ones, random, tensor


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "tritongemm":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def leaf(*shape):
    return random(*shape).requires_grad_()


def packed(dtype, *shape):
    return tg.pack(draw(dtype, *shape), dtype)


def index(*values):
    return tensor(values, torch.int32)


def weighted_backward():
    weights = leaf(3)
    tg.gather_scatter_gemm(leaf(3, 4), random(4, 5), row_weights=weights).sum().backward()


GATE = {"activation": "silu", "gated": "halves"}


def gated(multiply=tg.gemm):
    return multiply(leaf(3, 4), leaf(4, 6), bias=leaf(6), **GATE)


def experts():
    return tg.moe(leaf(3, 4), leaf(2, 6, 4), leaf(2, 4, 3), index(1, 0, 1)[:, None], leaf(3, 1))


def quantized_rows(**options):
    a, b = leaf(3, 40).half(), packed(tg.int4, 6, 40).T
    return tg.gather_scatter_gemm(a, b, a_rows=index(2, 0), b_scale=leaf(6), **options)


CALLS = [
    ("gated_gemm", gated),
    ("gated_gemm_keeping", gated),
    (
        "gated_gemm_to_packed",
        lambda: tg.gemm(draw(tg.int2, 3, 40), draw(tg.int2, 40, 6), out_dtype=tg.int3, **GATE),
    ),
    ("activation_backward", lambda: gated().sum().backward()),
    ("activated_indexed_gemm", lambda: gated(tg.gather_scatter_gemm)),
    ("activated_indexed_gemm_keeping", lambda: gated(tg.gather_scatter_gemm)),
    ("moe", experts),
    ("moe_keeping", experts),
    ("moe_backward", lambda: experts().sum().backward()),
    ("gemm", lambda: tg.matmul(leaf(2, 3, 4), leaf(4))),
    (
        "gemm",
        lambda: tg.gemm(
            leaf(3, 4), leaf(5, 4).T, leaf(3, 5), a_scale=leaf(3), bias=leaf(5), activation="gelu"
        ),
    ),
    ("gemm", lambda: tg.gemm(packed(tg.uint2, 3, 40), packed(tg.int4, 5, 40).T, b_scale=leaf(5))),
    (
        "gemm_to_packed",
        lambda: tg.matmul(draw(tg.int2, 3, 40), draw(tg.int2, 40, 5), out_dtype=tg.int3),
    ),
    (
        "indexed_gemm",
        lambda: tg.gather_scatter_gemm(
            leaf(3, 4), leaf(2, 4, 5), leaf(6, 5), out_rows=index(5, 0, 5), offsets=index(1, 3)
        ),
    ),
    ("indexed_gemm", lambda: tg.gather_k_gemm(leaf(3, 4), leaf(2, 5), a_cols=index(3, 1))),
    (
        "conv2d",
        lambda: tg.conv2d(
            packed(tg.uint2, 2, 4, 5, 9),
            packed(tg.int1, 6, 3, 3, 9),
            padding=1,
            scale=random(6),
            residual=packed(tg.int4, 2, 4, 5, 6),
            pool="max",
            out_dtype=tg.uint2,
        ),
    ),
    ("conv2d", lambda: tg.conv2d(draw(torch.uint8, 1, 4, 5, 3), draw(torch.int8, 2, 2, 2, 3))),
    ("binary_search", lambda: tg.binary_topk(packed(tg.uint1, 2, 40), packed(tg.uint1, 9, 40), 3)),
    (
        "binary_search",
        lambda: tg.binary_scores(*[packed(tg.uint1, 3, 40)] * 2, metric="tanimoto"),
    ),
    ("binary_range", lambda: tg.binary_range(*[packed(tg.uint1, 3, 40)] * 2, 20, mask=ones(3) > 0)),
    ("syrk", lambda: tg.syrk(leaf(2, 3, 4), leaf(3, 3), beta=2, fill="lower")),
    ("syrk_to_packed", lambda: tg.syrk(packed(tg.int2, 3, 40), out_dtype=tg.int3)),
    ("sort_groups", lambda: tg.sort_groups(index(2, 0, 1, 0), 3)),
    (
        "gemm",
        lambda: tg.gemm(
            leaf(3, 40).half(),
            packed(tg.uint4, 5, 40).T,
            b_scale=leaf(2, 5),
            b_zero=leaf(2, 5),
            group_size=32,
        ),
    ),
    (
        "quantize",
        lambda: tg.nn.QuantLinear(4, 5, activation_dtype=torch.int8, device=DEVICE)(random(3, 4)),
    ),
    ("quantize_rows", lambda: torch.ops.tritongemm.quantize_rows(random(3, 4), 8)),
    (
        "dequantize",
        lambda: tg.nn.QuantLinear(4, 5, False, device=DEVICE)(leaf(3, 4)).sum().backward(),
    ),
    ("float4_codes", lambda: tg.pack(ones(3, 4), tg.float4)),
    # Only the second has a gate: a kept pre-activation is float16, and a recomputed one is float32.
    ("quantized_indexed_gemm", quantized_rows),
    ("quantized_indexed_gemm_keeping", lambda: quantized_rows(**GATE)),
    (
        "quantized_moe",
        lambda: tg.nn.QuantExperts.from_weights(random(2, 6, 4), random(2, 4, 3))(
            leaf(3, 4), index(1, 0, 1)[:, None], leaf(3, 1)
        ),
    ),
    ("weigh", weighted_backward),
    ("pack", lambda: packed(tg.int3, 2, 40)),
    ("unpack", lambda: packed(tg.int4, 2, 40).unpack()),
    ("from_bytes", lambda: tg.PackedTensor.from_bytes(ones(2, 16, dtype=torch.uint8), tg.uint1)),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "call"), CALLS, ids=[name for name, _ in CALLS])
def test_opcheck(name, call):
    with Recorder() as recorder:
        call()
    operator = getattr(torch.ops.tritongemm, name).default
    # An operator that keeps its pre-activation takes the arguments of the one that does not.
    recorded = getattr(torch.ops.tritongemm, name.removesuffix("_keeping")).default
    arguments = next(arguments for called, arguments in recorder.calls if called is recorded)
    records = not name.endswith(("weigh", "backward"))  # which run in backward
    leaves = [
        x.detach().requires_grad_(records and x.requires_grad) if torch.is_tensor(x) else x
        for x in arguments
    ]
    assert set(torch.library.opcheck(operator, tuple(leaves)).values()) == {"SUCCESS"}


def test_every_operator_is_checked():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if "tritongemm" in name}
    assert registered == {f"tritongemm::{name}" for name, _ in CALLS}


@pytest.mark.each_torch
def test_plain_calls_go_around_the_dispatcher():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tg.matmul(leaf(3, 4), leaf(4, 5)).sum().backward()
        with Recorder():
            tg.sort_groups(index(0), 1)
    names = {event.name for event in profile.events() if "tritongemm" in event.name}
    assert names == {"tritongemm::sort_groups"}


def test_meta_tensors_give_shapes_and_types():
    a = torch.empty(2, 3, 40, dtype=torch.int8, device="meta")
    result = tg.gemm(a, tg.pack(a[0], tg.int4).T, alpha=0.5)
    assert (result.shape, result.dtype, result.device.type) == ((2, 3, 3), torch.float32, "meta")
    assert tg.gather_scatter_gemm(a[0], a[0].T, a_rows=a[0, 0].int()).shape == (40, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bias": np.ones(2)}, TypeError, "bias must be a torch.Tensor.*from_dlpack"),
        ({"bias": ones(2).to("meta")}, ValueError, "bias is on meta"),
        ({"alpha": "1"}, TypeError, "alpha must be a real number"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"bias": ones(3)}, ValueError, r"bias has shape \[3\]"),
        ({"out": ones(3, 2, 2)}, ValueError, r"out has shape \[3, 2, 2\]"),
        ({"out": ones(2, 2), "out_dtype": torch.half}, TypeError, "leave out_dtype out"),
        ({"out": ones(2, 2), "beta": 2}, ValueError, "pass c=x"),
        ({"out": ones(2, 2), "bias": leaf(2)}, ValueError, "out cannot record gradients"),
    ],
)
def test_errors_are_the_same_through_an_operator(arguments, error, message):
    with Recorder(), pytest.raises(error, match=message):
        tg.gemm(ones(2, 2), ones(2, 2), **arguments)


def test_only_layers_may_multiply_weights_by_float32():
    with Recorder(), pytest.raises(TypeError, match="a must be float16 or bfloat16"):
        tg.matmul(ones(2, 2), ones(2, 2, dtype=torch.int8))


def test_indices_are_still_checked_through_an_operator():
    with Recorder(), pytest.raises(IndexError, match=r"a_rows\[0\] is 2"):
        tg.gather_scatter_gemm(ones(2, 2), ones(2, 2), a_rows=index(2))
