"""`quantize` against the same rule in torch."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

import tritongemm as tg
from tests.minifloats import E4M3, E5M2, FLOAT4_VALUES, anywhere, assert_equal, every_code
from tests.support import DEVICE, ones, random, tensor
from tritongemm.formats.tensor import plain

LARGEST = {E4M3: 448, E5M2: 57344, torch.int8: 127, tg.int4: 7, tg.int2: 1, tg.float4: 6}
every_type = pytest.mark.parametrize("dtype", LARGEST, ids=str)


def nearest(ratios, dtype):
    if dtype == tg.float4:  # the even codes come first, so that they win ties
        table = tensor(FLOAT4_VALUES[::2] + FLOAT4_VALUES[1::2])
        return table[(ratios.abs()[..., None] - table).abs().argmin(-1)] * ratios.sign()
    return ratios.to(dtype).float() if dtype.is_floating_point else ratios.round()


def expected(x, dtype, size, rows):
    m, k = x.shape[-2:]
    size = size or k
    padded = F.pad(x.float(), (0, -k % size, 0, -m % rows))
    largest = padded.unflatten(-1, (-1, size)).unflatten(-3, (-1, rows)).abs().amax((-1, -3))
    scale = largest / tensor(LARGEST[dtype])
    each = scale.repeat_interleave(rows, -2).repeat_interleave(size, -1)[..., :m, :k]
    return nearest(x.float() / each, dtype), scale


def check(x, dtype, size=None, rows=1):
    values, scale = tg.quantize(x, dtype, group_size=size, group_rows=rows)
    assert (values.dtype, scale.dtype, scale.is_contiguous()) == (dtype, torch.float32, True)
    for got, right in zip((plain(values), scale), expected(x, dtype, size, rows), strict=True):
        assert_equal(got, right)


@every_type
@pytest.mark.parametrize(("size", "rows"), [(None, 1), (128, 1), (128, 128)])
def test_values_are_the_nearest_with_ragged_last_blocks(dtype, size, rows):
    check(random(130, 300, dtype=torch.float16), dtype, size, rows)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_any_call(seed):
    rng = Random(seed)
    shape = *rng.choice([(), (), (2,), (2, 3)]), rng.choice([1, 5, 70]), rng.choice([1, 48, 333])
    x = anywhere(rng, random(*shape, dtype=rng.choice([torch.bfloat16, torch.half, torch.float])))
    check(x, rng.choice([*LARGEST]), rng.choice([None, 3, 16, 96, 512]), rng.choice([1, 1, 3, 128]))


@pytest.mark.parametrize(("shape", "rows"), [((2, 40_000), 1), ((90, 300), 90)])
def test_a_block_may_be_larger_than_a_program_holds(shape, rows):
    check(random(*shape), E4M3, None, rows)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, tg.float4], ids=str)
def test_every_code_and_every_tie_rounds_to_even(dtype):
    codes = every_code(dtype).float()
    codes = codes[codes.isfinite()].sort().values
    check(torch.cat([codes, (codes[1:] + codes[:-1]) / 2])[None], dtype)


@pytest.mark.parametrize("power", [-120, -60, 0, 60, 124])
def test_values_do_not_depend_on_the_range(power):
    check(random(40, 256) * 2.0**power, tg.int2 if power > 0 else E4M3, 64)


@every_type
def test_zeros_inf_and_nan_stay_in_their_blocks(dtype):
    x = tensor([[0, 0, 1, torch.inf, torch.nan, 1, -3, 0, 2**-149, 0]])
    values, scale = tg.quantize(x, dtype, group_size=2)
    assert plain(values)[0, :8].tolist() == [0, 0, 0, 0, 0, 0, -LARGEST[dtype], 0]
    assert scale[0, :3].tolist() == [0, torch.inf, torch.inf]
    assert plain(values).float().isfinite().all()


def test_a_block_with_nan_multiplies_to_nan():
    x = ones(2, 256)
    x[1, 200] = torch.nan
    values, scale = tg.quantize(x, E4M3, group_size=128)
    y = tg.gemm(values, ones(256, 1).to(E4M3), a_scale=scale, group_size=128)
    assert_equal(y, tensor([[256], [torch.nan]]))


def test_signs_have_the_mean_magnitude_as_their_scale():
    values, scale = tg.quantize(tensor([[1, -3, 0, 4, -5]]), tg.int1, group_size=4)
    assert (values.unpack().tolist(), scale.tolist()) == ([[1, -1, 1, 1, -1]], [[2, 5]])


@pytest.mark.parametrize(
    ("shape", "size", "scale_shape"),
    [
        ((7,), None, (1,)),
        ((7,), 4, (2,)),
        ((0, 7), 4, (0, 2)),
        ((3, 0), None, (3, 1)),
        ((3, 0), 4, (3, 0)),
    ],
)
def test_vectors_and_empty_tensors(shape, size, scale_shape):
    values, scale = tg.quantize(ones(*shape, dtype=torch.float64), torch.int8, group_size=size)
    assert (values.shape, scale.shape) == (shape, scale_shape)
    assert (values == 127).all()


@pytest.mark.parametrize(
    ("x", "dtype", "options", "error", "message"),
    [
        (ones(2, dtype=torch.int8), E4M3, {}, TypeError, "x is torch.int8"),
        (ones(2), tg.uint4, {}, TypeError, "dtype is tritongemm.uint4"),
        (ones(2), torch.float16, {}, TypeError, "dtype is torch.float16"),
        (ones(2).sum(), E4M3, {}, ValueError, "needs an axis"),
        (ones(2), E4M3, {"group_size": 0}, ValueError, "group_size is 0"),
        (ones(2), E4M3, {"group_rows": 2.0}, TypeError, "group_rows must be an int"),
    ],
)
def test_bad_arguments(x, dtype, options, error, message):
    with pytest.raises(error, match=message):
        tg.quantize(x, dtype, **options)


@pytest.mark.parametrize("dtype", [E4M3, tg.float4], ids=str)
def test_it_compiles_with_its_gemm(dtype):
    def both(x, w):
        values, scale = tg.quantize(w, dtype, group_size=32)
        return tg.gemm(x, values.T, b_scale=scale.T, group_size=32)

    x, w = random(3, 64, dtype=torch.float16), random(5, 64)
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x, w), both(x, w))


def test_stored_programs_still_find_their_operator():
    values, scale = torch.ops.tritongemm.quantize_rows(torch.tensor([[14.0, -4]], device=DEVICE), 4)
    assert (values.tolist(), scale.tolist()) == ([[7, -2]], [[2]])
