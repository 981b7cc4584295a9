"""Time every tile for some shapes, and keep the fastest in the tune cache."""

import argparse
import json
import math
import re
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.progress import MofNCompleteColumn, Progress

from tritongemm.autotune import cache
from tritongemm.autotune.selector import Choice
from tritongemm.bench.cases import Case
from tritongemm.bench.exhaustive import Timings, search
from tritongemm.cli import options
from tritongemm.cli.shape_list import read_shape_list
from tritongemm.core.hardware import INTERPRETED, Gpu, gpu_named
from tritongemm.core.problem import Problem
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.dispatch.precompile import precompile
from tritongemm.kernels.dispatch.spaces import SELECTOR
from tritongemm.ops.explain.lookup import problem_of


class Job(NamedTuple):
    case: Case
    problem: Problem
    before: Choice
    tiles: list[TileConfig]  # starting with the tile of `before`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPES", help="MxNxK, or a CSV file with columns m, n and k")
    options.add_shapes(parser, out_dtype=True)
    add("--output", type=Path, metavar="FOLDER", help="by default the tune cache's")
    add("--force", action="store_true", help="also time the shapes that are tuned there already")
    add(
        "--within",
        type=options.factor,
        default=math.inf,
        metavar="FACTOR",
        help="skip tiles that the cost model expects to be this many times slower than the best",
    )
    add("--all", action="store_true", help="print every tile's time")
    add("--json", type=options.new_file, metavar="FILE", help="also write every tile's time here")
    add("--dry-run", action="store_true", help="only list the products; needs no GPU")


def _listed(arguments: argparse.Namespace, name: str) -> list[dict[str, Any]]:
    if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", name.lower()):
        return [dict(zip("mnk", map(int, sizes.groups()), strict=True))]
    try:
        rows, ignored, skipped = read_shape_list(Path(name))
    except OSError as error:
        arguments.parser.exit(2, f"{name}: {error.strerror}; give a CSV file, or MxNxK\n")
    except ValueError as error:
        arguments.parser.exit(2, f"{name}: {error}\n")
    if ignored:
        print(f"{name}: ignoring the columns {', '.join(ignored)}")
    for line in skipped:
        print(f"{name}: skipping {line}")
    return rows


def _select(arguments: argparse.Namespace) -> list[Case]:
    shapes = [dict(zip("mnk", sizes, strict=True)) for sizes in arguments.shape]
    shapes += [shape for name in arguments.shapes for shape in _listed(arguments, name)]
    if not shapes:
        arguments.parser.error("give shapes: MxNxK, --shape M N K, or a CSV file")
    cases = [case for shape in shapes for case in options.cases(arguments, **shape)]
    return list(dict.fromkeys(cases))


def _plan(
    cases: list[Case], gpu: Gpu, file: cache.TileFile, force: bool, within: float
) -> list[Job]:
    """A job for each key that is not yet tuned. Says why any other case has none."""
    jobs: dict[str, Job] = {}
    done = 0
    for case in cases:
        if case.total_bytes > gpu.memory_bytes:
            sizes = f"{case.total_bytes / 2**30:,.1f} GiB, of {gpu.memory_bytes / 2**30:,.1f}"
            print(f"{case}: skipped, too big for this GPU's memory: it needs {sizes}")
            continue
        problem = problem_of(*case.operands("meta"), arch="native", **case.options)
        assert problem, "no size is 0"
        if (key := SELECTOR.key(problem)) in jobs:
            print(f"{case}: shares the entry of {jobs[key].case}")
        elif not force and (entry := SELECTOR.stored(problem, file)) and entry.full:
            done += 1
        else:
            before = SELECTOR.choose(problem)
            tiles = list(dict.fromkeys([before.tile, *SELECTOR.whole_space(problem, within)]))
            jobs[key] = Job(case, problem, before, tiles)
    if done:
        print(f"Tuned already: {done} of {len(cases)} products. --force times them again.")
    return list(jobs.values())


def _gain(job: Job, found: Timings) -> float | None:
    before = found.microseconds.get(job.before.tile)
    return before and before / next(iter(found.microseconds.values()))


def _lines(job: Job, found: Timings, every_tile: bool) -> list[str]:
    times = [f"{tile}, {time:,.1f} µs" for tile, time in found.microseconds.items()]
    first = f"{job.case}: {times[0] if times else 'no tile is right'}"
    if gain := _gain(job, found):
        first += f", gain {gain:.2f} over {job.before.tile} ({job.before.source})"
    rejected = [f"  rejected {tile}: {reason}" for tile, reason in found.rejected.items()]
    return [first, *rejected, *(f"  {line}" for line in times if every_tile)]


def _record(job: Job, found: Timings) -> dict[str, Any]:
    return {
        "case": job.case._asdict(),
        "before": {"tile": str(job.before.tile), "source": job.before.source},
        "gain": _gain(job, found),
        "microseconds": {str(tile): time for tile, time in found.microseconds.items()},
        "rejected": {str(tile): reason for tile, reason in found.rejected.items()},
    }


def _tune(jobs: list[Job], file: cache.TileFile, arguments: argparse.Namespace) -> int:
    records: list[dict[str, Any]] = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=options.console(), transient=True) as progress:
        if not INTERPRETED:
            pairs = [(job.problem, tile) for job in jobs for tile in job.tiles]
            print(f"Compiling for {len(jobs)} products, with {len(pairs)} tiles in all.")
            task = progress.add_task("compiling", total=len(pairs))
            for count in precompile(pairs):
                progress.advance(task, count)
        for number, job in enumerate(progress.track(jobs, description="timing"), 1):
            try:
                found = search(job.case, job.problem, job.tiles)
            except torch.OutOfMemoryError:
                print(f"{job.case}: skipped, too big for this GPU's free memory")
                continue
            if found.microseconds:  # saved at once, so that an interrupt loses nothing
                tile, time = next(iter(found.microseconds.items()))
                file.merge({SELECTOR.key(job.problem): cache.Entry(tile, True, time)})
            lines = "\n".join(_lines(job, found, arguments.all))
            print(f"[{number}/{len(jobs)}] {lines}", flush=True)
            records.append(_record(job, found))
            if arguments.json:
                arguments.json.write_text(json.dumps(records) + "\n")
    if gains := [record["gain"] for record in records if record["gain"]]:
        print(f"Geometric mean gain {statistics.geometric_mean(gains):.3f}. Saved in {file.path}")
    return int(any(record["rejected"] for record in records))


def run(arguments: argparse.Namespace) -> int:
    cases = _select(arguments)
    if arguments.dry_run:
        print(*cases, sep="\n")
        return 0
    if not SELECTOR.timer or not (INTERPRETED or torch.cuda.is_available()):
        arguments.parser.error("timing needs an NVIDIA GPU, and TRITON_INTERPRET unset")
    try:
        gpu = gpu_named("native")
        file = cache.tile_file(arguments.output or cache.user_folder(), gpu)
        jobs = _plan(cases, gpu, file, arguments.force, arguments.within)
    except ValueError as error:
        arguments.parser.exit(2, f"{error}\n")
    if not jobs:
        return 0
    try:
        file.merge({})  # fails now rather than after the compiles
        return _tune(jobs, file, arguments)
    except OSError as error:
        print(f"Stopped: {file.path} or the report cannot be written: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Finished products are saved, and a run without --force resumes.")
        raise
