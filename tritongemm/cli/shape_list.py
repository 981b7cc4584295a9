"""Reads a CSV list of shapes, as typed or as a spreadsheet saves it."""

import argparse
import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tritongemm.cli import options
from tritongemm.cli.cases import KINDS, LAYOUTS, OUT_TYPES

_SEPARATORS = ",;\t|"
_SIZES = ("m", "n", "k")
_COMMENTS = ("", "name", "note")


class ShapeList(NamedTuple):
    rows: list[dict[str, Any]]  # m, n and k, and any other column whose cell is filled
    ignored_columns: list[str]


def _size(text: str) -> int:
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"{text!r} could be {text[:-4]} or {text[:-4]}000; write plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([\s,.'\u2019_]\d{3})+", text):
        return int(re.sub(r"\D", "", text))
    if whole := re.fullmatch(r"([1-9]\d*)([.,]0+)?", text):
        return int(whole[1])
    raise ValueError(f"{text!r} is not a whole number above 0")


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys((*_SIZES, "batch"), _size),
    "dtype": options.one_of(KINDS),
    "out_dtype": options.one_of(OUT_TYPES),
    "layout": options.one_of(LAYOUTS),
}


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("#"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; check its quotes") from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def _find_header(text: str) -> tuple[int, str]:
    """The first line that names m, n and k, and its separator. Any title lies above it."""
    for number, line in enumerate(text.split("\n"), 1):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"').strip() for cell in line.split(separator)]
            if set(_SIZES) <= set(_names(cells)) and not cells[0].startswith("#"):
                return number, separator
    raise ValueError(
        "no line names the columns m, n and k. Start the list with the line m,n,k, "
        "and save it as CSV in UTF-8"
    )


def _shape(names: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cells[len(names) :]):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(names)}")
    shape = {}
    for name, cell in zip(names, cells, strict=False):
        if cell and name in _READERS:
            try:
                shape[name] = _READERS[name](cell)
            except (ValueError, argparse.ArgumentTypeError) as error:
                raise ValueError(f"column {name}: {error}") from None
    if missing := [name for name in _SIZES if name not in shape]:
        raise ValueError(f"column {missing[0]} is empty")
    return shape


def read_shape_list(path: Path) -> ShapeList:
    """A fault is a ValueError with its line and cause."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    start, separator = _find_header(text)
    from_header = "\n" * (start - 1) + text.split("\n", start - 1)[-1]
    (_, header), *body = _rows(from_header, separator)
    names = _names(header)
    if twice := [name for name in _READERS if names.count(name) > 1]:
        raise ValueError(f"line {start}: two columns are named {twice[0]}")
    rows = []
    for line, cells in body:
        try:
            # Lists that were joined repeat their header, and a spreadsheet may sum its columns.
            if (words := _names(cells)) != names and words[0].rstrip(":") not in ("total", "sum"):
                rows.append(_shape(names, cells))
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    if not rows:
        raise ValueError(f"line {start}: no shapes follow this header")
    return ShapeList(rows, [name for name in names if name not in (*_READERS, *_COMMENTS)])
