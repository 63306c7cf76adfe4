"""A page for a terminal, or as Markdown; and a table as CSV."""

from __future__ import annotations

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpu_accounting.report import units
from gpu_accounting.report.columns import Column
from gpu_accounting.report.page import Block, Cells, Heading, Table, Text
from gpu_accounting.report.units import plain

WIDTH = 80
_GAP = 2
_NARROWEST, _WIDEST = 10, 24
# These may be cut to fit. An id, a user or a date of any usual length stays whole, to be typed again.
_CUTTABLE = ("name", "model", "nodes", "notes", "findings")
_RED, _YELLOW, _GREEN = 31, 33, 32


class Style(NamedTuple):
    unicode: bool = False
    colour: bool = False


def terminal(blocks: Iterable[Block], style: Style) -> str:
    def safe(text: str) -> str:
        return plain(text) if style.unicode else plain(text).encode("ascii", "backslashreplace").decode()

    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append("\n".join(paragraph(safe(text)) for text in block if text))
        elif isinstance(block, Text):
            parts.append("\n".join(paragraph(safe(text), "* " * block.bullets) for text in block.sentences))
        elif isinstance(block, Table):
            rows = [*block.rows, *([block.total] if block.total else [])]
            cells = [
                [safe(text) for text in [column.head, *(_cell(column, row, style) for row in rows)]]
                for column in block.columns
            ]
            for panel in _panels(block, cells):
                chosen = [block.columns[place] for place in panel]
                cut = _cut(chosen, [cells[place] for place in panel])
                parts.append(_aligned(chosen, cut, rows if style.colour else ()))
    return "\n\n".join(parts)


def paragraph(text: str, bullet: str = "") -> str:
    # A figure stays on one line with its percent sign.
    lines = textwrap.wrap(
        plain(text).replace(" %", "\0%"),
        WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_on_hyphens=False,
    )
    return "\n".join(lines).replace("\0", " ")


def _aligned(chosen: Sequence[Column], cells: list[list[str]], coloured_by: Sequence[Cells]) -> str:
    """Not by tabulate, whose import would be a third of the time that a job's report takes."""
    padded = []
    for column, texts in zip(chosen, cells):
        pad, width = str.ljust if column.is_text or column.bar else str.rjust, max(map(len, texts))
        texts = [pad(text, width) for text in texts]
        padded.append(_painted(column, texts, coloured_by) if coloured_by else texts)
    return "\n".join((" " * _GAP).join(line).rstrip() for line in zip(*padded))


def _cell(column: Column, row: Cells, style: Style) -> str:
    text = column.cell(row)
    if column.bar and row.get(column.key) is not None:
        return f"{units.bar(row[column.key], style.unicode)} {text:>5}"
    return text.translate(units.ASCII_SPARKS) if column.spark and not style.unicode else text


def _least_width(column: Column, texts: Sequence[str]) -> int:
    width = max(map(len, texts))
    return min(width, _NARROWEST if column.key in _CUTTABLE else _WIDEST)


def _panels(table: Table, cells: list[list[str]]) -> list[list[int]]:
    """Columns that cannot fit beside the others go into another table, with the key columns again."""
    widths = [_least_width(column, texts) + _GAP for column, texts in zip(table.columns, cells)]
    keys = list(range(min(table.keys, len(cells))))
    panels = [keys.copy()]
    for place in range(len(keys), len(cells)):
        if len(panels[-1]) > len(keys) and sum(widths[p] for p in [*panels[-1], place]) - _GAP > WIDTH:
            panels.append(keys.copy())
        panels[-1].append(place)
    return panels


def _cut(chosen: Sequence[Column], cells: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, texts)) for texts in cells]
    least = [_least_width(column, texts) for column, texts in zip(chosen, cells)]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - WIDTH):
        widest = max(range(len(widths)), key=lambda place: widths[place] - least[place])
        widths[widest] = max(least[widest], widths[widest] - 1)
    # A MIG slice's profile, or a run's number, stands at the end of its name.
    return [
        [
            text if len(text) <= room else f"{text[: (room - 2) // 2]}..{text[-((room - 1) // 2) :]}"
            for text in texts
        ]
        for texts, room in zip(cells, widths)
    ]


def _painted(column: Column, texts: list[str], rows: Sequence[Cells]) -> list[str]:
    def paint(text: str, value: float | None) -> str:
        if value is None or column.key != "utilization":
            return text
        return f"\x1b[{_RED if value < 30 else _YELLOW if value < 70 else _GREEN}m{text}\x1b[0m"

    return [texts[0], *(paint(text, row.get(column.key)) for text, row in zip(texts[1:], rows))]


def markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts += [f"## {_escaped(block.text)}", _escaped(block.facts)]
        elif isinstance(block, Text):
            parts.append("\n".join("- " * block.bullets + _escaped(text) for text in block.sentences))
        elif isinstance(block, Table):
            rows = [*block.rows, *([block.total] if block.total else [])]
            lines = [
                [_escaped(column.head) for column in block.columns],
                ["---" if column.is_text else "--:" for column in block.columns],
                *([_escaped(column.cell(row)) for column in block.columns] for row in rows),
            ]
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(filter(None, parts))


def _escaped(text: str) -> str:
    """Also breaks up what renderers would turn into a link or a mention."""
    return re.sub(r"[\\`*\[\]<>|&~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", plain(text))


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
