"""Reads a CSV list of shapes, as typed or as a spreadsheet saves it."""

import argparse
import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tritongemm.bench.cases import KINDS, LAYOUTS, OUT_TYPES
from tritongemm.cli import options

_SEPARATORS = ",;\t|"
_SIZES = ("m", "n", "k")
_TOTALS = ("total", "sum")
_COMMENTS = ("", "#", "name", "note")


class ShapeList(NamedTuple):
    rows: list[dict[str, Any]]  # m, n and k, and any other column whose cell is filled
    ignored_columns: list[str]
    skipped: list[str]  # the lines that look like shapes and were not taken, each with its reason


def _size(text: str) -> int:
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"{text!r} could be {text[:-4]} or {text[:-4]}000; write plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([\s,.'\u2019_]\d{3})+", text):
        return int(re.sub(r"\D", "", text))
    if whole := re.fullmatch(r"([1-9]\d*)([.,]0+)?", text):
        return int(whole[1])
    if scientific := re.fullmatch(r"([1-9])(?:[.,](\d+))?[eE]\+?(\d\d?)", text):
        digits, length = scientific[1] + (scientific[2] or ""), int(scientific[3]) + 1
        if len(digits) < length:
            raise ValueError(f"{text!r} may have been rounded; write plain digits")
        if not digits[length:].strip("0"):
            return int(digits[:length])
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
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; check its quotes") from None


def _names(cells: list[str]) -> list[str]:
    """numpy's `savetxt` puts a # before its header."""
    names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    return [names[0].lstrip("#_") or names[0], *names[1:]]


def _find_header(text: str) -> tuple[int, str]:
    """The first line that names m, n and k, and its separator. Any title lies above it."""
    found = []
    for number, line in enumerate(text.split("\n"), 1):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"').strip() for cell in line.split(separator)]
            if set(_SIZES) <= set(_names(cells)):
                found.append((cells[0].startswith("#") and cells[0] != "#", number, separator))
    if not found:
        raise ValueError(
            "no line names the columns m, n and k. Start the list with the line m,n,k, "
            "and save it as CSV in UTF-8"
        )
    return min(found)[1:]  # one in a comment counts only if there is no other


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


def _is_comment(names: list[str], cells: list[str]) -> bool:
    """Where the first column holds labels, `#1` is one."""
    is_numbered = names[0] not in _READERS and re.match(r"#\d", cells[0])
    return cells[0].startswith("#") and not is_numbered


def _count_sizes(names: list[str], cells: list[str]) -> int:
    given = dict(zip(names, cells, strict=False))
    return sum(given.get(name, "")[:1].isdigit() for name in _SIZES)


def _is_total(shape: dict[str, Any], above: list[dict[str, Any]]) -> bool:
    return len(above) > 1 and all(shape[x] == sum(row[x] for row in above) for x in _SIZES)


def read_shape_list(path: Path) -> ShapeList:
    """A fault is a ValueError with its line and cause."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    start, separator = _find_header(text)
    from_header = "\n" * (start - 1) + text.split("\n", start - 1)[-1]
    (_, header), *body = _rows(from_header, separator)
    names = _names(header)
    if twice := [name for name in _READERS if names.count(name) > 1]:
        raise ValueError(f"line {start}: two columns are named {twice[0]}")
    rows: list[dict[str, Any]] = []
    skipped = []
    for line, cells in body:
        if (words := _names(cells)) == names:  # lists that were joined repeat their header
            continue
        sizes, may_be_total = _count_sizes(names, cells), words[0].rstrip(":") in _TOTALS
        if _is_comment(names, cells):
            skipped += [f"line {line}, a comment"] * (sizes > 1)
        elif sizes == len(_SIZES) or not may_be_total:
            try:
                shape = _shape(names, cells)
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
            if may_be_total and _is_total(shape, rows):
                skipped.append(f"line {line}, a total")
            else:
                rows.append(shape)
    if not rows:
        raise ValueError(f"line {start}: no shapes follow this header")
    ignored = [name for name in names if name not in (*_READERS, *_COMMENTS)]
    return ShapeList(rows, ignored, skipped)
