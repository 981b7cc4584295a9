"""Prepared calls, by all that their preparation depends on."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch._C import _get_deterministic_algorithms

from tritongemm.formats.tensor import PackedTensor, data_and_sums, is_transposed
from tritongemm.layout import VECTOR_BYTES
from tritongemm.ops import type_rules

Prepared = TypeVar("Prepared")

_MAX_CALLS = 4096

known_calls: dict[tuple[Any, ...], Any] = {}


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
        return known_calls[key]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        key = ()
    call = prepare(given, options)
    if len(known_calls) >= _MAX_CALLS:
        known_calls.clear()
    if key:
        known_calls[key] = call
    return call
