"""The options that several commands share."""

import argparse
import itertools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rich.console import Console

from tritongemm.bench.cases import KINDS, LAYOUTS, OUT_TYPES, Case

_OTHER_NAMES = {
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    **dict.fromkeys(("float32", "float", "f32"), "fp32"),
    **dict.fromkeys(("float64", "double", "f64"), "fp64"),
    "bfloat16": "bf16",
    **dict.fromkeys(("fp8", "float8_e4m3fn"), "e4m3"),
    "float8_e5m2": "e5m2",
}


def size(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def factor(text: str) -> float:
    if not float(text) >= 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return float(text)


def _listed(names: Collection[str]) -> str:
    """Names that differ only in their digits are given as a range."""
    runs = [list(run) for _, run in itertools.groupby(names, lambda name: re.sub(r"\d", "", name))]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 4 else ", ".join(run) for run in runs)


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Takes any letter case, and torch's names for types."""

    def choice(text: str) -> str:
        name = text.lower().removeprefix("torch.")
        if (name := _OTHER_NAMES.get(name, name)) not in names:
            raise argparse.ArgumentTypeError(
                f"invalid choice: {text!r} (choose from {_listed(names)})"
            )
        return name

    return choice


def new_file(text: str) -> Path:
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path


def add_kinds(parser: argparse.ArgumentParser, *, out_dtype: bool = False) -> None:
    """All that describes a product besides M, N and K."""
    add = parser.add_argument
    add("--dtype", nargs="+", type=one_of(KINDS), help=f"{_listed(KINDS)}; by default fp16")
    add(
        "--layout",
        nargs="+",
        type=one_of(LAYOUTS),
        help="A then B, n row-major or t transposed: nt is x @ w.T; by default nn, and always nt "
        "for packed types and those with scales",
    )
    add("--batch", type=size, help="how many products")
    parser.set_defaults(out_dtype=None)
    if out_dtype:
        add(
            "--out-dtype",
            type=one_of(OUT_TYPES),
            help="by default the operands', int32 for integers, bf16 for float8",
        )


def add_shapes(parser: argparse.ArgumentParser, *, out_dtype: bool = False) -> None:
    parser.add_argument(
        "--shape",
        nargs=3,
        type=size,
        action="append",
        default=[],
        metavar=("M", "N", "K"),
        help="a product of your own; may be repeated",
    )
    add_kinds(parser, out_dtype=out_dtype)


def cases(arguments: argparse.Namespace, m: int, n: int, k: int, **own: Any) -> list[Case]:
    """One for each type and layout asked for. A shape's own fields go before the options."""
    kinds = [own["dtype"]] if "dtype" in own else arguments.dtype or ["fp16"]
    layouts = [own["layout"]] if "layout" in own else arguments.layout or ["nn"]
    batch, out = own.get("batch", arguments.batch or 1), own.get("out_dtype", arguments.out_dtype)
    made = [
        Case(kind, m, n, k, layout, batch, out_type=out)
        for kind, layout in itertools.product(kinds, layouts)
    ]
    for case in made:
        if case.dtype.is_floating_point and not case.out_dtype.is_floating_point:
            arguments.parser.exit(2, f"{case}: only integer operands can give an integer result\n")
    return list(
        dict.fromkeys(c._replace(layout="nt") if c.is_packed or c.is_scaled else c for c in made)
    )


def console() -> Console:
    """Into a pipe or a file, rows are not folded."""
    made = Console(highlight=False)
    if not made.is_terminal:
        made.width = 160
    return made
