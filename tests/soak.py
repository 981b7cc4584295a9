"""Runs the seeded tests on new seeds for some minutes, then repeats some to watch memory."""

import argparse
import functools
import gc
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton

from tests.interpreter import speed_up_interpreter
from tests.kernels.gemm import test_weight_only_kernels
from tests.ops.binary import test_properties as binary
from tests.ops.binary import test_range
from tests.ops.dense import test_complex, test_packed, test_properties, test_weight_only
from tests.ops.dense.emulation import test_bound, test_float32
from tests.ops.gather_scatter import test_properties as indexed
from tests.ops.syrk import test_syrk
from tests.support import DEVICE
from tritongemm.autotune import cost_model
from tritongemm.core import moduli

KINDS = {
    "dense": test_properties.test_random_call,
    "complex": test_complex.test_any_views_and_terms,
    "emulated": functools.partial(test_bound.test_random_scalings, forced=None),
    "emulated float32": functools.partial(test_float32.test_random_scalings, forced=None),
    "syrk": test_syrk.test_random_call,
    "packed": test_packed.test_random_products,
    "weights only": test_weight_only.test_any_call,
    **({"weight-only kernels": test_weight_only_kernels.test_any_call} if DEVICE == "cuda" else {}),
    "gather and scatter": indexed.test_random_gather_scatter,
    "gather along K": indexed.test_random_gather_k,
    "sort": indexed.test_random_sort,
    "convolution": binary.test_random_convolution,
    "search": binary.test_random_search,
    "range": test_range.test_random_range,
}
REPEATED_SHARE = 0.15  # of the time
MOST_HOST_GROWTH = 32 * 2**20  # the allocators' slack


def run(kind, seed):
    """Whether the call was right."""
    torch.manual_seed(seed)
    try:
        KINDS[kind](seed)
    except Exception:
        print(f"{kind}, seed {seed}:\n{traceback.format_exc()}", flush=True)
        return False
    return True


def bytes_held():
    gc.collect()
    return torch.cuda.memory_allocated(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def soak(seconds, step, first_seed):
    """The calls of each kind, the wrong ones, and the growth of the GPU's and the host's memory."""
    speed_up_interpreter()
    torch.set_num_threads(1)
    cost_model.most_moduli = lambda x: moduli.FORMATS[x.a.dtype].most  # or none is large enough
    outcomes, end = {}, time.monotonic() + seconds
    for call in ((kind, seed) for seed in itertools.count(first_seed, step) for kind in KINDS):
        outcomes[call] = run(*call)
        if time.monotonic() > end - REPEATED_SHARE * seconds:
            break
    before = bytes_held()  # new calls compile kernels, which stay loaded
    for call in itertools.cycle(outcomes):
        outcomes[call] &= run(*call)
        if time.monotonic() > end:
            break
    growth = [after - held for after, held in zip(bytes_held(), before, strict=True)]
    return Counter(kind for kind, _ in outcomes), list(outcomes.values()).count(False), *growth


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1000, help="the first one")
    parser.add_argument("--jobs", type=int, default=min(16, len(os.sched_getaffinity(0))))
    given = parser.parse_args()
    if given.jobs < 1 or not given.minutes > 0:
        parser.error("--minutes and --jobs must be above 0")
    with tempfile.TemporaryDirectory() as os.environ["TRITONGEMM_CACHE_DIR"]:
        job = functools.partial(soak, 60 * given.minutes, given.jobs)
        with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
            found = pool.map(job, range(given.seed, given.seed + given.jobs))
            calls, wrong, on_gpu, on_host = zip(*found, strict=True)
    print(", ".join(f"{count} {kind}" for kind, count in sum(calls, Counter()).items()))
    print(f"{sum(wrong)} wrong, on {DEVICE}")
    print(f"Repeats took {max(on_gpu):,} more bytes on the GPU, and {max(on_host):,} on the host")
    return int(any(wrong) or max(on_gpu) > 0 or max(on_host) > MOST_HOST_GROWTH)


if __name__ == "__main__":
    raise SystemExit(main())
