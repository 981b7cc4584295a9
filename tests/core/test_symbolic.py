import math
import operator
from random import Random

import pytest

from tritongemm.core import symbolic
from tritongemm.core.bounded import BoundedDict
from tritongemm.core.rounding import ceil_div, next_power_of_2

STEPS = [
    operator.add, operator.sub, operator.mul, min, max, symbolic.gcd,
    lambda x, y: ceil_div(x, abs(int(y)) + 1),
    lambda x, y: x % y if y else -x,
    lambda x, y: x // 3 if x < y else 7 - y,
    lambda x, y: next_power_of_2(x * x) + (y == 4),
    lambda x, y: math.prod([x, 1, y]) + 0 * x,
]  # fmt: skip


def program(seed, inputs):
    rng, values = Random(seed), [*inputs, 1, 4]
    for _ in range(5):
        values.append(rng.choice(STEPS)(rng.choice(values), rng.choice(values)))
    return values[-3:]


def test_a_tape_gives_what_the_code_would_or_refuses():
    served = 0
    for seed in range(300):
        rng = Random(seed)
        traced = tuple(rng.sample(range(2, 12), 3))
        with symbolic.tracing(traced) as tape:
            places = [tape.position(x) for x in program(seed, symbolic.as_inputs(traced))]
        evaluate = tape.evaluator()
        assert evaluate(traced)
        for inputs in (rng.sample(range(2, 12), 3) for _ in range(20)):
            if values := evaluate(inputs):
                served += 1
                assert [values[at] for at in places] == program(seed, inputs)
    assert served > 1000


@pytest.mark.parametrize("read", [int, float, hash, str, range, "{:,}".format, lambda x: x / 2])
def test_reading_a_size_specialises_on_it(read):
    with symbolic.tracing([6]) as tape:
        assert read(*symbolic.as_inputs((6,))) == read(6)
    assert tape.evaluator()([6])
    assert not tape.evaluator()([7])


def test_sizes_of_two_plans_do_not_mix():
    with symbolic.tracing([6]):
        (old,) = symbolic.as_inputs((6,))
    with symbolic.tracing([6]), pytest.raises(RuntimeError, match="outlived"):
        symbolic.as_inputs((6,))[0] + old


def test_a_full_cache_drops_only_its_oldest_entry():
    cache = BoundedDict(3)
    for key in range(5):
        cache.put(key, key)
    assert list(cache) == [2, 3, 4]
