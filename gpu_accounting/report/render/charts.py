"""The HTML page's charts, as shapes that page.html writes as SVG."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_accounting import units
from gpu_accounting.model.usage import GpuUsage
from gpu_accounting.report.render.blocks import Bars, RunChart

_WIDTH, _HEIGHT, _LEFT = 960, 220, 90
_LANE, _BAND = 20, 48
_MOST_LABELS = 10


class Shape(NamedTuple):
    tag: str
    attributes: dict[str, str]
    text: str = ""
    tip: str = ""


class Drawing(NamedTuple):
    label: str
    height: float
    shapes: Sequence[Shape]
    legend: Sequence[tuple[str, str]]  # each class of shape, with its meaning
    width: int = _WIDTH


def _rect(kind: str, x: float, y: float, width: float, height: float, tip: str) -> Shape:
    place = {"x": x, "y": y, "width": width, "height": height}
    return Shape("rect", {"class": kind, **{key: f"{value:.1f}" for key, value in place.items()}}, tip=tip)


def _label(x: float, y: float, text: str, anchor: str = "end") -> Shape:
    return Shape("text", {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor}, text)


def _path(kind: str, steps: str) -> Shape:
    return Shape("path", {"class": kind, "d": steps})


def _axis(y: float, seconds: float) -> list[Shape]:
    return [
        _label(
            _LEFT + (_WIDTH - _LEFT) * quarter / 4, y + 12, units.duration(seconds * 250 * quarter), anchor
        )
        for quarter, anchor in enumerate(["start", "middle", "middle", "middle", "end"])
    ]


def _name(node: str, gpu: GpuUsage) -> str:
    return f"{node} GPU {'?' if gpu.identity.index is None else gpu.identity.index}"


def bars(chart: Bars) -> Drawing | None:
    highest = max((max(values) for _, values in chart.places), default=0)
    if not highest:
        return None
    step = min(s for power in range(-3, 12) for m in (1, 2, 5) if (s := m * 10.0**power) * 5 >= highest)
    top = step * -(-highest // step)
    slot = min(90, (_WIDTH - _LEFT) / len(chart.places))

    def parts() -> Iterator[Shape]:
        for tick in range(round(top / step) + 1):
            y = 10 + _HEIGHT * (1 - tick * step / top)
            yield _path("rule", f"M{_LEFT} {y:.1f}H{_WIDTH}")
            yield _label(_LEFT - 8, y + 4, f"{tick * step:,g}")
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

    legend = [(series, f"{series} {chart.unit}") for series in chart.series]
    return Drawing(f"{', '.join(chart.series)} {chart.unit}", _HEIGHT + 36, list(parts()), legend)


def processes(chart: RunChart) -> Drawing | None:
    run = chart.summary.run
    seconds = run.end - run.start
    if not run.last.dated or seconds <= 0 or all(gpu.processes is None for _, gpu in chart.summary.gpus):
        return None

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
        name = _name(node, gpu)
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
    parts += _axis(y, seconds)
    names = [
        ("allocated", "allocated"),
        ("measured", "a process"),
        ("busy", "its mean utilisation, as a height"),
    ]
    return Drawing("Each GPU's processes along the run", y + 20, parts, names)


def samples(chart: RunChart) -> Drawing | None:
    """Draw the watcher's samples. Where nothing is known, not even the background is drawn."""
    watched = [(node, gpu, gpu.activity) for node, gpu in chart.summary.gpus if gpu.activity]
    if not watched:
        return None
    run = chart.summary.run
    start = run.start if run.last.dated else min(activity.start for *_, activity in watched)
    seconds = (
        max(run.end or run.last.reached, start + 1, *(a.start + a.milliseconds / 1000 for *_, a in watched))
        - start
    )
    scale = (_WIDTH - _LEFT) / seconds
    parts, y = [], 2.0
    for node, gpu, activity in watched:
        top_mib = gpu.identity.memory_total_mib or gpu.totals.peak_memory_mib or 1
        step = activity.milliseconds / 1000 / max(1, len(activity.utilization))
        parts.append(_label(_LEFT - 8, y + _BAND / 2 + 4, _name(node, gpu)))
        line = ""
        for place, (share, mib) in enumerate(zip(activity.utilization, activity.memory_mib)):
            after = max(0, activity.start - start) + place * step
            x, width = _LEFT + after * scale, step * scale
            tip = f"{units.duration(after * 1000)}: {units.percent(share)} busy, {units.memory(mib)}"
            if share is not None:
                height = _BAND * min(100, share) / 100
                parts += [
                    _rect("allocated", x, y, width, _BAND, tip),
                    _rect("busy", x, y + _BAND - height, width, height, tip),
                ]
            if mib is not None:
                joined = place and activity.memory_mib[place - 1] is not None
                level = y + _BAND * (1 - min(1, mib / top_mib))
                line += f"{'L' if joined else 'M'}{x:.1f} {level:.1f}h{width:.1f}"
        parts.append(_path("memory", line))
        y += _BAND + 8
    names = [("busy", "utilisation"), ("memory", "memory in use, of the GPU's"), ("allocated", "sampled")]
    return Drawing(
        "Each GPU's utilisation and memory along the run", y + 20, parts + _axis(y, seconds), names
    )
