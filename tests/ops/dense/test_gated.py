"""`gemm` with a gate, and with a user's own activation."""

import copy
import random as rng_module

import pytest
import torch
import triton

import tritongemm as tg
from tests.activations import CLAMPED_SWIGLU, SQUARED_RELU, WITHOUT_DERIVATIVE, in_torch
from tests.support import (
    DEVICE,
    GPU,
    assert_surroundings_intact,
    draw,
    every_dtype,
    poisoned,
    random,
    tensor,
)
from tritongemm.formats.tensor import plain
from tritongemm.testing import accuracy, reference

both_layouts = pytest.mark.parametrize("gated", ["halves", "interleaved"])


def check(a, b, c=None, *, config=None, out_dtype=None, layout={}, **options):  # noqa: B006
    dtype = out_dtype or (a.dtype if a.dtype.is_floating_point else torch.float32)
    *outer, n = reference.gemm(plain(a), plain(b)).shape
    out = poisoned((*outer, n // 2 if options.get("gated") else n), dtype, **layout)
    tg.gemm(a, b, c, out=out, config=config, **options)
    assert accuracy.error_ratio(out, plain(a), plain(b), c, **in_torch(options)) <= 1
    assert_surroundings_intact(out)


def test_which_columns_are_the_gates():
    a, b = tensor([[1.0]]), tensor([[-1.0, 2.0, 3.0, 5.0]])
    assert tg.gemm(a, b, activation="relu", gated="halves").tolist() == [[0, 10]]
    assert tg.gemm(a, b, activation="relu", gated="interleaved").tolist() == [[0, 15]]
    assert tg.gemm(a, b, gated="halves").tolist() == [[-3, 10]]


@both_layouts
@every_dtype
def test_every_term_comes_before_the_gate(dtype, gated):
    a, b = random(2, 19, 40, dtype=dtype), random(160, 40, dtype=dtype).T
    terms = {"a_scale": random(19), "b_scale": random(160), "bias": random(2, 1, 160)}
    alpha = 1e-4 if dtype == torch.int8 else 0.2
    check(a, b, random(19, 160), alpha=alpha, beta=0.5, activation="silu", gated=gated, **terms)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
def test_any_size_and_strides(seed):
    rng = rng_module.Random(seed)
    m, n, k = rng.choice([0, 1, 5, 70]), 2 * rng.choice([1, 7, 24, 48, 67]), rng.choice([0, 9, 64])
    dtype = rng.choice([torch.float16, torch.float32])
    a, b, bias = draw(rng, (m, k), dtype), draw(rng, (k, n), dtype), draw(rng, (n,), dtype)
    activation = rng.choice([None, "gelu", SQUARED_RELU, CLAMPED_SWIGLU])
    check(a, b, bias=bias, activation=activation, gated=rng.choice(["halves", "interleaved"]))


@both_layouts
@pytest.mark.parametrize("half", [21, 32])
def test_split_k(gated, half):
    a, b = random(5, 200, dtype=torch.float16), random(200, 2 * half, dtype=torch.float16)
    tile = tg.TileConfig(16, 32, 32, split_k=3, loop="pointer")
    check(a, b, bias=random(2 * half), activation="silu", gated=gated, config=tile)


@both_layouts
@pytest.mark.skipif(not GPU.tma, reason="needs TMA")
def test_a_kernel_that_leaves_halves_to_a_second_one(gated):
    a, b = random(40, 64, dtype=torch.float16), random(64, 96, dtype=torch.float16)
    tile = tg.TileConfig(32, 64, 32, loop="tma")
    check(a, b, bias=random(96), activation="silu", gated=gated, config=tile)


@both_layouts
def test_quantized_weights(gated):
    b = tg.pack(random(96, 128, dtype=torch.int8) >> 4, tg.int4).T
    scale = random(2, 96, dtype=torch.float16) / 16
    options = {"b_scale": scale, "group_size": 64, "activation": "silu", "gated": gated}
    check(random(3, 128, dtype=torch.float16), b, **options)


@both_layouts
def test_packed_operands_and_a_packed_result(gated):
    a = tg.pack(random(9, 200, dtype=torch.uint8) >> 6, tg.uint2)
    b = tg.pack(random(64, 200, dtype=torch.bool), tg.int1).T
    options = {"alpha": 0.125, "activation": "relu", "gated": gated}
    check(a, b, **options)
    packed = tg.gemm(a, b, out_dtype=tg.int4, **options)
    assert torch.equal(packed.unpack(), tg.gemm(a, b, **options).round().clamp(-8, 7).char())


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8], ids=str)
def test_a_users_activation_without_a_gate(dtype):
    check(random(5, 32, dtype=dtype), random(32, 7, dtype=dtype), activation=SQUARED_RELU)


def test_a_users_activation_in_a_convolution_and_its_gradient():
    x, w = random(1, 4, 4, 8, dtype=torch.int8), random(3, 2, 2, 8, dtype=torch.int8)
    scale = (random(3) / 1000).requires_grad_()
    exact = reference.conv2d(x, w, b_scale=scale).relu() ** 2
    got = tg.conv2d(x, w, scale=scale, activation=SQUARED_RELU)
    fused = tg.conv2d(x, w, scale=scale.detach(), activation=SQUARED_RELU)
    torch.testing.assert_close((got, fused), (exact.float(),) * 2)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), scale) for y in (got, exact)))


def _both(options, dtype=torch.float64):
    """Our function of a, b, c and a bias; the same in torch; and arguments for them."""

    def exact(a, b, c, bias):
        product = reference.gemm(a, b, c, bias=bias)
        return reference.activated(product, in_torch(options)["activation"], options.get("gated"))

    shapes = (2, 3, 5), (5, 12), (3, 12), (12,)
    inputs = [random(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    return lambda a, b, c, bias: tg.gemm(a, b, c, bias=bias, **options), exact, inputs


def _gradients(function, inputs, **options):
    return torch.autograd.grad(function(*inputs).sin().sum(), inputs, **options)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        ("silu", "halves"),
        ("gelu", "interleaved"),
        ("gelu_tanh", "halves"),
        ("relu", "interleaved"),
        (None, "halves"),
        (CLAMPED_SWIGLU, "interleaved"),
        (SQUARED_RELU, "halves"),
        (SQUARED_RELU, None),
    ],
    ids=str,
)
def test_gradients(activation, gated):
    ours, exact, inputs = _both({"activation": activation, "gated": gated})
    expected = _gradients(exact, inputs)
    torch.testing.assert_close(_gradients(ours, inputs), expected)
    torch.testing.assert_close(_gradients(ours, inputs, create_graph=True), expected)


def test_backward_does_not_multiply_again():
    from torch.utils.flop_counter import FlopCounterMode

    a, b = random(8, 16).requires_grad_(), random(16, 32).requires_grad_()
    y = tg.gemm(a, b, activation="silu", gated="halves")
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 8 * 16 * 32)


def test_second_derivatives():
    def second(function, inputs):
        first, *_ = _gradients(function, inputs, create_graph=True)
        return torch.autograd.grad(first.square().sum(), inputs)

    ours, exact, inputs = _both({"activation": "silu", "gated": "halves"})
    torch.testing.assert_close(second(ours, inputs), second(exact, inputs))
    ours, _, inputs = _both({"activation": CLAMPED_SWIGLU, "gated": "halves"})
    with pytest.raises(ValueError, match="a first derivative, and no second"):
        second(ours, inputs)


@pytest.mark.sweep
@pytest.mark.parametrize("activation", ["silu", CLAMPED_SWIGLU], ids=str)
def test_forward_mode_and_per_sample_gradients(activation):
    ours, exact, inputs = _both({"activation": activation, "gated": "interleaved"})
    inputs, tangents = tuple(x.detach() for x in inputs), tuple(map(torch.randn_like, inputs))

    def transformed(function):
        per_sample = torch.func.grad(lambda *x: function(*x).sin().sum(), 1)
        mapped = torch.vmap(per_sample, (0, None, None, None))(*inputs)
        return mapped, torch.func.jvp(function, inputs, tangents)

    torch.testing.assert_close(transformed(ours), transformed(exact))


@pytest.mark.each_torch
@pytest.mark.parametrize(
    ("activation", "gated"), [(CLAMPED_SWIGLU, "halves"), (SQUARED_RELU, None)]
)
def test_compiled(activation, gated):
    ours, exact, inputs = _both({"activation": activation, "gated": gated})
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(_gradients(compiled, inputs), _gradients(exact, inputs))
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), exact(*inputs))


def test_a_batch_of_rows_on_the_short_path():
    a, b = random(2, 3, 16), random(16, 32)
    for _ in range(2):
        got = tg.gemm(a, b, activation="silu", gated="halves")
        assert accuracy.error_ratio(got, a, b, activation="silu", gated="halves") <= 1


def test_activations_differ_by_their_constants():
    from tritongemm.integrations import gpt_oss

    a, b = tensor([[1.0]]), tensor([[50.0, 50.0]])
    got = [tg.gemm(a, b, activation=gpt_oss.activation(9.0, x), gated="halves") for x in (2.0, 3.0)]
    assert [round(x.item(), 3) for x in got] == [6, 12]


def test_a_module_that_holds_an_activation_can_be_copied():
    module = torch.nn.Module()
    module.activation = SQUARED_RELU
    assert copy.deepcopy(module).activation is SQUARED_RELU


@triton.jit
def _of_three(x, y, z):
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: tg.gemm(a, a[:, :3], gated="halves"), ValueError, "an even number of columns"),
        (lambda a: tg.gemm(a, a[0], gated="halves"), ValueError, "an even number of columns"),
        (lambda a: tg.gemm(a, a, gated=True), ValueError, "gated must be one of"),
        (lambda a: tg.gemm(a, a, gated=["halves"]), ValueError, "gated must be one of"),
        (lambda a: tg.gemm(a, a, gated="halves", out=a + 1), ValueError, r"must be \[4, 2\]"),
        (lambda a: tg.gemm(a, a, a[:, :2], gated="halves"), ValueError, r"broadcast to \[4, 4\]"),
        (lambda a: tg.gemm(a.cfloat(), a.cfloat(), gated="halves"), ValueError, "take none"),
        (lambda a: tg.gemm(a, a, activation=CLAMPED_SWIGLU), ValueError, "pass gated="),
        (lambda a: tg.gemm(a, a, activation=torch.relu), ValueError, "or an Activation"),
        (
            lambda a: tg.gemm(a.requires_grad_(), a, activation=WITHOUT_DERIVATIVE),
            ValueError,
            "has no derivative",
        ),
        (lambda a: tg.Activation(torch.relu), TypeError, "@triton.jit"),
        (lambda a: tg.Activation(_of_three), ValueError, "function has 3 parameters"),
        (lambda a: tg.Activation(_of_three, constants=[a]), TypeError, "Python numbers"),
        (
            lambda a: tg.Activation(SQUARED_RELU.function, _of_three),
            ValueError,
            "derivative has 3 parameters",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 4, device=DEVICE))
