"""A page as one HTML file that loads nothing."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Iterator
from importlib import resources

from gpu_accounting.report import units
from gpu_accounting.report.columns import Column
from gpu_accounting.report.page import Bars, Block, Cells, Heading, Table, Text, Timeline

_WIDTH, _HEIGHT, _LEFT = 960, 220, 90
_LANE = 20
_MOST_LABELS = 10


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
            f"<title>{_text(title)}</title>\n<style>{style}</style>\n<main>",
            *map(_block, blocks),
            f"</main>\n<script>{script}</script>\n</html>",
        ]
    )


def _text(text: str) -> str:
    return html.escape(units.plain(text)).encode("ascii", "xmlcharrefreplace").decode()


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h2>{_text(block.text)}</h2>" + f'<p class="facts">{_text(block.facts)}</p>' * bool(
            block.facts
        )
    if isinstance(block, Text):
        if block.bullets:
            return "<ul>" + "".join(f"<li>{_text(text)}</li>" for text in block.sentences) + "</ul>"
        return "<p>" + "<br>".join(map(_text, block.sentences)) + "</p>"
    if isinstance(block, Table):
        heads = "".join(
            f"<th{_side(column)}><button>{_text(column.head)}</button></th>" for column in block.columns
        )
        body, foot = (
            "\n".join(
                "<tr>" + "".join(_cell(column, row) for column in block.columns) + "</tr>" for row in rows
            )
            for rows in (block.rows, [block.total] if block.total else [])
        )
        table = f"<thead><tr>{heads}</tr></thead>\n<tbody>{body}</tbody>\n<tfoot>{foot}</tfoot>"
        return f'<div class="wide"><table>{table}</table></div>'
    return _bars(block) if isinstance(block, Bars) else _timeline(block)


def _side(column: Column) -> str:
    return "" if column.is_text else ' class="number"'


def _cell(column: Column, row: Cells) -> str:
    value = row.get(column.key)
    number = f' data-number="{value}"' if isinstance(value, (int, float)) else ""
    bar = f'<span class="bar"><span style="width:{value}%"></span></span>' * (
        column.key == "utilization" and bool(number)
    )
    return f"<td{_side(column)}{number}>{_text(column.cell(row))}{bar}</td>"


def _svg(height: float, label: str, parts: Iterable[str]) -> str:
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{_text(label)}">{"".join(parts)}</svg>'
    )


def _rect(kind: str, x: float, y: float, width: float, height: float, tip: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place}><title>{_text(tip)}</title></rect>'


def _label(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_text(text)}</text>'


def _legend(names: Iterable[tuple[str, str]]) -> str:
    keys = "".join(f'<span class="key {kind}"></span>{_text(name)}' for kind, name in names)
    return f'<p class="facts">{keys}</p>'


def _bars(chart: Bars) -> str:
    highest = max((max(values) for _, values in chart.places), default=0)
    if not highest:
        return "<p>There is nothing to draw.</p>"
    step = min(s for power in range(-3, 12) for m in (1, 2, 5) if (s := m * 10.0**power) * 5 >= highest)
    top = step * -(-highest // step)
    slot = min(90, (_WIDTH - _LEFT) / len(chart.places))

    def parts() -> Iterator[str]:
        for tick in range(round(top / step) + 1):
            y = 10 + _HEIGHT * (1 - tick * step / top)
            yield f'<path class="rule" d="M{_LEFT} {y:.1f}H{_WIDTH}"/>' + _label(
                _LEFT - 8, y + 4, f"{tick * step:,g}"
            )
        for place, (name, values) in enumerate(chart.places):
            x = _LEFT + place * slot
            tip = f"{name}: " + ", ".join(
                f"{units.amount(v)} {series}" for series, v in zip(chart.series, values)
            )
            for series, value in zip(chart.series, values):
                yield _rect(
                    series,
                    x + 0.1 * slot,
                    10 + _HEIGHT * (1 - value / top),
                    0.8 * slot,
                    _HEIGHT * value / top,
                    tip,
                )
            if place % -(-len(chart.places) // _MOST_LABELS) == 0 and x + slot / 2 < _WIDTH - 35:
                yield _label(x + slot / 2, _HEIGHT + 28, name, "middle")

    legend = _legend((series, f"{series} {chart.unit}") for series in chart.series)
    return _svg(_HEIGHT + 36, f"{', '.join(chart.series)} {chart.unit}", parts()) + legend


def _timeline(chart: Timeline) -> str:
    run = chart.summary.run
    seconds = run.end - run.start
    if not run.last.dated or seconds <= 0 or all(gpu.processes is None for _, gpu in chart.summary.gpus):
        return ""

    def x_of(moment_us: int) -> float:
        return _LEFT + (_WIDTH - _LEFT) * min(1, max(0, (moment_us / 1e6 - run.start) / seconds))

    parts, y = [], 0.0
    for node, gpu in chart.summary.gpus:
        lane_ends: list[int] = []
        drawn = []
        for process in (process for process in gpu.processes or () if process.start_us):
            lane = next((n for n, end in enumerate(lane_ends) if end <= process.start_us), len(lane_ends))
            lane_ends[lane : lane + 1] = [process.end_us]
            x, top = x_of(process.start_us), y + 2 + lane * _LANE
            width = max(1, x_of(process.end_us) - x)
            memory = units.memory(process.peak_memory_mib)
            tip = f"pid {process.pid}: {units.percent(process.utilization)} busy, {memory}"
            busy = (_LANE - 2) * (process.utilization or 0) / 100
            drawn += [
                _rect("measured process", x, top, width, _LANE - 2, tip),
                _rect("busy", x, top + _LANE - 2 - busy, width, busy, tip),
            ]
        height = max(1, len(lane_ends)) * _LANE + 2
        name = f"{node} GPU {'?' if gpu.identity.index is None else gpu.identity.index}"
        parts += [
            _rect("allocated", _LEFT, y, _WIDTH - _LEFT, height, name),
            _label(_LEFT - 8, y + 15, name),
            *drawn,
        ]
        if not drawn:
            parts.append(
                _label(_LEFT + 8, y + 15, "no process" if gpu.process_count == 0 else "unknown", "start")
            )
        y += height + 6
    for quarter, anchor in enumerate(["start", "middle", "middle", "middle", "end"]):
        parts.append(
            _label(
                _LEFT + (_WIDTH - _LEFT) * quarter / 4,
                y + 12,
                units.duration(seconds * 250 * quarter),
                anchor,
            )
        )
    names = [
        ("allocated", "allocated"),
        ("measured", "a process"),
        ("busy", "its mean utilisation, as a height"),
    ]
    return _svg(y + 20, "Each GPU's processes along the run", parts) + _legend(names)
