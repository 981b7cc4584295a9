"""Layers of every type go through random sequences of all that users do with their states."""

import copy
import io
import pickle
import random

import pytest
import torch

import tritongemm as tg
from tests.integers import PACKED
from tests.layers import assert_computes, blank, gptq, quantized
from tests.support import DEVICE
from tritongemm.formats.tensor import content_of, plain

TYPES = [dtype for dtype in (*PACKED, torch.int8) if dtype != tg.uint1]
KINDS = [{"weight_dtype": dtype, "group_size": 32} for dtype in TYPES]
KINDS += [
    {"weight_dtype": weights, "activation_dtype": activations}
    for weights, activations in (
        (torch.int8, torch.int8),
        (tg.int4, torch.int8),
        (tg.int1, tg.int2),
    )
]
GPTQ_BITS = {tg.uint2: 2, tg.int3: 3, tg.uint3: 3, tg.int4: 4, tg.uint4: 4, torch.int8: 8}


class Reference:
    """A layer as plain float64 tensors, read once from a new one."""

    def __init__(self, layer):
        k = layer.in_features
        self.groups = torch.arange(k) // (layer.group_size or k)
        zero = 0 if layer.zero is None else layer.zero.cpu()[self.groups].T
        self.integers = plain(layer.qweight).cpu().double() - zero
        self.order = torch.arange(k) if layer.perm is None else layer.perm.cpu().argsort()
        self.scale, self.bias = (x.detach().cpu().double() for x in (layer.scale, layer.bias))

    def round_to(self, dtype):
        self.scale, self.bias = self.scale.to(dtype).double(), self.bias.to(dtype).double()

    @property
    def weight(self):
        return (self.integers * self.scale[self.groups].T)[:, self.order]


def through_a_file(thing, **options):
    torch.save(thing, file := io.BytesIO(), **options)
    file.seek(0)
    return torch.load(file, weights_only=isinstance(thing, dict))


class History:
    def __init__(self, kind, rng):
        self.kind, self.rng = kind, rng
        self.layer = quantized(**kind)
        self.reference = Reference(self.layer)

    def _another(self, same_type):
        """From a checkpoint where one fits, which may bring a zero, a perm or the other sign."""
        bits = GPTQ_BITS.get(self.kind["weight_dtype"]) if "group_size" in self.kind else None
        other = gptq(bits, self.rng.random() < 0.5) if bits and self.rng.random() < 0.6 else None
        if other is None or (same_type and other.weight_dtype != self.layer.weight_dtype):
            other = quantized(**self.kind)
        self.reference = Reference(other)
        self.reference.round_to(self.layer.scale.dtype)
        return other

    def load_whole(self):
        self.layer.load_state_dict(through_a_file(self._another(same_type=False).state_dict()))

    def load_in_shards(self):
        state = self._another(same_type=True).state_dict()
        shard_of = {name: self.rng.randrange(3) for name in state}
        for shard in range(3):
            part = {name: x for name, x in state.items() if shard_of[name] == shard}
            self.layer.load_state_dict(part, strict=False)

    def copy_in_place(self):
        state = self._another(same_type=True).state_dict()
        self.layer.load_state_dict({"format": state["format"]}, strict=False)
        for name, tensor in self.layer.state_dict().items():
            tensor.copy_(state[name])

    def edit_in_place(self):
        self.layer.state_dict()["scale"].neg_()
        self.reference.scale.neg_()

    def save_and_rebuild(self):
        state, assign = through_a_file(self.layer.state_dict()), self.rng.random() < 0.5
        self.layer = blank(self.layer, device="meta")
        if not assign:
            self.layer.to_empty(device=DEVICE)
        self.layer.load_state_dict(state, assign=assign)

    def duplicate(self):
        old, zipped = self.layer, self.rng.random() < 0.5
        self.layer = self.rng.choice(
            [
                copy.deepcopy,
                lambda layer: pickle.loads(pickle.dumps(layer)),
                lambda layer: through_a_file(layer, _use_new_zipfile_serialization=zipped),
            ]
        )(old)
        for tensor in old.state_dict().values():
            tensor.zero_()

    def move(self):
        self.layer.cpu().to(DEVICE, memory_format=torch.channels_last)

    def cast(self):
        dtype = self.rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        self.rng.choice([self.layer.to, self.layer.type])(dtype)
        self.reference.round_to(dtype)


STEPS = [step for name, step in vars(History).items() if not name.startswith("_")]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: " ".join(map(str, kind.values())))
def test_any_history(kind):
    rng = random.Random(str(kind))
    history, taken = History(kind, rng), []
    for _ in range(2):
        for step in rng.sample(STEPS, len(STEPS)):
            step(history)
            taken.append(step.__name__)
            layer, weight = history.layer, history.reference.weight
            assert torch.equal(layer.dequantize().cpu(), weight.to(layer.scale.dtype)), taken
            if isinstance(packed := layer.qweight, tg.PackedTensor):
                assert torch.equal(content_of(packed).sums, packed.unpack().sum(1).int()), taken
        assert_computes(layer, weight, history.reference.bias)
