"""A `PackedTensor` is indexed and joined along its first axis, as a tensor is."""

import copy
import io

import numpy as np
import pytest
import torch

import tritongemm as tg
from tests.integers import draw
from tests.ops.binary_calls import bits
from tests.support import DEVICE, random, tensor
from tritongemm.formats.tensor import content_of
from tritongemm.testing import reference

INDICES = [
    2, -1, np.int64(3), slice(1, 4), slice(None, None, 2), slice(9, None), [4, 0, 0], [],
    np.array([1, -2]), tensor(3, torch.int64), tensor([[0, 1], [4, 2]], torch.int32).T,
    tensor([1, 0, 0, 1, 1], torch.bool), [True, False, True, False, False],
]  # fmt: skip


def assert_holds(packed, values):
    assert packed.shape == values.shape
    assert all(map(torch.equal, content_of(packed), content_of(tg.pack(values, packed.dtype))))
    assert all(part.is_contiguous() for part in content_of(packed))


@pytest.mark.parametrize("rows", INDICES, ids=str)
@pytest.mark.parametrize(("dtype", "shape"), [(tg.int3, (5, 40)), (tg.uint4, (5, 2, 7))], ids=str)
def test_indexing(dtype, shape, rows):
    x = draw(dtype, *shape)
    assert_holds(tg.pack(x, dtype)[rows], x[rows])


def test_transposed_experts_are_indexed_and_joined_too():
    x = draw(tg.int4, 3, 4, 9)
    experts = tg.pack(x, tg.int4).T
    assert torch.equal(experts[1].unpack(), x[1].T)
    assert torch.equal(tg.cat([experts[2:], experts]).unpack(), x[[2, 0, 1, 2]].mT)


def test_length_bytes_and_iteration():
    x = draw(tg.int3, 5, 130)
    packed = tg.pack(x, tg.int3)
    assert (len(packed), len(packed.T), len(packed[:0]), bool(packed[:0])) == (5, 130, 0, True)
    assert (packed.nbytes, packed[1:2].nbytes) == (5 * (3 * 32 + 4), 3 * 32 + 4)
    assert [row.unpack().tolist() for row in packed] == x.tolist()


def test_a_database_grows_from_nothing():
    x, database = bits(9, 70), tg.pack(bits(0, 70), tg.uint1)
    for part in x.split(4):
        database = tg.cat(each for each in (database, tg.pack(part, tg.uint1)))
    assert_holds(database, x)


def test_a_slice_follows_an_in_place_load_and_is_saved_alone():
    packed, x = tg.pack(draw(tg.int3, 6, 40), tg.int3), draw(tg.int3, 6, 40)
    view = packed[1:3]
    packed.load_state_dict(tg.pack(x, tg.int3).state_dict())
    torch.save(view, file := io.BytesIO())
    for same in (view, copy.deepcopy(view), torch.load(io.BytesIO(file.getvalue()))):
        assert_holds(same, x[1:3])


@pytest.mark.parametrize("first", [1, 4])
def test_every_operation_takes_a_slice_whose_sums_are_not_aligned(first):
    x, images = draw(tg.int3, 400, 256), draw(tg.int3, 6, 3, 3, 40)
    rows, part = tg.pack(x, tg.int3)[first : first + 384], x[first : first + 384]
    exact = reference.gemm(part, part.T)
    for tile in {each.loop: each for each in tg.tile_configs(rows, rows.T)[::-1]}.values():
        assert torch.equal(tg.matmul(rows, rows.T, config=tile).double(), exact)
    assert torch.equal(tg.syrk(rows[:40]).double(), exact[:40, :40])
    half = random(2, 256, dtype=torch.float16)
    assert torch.equal(tg.matmul(half, rows.T), tg.matmul(half, tg.pack(part, tg.int3).T))
    filters, some = tg.pack(images, tg.int3)[first:], images[first:]
    got = tg.conv2d(filters, filters, padding=1)
    assert torch.equal(got.double(), reference.conv2d(some, some, padding=1))
    database = tg.pack(x > 0, tg.uint1)[first : first + 384]
    for search, given in (("binary_topk", 3), ("binary_range", 115)):
        got = getattr(tg, search)(database[:8], database, given)
        assert all(map(torch.equal, got, getattr(reference, search)(part[:8] > 0, part > 0, given)))


@pytest.mark.parametrize("rows", [(0, 1), ..., None, bits(5, 2), [[0, 1]], 5, [5], 0.5])
def test_bad_indices(rows):
    with pytest.raises(IndexError):
        tg.pack(bits(5, 2, 8).cpu(), tg.uint1)[rows]


def test_the_packed_axis_is_neither_indexed_nor_joined():
    for packed in (tg.pack(bits(8), tg.uint1), tg.pack(bits(8, 8), tg.uint1).T):
        for use in (list, lambda x: x[:2], lambda x: tg.cat([x, x])):
            with pytest.raises(ValueError, match="is packed along its first axis"):
                use(packed)


def test_bad_joins():
    rows, cube = tg.pack(bits(2, 8), tg.uint1), tg.pack(bits(2, 8, 8), tg.uint1)
    for parts, error, message in [
        ([], ValueError, "at least one"),
        (cube, TypeError, "a list of PackedTensors"),
        ([rows, bits(2, 8)], TypeError, "a list of PackedTensors"),
        ([rows, tg.pack(bits(2, 8), tg.int1)], TypeError, "tensor 1 is .*int1"),
        ([rows, tg.pack(bits(2, 9), tg.uint1)], ValueError, "only their first sizes may differ"),
        ([rows, rows.to("meta")], ValueError, "meta"),
        ([cube, cube.T], ValueError, "axis -2"),
    ]:
        with pytest.raises(error, match=message):
            tg.cat(parts)


def test_a_move_that_does_not_block():
    x = draw(tg.int3, 5, 40, device="cpu")
    assert_holds(tg.pack(x, tg.int3)[1:].to(DEVICE, non_blocking=True), x[1:].to(DEVICE))
