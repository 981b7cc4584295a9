"""`FlopCounterMode` counts two for each multiply-add, as for torch's own products."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tritongemm as tg


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(dtype, *shape):
    return tg.pack(empty(*shape, dtype=torch.int8), dtype)


def count(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_a_layer_with_its_backward():
    def step(kind):
        layer, x = kind(7, 5, device="meta"), empty(2, 3, 7).requires_grad_()
        return count(lambda: layer(x).sum().backward())

    assert step(tg.nn.Linear) == step(torch.nn.Linear) > 0


def index(length):
    return empty(length, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "multiply_adds"),
    [
        (lambda: tg.syrk(empty(2, 3, 7)), 2 * 6 * 7),
        (lambda: tg.matmul(empty(7), empty(2, 7, 5)), 2 * 7 * 5),
        (lambda: tg.matmul(empty(2, 3, 7), empty(7)), 2 * 3 * 7),
        (lambda: tg.nn.QuantLinear(70, 5, device="meta")(empty(3, 70)), 3 * 70 * 5),
        (
            lambda: tg.matmul(*[packed(tg.int2, 3, 9), packed(tg.int1, 5, 9).T], out_dtype=tg.int1),
            135,
        ),
        (lambda: tg.gather_scatter_gemm(empty(9, 7), empty(7, 5), a_rows=index(3)), 3 * 7 * 5),
        (lambda: tg.gather_k_gemm(empty(3, 2), empty(9, 5), b_rows=index(2)), 3 * 2 * 5),
        (lambda: tg.conv2d(packed(tg.uint2, 2, 4, 4, 7), packed(tg.int1, 5, 3, 3, 7)), 8 * 5 * 63),
        (lambda: tg.binary_topk(packed(tg.uint1, 3, 7), packed(tg.uint1, 5, 7), 1), 3 * 7 * 5),
    ],
)
def test_each_operation(call, multiply_adds):
    assert count(call) == 2 * multiply_adds
