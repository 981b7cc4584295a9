"""The host's whole path to an H100, with no GPU. Runs in the process that compiles offline."""

import contextlib
import sys
import tempfile
from concurrent.futures import wait

import pytest
import torch
import triton

import tritongemm as tg
from tests.kernel_cache import forget_kernels
from tests.kernels import offline
from tests.runtime.fake_driver import FakeDriver
from tritongemm.autotune import keys
from tritongemm.kernels.dispatch import precompile, whole_gemm
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.common import plan_cache
from tritongemm.ops.dense.plan import DensePlan, Options, Tensors
from tritongemm.runtime import binaries, driver


def _forget():
    for cache in plan_cache.caches:
        cache.clear()
    SELECTOR.forget()
    binaries.loaded.cache_clear()


@contextlib.contextmanager
def _fake_h100():
    offline.use(90)
    _forget()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        fake = FakeDriver()
        patch.setattr(driver, "_library", lambda: fake)
        patch.setattr(torch.cuda, "is_current_stream_capturing", bool)
        yield fake.launched, patch
    _forget()


def replayed_and_direct(cases, config):
    """The launches of each case through the plan cache, and from a plan of its own."""
    replayed, direct, traces, trace = [], [], [], plan_cache._trace
    with _fake_h100() as (launched, patch):
        patch.setattr(plan_cache, "_trace", lambda *each: traces.append(1) or trace(*each))
        for case in cases:
            a, b = offline.operands(case)
            named = {"bias": torch.empty(case.n), "out": torch.empty(case.m, case.n, dtype=a.dtype)}
            tg.gemm(a, b, alpha=3, config=config, **named)
            replayed += [launched.pop()]
            tensors = Tensors(a, b, **named)
            DensePlan(tensors, Options(alpha=3, config=config)).launch(tensors, 3.0, 0.0)
            direct += [launched.pop()]
    return replayed, direct, len(traces)


def python_calls(rows):
    """How many of our functions a layer's call runs, for each of these counts of rows in turn."""
    layer, counts = tg.nn.Linear(1024, 1024, dtype=torch.bfloat16), []

    def count(frame, event, _):
        counts[-1] += event == "call" and frame.f_globals["__name__"].startswith("tritongemm")

    with _fake_h100():
        for each in rows:
            x = torch.empty(1, each, 1024, dtype=torch.bfloat16)
            counts.append(0)
            sys.setprofile(count if len(counts) > 1 else None)
            layer(x)
            sys.setprofile(None)
    return counts


def kernels_beyond_warm_up(n, k, in_int8, tokens, others):
    """How many kernels these counts of rows need that `warm_up`'s do not. Nothing is compiled."""
    int8 = {"weight_dtype": torch.int8, "activation_dtype": torch.int8}
    layer = (tg.nn.QuantLinear(k, n, **int8) if in_int8 else tg.nn.Linear(k, n)).bfloat16()

    def kernels(counts):
        with binaries.dry_run() as noted:
            for rows in counts:
                layer(torch.empty(rows, k, dtype=torch.bfloat16))
        return {kernel.key for kernel in noted}

    with _fake_h100():
        return len(kernels(others) - kernels(keys.row_counts(tokens)))


def tiles_while_compiling(case):
    """From an empty cache: what this process compiles, and the tiles that it binds, in turn."""
    compiled, tiles, prepare = [], [], whole_gemm.prepare

    def note(problem, tile):
        tiles.append(tile)
        return prepare(problem, tile)

    with _fake_h100() as (launched, patch), tempfile.TemporaryDirectory() as folder:
        forget_kernels(patch)
        patch.setenv("TRITONGEMM_BACKGROUND_COMPILE", "1")
        patch.setenv("TRITON_CACHE_DIR", folder)
        patch.setattr(whole_gemm, "prepare", note)
        patch.setattr(
            triton.knobs.compilation, "listener",
            lambda cache_hit, **_: cache_hit or compiled.append(1),
        )  # fmt: skip
        a, b = offline.operands(case)
        tg.matmul(a, b)
        first = tiles[-1]
        wait(precompile._requested.values())
        tg.matmul(a, b)
        return len(compiled), first, tiles[-1], tg.explain(a, b).config, len(launched)
