from random import Random

import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.ops.syrk.calls import check_syrk, filled, matrix
from tests.support import DEVICE, DTYPES, any_layout, ones, poisoned, random, relaid, tensor
from tritongemm.core.triangle import FILLS

COMPLEX = [torch.complex64, torch.complex128]
TYPES = [*DTYPES, *COMPLEX, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2]
TYPES += [tg.int1, tg.uint1, tg.int3, tg.int4, tg.uint7]
every_fill = pytest.mark.parametrize("fill", FILLS)


def test_by_hand():
    a, c = tensor([[1, 2], [3, 4]]), tensor([[10, 20], [30, 40]])
    assert tg.syrk(a, c, alpha=2, beta=-1).tolist() == [[0, 2], [-8, 10]]
    assert tg.syrk(a, c, alpha=2, beta=-1, fill="lower").tolist() == [[0, 20], [-8, 10]]
    assert tg.syrk(a, fill="upper").tolist() == [[5, 11], [0, 25]]
    assert tg.syrk(a, fill="upper", out=c).tolist() == [[5, 11], [30, 25]]
    z = tensor([[1 + 2j], [3 - 1j]], torch.complex64)
    assert tg.syrk(z).tolist() == [[5, 1 + 7j], [1 - 7j, 10]]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type(dtype):
    check_syrk(matrix(dtype, 2, 37, 70))


@pytest.mark.parametrize("precision", ["ieee", "tf32", "tf32x3", "emulated"])
def test_every_precision_is_symmetric(precision):
    check_syrk(random(70, 90), precision=precision)


@every_fill
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["rows", "columns"])
def test_in_place_on_a_c_that_is_not_symmetric(order, dtype, fill):
    c = relaid(matrix(dtype, 37, 37), order, pitch_multiple=8)
    check_syrk(matrix(dtype, 37, 20), c, alpha=-1, beta=0.5, fill=fill, out=c)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sweep
def test_random_call(seed):
    rng = Random(seed)
    dtype, fill = rng.choice([*DTYPES, *COMPLEX, tg.int2, tg.uint4]), rng.choice(FILLS)
    batch, n, k = rng.choice([(), (), (2,), (2, 1, 2)]), rng.randint(1, 90), rng.randint(0, 140)
    a, options = matrix(dtype, *batch, n, k), {"alpha": rng.choice([1, -2])}
    if isinstance(a, torch.Tensor):
        a = relaid(a, **any_layout(rng, a.ndim))
    result, c = dtype if dtype in [*DTYPES[:4], *COMPLEX] else torch.int32, None
    if dtype in COMPLEX:
        a, options["alpha"] = a.conj() if seed % 2 else a, rng.choice([1, -2, 1 - 0.5j])
    if rng.random() < 0.6:
        shape = rng.choice([(*batch, n, n), (n, n), (n,), (n, 1)])
        c = matrix(torch.int8 if result == torch.int32 else result, *shape)
        c, options["beta"] = relaid(c, **any_layout(rng, c.ndim)), rng.choice([1, 0, 3])
    out = rng.choice([None, poisoned((*batch, n, n), result, **any_layout(rng, len(batch) + 2))])
    tiles = tg.tile_configs(a, c=c, of=tg.syrk, fill=fill, out=out, **options)[:8]
    config = None if dtype in COMPLEX else rng.choice([None, *tiles])
    check_syrk(a, c, fill=fill, out=out, config=config, **options)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4), (3, 1, 4)])
@every_fill
def test_empty_and_single_rows(shape, fill):
    check_syrk(random(*shape), fill=fill)


@pytest.mark.parametrize("shape", [(3, 1, 4), (3, 5, 4)])
def test_a_batch_of_one_matrix_keeps_its_squares(shape):
    check_syrk(random(1, 1, 4).expand(shape))


def test_with_beta_0_only_the_other_triangle_shows_c():
    c = torch.full((3, 3), torch.nan, device=DEVICE)
    got = tg.syrk(ones(3, 2), c, beta=0, fill="lower")
    assert torch.equal(got.isnan(), ~filled(3, "lower"))


def test_the_other_triangle_is_cast_as_a_result_is():
    c = tensor([[0, 1e10, torch.nan], [0, 0, -2.5], [0, 0, 0]])
    got = tg.syrk(ones(3, 2, dtype=torch.int8), c, fill="lower", out_dtype=torch.int8)
    assert got.tolist() == [[2, 127, 0], [2, 2, -2], [2, 2, 2]]


def test_results_that_no_kernel_stores():
    x = draw(tg.int2, 9, 5)
    exact = tg.syrk(x)
    assert torch.equal(tg.syrk(x, out_dtype=tg.int4).unpack(), exact.clamp(-8, 7).to(torch.int8))
    out = ones(9, 9).to(torch.float8_e4m3fn)
    tg.syrk(x.float(), fill="upper", out=out)
    assert torch.equal(out.float(), exact.where(filled(9, "upper"), 1).to(out.dtype).float())


def test_a_sum_beyond_int32():
    a = torch.full((2, 2**17 + 9), -128, dtype=torch.int8, device=DEVICE)
    assert tg.syrk(a, out_dtype=torch.int64).tolist() == [[2**14 * a.shape[1]] * 2] * 2


def test_a_complex_row_with_infinity_has_a_real_diagonal():
    got = tg.syrk(tensor([[complex(torch.inf, 1)], [1]], torch.complex64))
    assert got.diagonal().tolist() == [torch.inf, 1]


def test_new_sizes_share_a_plan():
    for n in (70, 100, 128, 65):
        check_syrk(random(n, 40), config=tg.TileConfig(16, 32, 32))


def test_autocast_and_batch_invariance():
    with torch.autocast(DEVICE, dtype=torch.float16):
        assert tg.syrk(random(3, 4)).dtype == torch.float16
    with tg.batch_invariant():
        check_syrk(random(40, 50, dtype=torch.float16))
        check_syrk(random(40, 50))


def test_explain_counts_one_triangles_tiles():
    a = torch.empty(1024, 64, dtype=torch.float64, device="meta")
    plan = tg.explain(a, of=tg.syrk, config=tg.TileConfig(64, 128, 16), arch="sm_90")
    assert "72 of them" in str(plan)  # of 16 by 8


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": ones(3)}, ValueError, r"a has shape \[3\]; it must be \[..., N, K\]"),
        ({"a": [[1.0]]}, TypeError, "a must be a torch.Tensor"),
        ({"a": ones(3, 4).int()}, TypeError, "a is torch.int32; it must be packed integers, or"),
        ({"a": tg.pack(ones(3, 4), tg.float4)}, TypeError, "a is tritongemm.float4"),
        ({"a": tg.pack(ones(3, 4).int(), tg.int2).T}, ValueError, "pass it without .T"),
        ({"fill": "L"}, ValueError, "fill must be one of"),
        ({"c": ones(3, 4)}, ValueError, r"c has shape \[3, 4\], which must broadcast to \[3, 3\]"),
        ({"out": ones(4, 4)}, ValueError, r"out has shape \[4, 4\]"),
        ({"out": ones(4, 4), "fill": "lower"}, ValueError, r"out has shape \[4, 4\]"),
        ({"out": ones(3, 3), "beta": 2, "fill": "lower"}, ValueError, "pass c=x"),
        ({"alpha": 1j}, TypeError, "alpha must be a real number"),
        ({"precision": "fast"}, ValueError, "precision is 'fast'"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        tg.syrk(**{"a": ones(3, 4)} | changes)


def test_out_may_not_be_a_or_the_transpose_of_c():
    x = ones(3, 3)
    with pytest.raises(ValueError, match="out shares memory with a"):
        tg.syrk(x, out=x, fill="lower")
    with pytest.raises(ValueError, match="out shares memory with c"):
        tg.syrk(ones(3, 2), x.T, out=x, fill="lower")
    assert x.eq(1).all()
