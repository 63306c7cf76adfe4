"""A page as one HTML file that loads nothing."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable
from importlib import resources

from gpu_accounting.report import charts
from gpu_accounting.report.charts import escaped
from gpu_accounting.report.columns import Column
from gpu_accounting.report.page import Bars, Block, Cells, Heading, Table, Text


def render(blocks: Iterable[Block]) -> str:
    blocks = list(blocks)
    title = next((block.text for block in blocks if isinstance(block, Heading)), "GPU use")
    style, script = (
        resources.files(__package__).joinpath(name).read_text("ascii") for name in ("web.css", "web.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escaped(title)}</title>\n<style>{style}</style>\n<main>",
            *map(_block, blocks),
            f"</main>\n<script>{script}</script>\n</html>",
        ]
    )


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h2>{escaped(block.text)}</h2>" + f'<p class="facts">{escaped(block.facts)}</p>' * bool(
            block.facts
        )
    if isinstance(block, Text):
        if block.bullets:
            return "<ul>" + "".join(f"<li>{escaped(text)}</li>" for text in block.sentences) + "</ul>"
        return "<p>" + "<br>".join(map(escaped, block.sentences)) + "</p>"
    if isinstance(block, Table):
        heads = "".join(
            f"<th{_kind(column)}><button>{escaped(column.head)}</button></th>" for column in block.columns
        )
        body, foot = (
            "\n".join(
                "<tr>" + "".join(_cell(column, row) for column in block.columns) + "</tr>" for row in rows
            )
            for rows in (block.rows, [block.total] if block.total else [])
        )
        table = f"<thead><tr>{heads}</tr></thead>\n<tbody>{body}</tbody>\n<tfoot>{foot}</tfoot>"
        return f'<div class="wide"><table>{table}</table></div>'
    return charts.bars(block) if isinstance(block, Bars) else charts.samples(block) + charts.processes(block)


def _kind(column: Column) -> str:
    return ' class="number"' if not column.is_text else ' class="spark"' * column.spark


def _cell(column: Column, row: Cells) -> str:
    value = row.get(column.key)
    number = f' data-number="{value}"' if isinstance(value, (int, float)) else ""
    bar = f'<span class="bar"><span style="width:{value}%"></span></span>' * (
        column.key == "utilization" and bool(number)
    )
    return f"<td{_kind(column)}{number}>{escaped(column.cell(row))}{bar}</td>"
