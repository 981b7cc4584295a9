"""The epilogue and its types."""

import pytest
import torch

import tritongemm as tg
from tests.support import DEVICE, DTYPES, check_gemm, every_dtype, ones, random, relaid, tensor
from tritongemm.device.epilogue.activations import ACTIVATIONS
from tritongemm.testing import accuracy, reference

I8 = torch.int8


@every_dtype
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_every_term_at_once(dtype, activation):
    floats = dtype if dtype.is_floating_point else torch.float32
    shapes = {"c": (20, 24), "a_scale": (20,), "b_scale": (2, 1, 24), "bias": (24,)}
    terms = {name: relaid(random(*shape, dtype=floats)) for name, shape in shapes.items()}
    a, b = random(2, 20, 33, dtype=dtype), random(33, 24, dtype=dtype)
    alpha = 1e-4 if dtype == I8 else 0.3
    check_gemm(a, b, **terms, alpha=alpha, beta=-0.7, activation=activation, out_dtype=floats)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_range(activation, dtype):
    extremes = tensor([0, 1e-30, 30, 200, 1e10, 1e30], dtype)
    x = torch.cat([torch.linspace(-9, 9, 501, dtype=dtype, device=DEVICE), extremes, -extremes])
    got = tg.gemm(ones(1, 1, dtype=dtype), x[None], activation=activation)[0]
    exact = reference.gemm(ones(1, 1), x[None], activation=activation)[0]
    assert ((got - exact).abs() <= 4 * torch.finfo(dtype).eps * x.abs().maximum(exact.abs())).all()

    special = tg.gemm(
        tensor([[torch.nan], [torch.inf]], dtype), ones(1, 1, dtype=dtype), activation=activation
    )
    assert special[0].isnan()
    is_bounded = exact.max() < 1e30 / 2
    assert special[1] == (exact.max() if is_bounded else torch.inf)


def test_a_vector_scale_is_per_row_and_a_bias_per_column():
    got = tg.gemm(ones(2, 1), ones(1, 2), a_scale=tensor([1, 2]), bias=tensor([10, 20]))
    assert got.tolist() == [[11, 21], [12, 22]]


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "c_shape"),
    [
        ((3, 5), (5,), (3,)),
        ((5,), (5, 3), (3,)),
        ((5,), (2, 5, 3), (2, 1)),
        ((3, 3, 5), (5,), (3,)),
        ((5,), (3, 5, 3), (3,)),
        ((5,), (5,), ()),
        ((3, 5), (5, 3), (3, 1)),
        ((3, 3, 5), (5, 3), (3, 3)),
    ],
    ids=str,
)
def test_c_broadcasts_to_the_result(a_shape, b_shape, c_shape):
    check_gemm(random(*a_shape), random(*b_shape), random(*c_shape), beta=2, b_scale=random())


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.int16,
        torch.int64,
        torch.bfloat16,
        torch.float64,
        torch.float8_e4m3fn,
    ],
    ids=str,
)
def test_terms_may_have_any_real_dtype(dtype):
    check_gemm(random(5, 7), random(7, 6), random(5, 6, dtype=dtype), bias=random(6, dtype=dtype))


@every_dtype
def test_an_empty_k_still_runs_the_epilogue(dtype):
    a, b = ones(3, 0, dtype=dtype), ones(0, 5, dtype=dtype)
    assert (tg.gemm(a, b, ones(3, 5, dtype=dtype), beta=2) == 2).all()


def test_beta_zero_never_reads_c():
    assert (tg.gemm(ones(3, 4), ones(4, 5), ones(3, 5) * torch.nan, beta=0) == 4).all()


def test_float64_scalars_keep_every_bit():
    one = ones(1, 1, dtype=torch.float64)
    assert tg.gemm(one, one, alpha=0.1).item() == 0.1
    assert tg.gemm(one, one * 0, one, beta=0.1).item() == 0.1


def test_scaling_comes_before_the_narrow_result():
    a, b = 16 * ones(2, 64, dtype=torch.float16), 127 * ones(64, 2, dtype=torch.float16)
    assert (tg.gemm(a, b, b_scale=tensor(1 / 128)) == 1016).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"alpha": 2, "activation": "relu", "bias": torch.int64}, torch.int32),
        ({"beta": 2.0}, torch.int32),
        ({"c": torch.int32, "beta": 2}, torch.int32),
        ({"alpha": 1.0}, torch.float32),
        ({"c": torch.int32, "beta": 2.0}, torch.float32),
        ({"c": torch.float16, "beta": 0}, torch.float32),
        ({"a_scale": torch.float64}, torch.float32),
        ({"activation": "silu"}, torch.float32),
    ],
    ids=str,
)
def test_int8_result_type(options, expected):
    made = {k: ones(2, dtype=v) if isinstance(v, torch.dtype) else v for k, v in options.items()}
    assert tg.gemm(ones(2, 2, dtype=I8), ones(2, 2, dtype=I8), **made).dtype == expected


def test_integer_epilogue_is_exact_and_saturates():
    a, b = tensor([[127], [-128], [0]], I8), tensor([[127]], I8)
    got = tg.gemm(a, b, alpha=1_000_000, bias=tensor([2**24 + 1], torch.int32))
    assert got.flatten().tolist() == [2**31 - 1, -(2**31), 2**24 + 1]


def test_the_largest_int8_sum_is_exact():
    a = -128 * ones(131_071, dtype=torch.int16)
    config = tg.TileConfig(16, 16, 1024, num_stages=2, split_k=2)
    assert tg.matmul(a.to(I8), a.to(I8), config=config).item() == 131_071 * 16384


@pytest.mark.parametrize("out_dtype", [torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_casts_round_half_to_even_and_saturate(out_dtype):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 126.5, 127.5, 300, -300, 8388609, 4194304.5]
    values = tensor([*values, 2**31 - 128, 2**31, -(2**31), 1e20, torch.inf, -torch.inf, torch.nan])
    a, b = ones(1, 1, dtype=I8), ones(1, len(values), dtype=I8)
    limits = torch.iinfo(out_dtype)
    expected = values.double().round().nan_to_num(0).clamp(limits.min, limits.max)
    assert torch.equal(tg.gemm(a, b, b_scale=values, out_dtype=out_dtype)[0].double(), expected)
    check_gemm(random(9, 3, dtype=I8), random(3, 9, dtype=I8), out_dtype=out_dtype)


@every_dtype
@pytest.mark.parametrize("out_dtype", [*DTYPES[:4], torch.float8_e5m2], ids=str)
def test_any_float_result(dtype, out_dtype):
    a, b = random(9, 3, dtype=dtype), random(3, 9, dtype=dtype)
    got = tg.matmul(a, b, out_dtype=out_dtype)
    assert got.dtype == out_dtype
    assert accuracy.error_ratio(got, a, b) <= 1


def test_in_place_on_a_cold_cache(cold_cache):
    a, c = ones(16, 16), ones(16, 16)
    assert (tg.gemm(a, a, c, out=c) == 17).all()
    assert (tg.gemm(a, a, c[:], out=c) == 33).all()


def test_disjoint_blocks_of_one_matrix():
    matrix = random(12, 12, dtype=torch.float64)
    a, b, c = matrix[4:, :4], matrix[:4, 4:], matrix[4:, 4:]
    before = c.clone()
    tg.gemm(a, b, c, alpha=-1, out=c)
    assert accuracy.error_ratio(c, a, b, before, alpha=-1) <= 1


def test_interleaved_views_are_disjoint():
    matrix = ones(4, 8)
    tg.matmul(matrix[:, ::2], matrix[:, ::2], out=matrix[:, 1::2])
    assert matrix[0].tolist() == [1, 4] * 4
    woven = ones(16).as_strided((3, 2), (2, 3))  # strides interleave, elements do not
    assert (tg.matmul(ones(3, 2), ones(2, 2), out=woven) == 2).all()


@pytest.mark.parametrize("operation", [tg.gemm, tg.gather_scatter_gemm])
def test_beta_does_not_scale_out(operation):
    a, x = ones(2, 2), 5 * ones(2, 2)
    with pytest.raises(ValueError, match=r"beta is 2 and there is no c.* c=x"):
        operation(a, a, beta=2, out=x)
    assert (operation(a, a, x, beta=2, out=x) == 12).all()
    assert (operation(a, a, beta=0, out=x) == 2).all()
