import io

import pytest
import torch

import tritongemm as tg
from tests.minifloats import FLOAT4_VALUES, every_code
from tests.support import DEVICE, ones, tensor

CODES = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]


def test_the_bytes_are_e2m1_with_the_even_value_in_the_low_nibble():
    values = every_code(tg.float4)
    assert tg.pack(values, tg.float4).to_bytes().tolist() == CODES
    unpacked = tg.PackedTensor.from_bytes(tensor(CODES, torch.uint8), tg.float4).unpack()
    assert unpacked.dtype == torch.float32
    assert torch.equal(unpacked.view(torch.int32), values.view(torch.int32))


def test_it_is_saved_and_loaded():
    torch.save(tg.pack(tensor([FLOAT4_VALUES[:7]]), tg.float4).T, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (loaded.dtype, loaded.unpack()[:, 0].tolist()) == (tg.float4, FLOAT4_VALUES[:7])


@pytest.mark.parametrize("value", [5, 0.25, 7, torch.inf, torch.nan])
def test_a_value_that_it_lacks_is_named(value):
    with pytest.raises(ValueError, match=r"x\[0, 1\] is"):
        tg.pack(tensor([[1, value]]), tg.float4)


def test_unchecked_values_become_the_nearest():
    x = tensor([0.25, 0.3, 0.75, 2.5, 3.5, 5, 5.1, -100, torch.nan])
    assert tg.pack(x, tg.float4, check_range=False).unpack().tolist() == [
        0,
        0.5,
        1,
        2,
        4,
        4,
        6,
        -6,
        0,
    ]


def test_a_module_refuses_the_state_of_int4():
    floats, integers = (tg.pack(ones(2, 4, dtype=torch.int8), x) for x in (tg.float4, tg.int4))
    with pytest.raises(RuntimeError, match=r"4 int4; the module has rows of 4 float4"):
        floats.load_state_dict(integers.state_dict())


def test_integer_operations_refuse_it():
    x, images = (tg.pack(ones(*shape), tg.float4) for shape in ((2, 4), (1, 2, 2, 4)))
    integers = torch.ones(4, 2, dtype=torch.int8, device=DEVICE)
    for call in (
        lambda: tg.matmul(x, x.T),
        lambda: tg.matmul(integers.T, x.T),
        lambda: tg.matmul(integers.T, integers, out_dtype=tg.float4),
        lambda: tg.conv2d(images, images),
        lambda: tg.binary_scores(x, x),
    ):
        with pytest.raises(TypeError, match="float4"):
            call()
