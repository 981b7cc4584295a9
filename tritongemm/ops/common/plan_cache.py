"""The plan cache. A call that is like an earlier one needs no checks, and no planning.

- A call with an earlier call's sizes costs one lookup.
- One with new sizes in known buckets evaluates that plan's tape, and encodes its tensor maps.
- Any other is planned with symbolic sizes, and its launches are recorded.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tritongemm.core import symbolic
from tritongemm.core.bounded import BoundedDict
from tritongemm.core.invariance import is_batch_invariant
from tritongemm.core.layout import VECTOR_BYTES
from tritongemm.core.problem import OperandTensors
from tritongemm.formats.tensor import PackedTensor, data_and_sums, is_transposed
from tritongemm.ops.common import type_rules
from tritongemm.ops.common.aliasing import OutGuard
from tritongemm.ops.common.plan import CallPlan
from tritongemm.runtime import binaries, recording
from tritongemm.runtime.recording import Program, Replay
from tritongemm.runtime.torch_internals import is_deterministic

_MAX_VARIANTS = 16  # in one bucket. They differ in guards, such as whether rows are aligned


class SizedPlan(NamedTuple):
    """A plan, with all that follows from one call's sizes."""

    plan: CallPlan
    run: Replay  # takes what `stored_tensors` gives
    requires_grad: bool
    out_guard: OutGuard | None
    limits: Mapping[str, int]
    expiries: Sequence[Callable[[], bool]] = ()  # once one says yes, the call is planned again
    program: Program | None = None
    entries: Sequence[Any] = ()
    is_provisional: bool = False  # a later call with these sizes may get another plan


class _Template(NamedTuple):
    """A plan for every call whose sizes pass its guards."""

    plan: CallPlan
    evaluate: Callable[[Sequence[int]], list[Any] | None]
    program: Program | None  # None if the plan launches nothing itself
    limits: dict[str, int]  # positions on the tape
    expiries: Sequence[Callable[[], bool]]


_sized_plans = BoundedDict[Hashable, SizedPlan](4096)
_templates = BoundedDict[Hashable, list[_Template]](4096)
# For each kind of call, the ways in which its templates work out their buckets.
_bucket_expressions = BoundedDict[Hashable, dict[tuple[symbolic.Expression, ...], None]](4096)
caches: list[BoundedDict[Any, Any]] = [_sized_plans, _templates, _bucket_expressions]


def fields_except(options: Any, *names: str) -> Callable[[Any], Hashable]:
    """A getter for the other fields of this NamedTuple, so that a new one is part of the key."""
    return operator.attrgetter(*(name for name in options._fields if name not in names))


def gemm_key(a: Any, options: Any) -> tuple[Any, ...]:
    """What kernels are specialised on of alpha and beta, and any setting of torch's precision."""
    alpha, beta = options.alpha, options.beta
    precision = a.dtype is torch.float32 and not options.precision and type_rules.torch_precision()
    return type(alpha), alpha == 1, type(beta), beta == 0, beta == 1, precision


def stored_tensors(tensors: Any) -> list[torch.Tensor]:
    """A call's tensors that are present, with each packed one as its words and its sums."""
    present = [x for x in tensors if x is not None]
    if PackedTensor in map(type, present):
        return [part for x in present for part in data_and_sums(x) if part is not None]
    return present


def _launcher(plan: CallPlan, tensors: Any) -> Callable[..., Any]:
    """`plan.launch`, as a function of what `stored_tensors` gives."""
    make = type(tensors)._make
    parts = [0 if x is None else 2 if type(x) is PackedTensor else 1 for x in tensors]

    def launch(stored: Sequence[Any], _: Any, alpha: Any, beta: Any) -> Any:
        take = iter(stored).__next__
        named = make(
            None if not n else take() if n == 1 else OperandTensors(take(), take()) for n in parts
        )
        return plan.launch(named, alpha, beta)

    return launch


def _describe_packed(packed: PackedTensor) -> tuple[Any, ...]:
    words, sums = packed.forward()
    aligned = words.data_ptr() % VECTOR_BYTES == 0, sums.data_ptr() % VECTOR_BYTES == 0
    kind = packed.dtype, words.device, aligned, is_transposed(packed)
    return packed.shape, words.stride(), kind, False


def cached_plan(kind: type[CallPlan], tensors: Any, options: Any) -> SizedPlan:
    try:
        described = [
            None if t is None else _describe_packed(t) if type(t) is PackedTensor else (
                t.shape, t.stride(),
                (t.dtype, t.device, t.data_ptr() % VECTOR_BYTES == 0, t.is_neg()), t.requires_grad,
            )
            for t in tensors
        ]  # fmt: skip
        settings = (
            kind,
            kind.options_key(tensors, options),
            is_deterministic(),
            is_batch_invariant(),
        )
        key = settings, kind.option_sizes(options), *described
        sized = _sized_plans.get(key)
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        sized = key = None
    if key is None or binaries.dry_run_list() is not None:
        return unrecorded(kind, tensors, options)
    if sized and not (sized.expiries and _has_expired(sized)):
        return sized
    try:
        template, values = _find_or_trace(settings, described, tensors, options)
    except recording.Unrecordable as refusal:
        for_now = refusal.for_now
    else:
        return _sized_plans.put(key, _sized(template, values, tensors))
    sized = unrecorded(kind, tensors, options)
    return sized._replace(is_provisional=True) if for_now else _sized_plans.put(key, sized)


def _has_expired(plan: SizedPlan | _Template) -> bool:
    return any(expiry() for expiry in plan.expiries)


def _requires_grad(plan: CallPlan, tensors: Any) -> bool:
    return plan.is_differentiable and any([getattr(x, "requires_grad", False) for x in tensors])


def unrecorded(kind: type[CallPlan], tensors: Any, options: Any) -> SizedPlan:
    """A plan for these sizes alone, whose launching code runs at every call."""
    plan = kind(tensors, options)
    launch, device = _launcher(plan, tensors), plan.device

    def run(*arguments: Any) -> Any:
        with recording.on_device(device):
            return launch(*arguments)

    return SizedPlan(plan, run, _requires_grad(plan, tensors), plan.out_guard(tensors), plan.limits)


def _sized(template: _Template, values: Sequence[Any], tensors: Any) -> SizedPlan:
    plan, _, program, limits, expiries = template
    entries = program.entries_for(values) if program else []
    return SizedPlan(
        plan, program.replay(entries) if program else _launcher(plan, tensors),
        _requires_grad(plan, tensors), plan.out_guard(tensors),
        {name: values[at] for name, at in limits.items()}, expiries, program, entries,
        bool(expiries),
    )  # fmt: skip


def _find_or_trace(
    settings: tuple[Any, ...], described: Sequence[Any], tensors: Any, options: Any
) -> tuple[_Template, Sequence[Any]]:
    """A template for this call, and the values of its tape."""
    kind = settings[0]
    if not kind.has_symbolic_sizes:
        template, tape = _trace(kind, (), tensors, options)
        return template, tape.values
    sizes = [size for each in described if each for size in (*each[0], *each[1])]
    sizes += kind.option_sizes(options) or ()
    symbols = {0: 0, 1: 1}
    pattern = tuple([symbols.setdefault(size, len(symbols)) for size in sizes])
    inputs = [*symbols][2:]
    family = settings, pattern, *[each and (len(each[0]), each[2]) for each in described]
    for expressions in tuple(_bucket_expressions.get(family, ())):
        buckets = [symbolic.evaluate(each, inputs) for each in expressions]
        for template in _templates.get((family, *buckets), ()):
            if (values := template.evaluate(inputs)) and not _has_expired(template):
                return template, values

    template, tape = _trace(kind, inputs, tensors, options)
    _bucket_expressions.put(
        family, {**_bucket_expressions.get(family, {}), tape.bucket_expressions(): None}
    )
    key = family, *[tape.values[at] for at in tape.buckets]
    variants = [each for each in _templates.get(key, ()) if not _has_expired(each)]
    _templates.put(key, [template, *variants][:_MAX_VARIANTS])
    return template, tape.values


def _trace(
    kind: type[CallPlan], inputs: Sequence[int], tensors: Any, options: Any
) -> tuple[_Template, symbolic.Tape]:
    with symbolic.tracing(inputs) as tape:
        plan = kind(tensors, options)
    program, expiries = None, []
    if not (plan.is_meta or plan.staged):
        with recording.record(tape, stored_tensors(tensors)) as active:
            results = _launcher(plan, tensors)(active.inputs, (), active.alpha, active.beta)
        program, expiries = active.finish(results), active.expiries
    limits = {name: tape.position(limit) for name, limit in plan.limits.items()}
    return _Template(plan, tape.evaluator(), program, limits, expiries), tape
