"""GPTQ and AWQ layers, written here with Python's own integers."""

import pytest
import torch

from tests.support import DEVICE, ones
from tritongemm.nn import QuantLinear


def as_words(rows, bits, minus_ones_by_word=False):
    def words(row):
        stream = sum(value << bits * i for i, value in enumerate(row))
        return [stream >> 32 * i & 0xFFFFFFFF for i in range(len(row) * bits // 32)]

    made = torch.tensor([words(row) for row in rows.tolist()], device=DEVICE)
    if minus_ones_by_word:
        made -= torch.tensor(words([1] * rows.shape[1]), device=DEVICE)
    return made.int()


def quantized(k, n, groups, bits):
    codes, zeros = torch.randint(2**bits, (k, n)), torch.randint(2**bits, (groups, n))
    zeros[0, :2] = torch.tensor([0, 2**bits - 1])
    return codes, zeros, 2.0 ** torch.randint(-3, 2, (groups, n))


def gptq(codes, zeros, scales, bits=4, zero_format="v1_word"):
    stored = (zeros - 1) % 2**bits if zero_format == "v1" else zeros
    return {
        "qweight": as_words(codes.T, bits).T,
        "qzeros": as_words(stored, bits, zero_format == "v1_word"),
        "scales": scales.to(DEVICE, torch.float16),
    }


def awq(codes, zeros, scales):
    def words(x):
        return as_words(x.view(len(x), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.half().to(DEVICE)}


def weights_of(layer):
    return layer(torch.eye(layer.in_features, dtype=torch.float16, device=DEVICE)).float().cpu()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("zero_format", ["v1", "v1_word", "v2"])
def test_gptq(bits, zero_format):
    codes, zeros, scales = quantized(64, 32, 2, bits)
    tensors, groups = gptq(codes, zeros, scales, bits, zero_format), torch.arange(64) // 32
    layer = QuantLinear.from_gptq(**tensors, bits=bits, zero_format=zero_format)
    assert torch.equal(weights_of(layer), (codes - zeros[groups]) * scales[groups])


def test_the_3_bit_format_of_older_gptqmodel():
    codes, zeros, scales = quantized(32, 64, 1, 3)
    tensors = gptq(codes, zeros, scales, 3, "v2")
    subtracted = torch.tensor([0x24924924, 0x92492492, 0x49249249] * 2, device=DEVICE)
    tensors["qzeros"] = (tensors["qzeros"] - subtracted).int()
    layer = QuantLinear.from_gptq(**tensors, bits=3, zero_format="v1_legacy3")
    assert torch.equal(weights_of(layer), (codes - zeros) * scales)


@pytest.mark.parametrize(("size", "reordered"), [(64, False), (64, True), (160, True)])
def test_gptq_with_a_short_last_group_or_only_one(size, reordered):
    groups = (torch.randperm(160) if reordered else torch.arange(160)) // size
    codes, zeros, scales = quantized(160, 8, int(groups.max()) + 1, 4)
    g_idx, bias = groups.int().to(DEVICE) if reordered else None, ones(8)
    layer = QuantLinear.from_gptq(**gptq(codes, zeros, scales), g_idx=g_idx, bias=bias)
    assert (layer.perm is not None) == (reordered and size == 64)
    again = QuantLinear(160, 8, group_size=size if size < 160 else -1, device=DEVICE)
    again.load_state_dict(layer.state_dict())
    for each in (layer, again):
        assert torch.equal(weights_of(each), (codes - zeros[groups]) * scales[groups] + 1)
    again.load_state_dict(QuantLinear(160, 8, group_size=again.group_size).state_dict())
    assert (again.zero, again.perm) == (None, None)


def test_gptq_whose_inputs_fit_one_word():
    codes, zeros, scales = quantized(8, 8, 1, 4)
    tensors = gptq(codes, zeros, scales)
    tensors["qweight"] = tensors["qweight"].flatten()[None]  # with a checkpoint's strides
    assert torch.equal(weights_of(QuantLinear.from_gptq(**tensors)), (codes - zeros) * scales)


@pytest.mark.parametrize("size", [96, 192])
def test_awq(size):
    codes, zeros, scales = quantized(192, 16, 192 // size, 4)
    layer, groups = QuantLinear.from_awq(**awq(codes, zeros, scales)), torch.arange(192) // size
    assert torch.equal(weights_of(layer), (codes - zeros[groups]) * scales[groups])


def test_a_zero_point_of_0():
    given = torch.full((32, 8), 3), torch.zeros(1, 8, dtype=torch.long), torch.ones(1, 8)
    for layer in (QuantLinear.from_gptq(**gptq(*given)), QuantLinear.from_awq(**awq(*given))):
        assert (weights_of(layer) == 3).all()


GOOD = gptq(*quantized(192, 16, 2, 4)) | {"g_idx": torch.arange(192) // 96}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g_idx": (torch.arange(192) >= 64).int()}, ValueError, r"^g_idx makes groups of \[64, "),
        ({"g_idx": torch.arange(192) // 64}, ValueError, "^g_idx runs from 0 to 2"),
        ({"g_idx": torch.arange(192) // 100}, ValueError, "^g_idx divides .* multiple of 16"),
        ({"g_idx": torch.zeros(191).int()}, ValueError, r"^g_idx has shape \[191\]"),
        ({"g_idx": None}, ValueError, r"^g_idx is needed: .* \[96, 128\]"),
        ({"qweight": GOOD["qweight"].T}, ValueError, "^qweight holds 24 outputs"),
        ({"qweight": GOOD["qweight"].long()}, TypeError, "^qweight is torch.int64"),
        ({"qzeros": GOOD["qzeros"][:1]}, ValueError, r"^qzeros .* must be \[2, 2\]"),
        ({"scales": GOOD["scales"].T}, ValueError, r"^scales .* must be \[groups, 16\]"),
        ({"scales": GOOD["qzeros"]}, TypeError, "^scales is torch.int32"),
        ({"bias": ones(15)}, ValueError, r"^bias has shape \[15\]"),
        ({"bits": 8}, ValueError, r"^qzeros .* 8 bits it must be \[2, 4\]"),
        ({"bits": 5}, ValueError, "^bits is 5"),
        ({"bits": 3}, ValueError, "^zero_format is needed at 3 bits"),
        ({"zero_format": "v1_legacy3"}, ValueError, "is for 3 bits; bits is 4"),
        ({"zero_format": "gptq"}, ValueError, "^zero_format is 'gptq'"),
    ],
)
def test_the_tensor_at_fault_is_named(change, error, message):
    with pytest.raises(error, match=message):
        QuantLinear.from_gptq(**GOOD | change)


def test_a_gptq_layer_is_no_awq_layer():
    with pytest.raises(ValueError, match="qweight holds 128 outputs"):
        QuantLinear.from_awq(GOOD["qweight"], GOOD["qzeros"], GOOD["scales"])
