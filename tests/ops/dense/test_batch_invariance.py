from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritongemm as tg
from tests import quantized
from tests.ops.gather_scatter.calls import index
from tests.support import DEVICE, random, run_python
from tritongemm.bench.cases import TYPES, Case
from tritongemm.core.hardware import GPUS
from tritongemm.core.invariance import is_batch_invariant
from tritongemm.testing import accuracy

ROWS, COUNTS = (3000, (1, 7, 64, 200, 1111)) if DEVICE == "cuda" else (70, (1, 33))
SIZES = [(960, 8256), (4160, 1024), (333, 4099)] if DEVICE == "cuda" else [(24, 520)]


def assert_invariant(multiply, x):
    """Rows move to other places in a tile, except in the interpreter, whose BLAS would notice."""
    with tg.batch_invariant():
        whole = multiply(x)
        for count in COUNTS:
            rows = (torch.randperm(len(x)) if DEVICE == "cuda" else torch.arange(count))[:count]
            assert torch.equal(multiply(x[rows]), whole[rows]), count
    return whole


@pytest.mark.parametrize(("n", "k"), SIZES)
@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "int8"])
def test_dense_rows(kind, n, k):
    dtype, precision = TYPES[kind]
    x, w = random(ROWS, k, dtype=dtype), random(n, k, dtype=dtype).T
    # A wide result shows a change in the sum's last bit.
    options = {"precision": precision, "bias": random(n), "b_scale": random(n)}
    wide = dtype if dtype.itemsize > 4 else torch.float32
    whole = assert_invariant(lambda rows: tg.gemm(rows, w, out_dtype=wide, **options), x)
    assert accuracy.error_ratio(whole, x, w, **options) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(960, 8256), (256, 1024)])
def test_tf32_rows_whether_the_weights_are_copied_or_not(n, k):
    w = random(k, n)
    assert_invariant(lambda rows: tg.matmul(rows, w, precision="tf32"), random(ROWS, k))


def test_complex_rows():
    x, w = (torch.randn(*s, dtype=torch.complex64, device=DEVICE) for s in ((ROWS, 96), (96, 40)))
    assert_invariant(lambda rows: tg.gemm(rows, w, alpha=0.3), x)


def test_rows_by_quantized_weights():
    n, k = SIZES[0][0], SIZES[0][1] // 128 * 128
    w, terms = quantized.weights(tg.int4, n, k), quantized.by_group(k, n, 128)
    x = random(ROWS, k, dtype=torch.float16)
    assert_invariant(lambda rows: tg.gemm(rows, w, out_dtype=torch.float32, **terms), x)


def test_a_tokens_weighted_sum_over_its_experts():
    n, k = 264, SIZES[0][1]
    experts = random(4, n, k, dtype=torch.float16).mT

    def layer(x):
        ids = x[:, :4].float().argsort(stable=True)[:, :3].flatten()
        order = ids.argsort(stable=True)
        tokens, offsets = order // 3, torch.bincount(ids, minlength=4).cumsum(0)
        routed = {"a_rows": tokens, "out_rows": tokens, "row_weights": x[tokens, 5].float()}
        shape = {"out_shape": (len(x), n), "out_dtype": torch.float32}
        return tg.gather_scatter_gemm(
            x, experts, offsets=index(offsets.tolist()), **routed, **shape
        )

    assert_invariant(layer, random(ROWS, k, dtype=torch.float16))


@pytest.mark.parametrize("arch", [gpu.name for gpu in GPUS.values()])
@pytest.mark.parametrize("kind", ["bf16", "tf32x3", "fp64", "int4-fp16"])
@pytest.mark.parametrize(("n", "k"), [(960, 16384), (1025, 4104)])
def test_m_changes_nothing_that_orders_a_sum(arch, kind, n, k):
    def order(m):
        case = Case(kind, m, n, k, "nt")
        tile = tg.explain(*case.operands("meta"), arch=arch, **case.options).config
        return (tile.loop, tile.split_k) if tile.loop == "wgmma" else tile

    with tg.batch_invariant():
        assert len({order(m) for m in (1, 9, 300, 100_000)}) == 1


def test_emulation_gives_way():
    a, b = Case("fp64", 8192, 8192, 8192).operands("meta")
    with tg.batch_invariant():
        assert not tg.explain(a, b, arch="sm_90", precision="emulated").most_moduli
    assert tg.explain(a, b, arch="sm_90", precision="emulated").most_moduli


def test_the_mode_nests_reaches_other_threads_and_ends_after_an_error():
    with tg.batch_invariant(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), tg.batch_invariant():
            raise KeyError
        assert pool.submit(is_batch_invariant).result()
    assert not is_batch_invariant()


@pytest.mark.each_torch
def test_a_block_inside_a_compiled_function(monkeypatch):
    from tritongemm.kernels.dispatch import invariant

    seen, real = [], invariant.tile_for
    monkeypatch.setattr(invariant, "tile_for", lambda problem: seen.append(1) or real(problem))

    @torch.compile(backend="eager")
    def layer(x, w):
        with tg.batch_invariant():
            return tg.matmul(x, w)

    layer(random(3, 41), random(41, 5))
    assert seen


@pytest.mark.parametrize(("value", "printed"), [("1", "True"), ("yes", "it can be 1, 0, or unset")])
@pytest.mark.sweep
def test_the_variable(value, printed):
    program = "from tritongemm.core.invariance import is_batch_invariant as on; print(on())"
    finished = run_python("-c", program, TRITONGEMM_BATCH_INVARIANT=value)
    assert printed in finished.stdout + finished.stderr
