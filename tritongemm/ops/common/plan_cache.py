"""The plan cache. A call that is like an earlier one costs one lookup here, and no checks."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch

from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.formats.tensor import PackedTensor, data_and_sums, is_transposed
from tritongemm.ops.common import type_rules
from tritongemm.ops.common.plan import CallPlan
from tritongemm.runtime.torch_internals import is_deterministic, tensor_guard

AnyPlan = TypeVar("AnyPlan", bound=CallPlan)
_MAX_PLANS = 4096
_MAX_PAIRS = 8  # under one key

cached_plans: dict[tuple[Any, ...], Any] = {}


def fields_except(options: Any, *names: str) -> Callable[[Any], Hashable]:
    """A getter for the other fields of this NamedTuple, so that a new one is part of the key."""
    return operator.attrgetter(*(name for name in options._fields if name not in names))


def gemm_key(a: Any, options: Any) -> tuple[Any, ...]:
    """What kernels are specialised on of alpha and beta, and any setting of torch's precision."""
    alpha, beta = options.alpha, options.beta
    precision = a.dtype is torch.float32 and not options.precision and type_rules.torch_precision()
    return type(alpha), alpha == 1, type(beta), beta == 0, beta == 1, precision


def _packed_key(packed: PackedTensor) -> tuple[Any, ...]:
    words, _ = data_and_sums(packed)
    return packed.shape, words.stride(), packed.dtype, words.device, is_transposed(packed)


def cached_plan(kind: type[AnyPlan], tensors: Any, options: Any) -> AnyPlan:
    try:
        described: Iterable[Any] = [
            None if t is None else _packed_key(t) if type(t) is PackedTensor else (
                t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES == 0,
                t.is_neg(), t.requires_grad,
            )
            for t in tensors
        ]  # fmt: skip
        key = (
            kind,
            *described,
            kind.options_key(tensors, options),
            is_deterministic(),
            is_batch_invariant(),
        )
        return cached_plans[key]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        key = ()
    plan = kind(tensors, options)
    if len(cached_plans) >= _MAX_PLANS:
        cached_plans.clear()
    if key:
        cached_plans[key] = plan
    return plan


def cached_pair_plan(kind: type[AnyPlan], tensors: Any, options: Any) -> AnyPlan:
    """`cached_plan` at half its cost, for a call with only `a`, `b` and default options.

    The guards of `torch.compile` compare types, strides, devices and flags without building a key.
    """
    a, b = tensors.a, tensors.b
    if type(a) is PackedTensor or type(b) is PackedTensor:
        return cached_plan(kind, tensors, options)
    try:
        key = (
            a.shape, a.data_ptr() % VECTOR_BYTES, a.requires_grad,
            b.shape, b.data_ptr() % VECTOR_BYTES, b.requires_grad,
            a.dtype is torch.float32 and type_rules.torch_precision(), is_deterministic(),
            is_batch_invariant(),
        )  # fmt: skip
    except (AttributeError, RuntimeError):  # a bad argument, which the checks will name
        return cached_plan(kind, tensors, options)
    for matches, plan in cached_plans.get(key, ()):
        if matches(a, b):
            return plan
    plan = cached_plan(kind, tensors, options)
    cached_plans[key] = [(tensor_guard(a, b), plan), *cached_plans.get(key, ())][:_MAX_PAIRS]
    return plan
