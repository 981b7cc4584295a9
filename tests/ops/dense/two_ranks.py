"""What each of two gloo processes runs: `python two_ranks.py RANK STORE`."""

import copy
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tritongemm as tg
from tests.interpreter import speed_up_interpreter
from tritongemm.testing import reference

WHOLE = Replicate()
SHAPES = {"a": (4, 6, 8), "b": (8, 10), "c": (6, 10), "a_scale": (6,), "b_scale": (), "bias": (10,)}


def multiply(mesh, shapes, placements, **options):
    """Checks the result and its gradients. Gives its placement, and the collectives before it."""
    whole = {name: torch.randn(shape).double().requires_grad_() for name, shape in shapes.items()}
    spread = {
        name: distribute_tensor(x.detach(), mesh, [placements.get(name, WHOLE)]).requires_grad_()
        for name, x in whole.items()
    }
    with CommDebugMode() as collectives:
        result = tg.gemm(**spread, **options)
    got, expected = result.full_tensor(), reference.gemm(**whole, **options)
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(expected)
    grads = [x.full_tensor() for x in torch.autograd.grad(got, list(spread.values()), grad)]
    torch.testing.assert_close(grads, torch.autograd.grad(expected, list(whole.values()), grad))
    return result.placements[0], collectives.get_total_counts()


def rows_columns_and_batch_need_no_collective(mesh):
    for name, axis, result in (("a", 0, 0), ("a", 1, 1), ("b", 1, 2)):
        found = multiply(mesh, SHAPES, {name: Shard(axis)}, alpha=0.5, beta=2, activation="silu")
        assert found == (Shard(result), 0), found


def k_adds_each_term_once_and_activates_after_the_sum(mesh):
    along_k = {"a": Shard(2), "b": Shard(0)}
    assert multiply(mesh, SHAPES, along_k, beta=2) == (Partial(), 0)
    assert multiply(mesh, SHAPES, along_k, activation="relu")[0] != Partial()


def a_gate_keeps_its_pairs_together(mesh):
    shapes = {"a": (6, 8), "b": (8, 12), "bias": (12,)}
    gate = {"activation": "silu", "gated": "halves"}
    assert multiply(mesh, shapes, {"a": Shard(0)}, **gate) == (Shard(0), 0)
    multiply(mesh, shapes | {"a": (2, 6, 8)}, {"a": Shard(1)}, **gate)
    multiply(mesh, shapes, {"b": Shard(1), "bias": Shard(0)}, **gate)
    multiply(mesh, shapes, {"a": Shard(1), "b": Shard(0)}, gated="interleaved")


def alike_terms_are_told_apart(mesh):
    for term in ("b_scale", "bias", "c"):
        multiply(mesh, {"a": (6, 8), "b": (8, 10), term: (10,)}, {"a": Shard(1), "b": Shard(0)})


def vectors_and_uneven_shards(mesh):
    for a, b in itertools.product([(7,), (5, 7)], [(7,), (3, 7, 5)]):
        for axes in ((0, 0), (len(a) - 1, max(0, len(b) - 2))):
            multiply(mesh, {"a": a, "b": b}, {"a": Shard(axes[0]), "b": Shard(axes[1])})


def integers_stay_exact(mesh):
    a, b, bias = (torch.randint(-128, 128, s, dtype=torch.int8) for s in ((4, 8), (8, 6), (6,)))
    spread = distribute_tensor(a, mesh, [Shard(1)]), distribute_tensor(b, mesh, [Shard(0)])
    exact = reference.gemm(a, b)
    assert torch.equal(tg.matmul(*spread).full_tensor(), exact)
    with_bias = tg.gemm(*spread, bias=distribute_tensor(bias, mesh, [WHOLE]))
    assert torch.equal(with_bias.full_tensor(), exact + bias)
    narrow = tg.matmul(*spread, out_dtype=torch.int8)
    assert torch.equal(narrow.full_tensor(), exact.clamp(-128, 127))


def long_integer_sums_saturate(mesh):
    a = torch.full((1, 33_026), 255, dtype=torch.uint8)
    spread = distribute_tensor(a, mesh, [Shard(1)]), distribute_tensor(a.T, mesh, [Shard(0)])
    assert tg.matmul(*spread, config=tg.TileConfig(16, 16, 1024)).full_tensor() == 2**31 - 1


def scales_by_group_follow_only_the_columns(mesh):
    a, b, scale = (torch.randint(-3, 4, shape) for shape in ((4, 64), (64, 6), (2, 6)))
    whole = {"a": a.half(), "b": b.char(), "b_scale": scale.half()}
    for axes in ({"a": 0}, {"b": 1}, {"a": 1, "b": 0}):
        spread = {
            name: distribute_tensor(x, mesh, [Shard(axes[name]) if name in axes else WHOLE])
            for name, x in whole.items()
        }
        got = tg.gemm(**spread, group_size=32).full_tensor()
        assert torch.equal(got, reference.gemm(**whole, group_size=32))


def block_scales_follow_only_the_rows(mesh):
    from torch.distributed.tensor import DTensor

    a, b = (torch.randint(-3, 4, shape).to(torch.float8_e4m3fn) for shape in ((4, 64), (64, 40)))
    scales = {
        "a_scale": torch.randint(4, (4, 2)).float(),
        "b_scale": torch.randint(4, (2, 2)).float(),
    }
    rows = DTensor.from_local(a.chunk(2)[mesh.get_local_rank()], mesh, [Shard(0)])
    spread = {name: distribute_tensor(x, mesh, [WHOLE]) for name, x in scales.items()}
    spread["b"] = DTensor.from_local(b, mesh, [WHOLE])
    got = tg.gemm(rows, **spread, group_size=32, out_dtype=torch.float32)
    assert got.placements == (Shard(0),)
    assert torch.equal(got.full_tensor(), reference.gemm(a, b, **scales, group_size=32))


def linear_layers_in_tensor_parallel(mesh):
    plain = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.GELU(), torch.nn.Linear(12, 6))
    ours = tg.nn.replace_linears(copy.deepcopy(plain), lambda _, x: tg.nn.Linear.from_linear(x))
    parallelize_module(ours, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    x = torch.randn(2, 5, 8)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), plain(x))
    with CommDebugMode() as collectives:
        got, expected = ours(x), plain(x)
    assert collectives.get_total_counts() == 1
    torch.testing.assert_close(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    grads = [parameter.grad.full_tensor() for parameter in ours.parameters()]
    torch.testing.assert_close(grads, [parameter.grad for parameter in plain.parameters()])


def quantized_layers_in_tensor_parallel(mesh):
    def shard(layer, style):
        return parallelize_module(copy.deepcopy(layer), mesh, style)

    def rounded(n=40, dtype=torch.float16, **options):
        return tg.nn.QuantLinear.from_linear(torch.nn.Linear(256, n, dtype=dtype), **options)

    words = [torch.randint(-(2**31), 2**31, x, dtype=torch.int32) for x in ((32, 40), (4, 5))]
    scales, g_idx = torch.rand(4, 40).half() / 64, torch.randperm(256) // 64
    e4m3 = torch.float8_e4m3fn
    for whole, tolerance in (
        (rounded(41, weight_dtype=tg.uint4), 2**-9),
        (rounded(weight_dtype=tg.uint3, group_size=None), 2**-9),
        (rounded(weight_dtype=tg.float4, group_size=16, scale_dtype=e4m3), 2**-9),
        (tg.nn.QuantLinear.from_gptq(*words, scales, g_idx), 2**-9),
        (rounded(weight_dtype=tg.int2, activation_dtype=tg.int7), 2**-4),
        (rounded(64, weight_dtype=e4m3, activation_dtype=e4m3, group_size=32), 2**-9),
    ):
        x = torch.randn(2, 3, 256).half().requires_grad_()
        grad = torch.randn_like(expected := whole(x))
        wanted = expected, *torch.autograd.grad(expected, [x, *whole.parameters()], grad)
        for style in (ColwiseParallel, RowwiseParallel):
            layer = shard(
                whole, style(input_layouts=WHOLE, output_layouts=WHOLE, use_local_output=False)
            )
            assert layer.qdata.to_local().numel() < 0.52 * whole.qdata.numel()
            assert torch.equal(layer.dequantize(), whole.dequantize())
            layer.load_state_dict(copy.deepcopy(layer.state_dict()))
            y = layer(x).to_local()
            of_x, *of_bias = torch.autograd.grad(y, [x, *layer.parameters()], grad)
            found = y, of_x, *(each.full_tensor() for each in of_bias)
            for got, exact in zip(found, wanted, strict=True):
                assert (got - exact).norm() <= tolerance * exact.norm(), (whole, style)

    pair = torch.nn.Sequential(rounded(256), torch.nn.GELU(), rounded())
    sharded = shard(pair, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with CommDebugMode() as collectives:
        got = sharded(x)
    assert collectives.get_total_counts() == 1
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    for result in (got, compiled(x)):
        torch.testing.assert_close(result, pair(x), atol=2**-10, rtol=2**-10)
    with pytest.raises(ValueError, match="for 2 ranks it must be a multiple of 192"):
        shard(rounded(group_size=96), RowwiseParallel())


if __name__ == "__main__":
    rank, store = int(sys.argv[1]), f"file://{sys.argv[2]}"
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    speed_up_interpreter()
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    for case in (
        rows_columns_and_batch_need_no_collective,
        k_adds_each_term_once_and_activates_after_the_sum,
        a_gate_keeps_its_pairs_together,
        alike_terms_are_told_apart,
        vectors_and_uneven_shards,
        integers_stay_exact,
        long_integer_sums_saturate,
        scales_by_group_follow_only_the_columns,
        block_scales_follow_only_the_rows,
        linear_layers_in_tensor_parallel,
        quantized_layers_in_tensor_parallel,
    ):
        case(mesh)
    dist.destroy_process_group()
