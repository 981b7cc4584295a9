"""Bad indexed calls say what is wrong, and write nothing."""

import pytest
import torch

import tritongemm as tg
from tests.ops.gather_scatter.calls import check, index
from tests.support import ones, poisoned, random

scatter = tg.gather_scatter_gemm


@pytest.mark.parametrize("name", ["a_rows", "b_cols", "out_rows", "out_cols"])
@pytest.mark.parametrize("bad", [4, -2, 2**32])
def test_a_bad_index_raises_or_unchecked_acts_as_minus_1(name, bad):
    m, n = (3, 4) if name.endswith("rows") else (4, 3)
    shape = (4, 4) if name.startswith("out") else (m, n)
    a, b = (random(m, 4), random(4, n)) if name.startswith("out") else (random(4, 4), random(4, 4))
    out, wild = poisoned(shape, torch.float32).fill_(9), index([0, -1, bad], torch.int64)
    with pytest.raises(IndexError, match=rf"{name}\[2\] is {bad}; it must be below 4"):
        scatter(a, b, out=out, **{name: wild})
    assert (out == 9).all()
    expected = check(scatter, a=a, b=b, out=out.clone(), **{name: index([0, -1, -1])})
    assert torch.equal(scatter(a, b, out=out, **{name: wild}, check_indices=False), expected)


@pytest.mark.parametrize(
    ("offsets", "place", "acts_as"),
    [([3, 2], 1, [3, 3]), ([2, 5], 1, [2, 4]), ([-1, 4], 0, [0, 4])],
)
def test_bad_offsets_raise_or_unchecked_are_clamped(offsets, place, acts_as):
    a, b = random(4, 4), random(2, 4, 4)
    for operation, right in ((scatter, b), (tg.gather_k_gemm, b[0])):
        with pytest.raises(IndexError, match=rf"offsets\[{place}\] is {offsets[place]}"):
            operation(a, right, offsets=index(offsets))
        unchecked = operation(a, right, offsets=index(offsets), check_indices=False)
        assert torch.equal(unchecked, operation(a, right, offsets=index(acts_as)))


def test_every_call_checks_its_own_indices():
    a, rows = ones(4, 4), index([0, 1])
    tg.gather_k_gemm(a, a, a_cols=rows, b_rows=rows)
    rows[1] = 4
    with pytest.raises(IndexError, match=r"a_cols\[1\] is 4"):
        tg.gather_k_gemm(a, a, a_cols=rows, b_rows=rows)


TWO = index([0, 1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a_rows": [0, 1]}, TypeError, "a_rows"),
        ({"a_rows": TWO.float()}, TypeError, "a_rows is torch.float32; it must be torch.int32"),
        ({"a_rows": TWO.bool()}, TypeError, "for a mask"),
        ({"a": ones(4, 4).half()}, TypeError, "a is torch.float16 and b is torch.float32"),
        ({"a": ones(1, 4, 4)}, ValueError, r"a has shape \[1, 4, 4\]"),
        ({"b": ones(2, 4, 4)}, ValueError, "without offsets"),
        ({"offsets": TWO}, ValueError, "with offsets"),
        ({"b": ones(3, 4, 4), "offsets": TWO}, ValueError, r"offsets has shape \[2\]"),
        ({"a_rows": TWO[None]}, ValueError, "joins 2 rows"),
        ({"out_rows": TWO, "out_shape": (4, 4)}, ValueError, r"it must be \[4\]"),
        ({"a_rows": TWO, "out_rows": TWO}, ValueError, "give out, c or out_shape"),
        ({"out_shape": (5, 4)}, ValueError, "without out_rows"),
        ({"out_shape": 4}, TypeError, "out_shape must be two ints"),
        ({"out_shape": (5, 4), "c": ones(4, 4)}, ValueError, "leave it out"),
        ({"row_weights": ones(3)}, ValueError, "row_weights has shape"),
        ({"bias": ones(2, 4)}, ValueError, "bias has shape"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        scatter(**{"a": ones(4, 4), "b": ones(4, 4), **arguments})


def test_bad_arguments_along_k():
    a = ones(4, 4)
    with pytest.raises(ValueError, match="inner sizes that they give, 2 and 4"):
        tg.gather_k_gemm(a, a, a_cols=TWO)
    with pytest.raises(ValueError, match="k_weights has shape"):
        tg.gather_k_gemm(a, a, k_weights=ones(3))


def test_out_may_not_overlap_an_operand():
    a = ones(4, 4)
    with pytest.raises(ValueError, match="shares memory with a"):
        scatter(a, ones(4, 4), a_rows=index([3, 2, 1, 0]), out=a)


@pytest.mark.parametrize(
    ("ids", "groups", "error"),
    [
        (TWO.float(), 2, TypeError),
        ([0], 2, TypeError),
        (TWO, 2.0, TypeError),
        (TWO, -1, ValueError),
    ],
)
def test_bad_sorts(ids, groups, error):
    with pytest.raises(error, match=r"ids|num_groups"):
        tg.sort_groups(ids, groups)


def test_compiled_calls_skip_the_check():
    def layer(x, w, ids, rows):
        _, offsets = tg.sort_groups(ids, 2)
        return scatter(x, w, a_rows=rows, offsets=offsets) + 1

    compiled = torch.compile(layer, backend="eager")
    got = compiled(ones(4, 4), ones(2, 4, 1), index([1, 0, 0]), index([0, -1, 4]))
    assert got.tolist() == [[5], [1], [1]]
