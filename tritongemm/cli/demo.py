"""Multiply in every type, and compare with torch.matmul."""

import argparse
import os
import sys

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from tritongemm.bench.cases import TYPES, Case
from tritongemm.bench.suites import measure_case
from tritongemm.bench.timing import ROUNDS
from tritongemm.core.hardware import INTERPRETED, gpu_of
from tritongemm.core.tile_config import TileConfig
from tritongemm.formats.tensor import plain
from tritongemm.ops.dense.api import gemm
from tritongemm.ops.explain.api import explain
from tritongemm.ops.gather_scatter.api import gather_scatter_gemm
from tritongemm.testing import accuracy, reference

DEMO_KINDS = (*TYPES, "uint8", "int4", "w2a2", "w1a2", "int1", "uint1", "fp8-blocks", "mxfp4-bf16")


def _row(case: Case, device: str) -> tuple[list[str], bool]:
    a, b = case.operands(device)
    terms = case.quantization(device)
    got = gemm(a, b, precision=case.precision, **terms)
    exact = reference.gemm(plain(a), plain(b), **terms)
    error = (got - exact).abs().max() / exact.abs().max()
    right = accuracy.error_ratio(got, plain(a), plain(b), precision=case.precision, **terms) <= 1
    tile = explain(a, b, precision=case.precision, **terms).config
    cells = [case.type, str(tile), f"{error:.1e}", "ok" if right else "[red]WRONG"]
    if not INTERPRETED:
        timed = measure_case(case, ROUNDS)
        times = (timed.microseconds, min(timed.peers.values()))
        cells += [f"{1e-6 * case.operations / time:.0f}" for time in times]
    return cells, right


def _show_gather_scatter(console: Console, device: str) -> bool:
    """A tiny gather-scatter GEMM: with no tile, a far larger tile, and an illegal one."""
    a, b, c = torch.randn(3, 4, 4, dtype=torch.float64, device=device)
    rows, right = torch.tensor([3, 1], device=device), True
    exact = c.index_add(0, rows, a[rows] @ b)
    console.print("Gather and scatter: fp64 4x4x4, with two indices")
    for tile in (None, *(TileConfig(128, 128, depth, num_warps=8) for depth in (16, 8))):
        label = f"{tile.height}x{tile.width}x{tile.block_k}" if tile else "no tile"
        try:
            got = gather_scatter_gemm(a, b, c, a_rows=rows, out_rows=rows, config=tile)
        except ValueError as refusal:
            console.print(f"  {label}: " + str(refusal).replace("\n", "\n    "), soft_wrap=True)
            continue
        close = torch.allclose(got, exact, rtol=0, atol=1e-14)
        console.print(f"  {label}: {'ok' if close else '[red]WRONG'}")
        right &= close
    return right


def run(arguments: argparse.Namespace) -> int:
    console = Console()
    if not INTERPRETED and not torch.cuda.is_available():
        console.print("No GPU found: restarting under Triton's interpreter (TRITON_INTERPRET=1).")
        command = [sys.executable, "-m", "tritongemm", "demo"]
        os.execve(sys.executable, command, {**os.environ, "TRITON_INTERPRET": "1"})

    device, shape = ("cpu", (96, 80, 200)) if INTERPRETED else ("cuda", (4096, 4096, 4096))
    try:
        gpu_of(torch.device(device))
    except (RuntimeError, ValueError) as error:
        arguments.parser.error(str(error))
    where = "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()
    speeds = () if INTERPRETED else ("TOP/s", "cuBLAS")
    table = Table("type", "kernel", "error", "check", *speeds, box=box.SIMPLE_HEAD)
    table.title = "x @ w.T, {}x{}x{}, on {}".format(*shape, where)
    table.caption = (
        "error: against torch.matmul in float64, over the largest element\n"
        "wXaY: X-bit weights and Y-bit activations"
    )

    torch.manual_seed(0)
    all_right = True
    for kind in DEMO_KINDS:
        with console.status(f"{kind}: compiling and multiplying"):
            cells, right = _row(Case(kind, *shape, layout="nt"), device)
        table.add_row(*cells)
        all_right &= right
    console.print(table)
    all_right &= _show_gather_scatter(console, device)
    return int(not all_right)
