"""Rows as a terminal table, JSON, CSV, Markdown or LaTeX."""

import csv
import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from repcap_jax.errors import InputError
from repcap_jax.report import text

Rows = Sequence[Mapping[str, Any]]

FORMATS = ("table", "json", "csv", "markdown", "latex")


def render(
    rows: Rows,
    style: str = "table",
    *,
    columns: Sequence[str] | None = None,
    brief: Sequence[str] = (),
    width: int = 120,
) -> str:
    """Formats rows. JSON and CSV keep every digit; the others round to five.

    Args:
        rows: Flat mappings. A missing key, NaN and infinity all print as no value.
        style: One of `FORMATS`.
        columns: The keys to print, in order. By default, all.
        brief: The keys that a terminal table keeps when all of them do not fit in `width`.
        width: The terminal's width.
    """
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if columns and rows:
        if unknown := [key for key in columns if key not in keys]:
            raise InputError(f"There is no column {unknown[0]!r}. Choose from {', '.join(keys)}.")
        keys, brief = list(columns), ()
    table = [{key: _plain(row.get(key)) for key in keys} for row in rows]
    if style == "json":
        return "[" + ",\n ".join(json.dumps(row) for row in table) + "]\n"
    if not table:
        return ""
    if style == "table":
        return _terminal(table, keys, brief, width, keep_empty=bool(columns))
    return {"csv": _csv, "markdown": _markdown, "latex": _latex}[style](table, keys)


def _plain(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any, escape: Callable[[str], str], missing: str, number: str = ".5g") -> str:
    if value is None:
        return missing
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(value, number)
    return str(value) if isinstance(value, int) else escape(str(value))


def _grid(
    rows: Rows, keys: list[str], escape: Callable[[str], str], missing: str
) -> list[list[str]]:
    """Cells for people to read. Text is quoted where a space at its end would not show."""

    def quoted(value: str) -> str:
        return escape(f'"{value}"' if value != value.strip(" ") else value)

    body = [[_cell(row[key], quoted, missing) for key in keys] for row in rows]
    return [[escape(key) for key in keys], *body]


def _numeric(rows: Rows, keys: list[str]) -> list[bool]:
    return [not any(isinstance(row[key], str | bool) for row in rows) for key in keys]


def _aligned(grid: list[list[str]], right: list[bool], *, rule: bool) -> str:
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]
    if rule:
        grid = [grid[0], ["-" * width for width in widths], *grid[1:]]

    def pad(cell: str, width: int, to_right: bool) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if to_right else cell + gap

    return "".join("  ".join(map(pad, line, widths, right)).rstrip() + "\n" for line in grid)


def _terminal(
    rows: Rows, keys: list[str], brief: Sequence[str], width: int, *, keep_empty: bool
) -> str:
    """No value is ever cut: a wide table is turned on its side, or loses its minor columns."""

    def across(keys: list[str]) -> str:
        return _aligned(_grid(rows, keys, text.printable, "-"), _numeric(rows, keys), rule=True)

    def fits(table: str) -> bool:
        return max(map(cell_len, table.splitlines())) <= width

    filled = [key for key in keys if any(row[key] is not None for row in rows)]
    if not keep_empty:
        keys = [key for key in keys if key in filled or key in brief] or keys
    if fits(table := across(keys)):
        return table
    sideways = [list(line) for line in zip(*_grid(rows, keys, text.printable, "-"), strict=True)]
    turned = _aligned(sideways, [False] * (len(rows) + 1), rule=False)
    if len(rows) == 1 or (len(rows) <= 3 and fits(turned)):
        return turned
    return across([key for key in keys if key in brief] or keys)


def _csv(rows: Rows, keys: list[str]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(text.for_csv, keys))
    writer.writerows([_cell(row[key], text.for_csv, "", "") for key in keys] for row in rows)
    return out.getvalue()


def _markdown(rows: Rows, keys: list[str]) -> str:
    header, *body = _grid(rows, keys, text.for_markdown, "")
    rule = ["---:" if numeric else "---" for numeric in _numeric(rows, keys)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def _latex(rows: Rows, keys: list[str]) -> str:
    header, *body = (" & ".join(line) + r" \\" for line in _grid(rows, keys, text.for_latex, "--"))
    alignment = "".join("r" if numeric else "l" for numeric in _numeric(rows, keys))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
