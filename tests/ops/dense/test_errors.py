"""Bad arguments get the right error, which names them, before anything is written."""

import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.support import ones, run_python

I8 = torch.int8
Tile = tg.TileConfig

# What replaces the good arguments of a 4x6x5 product, the error, and part of its message.
BAD = [
    (lambda: {"a": np.ones((4, 5))}, TypeError, "a must be a torch.Tensor.*torch.from_dlpack"),
    (lambda: {"b": None}, TypeError, "b must be a torch.Tensor"),
    (lambda: {"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
    (lambda: {"a": ones(4, 5).to_sparse()}, TypeError, "a must be a dense tensor"),
    (lambda: {"b": ones(5, 6).half()}, TypeError, "a is torch.float32 and b is torch.float16"),
    (lambda: {"a": ones(4, 5).int(), "b": ones(5, 6).int()}, TypeError, "int32.*float16"),
    (lambda: {"c": ones(4, 6).cfloat()}, TypeError, "c is torch.complex64"),
    (lambda: {"out_dtype": torch.float16}, TypeError, "out is torch.float32 but out_dtype"),
    (lambda: {"out_dtype": "float32"}, TypeError, "out_dtype must be a torch.dtype"),
    (lambda: {"out": None, "out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
    (
        lambda: {"a": ones(4, 5).to(I8), "b": ones(5, 6).to(I8), "out": ones(4, 6).bool()},
        TypeError,
        "out is torch.bool",
    ),
    (lambda: {"alpha": 1j}, TypeError, "alpha must be a real number"),
    (lambda: {"beta": ones(1)}, TypeError, "beta must be a real number"),
    (lambda: {"config": (64, 64, 32)}, TypeError, "config must be a tritongemm.TileConfig"),
    (lambda: {"a": ones()}, ValueError, "at least one dimension"),
    (lambda: {"b": ones(4, 6)}, ValueError, r"\[4, 5\] and b \[4, 6\].*5 and 4"),
    (lambda: {"a": ones(2, 4, 5), "b": ones(3, 5, 6)}, ValueError, "batch dimensions"),
    (lambda: {"a": ones(1, 4, 5)}, ValueError, r"out has shape \[4, 6\]; it must be \[1, 4, 6\]"),
    (lambda: {"c": ones(1, 4, 6)}, ValueError, r"c has shape \[1, 4, 6\]"),
    (lambda: {"c": ones(3, 6), "beta": 0}, ValueError, "c has shape"),
    (lambda: {"a_scale": ones(6)}, ValueError, r"a_scale has shape \[6\].*\[4, 1\]"),
    (lambda: {"b_scale": ones(4, 1)}, ValueError, r"b_scale has shape.*\[1, 6\]"),
    (lambda: {"bias": ones(4, 6)}, ValueError, "bias has shape"),
    (lambda: {"bias": ones(6).to("meta")}, ValueError, "bias is on meta"),
    (lambda: {"activation": "tanh"}, ValueError, "activation must be one of.*gelu_tanh"),
    (lambda: {"precision": "fast"}, ValueError, "precision is 'fast'.*tf32x3"),
    (
        lambda: {"a": ones(4, 5).half(), "b": ones(5, 6).half(), "precision": "tf32"},
        ValueError,
        "precision",
    ),
    (lambda: {"b_zero": ones(6)}, ValueError, "b_zero is for weight-only"),
    (lambda: {"group_size": 32}, ValueError, "group_size is for weight-only"),
    (lambda: {"a": ones(4, 5).to(I8), "b": ones(5, 6).to(I8), "alpha": 2**40}, ValueError, "alpha"),
    (lambda: {"a": ones(4, 5).requires_grad_()}, ValueError, "out cannot record gradients"),
    (lambda: {"config": Tile(8, 64, 32)}, ValueError, "block_m is 8.*\nThe nearest legal tile"),
    (lambda: {"config": Tile(96, 64, 32)}, ValueError, "block_m is 96 .* two, such as 64 or 128"),
    (lambda: {"config": Tile(64, 64, 32, extra_n=3)}, ValueError, "block_n is 67 and must be"),
    (lambda: {"activation": ["relu"]}, ValueError, "activation must be one of"),
    (lambda: {"config": Tile(256, 256, 32)}, ValueError, "512 registers"),
    (
        lambda: {"config": Tile(64, 64, 32, loop="mma_sync"), "precision": "tf32"},
        ValueError,
        "mma_sync needs int",
    ),
    (lambda: {"config": Tile(64, 64, 32, split_k=999)}, ValueError, "split_k is 999"),
]


@pytest.mark.parametrize(("bad", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_arguments(bad, error, message):
    out = ones(4, 6)
    tg.gemm(ones(4, 5), ones(5, 6), out=ones(4, 6))  # a known call must not let a like one through
    version = out._version
    with pytest.raises(error, match=message):
        tg.gemm(**{"a": ones(4, 5), "b": ones(5, 6), "out": out, **bad()})
    assert (out == 1).all()
    assert out._version == version


OVERLAPS = {
    "a": lambda x: {"a": x[:4], "out": x[:4]},
    "b": lambda x: {"b": x[3:7], "out": x[:4]},
    "bias": lambda x: {"bias": x[2], "out": x[:4]},
    "c, shifted": lambda x: {"c": x[1:5], "out": x[:4]},
    "c, transposed": lambda x: {"c": x[:4].T, "out": x[:4]},
    "c, broadcast": lambda x: {"c": x[0], "out": x[:4]},
    "c, retyped": lambda x: {"c": x[:4].view(torch.int32), "out": x[:4]},
    "itself, expanded": lambda x: {"out": x[0].expand(4, 4)},
    "itself, sliding": lambda x: {"out": x.as_strided((4, 4), (3, 1))},
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_overlapping_out(overlap):
    shared = ones(8, 4)
    with pytest.raises(ValueError, match=r"^out .*shares? memory"):
        tg.gemm(**{"a": ones(4, 4), "b": ones(4, 4), **OVERLAPS[overlap](shared)})
    assert (shared == 1).all()


def test_overlap_is_checked_on_every_call():
    a, b = ones(4, 4), ones(4, 4)
    tg.matmul(a, b, out=ones(4, 4))
    with pytest.raises(ValueError, match="out shares memory with b"):
        tg.matmul(a, b, out=b)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"block_k": 32.0}, TypeError, "block_k must be an int"),
        ({"num_stages": 0}, ValueError, "num_stages must be at least 1"),
        ({"extra_m": -64}, ValueError, "extra_m must be at least 0"),
        ({"loop": "fast"}, ValueError, "loop must be None or one of"),
    ],
)
def test_bad_tiles(fields, error, message):
    with pytest.raises(error, match=message):
        Tile(**{"block_m": 64, "block_n": 64, "block_k": 32, **fields})


def test_import_touches_no_gpu_and_cpu_tensors_need_the_interpreter():
    program = """
import torch, tritongemm
assert not torch.cuda.is_initialized()
tritongemm.matmul(torch.ones(2), torch.ones(2))
"""
    last_line = run_python("-c", program, TRITON_INTERPRET=None).stderr.splitlines()[-1]
    assert last_line.startswith("ValueError: a is on cpu")
    assert "TRITON_INTERPRET=1" in last_line
