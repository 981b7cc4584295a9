"""The short path, on which a common call goes straight to its recorded launches.

It describes no tensor in Python. The guards of `torch.compile` compare types, strides, devices,
flags and the dispatcher's state with those of an earlier call, in one call of C++.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from tritongemm.core.bounded import BoundedDict
from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.ops.common import plan_cache
from tritongemm.ops.common.type_rules import torch_precision
from tritongemm.runtime import binaries
from tritongemm.runtime.operators import are_plain_tensors
from tritongemm.runtime.recording import Replay, Unrecordable, address_of
from tritongemm.runtime.torch_internals import carries_tangents, is_deterministic, tensor_guard

_MAX_ALIKE = 8  # calls with one key


class Shortcut(NamedTuple):
    run: Replay | None  # None if such calls must take the general path
    is_provisional: bool = False  # as its plan is


# Takes a call's options and tensors. If it raises, the general path names the fault.
Prepare = Callable[..., Shortcut]

_known = BoundedDict[Hashable, list[tuple[Callable[..., bool], str | None, Replay | None]]](4096)
plan_cache.caches.append(_known)


def short_call(prepare: Prepare, options: Hashable, *tensors: Any) -> Any:
    """The call's result, or None if it must take the general path.

    `options` has all else that the call depends on, including which tensors it has.
    """
    if is_dynamo_compiling() or carries_tangents():
        return None
    try:
        key = (
            prepare, options, tensors[0].shape, tensors[1].shape, is_grad_enabled(),
            is_deterministic(), is_batch_invariant(),
        )  # fmt: skip
        alike = _known.get(key, ())
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        return None
    for matches, precision, run in alike:  # noqa: B007
        if matches(*tensors) and (not precision or precision == torch_precision()):
            break
    else:
        run = _add(key, prepare, options, tensors)
    if run is None:
        return None
    addresses = [*map(address_of, tensors)]
    if math.gcd(VECTOR_BYTES, *addresses) != VECTOR_BYTES:
        return None
    try:
        return run(tensors, addresses, 1.0, 0.0)
    except Unrecordable:
        return None


def _add(
    key: Hashable, prepare: Prepare, options: Hashable, tensors: Sequence[Any]
) -> Replay | None:
    is_repeated = len(set(map(id, tensors))) < len(tensors)  # which no guard accepts
    if is_repeated or not are_plain_tensors(tensors) or binaries.dry_run_list() is not None:
        return None
    try:
        if math.gcd(VECTOR_BYTES, *map(address_of, tensors)) != VECTOR_BYTES:
            return None
        run, is_provisional = prepare(options, *tensors)
    except (RuntimeError, TypeError, ValueError):
        return None
    if not is_provisional:
        precision = torch_precision() if tensors[0].dtype is torch.float32 else None
        entry = tensor_guard(*tensors), precision, run
        _known.put(key, [entry, *_known.get(key, ())][:_MAX_ALIKE])
    return run
