"""Every operation traces into one graph, which serves all sizes and has the eager gradients."""

import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.support import DEVICE, ones, random, tensor
from tritongemm.testing import reference

SIZES = (5, 7, 12)


@pytest.fixture(autouse=True)
def no_recompiles():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def leaf(*shape):
    return random(*shape, dtype=torch.float64).requires_grad_()


def assert_same_with_gradients(got, expected, leaves):
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (got, expected)))


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_gemm(activation):
    def layer(gemm, x, w, c, row, column, bias):
        terms = {"a_scale": row, "b_scale": column, "bias": bias, "activation": activation}
        return gemm(2 * x, w.T, c, alpha=0.5, beta=2, **terms).square()

    ours = compiled(layer)
    for m in SIZES:
        leaves = leaf(2, m, m + 9), leaf(m + 4, m + 9), leaf(m, 1), leaf(m), leaf(), leaf(m + 4)
        assert_same_with_gradients(ours(tg.gemm, *leaves), layer(reference.gemm, *leaves), leaves)


@pytest.mark.each_torch
def test_convolutions_that_stay_packed():
    # torch gives equal sizes one symbol, so no image's side equals the fixed count of channels.
    first, second = draw(torch.int8, 19, 3, 3, 3), tg.pack(draw(tg.int1, 4, 2, 2, 19), tg.int1)

    def network(images):
        hidden = tg.conv2d(images, first, padding=1, pool="max", out_dtype=tg.int1)
        return tg.conv2d(hidden, second, stride=2)

    ours = compiled(network)
    for size in SIZES:
        images = draw(torch.uint8, size - 3, size + 3, size + 4, 3)
        assert torch.equal(ours(images), network(images))


def test_a_search():
    def search(queries, database):
        return tg.binary_topk(tg.pack(queries > 0, tg.uint1), tg.pack(database > 0, tg.uint1), 3)

    ours = compiled(search)
    for m in SIZES:
        queries, database = random(m, m + 40), random(10 * m, m + 40)
        expected = reference.binary_topk(queries > 0, database > 0, 3)
        assert all(map(torch.equal, ours(queries, database), expected))


@pytest.mark.each_torch
def test_a_mixture_of_experts():
    def layer(multiply, x, up, down, experts, gates):
        order, offsets = tg.sort_groups(experts, up.shape[0])
        tokens, weights = order // 2, gates.flatten()[order]
        hidden = multiply(x, up, a_rows=tokens, offsets=offsets).relu()
        return multiply(
            hidden, down, out_rows=tokens, offsets=offsets, row_weights=weights, out_shape=x.shape
        )

    ours = compiled(layer)
    for m in SIZES:
        x, up, down, gates = leaves = leaf(m, 8), leaf(3, 8, 6), leaf(3, 6, 8), leaf(m, 2)
        given = x, up, down, torch.randint(3, (m, 2), device=DEVICE), gates
        expected = layer(reference.gather_scatter_gemm, *given)
        assert_same_with_gradients(ours(tg.gather_scatter_gemm, *given), expected, leaves)


def test_gather_k():
    def layer(multiply, a, b, weights, columns, offsets):
        return multiply(a, b, a_cols=columns, k_weights=weights, offsets=offsets)

    ours = compiled(layer)
    for k in SIZES:
        leaves = leaf(3, 4), leaf(k, 6), leaf(k)
        given = *leaves, torch.randint(4, (k,), device=DEVICE), tensor([2, k], torch.int32)
        expected = layer(reference.gather_k_gemm, *given)
        assert_same_with_gradients(ours(tg.gather_k_gemm, *given), expected, leaves)


@pytest.mark.each_torch
def test_packed_tensors_go_in_through_and_out():
    def network(x, first, second):
        hidden = tg.gemm(tg.pack(x, tg.uint2), first.T, alpha=0.25, out_dtype=tg.int3)
        again = tg.PackedTensor.from_bytes(hidden.to_bytes(), tg.int3, length=hidden.shape[-1])
        return hidden, tg.matmul(again, second), again.unpack()

    ours = compiled(network)
    first, second = tg.pack(draw(tg.int1, 9, 40), tg.int1), tg.pack(draw(tg.int4, 6, 9), tg.int4).T
    for m in SIZES:
        x = draw(tg.uint2, m, 40)
        (packed, *got), (hidden, *expected) = (f(x, first, second) for f in (ours, network))
        assert packed.dtype == tg.int3
        torch.testing.assert_close([packed.unpack(), *got], [hidden.unpack(), *expected])


@pytest.mark.each_torch
def test_out_may_be_c_and_keeps_what_nothing_hits():
    def update(a, b, c, scattered, rows):
        tg.gemm(a, b, c, alpha=-1, out=c)
        tg.gather_scatter_gemm(a, b, out_rows=rows, out=scattered)

    c, scattered = ones(2, 3), 7 * ones(4, 3)
    compiled(update)(ones(2, 5), ones(5, 3), c, scattered, tensor([3, 3], torch.int64))
    assert (c == -4).all()
    assert scattered[:, 0].tolist() == [7, 7, 7, 10]


def test_a_forced_tile_reaches_the_kernel():
    def forced(tile):
        torch.compiler.reset()
        return compiled(lambda a: tg.matmul(a, a, config=tile))(ones(4, 4))

    assert (forced(tg.TileConfig(16, 32, 16, num_warps=2, loop="pointer")) == 4).all()
    with pytest.raises(ValueError, match="block_n is 24"):
        forced(tg.TileConfig(16, 24, 16))


def test_a_float_alpha_makes_an_integer_product_float():
    a = ones(2, 2, dtype=torch.int8)
    both = compiled(lambda a, x, y: (tg.gemm(a, a, alpha=x), tg.gemm(a, a, alpha=y)))(a, 2, 2.0)
    assert [each.dtype for each in both] == [torch.int32, torch.float32]


@pytest.mark.each_torch
def test_autocast_and_vmap():
    def layer(x, w):
        with torch.autocast(DEVICE, torch.float16):
            return torch.vmap(tg.matmul, (1, None))(x, w)

    result = compiled(layer)(ones(4, 3, 5), ones(5, 2))
    torch.testing.assert_close(result, 5 * ones(3, 4, 2, dtype=torch.float16))


@pytest.mark.each_torch
def test_torch_func():
    def derivatives(matmul, x, w):
        def loss(x):
            return matmul(x, w).sin().sum()

        return torch.func.grad(loss)(x), torch.func.jvp(loss, (x,), (x,))

    x, w = random(3, 4, dtype=torch.float64), random(4, 5, dtype=torch.float64)
    ours = torch.compile(derivatives, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(ours(tg.matmul, x, w), derivatives(torch.matmul, x, w))


def test_inside_a_custom_backward():
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.sin())
        backward = staticmethod(lambda _, grad: tg.matmul(grad, grad))

    x = leaf(2, 2)
    assert (torch.autograd.grad(compiled(lambda x: Custom.apply(x))(x).sum(), x)[0] == 2).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_torchscript_records_the_product():
    traced = torch.jit.trace(lambda x: tg.matmul(x, x), ones(2, 2), check_trace=False)
    assert (traced(3 * ones(2, 2)) == 18).all()


@pytest.mark.each_torch
def test_export():
    layer = tg.nn.Linear(6, 4, device=DEVICE)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(layer, (random(3, 6),), dynamic_shapes=[rows])
    x = random(9, 6)
    assert torch.equal(program.module()(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(cold_cache, mode):
    def layer(gemm, x, w, bias):
        return gemm(x.sin(), w.T, bias=bias, activation="gelu").cos()

    ours = torch.compile(layer, fullgraph=True, mode=mode)
    for _ in range(4):  # warms up, records, then replays
        leaves = leaf(300, 200), leaf(400, 200), leaf(400)
        assert_same_with_gradients(ours(tg.gemm, *leaves), layer(reference.gemm, *leaves), leaves)
