"""Time GEMMs beside their fastest peers, and check the results."""

import argparse
import json
import math
import os
import statistics
from collections.abc import Mapping

import torch
import triton
from rich import box
from rich.markup import escape
from rich.progress import Progress
from rich.table import Column, Table

from tritongemm.bench.cases import Case
from tritongemm.bench.measurement import Measurement
from tritongemm.bench.suites import Groups, measure_case, suites
from tritongemm.bench.timing import ROUNDS
from tritongemm.bench.wall_time import GENERATION_SUITE, PROGRAM_SUITE
from tritongemm.cli import options
from tritongemm.core.hardware import INTERPRETED

Results = dict[str, list[Measurement]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites())}; by default all")
    add("--seed", type=int, default=0, help="for the shapes of the random suite; by default 0")
    options.add_shapes(parser, out_dtype=True)
    add(
        "--rounds",
        type=options.size,
        default=ROUNDS,
        help=f"turns each; by default {ROUNDS}. About 100 hold a card at its power limit",
    )
    add("--json", type=options.new_file, metavar="FILE", help="also write the results here")


def select(arguments: argparse.Namespace) -> Groups:
    fail, known = arguments.parser.error, suites(arguments.seed)
    if unknown := [name for name in arguments.suites if name not in known]:
        fail(f"unknown suite {unknown[0]!r}; choose from {', '.join(known)}")
    described = arguments.dtype or arguments.layout or arguments.batch or arguments.out_dtype
    if described and not arguments.shape:
        fail("--dtype, --out-dtype, --layout and --batch describe a --shape; give one")
    names = arguments.suites or ([] if arguments.shape else known)
    groups = {group: cases for name in names for group, cases in known[name].items()}
    if arguments.shape:
        groups["yours"] = [
            case for sizes in arguments.shape for case in options.cases(arguments, *sizes)
        ]
    return groups


def _environment() -> dict[str, str]:
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    return {"gpu": torch.cuda.get_device_name(), **versions, "cuda": str(torch.version.cuda)}


def to_json(environment: Mapping[str, object], results: Results) -> str:
    rows = [
        {
            "group": group,
            "name": str(r.case),
            **r._asdict(),
            "case": r.case._asdict() if isinstance(r.case, Case) else None,
            "ratio": r.ratio if r.peers else None,
        }
        for group, measurements in results.items()
        for r in measurements
    ]
    return json.dumps({**environment, "results": rows}, indent=1) + "\n"


def _duration(microseconds: float) -> str:
    unit = min(2, max(0, int(math.log(microseconds, 1000))))
    return f"{microseconds / 1000**unit:.3g} {('µs', 'ms', 's')[unit]}"


def programs_table(group: str, measurements: list[Measurement]) -> Table:
    numbers = [Column(name, justify="right") for name in ("ours", "torch", "ratio")]
    result = Table("program", *numbers, "check", title=escape(group), box=box.SIMPLE_HEAD)
    for r in measurements:
        times = map(_duration, (r.microseconds, *r.peers.values()))
        result.add_row(str(r.case), *times, f"{r.ratio:.2f}", _verdict(r))
    return result


def _verdict(measurement: Measurement) -> str:
    return "ok" if measurement.error <= 1 else "[red]WRONG"


def table(group: str, measurements: list[Measurement]) -> Table:
    names = ["µs", "TOP/s", "ratio", "vs eager"]
    names += ["MiB", "peer's"] * any(r.peak_bytes for r in measurements)
    numbers = [Column(name, justify="right") for name in names]
    result = Table(
        "case", "kernel", *numbers, "peer", "check", title=escape(group), box=box.SIMPLE_HEAD
    )
    for r in measurements:
        eager = next(iter(r.peers.values()), math.nan) / r.microseconds
        figures = [f"{r.microseconds:.1f}", f"{r.case.operations / r.microseconds / 1e6:.1f}"]
        figures += [f"{r.ratio:.2f}", f"{eager:.2f}"] if r.peers else ["", ""]
        if r.peak_bytes and r.peer:
            figures += [f"{r.peak_bytes[name] / 2**20:.0f}" for name in ("ours", r.peer)]
        result.add_row(str(r.case), r.tile, *figures, r.peer or "none takes it", _verdict(r))
    if len(ratios := [r.ratio for r in measurements if r.peers]) > 1:
        mean = statistics.geometric_mean(ratios)
        result.caption = f"geometric mean {mean:.3f}, worst {min(ratios):.3f}"
    return result


def run(arguments: argparse.Namespace) -> int:
    groups = select(arguments)
    if INTERPRETED or not torch.cuda.is_available():
        arguments.parser.error("timing needs an NVIDIA GPU, and TRITON_INTERPRET unset")
    os.environ["TRITONGEMM_BACKGROUND_COMPILE"] = "0"  # or a stand-in would be timed
    console = options.console()
    environment = {**_environment(), "rounds": arguments.rounds, "seed": arguments.seed}
    console.print(", ".join(f"{name} {value}" for name, value in environment.items()))
    console.print("A ratio is the fastest peer's time over ours: above 1 is a win.")

    results: Results = {}
    skipped = False
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("", total=sum(map(len, groups.values())))
        for group, cases in groups.items():
            results[group] = []
            for case in cases:
                progress.update(task, description=str(case))
                try:
                    results[group].append(measure_case(case, arguments.rounds))
                except torch.OutOfMemoryError:
                    console.print(f"Skipped {case}: it does not fit in this GPU's memory.")
                    skipped = True
                progress.advance(task)
                if arguments.json:  # after each case, so that an interrupt loses nothing
                    arguments.json.write_text(to_json(environment, results))
            is_programs = group in PROGRAM_SUITE | GENERATION_SUITE
            console.print((programs_table if is_programs else table)(group, results[group]))
    return int(skipped or any(r.error > 1 for rows in results.values() for r in rows))
