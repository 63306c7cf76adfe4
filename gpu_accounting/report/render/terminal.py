"""A page for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpu_accounting import units
from gpu_accounting.report.columns import Column
from gpu_accounting.report.render import tables
from gpu_accounting.report.render.blocks import Block, Cells, Heading, Table, Text
from gpu_accounting.units import plain

WIDTH = 80
_GAP = 2
_NARROWEST, _WIDEST = 10, 24
# These may be cut to fit. An id, a user or a date of any usual length stays whole, to be typed again.
_CUTTABLE = ("name", "model", "nodes", "notes", "findings")
_RED, _YELLOW, _GREEN = 31, 33, 32


class Style(NamedTuple):
    unicode: bool = False
    colour: bool = False


def render(blocks: Iterable[Block], style: Style) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append("\n".join(paragraph(_safe(text, style)) for text in block if text))
        elif isinstance(block, Text):
            bullet = "* " if block.bullets else ""
            parts.append("\n".join(paragraph(_safe(text, style), bullet) for text in block.sentences))
        elif isinstance(block, Table):
            parts += _tables(block, style)
    return "\n\n".join(parts)


def _safe(text: str, style: Style) -> str:
    return plain(text) if style.unicode else plain(text).encode("ascii", "backslashreplace").decode()


def _tables(table: Table, style: Style) -> Iterator[str]:
    rows = table.all_rows
    cells = [
        [_safe(text, style) for text in [column.head, *(_cell(column, row, style) for row in rows)]]
        for column in table.columns
    ]
    for panel in _panels(table, cells):
        chosen = [table.columns[place] for place in panel]
        cut = _cut(chosen, [cells[place] for place in panel])
        if style.colour:
            cut = [_painted(column, texts, rows) for column, texts in zip(chosen, cut)]
        yield tables.aligned(list(zip(*cut)), [column.is_text or column.bar for column in chosen])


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


def _cell(column: Column, row: Cells, style: Style) -> str:
    text = column.cell(row)
    if column.bar and row.get(column.key) is not None:
        return f"{units.bar(row[column.key], style.unicode)} {text:>5}"
    return text.translate(units.ASCII_SPARKS) if column.spark and not style.unicode else text


def _least_width(column: Column, texts: Sequence[str]) -> int:
    width = max(map(tables.width, texts))
    return min(width, _NARROWEST if column.key in _CUTTABLE else _WIDEST)


def _panels(table: Table, cells: list[list[str]]) -> list[list[int]]:
    """Divide the columns into tables that fit the width. Each has the key columns again."""
    widths = [_least_width(column, texts) + _GAP for column, texts in zip(table.columns, cells)]
    keys = list(range(min(table.keys, len(cells))))
    panels = [keys.copy()]
    for place in range(len(keys), len(cells)):
        if len(panels[-1]) > len(keys) and sum(widths[p] for p in [*panels[-1], place]) - _GAP > WIDTH:
            panels.append(keys.copy())
        panels[-1].append(place)
    return panels


def _cut(chosen: Sequence[Column], cells: list[list[str]]) -> list[list[str]]:
    widths = [max(map(tables.width, texts)) for texts in cells]
    least = [_least_width(column, texts) for column, texts in zip(chosen, cells)]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - WIDTH):
        widest = max(range(len(widths)), key=lambda place: widths[place] - least[place])
        widths[widest] = max(least[widest], widths[widest] - 1)
    return [[tables.shortened(text, room) for text in texts] for texts, room in zip(cells, widths)]


def _painted(column: Column, texts: list[str], rows: Sequence[Cells]) -> list[str]:
    def paint(text: str, value: float | None) -> str:
        if value is None or column.key != "utilization":
            return text
        return f"\x1b[{_RED if value < 30 else _YELLOW if value < 70 else _GREEN}m{text}\x1b[0m"

    head, *cells = texts
    return [head, *(paint(text, row.get(column.key)) for text, row in zip(cells, rows))]
