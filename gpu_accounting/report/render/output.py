"""The formats, and a page in any of those that are for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpu_accounting.report.render import markdown, terminal
from gpu_accounting.report.render.blocks import Block, text_if_any

FORMATS = ("table", "json", "csv", "markdown", "html")
FOR_PROGRAMS = ("json", "csv")  # they have no room for sentences, which go to standard error


def page(blocks: Sequence[Block], remarks: Sequence[str], form: str, style: terminal.Style) -> Iterator[str]:
    blocks = [*blocks, *text_if_any(remarks)]
    if form == "html":
        from gpu_accounting.report.render import html_page

        return html_page.pieces(blocks)
    return markdown.pieces(blocks) if form == "markdown" else terminal.pieces(blocks, style)
