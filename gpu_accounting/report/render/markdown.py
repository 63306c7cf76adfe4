"""A page as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpu_accounting.report.render.blocks import Block, Heading, Table, Text
from gpu_accounting.units import plain


def render(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts += [f"## {_escaped(block.text)}", _escaped(block.facts)]
        elif isinstance(block, Text):
            bullet = "- " if block.bullets else ""
            parts.append("\n".join(bullet + _escaped(text) for text in block.sentences))
        elif isinstance(block, Table):
            lines = [  # a renderer aligns the columns
                [_escaped(column.head) for column in block.columns],
                ["---" if column.is_text else "--:" for column in block.columns],
                *([_escaped(column.cell(row)) for column in block.columns] for row in block.all_rows),
            ]
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(filter(None, parts))


def _escaped(text: str) -> str:
    """Escape Markdown's marks, and break up what renderers would turn into a link or a mention."""
    return re.sub(r"[\\`*\[\]<>|&~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", plain(text))
