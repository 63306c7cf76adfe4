"""The formats, and a page in any of those that are for people."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.report import text
from gpu_accounting.report.page import Block, Text

FORMATS = ("table", "json", "csv", "markdown", "html")
FOR_PROGRAMS = ("json", "csv")  # they have no room for sentences, which go to standard error


def page(blocks: Sequence[Block], remarks: Sequence[str], form: str, style: text.Style) -> str:
    blocks = [*blocks, *[Text(remarks)] * bool(remarks)]
    if form == "html":
        from gpu_accounting.report import web

        return web.render(blocks)
    return text.markdown(blocks) if form == "markdown" else text.terminal(blocks, style)
