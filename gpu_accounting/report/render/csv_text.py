"""A table as CSV."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gpu_accounting.report.columns import TIMES
from gpu_accounting.report.render.blocks import Cells
from gpu_accounting.units import moment, plain

_BATCH_ROWS = 500


class CsvStyle(NamedTuple):
    with_pipes: bool = False  # as sacct -P: a | within a value is escaped, and nothing is quoted
    with_head: bool = True
    with_dates: bool = False  # times as a spreadsheet reads them, and not in seconds since the epoch


def pieces(keys: Sequence[str], rows: Iterable[Cells], style: CsvStyle) -> Iterator[str]:
    """Raw values, with nothing for what is unknown."""

    def value(row: Cells, key: str) -> Any:
        is_time = style.with_dates and key in TIMES and row.get(key) is not None
        return moment(row[key]) if is_time else inert(row.get(key))

    lines = itertools.chain(
        [keys] if style.with_head else [], ([value(row, key) for key in keys] for row in rows)
    )
    gap = ""
    while batch := list(itertools.islice(lines, _BATCH_ROWS)):
        if style.with_pipes:
            cells = (
                ("" if one is None else str(one).replace("|", r"\x7c") for one in line) for line in batch
            )
            yield gap + "\n".join(map("|".join, cells))
        else:
            output = io.StringIO()
            csv.writer(output, lineterminator="\n").writerows(batch)
            yield gap + output.getvalue().removesuffix("\n")
        gap = "\n"


def inert(value: Any) -> Any:
    """A value that a spreadsheet will not run as a formula, nor a terminal obey."""
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
