"""Products of packed, int8 and uint8 operands, as a user calls them."""

import itertools
import random

import pytest
import torch

import tritongemm as tg
from tests.integers import (
    INTEGERS,
    PACKED,
    as_a,
    as_b,
    check_epilogue,
    check_product,
    draw,
    values_of,
)
from tests.support import DEVICE, GPU, embed, relaid, tensor
from tritongemm.bench.cases import Case
from tritongemm.formats.tensor import content_of
from tritongemm.testing import reference

Tile = tg.TileConfig
PATHS = ["planes", "widen", "int8"]


def on(path, **fields):
    return Tile(32, 32, 256, loop="pointer", path=path, **fields)


def test_the_example_of_the_contract():
    x, w = tensor([[0, 1, 2, 3]], torch.int64), tensor([[1, -1, 1, 1], [-1] * 4], torch.int64)
    got = tg.matmul(tg.pack(x, tg.uint2), tg.pack(w, tg.int1).T)
    assert (got.dtype, got.tolist()) == (torch.int32, [[4, -6]])


@pytest.mark.parametrize("a_type", INTEGERS, ids=str)
@pytest.mark.sweep
def test_every_pair_of_types(a_type):
    for b_type in INTEGERS:
        check_product(a_type, b_type, 5, 9, 129)


@pytest.mark.sweep
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,))]
)
def test_batches(path, a_batch, b_batch):
    batches = {"a_batch": a_batch, "b_batch": b_batch}
    check_product(tg.int2, tg.int1, 3, 5, 40, config=on(path), **batches)
    check_product(torch.int8, tg.int1, 1, 1, 40, config=on(path), **batches)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 5), (3, 0, 5), (3, 5, 0), (1, 1, 1)])
def test_empty_and_single(path, m, n, k):
    check_product(tg.int1, tg.int4, m, n, k, config=on(path))


@pytest.mark.parametrize("path", PATHS)
def test_vectors(path):
    v, w = draw(tg.int2, 50), draw(tg.int1, 2, 7, 50)
    exact = reference.gemm(w, v)
    assert torch.equal(tg.matmul(as_a(v, tg.int2), as_b(w, tg.int1), config=on(path)), exact)
    assert torch.equal(tg.matmul(as_a(w, tg.int1), as_b(v, tg.int2), config=on(path)), exact)
    assert tg.matmul(as_a(v, tg.int2), as_b(v, tg.int2), config=on(path)) == v.int().square().sum()


@pytest.mark.parametrize("path", PATHS)
def test_any_view_of_a_plain_operand_beside_a_packed_one(path):
    x, w = draw(torch.int8, 3, 45), draw(tg.int1, 4, 45)
    for view in (relaid(x, order=(1, 0)), relaid(x, step=2, offset=1), x[:1].expand(3, 45)):
        assert torch.equal(
            tg.matmul(view, as_b(w, tg.int1), config=on(path)), reference.gemm(view, w.T)
        )
    # One packed row against a b that only seems to be batched.
    b = x.T.expand(5, 45, 3)
    assert torch.equal(
        tg.matmul(as_a(w[:1], tg.int1), b, config=on(path)), reference.gemm(w[:1], b)
    )


def test_shared_bytes_with_gaps_between_rows():
    data = embed(draw(torch.uint8, 2, 3, 16), (160, 32, 1))
    packed = tg.PackedTensor.from_bytes(data, tg.int1, copy=False)
    assert content_of(packed).words.data_ptr() == data.data_ptr()
    exact = reference.gemm(packed.unpack(), packed.T.unpack())
    assert torch.equal(tg.matmul(packed, packed.T, config=on("planes")), exact)
    with pytest.raises(ValueError, match="out shares memory with a"):
        tg.matmul(packed, packed.T, out=data.view(torch.int32)[..., :3])


@pytest.mark.parametrize("path", PATHS)
def test_scales_bias_and_c(path):
    x, w = draw(tg.int2, 2, 6, 70), draw(tg.int1, 9, 70)
    terms = {"a_scale": torch.randn(6), "b_scale": torch.randn(9), "c": torch.randn(2, 6, 9)}
    terms = {name: term.to(DEVICE) for name, term in terms.items()}
    got = check_epilogue(x, tg.int2, w, tg.int1, config=on(path), activation="gelu", **terms)
    assert got.dtype == torch.float32
    integers = {"alpha": 3, "bias": draw(torch.int8, 9), "activation": "relu"}
    got = check_epilogue(x, tg.int2, w, tg.int1, config=on(path, split_k=2), **integers)
    assert got.dtype == torch.int32


@pytest.mark.sweep
@pytest.mark.parametrize("out_dtype", PACKED, ids=str)
def test_a_packed_result_is_what_pack_would_make(out_dtype):
    x, w = draw(torch.int8, 2, 5, 20), draw(tg.int3, 70, 20)
    alpha = len(values_of(out_dtype)) / 1024  # a power of two, so that ties are exact
    got = tg.gemm(x, as_b(w, tg.int3), alpha=alpha, out_dtype=out_dtype)
    exact = alpha * reference.gemm(x, w.T)
    if out_dtype == tg.int1:
        expected = torch.where(exact >= 0, 1, -1)
    else:
        expected = exact.round().clamp(min(values_of(out_dtype)), max(values_of(out_dtype))).long()
    assert (got.shape, got.dtype) == (exact.shape, out_dtype)
    for ours, theirs in zip(content_of(got), content_of(tg.pack(expected, out_dtype)), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("as_vector", [False, True], ids=["matrix", "vector"])
@pytest.mark.parametrize(
    ("out_dtype", "expected"),
    [
        (tg.int1, [1, -1, 1, 1, 1, 1, -1, -1]),
        (tg.int3, [0, 0, 0, 2, 2, 3, -4, 0]),
        (tg.uint4, [0, 0, 0, 2, 2, 15, 0, 0]),
    ],
    ids=str,
)
def test_the_cast_rounds_to_even_saturates_and_drops_nan(out_dtype, expected, as_vector):
    c = tensor([0, -0.25, 0.5, 1.5, 2.5, torch.inf, -1e30, torch.nan])
    zeros = torch.zeros(8, 3, dtype=torch.int8, device=DEVICE)
    a, b = (zeros, zeros[0]) if as_vector else (zeros[0], zeros.T)
    assert tg.gemm(a, b, c, out_dtype=out_dtype).unpack().tolist() == expected


@pytest.mark.parametrize("out_dtype", [torch.int16, torch.int8, torch.uint8, tg.int7], ids=str)
def test_narrow_results_saturate(out_dtype):
    x, w = draw(tg.uint7, 4, 300), draw(tg.int7, 33, 300)
    got = check_epilogue(x, tg.uint7, w, tg.int7, out_dtype=out_dtype)
    assert got.dtype == out_dtype


@pytest.mark.parametrize("split_k", [1, 2])
def test_layers_chain(split_k):
    x, first, second = draw(tg.uint2, 7, 300), draw(tg.int1, 45, 300), draw(tg.int1, 6, 45)
    options = {"alpha": 0.125, "out_dtype": tg.uint2, "config": on("planes", split_k=split_k)}
    hidden = tg.gemm(as_a(x, tg.uint2), as_b(first, tg.int1), **options)
    expected = (reference.gemm(x, first.T) / 8).round().clamp(0, 3) @ second.T.double()
    assert torch.equal(tg.matmul(hidden, as_b(second, tg.int1), config=on("planes")), expected)


def test_terms_that_kernels_cannot_read_still_give_a_packed_result():
    x, w = draw(tg.int2, 3, 20), draw(tg.int2, 5, 20)
    bias = torch._neg_view(draw(tg.int3, 5).float())
    check_epilogue(x, tg.int2, w, tg.int2, bias=bias, out_dtype=tg.int3)


def test_float_terms_get_gradients():
    x, w = draw(tg.int2, 3, 20), draw(tg.int1, 5, 20)
    scale = torch.randn(5, device=DEVICE, requires_grad=True)
    tg.gemm(as_a(x, tg.int2), as_b(w, tg.int1), b_scale=scale).sum().backward()
    assert torch.equal(scale.grad, reference.gemm(x, w.T).sum(0))
    assert tg.gemm(x, w.T, b_scale=scale, out_dtype=tg.int2).shape == (3, 5)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_products(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    a_type, b_type = rng.choice(INTEGERS), rng.choice(PACKED)
    m, n, k = (rng.choice([1, 2, 31, 33, 64, 100]) for _ in range(3))
    x, w = draw(a_type, *rng.choice([(), (2,)]), m, k), draw(b_type, n, k)
    tiles = tg.tile_configs(as_a(x, a_type), as_b(w, b_type), out_dtype=tg.int4)
    options = {"alpha": 2.0 ** -rng.randrange(8), "out_dtype": rng.choice([None, *PACKED])}
    check_epilogue(x, a_type, w, b_type, config=rng.choice(tiles[:8]), **options)


def test_explain_names_the_path(cold_cache):
    def plan(kind, arch, m=8192):
        return tg.explain(*Case(kind, m, 8192, 8192, "nt").operands("meta"), arch=arch)

    expected = {
        ("uint1", "sm_90", 8192): ("planes", "wgmma.m64n128k256.b1.b1.and.popc", 0),
        ("w1a4", "sm_90", 8192): ("planes", "wgmma.m64n256k256.b1.b1.and.popc", 1),
        ("int3", "sm_90", 8192): ("int8", "wgmma.m64n{}k32", 2),
        ("int4", "sm_90", 8192): ("int8", "wgmma.m64n{}k32", 2),
        ("int4", "sm_90", 16): ("widen", "mma.sync.m16n8k32.s8.s8", 0),
        ("int1", "sm_80", 8192): ("planes", "mma.sync.m16n8k256.b1.b1.and.popc", 0),
        ("w4a4", "sm_89", 8192): ("int4", "mma.sync.m16n8k64.u4.s4", 0),
        ("int1", "sm_120", 8192): ("int8", "mma.sync.m16n8k32", 2),
    }
    for case, (path, instruction, copies) in expected.items():
        found = plan(*case)
        assert (found.config.path, found.instruction, len(found.copies)) == (
            path,
            instruction.format(found.config.mma_n),
            copies,
        )
        assert f"path         {path}: " in str(found)


@pytest.mark.parametrize(
    ("kind", "arch", "path"),
    [("int1", "sm_90", "planes"), ("int7", "sm_90", "int8"), ("int4", "sm_80", "int4")],
)
def test_a_tile_that_names_no_path_gets_the_best(kind, arch, path):
    a, b = Case(kind, 4096, 4096, 4096, "nt").operands("meta")
    tile = Tile(128, 128, 256, num_stages=2)
    assert tg.explain(a, b, arch=arch, config=tile).config.path == path


def refused(error, message, a, b, **options):
    with pytest.raises(error, match=message):
        tg.gemm(a, b, **options)


def test_bad_arguments():
    x = draw(tg.int4, 6, 6)
    p, longer = tg.pack(x, tg.int4), tg.pack(draw(tg.int4, 6, 7), tg.int4)
    refused(ValueError, r"b has shape \[6, 6\] and is packed along N.*\.T", p, p)
    refused(ValueError, "a .* is packed along M; it must be packed along K", p.T, p.T)
    refused(ValueError, "inner sizes, 6 and 7, must be equal", p, longer.T)
    refused(TypeError, "a is tritongemm.int4 and b is torch.float32", p, x.float())
    refused(TypeError, "a is torch.int32 and b is tritongemm.int4", x.int(), p.T)
    refused(TypeError, "out must be a torch.Tensor", p, p.T, out=p)
    refused(TypeError, "bias must be a torch.Tensor", p, p.T, bias=p)
    refused(TypeError, "out is torch.int8 but out_dtype is", p, p.T, out=x, out_dtype=tg.int4)
    refused(TypeError, "out_dtype is tritongemm.int4", x.half(), x.half(), out_dtype=tg.int4)
    refused(ValueError, "two vectors has no axis to pack", x[0], x[0], out_dtype=tg.int4)
    refused(ValueError, "precision is 'tf32'", p, p.T, precision="tf32")
    refused(ValueError, "b is on meta", p, p.T.to("meta"))
    refused(ValueError, "path: planes needs a packed operand", x, x, config=on("planes"))
    refused(ValueError, "path: int4 needs operands of at most 4 bits", x, p.T, config=on("int4"))
    narrow = Tile(16, 16, 64, loop="pointer")
    refused(ValueError, "block_n is 16 and must be from 32", x, x, out_dtype=tg.int2, config=narrow)
    with pytest.raises(ValueError, match="path must be None or one of"):
        on("bits")


@pytest.mark.gpu
def test_the_first_call_under_graph_capture():
    x, first, second = draw(tg.uint2, 40, 520), draw(tg.int1, 72, 520), draw(tg.int1, 24, 72)
    weights = as_b(first, tg.int1), as_b(second, tg.int1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden = tg.gemm(tg.pack(x, tg.uint2), weights[0], alpha=0.125, out_dtype=tg.uint2)
        got = tg.matmul(hidden, weights[1])
    for _ in range(2):
        x.copy_(draw(tg.uint2, 40, 520))
        graph.replay()
        expected = (reference.gemm(x, first.T) / 8).round().clamp(0, 3) @ second.T.double()
        assert torch.equal(got, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not GPU.rates.bit, reason="needs 1-bit tensor cores")
@pytest.mark.parametrize(("kind", "copied_bits"), [("int1", 0), ("w2a2", 0), ("w1a4", 4)])
def test_planes_are_never_unpacked(kind, copied_bits):
    a, b = Case(kind, 2048, 2048, 16384, "nt").operands(DEVICE)
    out = tg.matmul(a, b)
    assert tg.explain(a, b).config.path == "planes"
    torch.cuda.reset_peak_memory_stats()
    tg.matmul(a, b, out=out)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra == 2048 * 16384 * copied_bits // 8


@pytest.mark.gpu
def test_offsets_past_int32():
    rows, length = 2**15 + 1, 2**16
    x = torch.ones(rows, length, dtype=torch.int8, device=DEVICE)
    x[-1, -1] = -1
    for dtype, path in itertools.product([tg.int1, tg.int4], [None, "int8"]):
        packed = tg.pack(x, dtype)
        tile = path and Tile(64, 64, 128, path=path)
        got = tg.matmul(packed, as_b(x[:2], dtype), config=tile)
        assert got[-2:].tolist() == [[length] * 2, [length - 2] * 2]
    assert packed.unpack()[-1, -2:].tolist() == [1, -1]


def test_compiled_functions_can_pack_and_multiply():
    x, w = draw(tg.uint2, 3, 40), draw(tg.int1, 5, 40)
    layer = torch.compile(lambda x, b: tg.matmul(tg.pack(x + 0, tg.uint2), b) + 1, backend="eager")
    assert torch.equal(layer(x, as_b(w, tg.int1)), reference.gemm(x, w.T) + 1)
