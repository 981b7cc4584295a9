"""`pack` and `PackedTensor`, by the kernels and by numpy."""

import copy
import io
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.integers import PACKED, draw, values_of
from tests.support import DEVICE, embed, relaid, run_python
from tritongemm.formats import conversions, on_device, on_host
from tritongemm.formats.tensor import content_of

every_type = pytest.mark.parametrize("dtype", PACKED, ids=str)
SAVED = Path(__file__).parent / "version_1.pt"


@pytest.fixture(params=["kernels", "numpy"])
def device(request, monkeypatch):
    """Without a GPU, the interpreter runs the kernels."""
    if request.param == "numpy":
        return "cpu"
    monkeypatch.setattr(conversions, "_worker", lambda _: on_device)
    return DEVICE


def stream(rows, dtype, bit_order="little"):
    """The stored format, in Python's integers."""
    bits, made = int(str(dtype)[-1]), []
    for row in rows.tolist():
        fields = [int(v > 0) if dtype == tg.int1 else v % 2**bits for v in row]
        size = -(-len(row) * bits // 8)
        places = (
            range(0, 8 * size, bits) if bit_order == "little" else range(8 * size - bits, -1, -bits)
        )
        number = sum(field << place for field, place in zip(fields, places, strict=False))
        made.append(list(number.to_bytes(size, bit_order)))
    return torch.tensor(made, dtype=torch.uint8, device=rows.device)


@pytest.mark.sweep
@every_type
def test_round_trips_at_any_length(device, dtype):
    for length in (1, 7, 129, 1000):
        x = draw(dtype, 3, length, device=device)
        packed = tg.pack(x, dtype)
        assert (packed.shape, packed.dtype, packed.device) == (x.shape, dtype, x.device)
        assert torch.equal(packed.unpack(), x)
        assert packed.unpack().dtype == torch.int8
        assert torch.equal(packed.to_bytes(), stream(x, dtype))
        assert torch.equal(content_of(packed).sums, x.sum(-1, dtype=torch.int32))


@pytest.mark.sweep
@every_type
@pytest.mark.parametrize("bit_order", ["little", "big"])
def test_from_bytes_ignores_spare_bits(device, dtype, bit_order):
    longer = draw(dtype, 3, 144, device=device)
    x = longer[:, :131]
    data = stream(longer, dtype, bit_order)[:, : stream(x, dtype).shape[1]]
    packed = tg.PackedTensor.from_bytes(data, dtype, length=131, bit_order=bit_order)
    for got, expected in zip(content_of(packed), content_of(tg.pack(x, dtype)), strict=True):
        assert torch.equal(got, expected)


@every_type
def test_kernels_and_numpy_lay_words_alike(monkeypatch, dtype):
    x = draw(dtype, 2, 70, 333)
    on_cpu = tg.pack(x.cpu(), dtype).to(DEVICE)
    monkeypatch.setattr(conversions, "_worker", lambda _: on_device)
    for got, expected in zip(content_of(on_cpu), content_of(tg.pack(x, dtype)), strict=True):
        assert torch.equal(got, expected)


def test_the_bytes_of_known_values(device):
    def to_bytes(values, dtype):
        return tg.pack(torch.tensor(values, device=device), dtype).to_bytes().tolist()

    assert to_bytes([1, -2, 7], tg.int4) == [0xE1, 0x07]
    assert to_bytes([1, -1, -1, 1], tg.int1) == [0b1001]
    assert to_bytes([1, -2, 3], tg.int3) == [0b11_110_001, 0]
    assert to_bytes([True, False], tg.int1) == to_bytes([True, False], tg.uint1) == [1]


def test_numpy_packbits(device):
    bits = draw(tg.uint1, 4, 77, device="cpu")
    data = torch.from_numpy(np.packbits(bits.numpy(), axis=-1)).to(device)
    packed = tg.PackedTensor.from_bytes(data, tg.uint1, length=77, bit_order="big")
    assert torch.equal(packed.unpack().cpu(), bits)
    assert tg.PackedTensor.from_bytes(data, tg.uint3).shape == (4, 26)


@pytest.mark.parametrize("dtype", [tg.int1, tg.uint3, tg.int4], ids=str)
def test_any_view(device, dtype):
    x = draw(dtype, 2, 5, 37, device=device)
    views = [
        relaid(x, order=(2, 0, 1)),
        relaid(x, step=3, offset=1),
        relaid(x, pitch_multiple=16),
        x[:1, :1].expand(2, 5, 37),
        x[..., :1].expand(2, 5, 37),
        torch._neg_view(-x),
        x[0, 0],
    ]
    for view in views:
        assert torch.equal(tg.pack(view, dtype).unpack(), view.resolve_neg())
    data = tg.pack(x, dtype).to_bytes()
    for view in (relaid(data, order=(2, 0, 1)), relaid(data, offset=1)):
        assert torch.equal(tg.PackedTensor.from_bytes(view, dtype, length=37).unpack(), x)


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int16", "int32", "int64", "uint16", "uint32", "uint64"]
)
def test_any_integer_dtype(device, name):
    x = draw(tg.uint1 if name == "bool" else tg.uint2, 3, 9, device=device)
    assert torch.equal(tg.pack(x.to(getattr(torch, name)), tg.int3).unpack(), x)


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3)])
def test_empty(device, shape):
    packed = tg.pack(torch.zeros(shape, dtype=torch.int8, device=device), tg.int3)
    again = tg.PackedTensor.from_bytes(packed.to_bytes(), tg.int3, length=shape[-1])
    assert again.unpack().shape == shape
    assert not content_of(again).sums.any()


@pytest.mark.parametrize(
    ("value", "given", "dtype", "kept"),
    [
        (8, torch.int8, tg.int4, 7),
        (-9, torch.int32, tg.int4, -8),
        (-1, torch.int8, tg.uint7, 0),
        (255, torch.uint8, tg.int2, 1),
        (2**32 + 1, torch.int64, tg.uint1, 1),
        (2**64 - 1, torch.uint64, tg.int3, 3),
        (0, torch.int8, tg.int1, 1),
        (-3, torch.int8, tg.int1, -1),
    ],
    ids=str,
)
def test_a_value_out_of_range(device, value, given, dtype, kept):
    rows = [[1] * 200 for _ in range(3)]
    rows[2][150] = value
    x = torch.tensor(rows, dtype=given, device=device)
    with pytest.raises(ValueError, match=rf"x\[2, 150\] is {value}, out of range: {dtype.name} "):
        tg.pack(x, dtype)
    rows[2][150] = kept
    assert tg.pack(x, dtype, check_range=False).unpack().tolist() == rows


def test_transposing(device):
    x = draw(tg.int3, 2, 3, 5, device=device)
    packed = tg.pack(x, tg.int3)
    assert packed.T.shape == (2, 5, 3)
    assert torch.equal(packed.T.unpack(), x.mT)
    assert torch.equal(packed.T.T.unpack(), x)
    assert torch.equal(packed.T.to_bytes(), packed.to_bytes())
    assert tg.pack(x[0, 0], tg.int3).T.shape == (5,)


@pytest.mark.parametrize(
    ("size", "offset", "options", "shared"),
    [
        (32, 0, {}, True),
        (32, 1, {}, False),
        (24, 0, {}, False),
        (32, 0, {"length": 255}, False),
        (32, 0, {"bit_order": "big"}, False),
    ],
)
def test_aligned_bits_are_shared_on_request(device, size, offset, options, shared):
    data = embed(draw(torch.uint8, 3, size, device=device), (48, 1), offset)
    before = data._base.clone()
    packed = tg.PackedTensor.from_bytes(data, tg.int1, copy=False, **options)
    assert (content_of(packed).words.data_ptr() == data.data_ptr()) == shared
    assert torch.equal(content_of(packed).sums, packed.unpack().sum(-1, dtype=torch.int32))
    assert torch.equal(data._base, before)


def test_bytes_are_copied_by_default():
    data = torch.zeros(2, 16, dtype=torch.uint8, device=DEVICE)
    rows = tg.PackedTensor.from_bytes(data, tg.uint1)
    data[1] = 255
    assert not tg.binary_scores(rows, rows).any()


@every_type
def test_memory_is_bits_padding_and_sums(dtype):
    for length in (1, 128, 1000, 4097):
        words, sums = content_of(tg.pack(draw(dtype, 10, length), dtype, check_range=False))
        assert words.untyped_storage().nbytes() <= 10 * dtype.bits * (length // 8 + 16)
        assert sums.untyped_storage().nbytes() == 10 * 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [tg.int1, tg.int4, tg.uint7], ids=str)
def test_pack_allocates_only_its_result(dtype):
    x = draw(dtype, 3000, 1000).long().T
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    packed = tg.pack(x, dtype)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() > before
    assert torch.equal(packed.unpack(), x)


def test_numpy_works_in_pieces(monkeypatch):
    monkeypatch.setattr(on_host, "_PIECE_VALUES", 100)
    x = draw(tg.int5, 2, 3, 7, 40, device="cpu")
    packed = tg.pack(x, tg.int5)
    assert torch.equal(packed.unpack(), x)
    assert torch.equal(content_of(packed).sums, x.sum(-1, dtype=torch.int32))


def test_cpu_tensors_need_no_interpreter():
    code = "import torch, tritongemm as tg\n"
    code += "print(tg.pack(torch.arange(4), tg.uint2).to_bytes().item())"
    assert run_python("-c", code, TRITON_INTERPRET=None).stdout.strip() == str(0b11_10_01_00)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.each_torch
def test_saving(zipped):
    saved = {dtype.name: tg.pack(draw(dtype, 2, 3, 21), dtype).T for dtype in PACKED}
    file = io.BytesIO()
    torch.save(saved, file, _use_new_zipfile_serialization=zipped)
    weights_only = zipped or torch.__version__ < "2.14"  # 2.16 refuses any unzipped file
    for location in (None, "cpu"):
        file.seek(0)
        loaded = torch.load(file, weights_only=weights_only, map_location=location)
        for name, packed in saved.items():
            assert loaded[name].device.type == (location or DEVICE)
            assert (loaded[name].dtype, loaded[name].shape) == (packed.dtype, packed.shape)
            assert torch.equal(loaded[name].unpack().to(DEVICE), packed.unpack())


def test_copying_and_pickling():
    packed = tg.pack(draw(tg.int4, 3, 50), tg.int4)
    for again in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(again.unpack(), packed.unpack())
    assert pickle.loads(pickle.dumps(tg.int4)) == tg.int4


def counting(dtype):
    """What the saved file holds for each type."""
    values = itertools.islice(itertools.cycle(values_of(dtype)[::-1]), 4 * 37)
    return torch.tensor(list(values), dtype=torch.int8).view(4, 37)


def test_format_version_1_still_loads():
    loaded = torch.load(SAVED, weights_only=True)
    for dtype in PACKED:
        assert loaded[dtype.name].dtype == dtype
        assert torch.equal(loaded[dtype.name].unpack(), counting(dtype))
    assert torch.equal(loaded["transposed"].unpack(), counting(tg.int4).T)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"version": 2}, ValueError, "saved in format 2"),
        ({"length": 40}, ValueError, "cut short"),
        ({"dtype": "int9"}, TypeError, "dtype is 'int9'"),
    ],
)
def test_a_state_that_cannot_be_read(change, error, message):
    state = tg.pack(counting(tg.int4), tg.int4).__getstate__() | change
    with pytest.raises(error, match=message):
        object.__new__(tg.PackedTensor).__setstate__(state)


BYTES = torch.zeros(2, 3, dtype=torch.uint8)
from_bytes = tg.PackedTensor.from_bytes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tg.pack(BYTES.float(), tg.int4), TypeError, "x is torch.float32; it must hold"),
        (lambda: tg.pack(BYTES, torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: tg.pack(BYTES, torch.int4), TypeError, "dtype is torch.int4.*tritongemm"),
        (lambda: tg.pack(BYTES.numpy(), tg.int4), TypeError, "torch.from_dlpack"),
        (lambda: tg.pack(BYTES[0, 0], tg.int4), ValueError, r"x has shape \[\]"),
        (lambda: from_bytes(b"ab", tg.int4), TypeError, "data must be a torch.Tensor"),
        (lambda: from_bytes(BYTES.int(), tg.int4), TypeError, "data is torch.int32"),
        (
            lambda: from_bytes(BYTES, tg.int4, length=7),
            ValueError,
            "needs 4 bytes.*has 3.*cut short",
        ),
        (lambda: from_bytes(BYTES, tg.int4, length=4), ValueError, "needs 2 bytes.*too long"),
        (lambda: from_bytes(BYTES, tg.int4, length=-1), ValueError, "length is -1"),
        (lambda: from_bytes(BYTES, tg.int4, length=6.0), TypeError, "length must be an int"),
        (lambda: from_bytes(BYTES, tg.int4, bit_order="msb"), ValueError, "bit_order is 'msb'"),
        (lambda: from_bytes(BYTES, tg.int4).to(torch.int8), TypeError, "to takes a device"),
        (lambda: tg.PackedTensor(BYTES), TypeError, "tritongemm.pack"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
