"""The `programs` suite: the wall time of whole programs, with the host's share."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Literal, NamedTuple

import torch

from tritongemm.autotune.timer import time_alternating
from tritongemm.bench import generation, programs
from tritongemm.bench.measurement import Measurement
from tritongemm.bench.programs import Program, Run
from tritongemm.core.packing import PACKED_DTYPES
from tritongemm.runtime import workers


class ProgramCase(NamedTuple):
    name: str
    make: Callable[[], Program]
    # Anything but "warm" is a program's first run, in a new process.
    start: Literal["warm", "empty caches", "kernels on disk"] = "warm"

    def __str__(self) -> str:
        return self.name

    @property
    def operations(self) -> int:
        return 0


_W8A8 = {"weight_dtype": torch.int8, "activation_dtype": torch.int8}
_CHOLESKY = partial(programs.cholesky, 8192, 512)
_FIRST_PRODUCT = partial(programs.one_product, 4096)

PROGRAM_SUITE = {
    "small calls": [
        ProgramCase("matmul, 96^3", partial(programs.product, 96)),
        ProgramCase("matmul, 1024^3", partial(programs.product, 1024)),
        ProgramCase("gemm with a bias, 96^3", partial(programs.product_with_bias, 96)),
        ProgramCase("Linear, 16 rows of 256", partial(programs.layer, 16, 256)),
        ProgramCase("Linear, 16 rows of 1024", partial(programs.layer, 16, 1024)),
        ProgramCase(
            "QuantLinear int4, 16 rows of 1024",
            partial(programs.layer, 16, 1024, weight_dtype=PACKED_DTYPES["int4"]),
        ),
        ProgramCase(
            "QuantLinear W8A8, 16 rows of 1024", partial(programs.layer, 16, 1024, **_W8A8)
        ),
        ProgramCase("8 experts, 64 rows of 512", partial(programs.experts, 64, 512, 8)),
        ProgramCase(
            "Linear with backward, 64 rows of 256", partial(programs.layer_with_backward, 64, 256)
        ),
        ProgramCase("two products of 96^3, compiled", partial(programs.compiled_products, 96)),
    ],
    "whole programs": [
        ProgramCase(
            "Linear of 1024, at a new token count", partial(programs.new_token_counts, 1024)
        ),
        ProgramCase(
            "Linear of 4096, at a new token count", partial(programs.new_token_counts, 4096)
        ),
        ProgramCase("decoder, a token", programs.decoding),
        ProgramCase("decoder, a prompt of a new length", programs.prefill),
        ProgramCase("decoder, a training step", programs.training_step),
        ProgramCase("int4 decoder, a token", partial(programs.decoding, int4=True)),
        ProgramCase(
            "int4 decoder, a token in a graph", partial(programs.decoding, int4=True, graphed=True)
        ),
        ProgramCase("int4 decoder, frozen, forward and backward", programs.frozen_step),
        ProgramCase("float64 Cholesky of 8192", _CHOLESKY),
    ],
    "first runs": [
        ProgramCase("matmul, 4096^3", _FIRST_PRODUCT, "empty caches"),
        ProgramCase("matmul, 4096^3, with kernels on disk", _FIRST_PRODUCT, "kernels on disk"),
        ProgramCase("decoder, 30 prompts", programs.prefill, "empty caches"),
        ProgramCase("decoder, a training step", programs.training_step, "empty caches"),
        ProgramCase(
            "decoder, warm_up to 8,192 tokens", partial(programs.warming_up, 8192), "empty caches"
        ),
        ProgramCase("float64 Cholesky of 8192", _CHOLESKY, "empty caches"),
    ],
}


GENERATION_SUITE = {
    "generate": [
        ProgramCase(f"{name} 8B, a token{how}", partial(generation.generating, name, *options))
        for name in ("int4", "uint4")
        for how, options in (("", (16, False)), (", compiled", (256, True)))
    ]
}


def _timed(run: Run) -> tuple[float, torch.Tensor]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = run()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start), result


def _once(program: Program) -> tuple[float, float, float]:
    """Our microseconds, torch's and the error. We go first, and pay for all that both load."""
    (ours, got), (theirs, expected) = map(_timed, program.checked or program[:2])
    difference = (got.double() - expected.double()).norm() / expected.double().norm()
    return ours, theirs, difference.nan_to_num(torch.inf).item() / program.tolerance


def _first_run(make: Callable[[], Program], folder: str, in_background: bool) -> tuple[float, ...]:
    os.environ.update(TRITON_CACHE_DIR=folder, TRITONGEMM_CACHE_DIR=folder)
    os.environ["TRITONGEMM_BACKGROUND_COMPILE"] = str(int(in_background))
    figures = _once(make())
    workers.cancel()  # they would slow the next case
    return figures


def _in_a_new_process(case: ProgramCase) -> tuple[float, ...]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        if case.start == "kernels on disk":
            pool.submit(_first_run, case.make, folder, False).result()
        return pool.submit(_first_run, case.make, folder, True).result()


def measure_program(case: ProgramCase, rounds: int) -> Measurement:
    if case.start != "warm":
        ours, theirs, error = _in_a_new_process(case)
        return Measurement(case, case.start, error, ours, {"torch": theirs})
    program = case.make()
    program.prepare()
    *_, error = _once(program)
    ours, theirs = time_alternating(
        [program.ours, program.theirs],
        lambda runs: {run: _timed(run)[0] / program.steps for run in runs},
        min(rounds, program.most_rounds // 2 * 2),
    ).values()
    return Measurement(case, case.start, error, ours, {"torch": theirs})
