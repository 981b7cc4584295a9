"""Random indexed calls, and checks of any call against the reference."""

import torch

import tritongemm as tg
from tests.support import (
    DEVICE,
    any_layout,
    assert_surroundings_intact,
    draw,
    poisoned,
    random,
    relaid,
)
from tritongemm.testing import accuracy, reference

NOT_IN_THE_REFERENCE = ("out_dtype", "unique", "check_indices", "config")


def index(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def operation_of(call):
    return getattr(reference, call.__name__)


def mathematical(arguments):
    return {name: x for name, x in arguments.items() if name not in NOT_IN_THE_REFERENCE}


def check(call, **arguments):
    """Hold each element to the reference, and any `out` to its own memory."""
    before = {n: x.clone() if torch.is_tensor(x) else x for n, x in mathematical(arguments).items()}
    got = call(**arguments)
    assert accuracy.error_ratio(got, operation=operation_of(call), **before) <= 1
    if (out := arguments.get("out")) is not None:
        assert got is out
        if out._base is not None:
            assert_surroundings_intact(out)
    return got


def check_sort(ids, groups):
    order, offsets = tg.sort_groups(ids, groups)
    keys = [x if 0 <= x < groups else groups for x in ids.flatten().tolist()]
    assert order.tolist() == sorted(range(ids.numel()), key=keys.__getitem__)
    assert offsets.tolist() == index(keys).bincount(minlength=groups).cumsum(0)[:groups].tolist()
    assert order.dtype == offsets.dtype == torch.int32


def _placed(rng, values):
    """In either dtype, and sometimes strided."""
    found = index(values, rng.choice([torch.int32, torch.int64]))
    return relaid(found, step=2, offset=1) if rng.random() < 0.2 else found


def draw_index(rng, length, limit, *, unique=False, wild=False):
    """Some of it is -1 or, if `wild`, out of range."""
    holes = [-1, -2, limit, 2**31 - 1, -(2**31)] if wild else [-1]
    if unique:
        lines = rng.sample([*range(limit), *[-1] * length], length)
    else:
        lines = [rng.randrange(limit) if limit else -1 for _ in range(length)]
    return [rng.choice(holes) if rng.random() < 0.15 else line for line in lines]


def draw_offsets(rng, groups, size, *, wild=False):
    """Often with an empty group, and with rows past the last."""
    ends = sorted(rng.choice([0, size, *[rng.randint(0, size)] * 4]) for _ in range(groups))
    if wild:
        ends = [rng.choice([end, end, -5, end // 2, size + 99]) for end in ends]
    return _placed(rng, ends)


def _size(rng, sizes):
    return 0 if rng.random() < 0.03 else rng.choice(sizes)


def draw_gather_scatter(rng, dtype, sizes, term_dtypes, wild=False):
    """The arguments that `gather_scatter_gemm` shares with its reference, and `unique`."""
    m, n, k, rows, columns, height, width = (_size(rng, sizes) for _ in range(7))
    slots = rng.choice([None] * 5 + [1, 3])
    groups = [rng.choice([1, 3, 5])] * (rng.random() < 0.5)
    unique, call = rng.random() < 0.4, {}

    def maybe(name, chance, length, limit, **options):
        """How many lines the indexed axis has."""
        if rng.random() >= chance:
            return length
        call[name] = _placed(rng, draw_index(rng, length, limit, wild=wild, **options))
        return limit

    if slots:
        maybe("a_rows", 1, m * slots, rows)
        call["a_rows"] = call["a_rows"].reshape(m, slots)
    else:
        rows = maybe("a_rows", 0.7, m, rows)
    call["a"] = draw(rng, [rows, k], dtype)
    call["b"] = draw(rng, [*groups, k * (slots or 1), maybe("b_cols", 0.3, n, columns)], dtype)
    shape = (
        maybe("out_rows", 0.6, m, height, unique=unique),
        maybe("out_cols", 0.25, n, width, unique=unique),
    )
    if groups:
        call["offsets"] = draw_offsets(rng, *groups, m, wild=wild)
    terms = {"row_weights": [m], "bias": rng.choice([[n], [*groups, n]]), "c": shape}
    for name, term_shape in terms.items():
        if rng.random() < 0.4:
            call[name] = draw(rng, term_shape, rng.choice(term_dtypes))
    scalars = {"alpha": rng.choice([1, 1, -3]), "beta": rng.choice([1, 0, -2])}
    return {**call, **scalars, "out_shape": shape, "unique": unique}


def draw_out(rng, call, dtype):
    """A new result, a given one, or `c` itself."""
    if rng.random() < 0.4:
        return {"out_dtype": dtype}
    out = poisoned(call["out_shape"], dtype, **any_layout(rng, 2))
    if "c" not in call:
        return {"out": out.copy_(random(*out.shape, dtype=dtype)), "beta": 1}
    return {"out": out, "c": out.copy_(call["c"])} if rng.random() < 0.5 else {"out": out}


def draw_gather_k(rng, dtype, sizes, term_dtypes, wild=False):
    m, n, k, columns, rows = (_size(rng, sizes) for _ in range(5))
    call, inner = {}, {"a_cols": columns, "b_rows": rows}
    for name, limit in inner.items():
        if rng.random() < 0.6:
            call[name] = _placed(rng, draw_index(rng, k, limit, wild=wild))
        else:
            inner[name] = k
    call["a"] = draw(rng, [m, inner["a_cols"]], dtype)
    call["b"] = draw(rng, [inner["b_rows"], n], dtype)
    if rng.random() < 0.6:
        call["offsets"] = draw_offsets(rng, rng.choice([1, 3, 5]), k, wild=wild)
    if rng.random() < 0.3:
        call["k_weights"] = draw(rng, [k], rng.choice(term_dtypes))
    return call


DRAWS = {tg.gather_scatter_gemm: draw_gather_scatter, tg.gather_k_gemm: draw_gather_k}
