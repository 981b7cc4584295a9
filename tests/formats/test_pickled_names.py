"""Old pickles load, and new ones name only public paths."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import tritongemm as tg
from tests.formats.stored.write_old_names import objects
from tests.support import run_python

STORED = Path(__file__).parent / "stored"


def test_a_pickle_that_names_old_modules_loads_in_a_new_process():
    program = f"""
import pathlib, pickle
loaded = pickle.loads(pathlib.Path({str(STORED / "old_names.pickle")!r}).read_bytes())
from tests.formats.stored.write_old_names import objects
assert loaded == objects(), loaded
"""
    finished = run_python("-c", program)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.each_torch
def test_a_packed_tensor_that_starts_blank_loads_with_weights_only():
    packed = torch.load(STORED / "blank_packed_tensor.pt", weights_only=True)["p"]
    assert (packed.dtype, packed.unpack().tolist()) == (tg.int4, [[1], [-2], [3]])


@pytest.mark.each_torch
def test_a_new_pickle_names_only_public_paths():
    linear = tg.nn.Linear(64, 8)
    layers = [linear, tg.nn.QuantLinear.from_linear(linear, tg.uint4, group_size=32)]
    data = pickle.dumps([objects(), layers, tg.pack(torch.ones(3, dtype=torch.int8), tg.int2)], 2)
    names = [name.split() for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"]
    ours = {(module, name) for module, name in names if module.startswith("tritongemm")}
    public = {(module.__name__, name) for module in (tg, tg.nn) for name in module.__all__}
    assert {("tritongemm", "TileConfig"), ("tritongemm.nn", "QuantLinear")} <= ours <= public
    assert pickle.loads(data)[0] == objects()
