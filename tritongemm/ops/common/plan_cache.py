"""Prepared calls, by all that their preparation depends on."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch._C import _get_deterministic_algorithms
from torch._C._dynamo.guards import TensorGuards

from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.formats.tensor import PackedTensor, data_and_sums, is_transposed
from tritongemm.ops.common import type_rules

Prepared = TypeVar("Prepared")

_MAX_CALLS = 4096
_MAX_PAIRS = 8  # of one key

cached_plans: dict[tuple[Any, ...], Any] = {}


def _packed_key(packed: PackedTensor) -> tuple[Any, ...]:
    words = data_and_sums(packed)[0]
    return packed.shape, words.stride(), packed.dtype, words.device, is_transposed(packed)


def known_call(
    prepare: Callable[[Any, Any], Prepared], given: Any, options: tuple[Any, ...], more: Any = None
) -> Prepared:
    """One lookup for a repeated call. `options` starts with alpha, beta and the precision."""
    alpha, beta, precision = options[:3]
    try:
        described: Iterable[Any] = [
            None if t is None else _packed_key(t) if type(t) is PackedTensor else (
                t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES == 0,
                t.is_neg(), t.requires_grad,
            )
            for t in given
        ]  # fmt: skip
        if precision is None and given[0].dtype is torch.float32:
            precision = type_rules.torch_precision()
        key = (
            *described, type(alpha), alpha == 1, type(beta), beta == 0, beta == 1, precision,
            options[3:], more, _get_deterministic_algorithms(),
        )  # fmt: skip
        return cached_plans[key]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        key = ()
    call = prepare(given, options)
    if len(cached_plans) >= _MAX_CALLS:
        cached_plans.clear()
    if key:
        cached_plans[key] = call
    return call


def known_pair(
    prepare: Callable[[Any, Any], Prepared], given: Any, options: tuple[Any, ...]
) -> Prepared:
    """`known_call` at half its cost, for two tensors and options that never vary.

    The guards of `torch.compile` compare types, strides, devices and flags without a key.
    """
    a, b = given[0], given[1]
    if type(a) is PackedTensor or type(b) is PackedTensor:
        return known_call(prepare, given, options)
    try:
        key = (
            a.shape, a.data_ptr() % VECTOR_BYTES, a.requires_grad,
            b.shape, b.data_ptr() % VECTOR_BYTES, b.requires_grad,
            a.dtype is torch.float32 and type_rules.torch_precision(),
            _get_deterministic_algorithms(),
        )  # fmt: skip
    except (AttributeError, RuntimeError):  # a bad argument, which the checks will name
        return known_call(prepare, given, options)
    for guards, call in cached_plans.get(key, ()):
        if guards.check(a, b):
            return call
    call = known_call(prepare, given, options)
    guards = TensorGuards(a, b, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[misc]
    cached_plans[key] = [(guards, call), *cached_plans.get(key, ())][:_MAX_PAIRS]
    return call
