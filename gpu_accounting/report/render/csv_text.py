"""A table as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from gpu_accounting.report.render.blocks import Cells
from gpu_accounting.units import plain


def comma_separated(keys: Sequence[str], rows: Iterable[Cells]) -> str:
    """Raw values, with nothing for what is unknown."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [keys, *([inert(row.get(key)) for key in keys] for row in rows)]
    )
    return output.getvalue().removesuffix("\n")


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
