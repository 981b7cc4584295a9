"""Shapes, views and sizes."""

import itertools

import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.support import (
    DEVICE,
    GPU,
    assert_surroundings_intact,
    check_gemm,
    embed,
    every_dtype,
    ones,
    poisoned,
    random,
    relaid,
    result_dtype,
    sparse_zeros,
)
from tritongemm.bench.dense import _torch_precision
from tritongemm.testing import accuracy, reference

SHAPES = [
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((4, 5), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 4, 5), (5,)),
    ((2, 4, 5), (5, 3)),
    ((3, 1, 5), (5, 3)),
    ((4, 5), (2, 5, 3)),
    ((2, 1, 4, 5), (3, 5, 2)),
    ((1, 2, 1, 4, 5), (2, 1, 2, 5, 1)),
    ((1, 1), (1, 1)),
    ((0,), (0,)),
    ((0, 5), (5, 3)),
    ((4, 5), (5, 0)),
    ((3, 0), (0, 5)),
    ((0, 4, 5), (5, 3)),
    ((2, 4, 0), (2, 0, 3)),
]


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_shapes_follow_torch(a_shape, b_shape):
    a, b = (random(*shape, dtype=torch.int8).float() for shape in (a_shape, b_shape))
    got = tg.matmul(a, b)
    torch.testing.assert_close(got, torch.matmul(a, b), rtol=0, atol=0)
    assert got.is_contiguous()


@every_dtype
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 40, 64), (33, 1, 10), (70, 50, 133), (3, 5, 0)], ids=str
)
def test_every_type(dtype, sizes):
    m, n, k = sizes
    a, b = random(m, k, dtype=dtype), random(k, n, dtype=dtype)
    check_gemm(a, b)
    assert tg.matmul(a, b).dtype == result_dtype(dtype)


@pytest.mark.parametrize("precision", ["ieee", "tf32", "tf32x3"])
def test_float32_precisions(precision):
    check_gemm(random(70, 96), random(96, 50), precision=precision)


def test_float32_keeps_every_bit_by_default():
    b = torch.arange(2116.0, device=DEVICE).view(46, 46)
    assert torch.equal(tg.matmul(torch.eye(46, device=DEVICE), b), b)


@pytest.mark.gpu
def test_default_precision_follows_torch():
    a, b = random(64, 64), random(64, 64)
    exact, coarse = (tg.matmul(a, b, precision=name) for name in ("ieee", "tf32"))
    assert not torch.equal(exact, coarse)
    assert torch.equal(tg.matmul(a, b), exact)
    with _torch_precision("tf32"):  # monkeypatch cannot restore this setting
        assert torch.equal(tg.matmul(a, b), coarse)


VIEWS = {
    "transposed": lambda x: relaid(x, order=(1, 0)),
    "repeated rows": lambda x: x[:1].expand_as(x),
    "one value": lambda x: x[0, 0].expand_as(x),
    "odd pitch": lambda x: relaid(x, pitch_multiple=67),
    "padded pitch": lambda x: relaid(x, pitch_multiple=16),
    "off by one": lambda x: relaid(x, pitch_multiple=16, offset=1),
    "no unit stride": lambda x: relaid(x, step=3),
    "sliding window": lambda x: x.flatten().unfold(0, x.shape[1], 1)[: len(x)],
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_views_inside_poison(view, dtype):
    check_gemm(VIEWS[view](random(24, 33, dtype=dtype)), VIEWS[view](random(33, 40, dtype=dtype)))


def negated(values):
    view = torch.complex(values, -values).conj().imag
    assert view.is_neg()
    return view


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "a_scale", "out"])
def test_lazily_negated_views(name):
    shapes = {"a": (5, 7), "b": (7, 6), "c": (5, 6), "bias": (6,), "a_scale": (5,)}
    inputs = {key: random(*shape) for key, shape in shapes.items()}
    arguments = {**inputs, "out": random(5, 6)}
    arguments[name] = negated(arguments[name])
    tg.gemm(**arguments)
    assert accuracy.error_ratio(arguments["out"], **inputs) <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize(("length", "pitch"), [(38, 2), (36, 4), (38, 16), (37, 4)])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["n", "t"])
def test_rows_that_are_aligned_to_less_than_a_vector(dtype, length, pitch, order):
    def matrices(dtype):
        return relaid(random(3, length, length, dtype=dtype), order, pitch_multiple=pitch)

    wide = result_dtype(dtype)
    out = poisoned((3, length, length), wide, order=order, pitch_multiple=pitch)
    tile = tg.TileConfig(64, 64, 32, loop="pointer")
    check_gemm(matrices(dtype), matrices(dtype), matrices(wide), out=out, config=tile)


def test_a_ragged_output_leaves_its_neighbours():
    buffer = torch.full((32, 512), 77, dtype=torch.int32, device=DEVICE)
    a, b = ones(32, 64, dtype=torch.int8), ones(466, 64, dtype=torch.int8).T
    tg.matmul(a, b, out=buffer[:, :466])
    assert (buffer[:, :466] == 64).all()
    assert (buffer[:, 466:] == 77).all()


@pytest.mark.sweep
@pytest.mark.parametrize("affine", [False, True], ids=["plain", "affine"])
@pytest.mark.parametrize(("m", "n"), list(itertools.product([1, 509], [1, 510])))
def test_whole_number_fp64_grid_is_exact(m, n, affine):
    for k in (1, 23, 47, 95):
        a, b, c = (
            torch.randint(-8, 9, s, device=DEVICE).double() for s in [(m, k), (k, n), (m, n)]
        )
        strides = [(3, 12 * m), (30 * n, 6), (7, 56 * m)] if affine else [(1, m), (n, 1), (n, 1)]
        out = embed(torch.full_like(c, torch.nan), strides[2])
        tg.gemm(*map(embed, (a, b, c), strides), beta=2, out=out)
        assert torch.equal(out, a @ b + 2 * c)
        assert_surroundings_intact(out)


@pytest.mark.parametrize("axis", range(3), ids=["batch", "rows", "columns"])
@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
def test_offsets_past_int32(name, axis):
    tensors = {key: random(3, 3, 3, dtype=torch.int8) >> 5 for key in ("a", "b", "c", "out")}
    expected = reference.gemm(tensors["a"], tensors["b"], tensors["c"])
    strides = [9, 3, 1]
    strides[axis] = 2**30 + 64  # fits int32, but twice it does not
    far = sparse_zeros(2**31 + 256, torch.int8).as_strided((3, 3, 3), strides)
    tensors[name] = far.copy_(tensors[name])
    assert torch.equal(tg.gemm(**tensors).double(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("loop", ["pointer", "wgmma"])
def test_a_result_of_more_than_2_to_the_31_elements(loop):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30 or (loop == "wgmma" and not GPU.wgmma):
        pytest.skip("needs a larger GPU")
    a, b = ones(32769, 16, dtype=torch.int8), ones(65536, 16, dtype=torch.int8).T
    got = tg.matmul(a, b, config=tg.TileConfig(128, 128, 32, loop=loop))
    assert [extreme.item() for extreme in got.aminmax()] == [16, 16]
    del got
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_size_past_int32():
    rows = 2**31 + 5
    a = ones(rows, 1, dtype=torch.int8)
    a[-1] = 3
    config = tg.TileConfig(512, 16, 32)
    got = tg.matmul(a, 2 * ones(1, 1, dtype=torch.int8), out_dtype=torch.int8, config=config)
    assert [extreme.item() for extreme in (*got[:-1].aminmax(), got[-1])] == [2, 2, 6]
    del a, got
    torch.cuda.empty_cache()


@pytest.mark.gpu
@every_dtype
def test_more_matrices_than_a_grid_has_rows(dtype):
    a = ones(65536, 2, 2, dtype=dtype)
    assert (tg.matmul(a, a) == 2).all()


@pytest.mark.skipif(DEVICE == "cpu" or torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_operands_device():
    a = torch.ones(256, 256, dtype=torch.float16, device="cuda:1")
    got = tg.matmul(a, a)
    assert (got.device, torch.cuda.current_device()) == (a.device, 0)
    assert (got == 256).all()


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    a = ones(256, 256, dtype=torch.float16)
    tg.matmul(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        got = tg.matmul(a.mul_(2), a)
    torch.cuda.synchronize()
    assert (got == 1024).all()


def test_operands_of_one_shape_are_told_apart():
    """A repeated `matmul` of two tensors takes a short cut to its prepared call."""
    x = random(16, 16)
    negated = torch.complex(x, x).conj().imag
    alike = [x, x.T, x.half(), x.double(), relaid(x, offset=1), relaid(x, step=2), negated]
    alike += [negated.resolve_neg(), relaid(x, pitch_multiple=32), x[:1].expand(16, 16)]
    for a, b in 2 * [pair for y in alike for pair in ((y, x.to(y.dtype)), (x.to(y.dtype), y))]:
        assert accuracy.error_ratio(tg.matmul(a, b), a, b) <= 1

    leaf = x.clone().requires_grad_()
    with torch.no_grad():
        assert not tg.matmul(leaf, x).requires_grad
    found = [tg.matmul(*pair).requires_grad for pair in ((leaf, x), (x, x), (x, leaf))]
    assert found == [True, False, True]
    assert tg.matmul(x.to("meta"), x.to("meta")).is_meta
    with pytest.raises(ValueError, match="move both to one device"):
        tg.matmul(x, x.to("meta"))


@pytest.mark.skipif(DEVICE != "cpu", reason="numpy's arrays are on the CPU")
def test_two_views_of_one_numpy_array():
    array = np.arange(16, dtype=np.float32).reshape(4, 4)
    short, whole = torch.from_numpy(array[:2]), torch.from_numpy(array)
    assert tg.matmul(short, whole).tolist() == (array[:2] @ array).tolist()
    assert tg.gemm(short, whole[:, :1], whole[:2, :1]).tolist() == [[56], [156]]
