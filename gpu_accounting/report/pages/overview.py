"""The charts and tables of where a period's GPU-hours went, and who left most of them idle."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import Any

from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import group_by
from gpu_accounting.report import columns, job_rows
from gpu_accounting.report.pages.rollup_page import group_columns
from gpu_accounting.report.render.blocks import Bars, Block, Heading, Table
from gpu_accounting.report.rollup import Rollup
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.slurm import times
from gpu_accounting.units import HOUR_MS

_TOP = 25
_MOST_BARS = 92


class Idlest:
    """Keeps so many of the runs with the most idle time."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._heap: list[tuple[int, int, Summary]] = []
        self._order = itertools.count()

    def add(self, summary: Summary) -> None:
        keep = heapq.heappush if len(self._heap) < self._most else heapq.heappushpop
        keep(self._heap, (summary.idle_ms or 0, next(self._order), summary))

    def rising(self) -> list[Summary]:
        return [summary for *_, summary in sorted(self._heap)]


class Overview:
    """Gathers, in bounded memory, what a period's charts and its tables of idleness show."""

    def __init__(self, selection: Selection) -> None:
        self._rollups = {key: Rollup(group_by(key), selection) for key in ("day", "user", "account", "model")}
        self._selection = selection
        self._spread_ms = [0.0] * 10
        self._idlest = Idlest(_TOP)

    def add(self, summary: Summary) -> None:
        for rollup in self._rollups.values():
            rollup.add(summary)
        if summary.trust.is_whole:
            place = min(9, int((summary.totals.utilization or 0) // 10))
            self._spread_ms[place] += summary.totals.measured_ms * _share_within(summary, self._selection)
            self._idlest.add(summary)

    def blocks(self, site: Site) -> list[Block]:
        spread = [(f"{10 * n}-{10 * n + 10} %", [ms / HOUR_MS]) for n, ms in enumerate(self._spread_ms)]
        blocks: list[Block] = [
            Heading("Allocated against busy"),
            Bars(
                ["allocated", "measured", "busy"],
                _over_time(self._rollups["day"].result(site).groups),
                "GPU-hours",
            ),
            Heading("Spread of utilisation", "measured GPU-hours, by the utilisation of their job"),
            Bars(["measured"], spread, "GPU-hours"),
        ]
        for key in ("user", "account", "model"):
            rows, total = self._rollups[key].result(site)
            rows.sort(key=lambda row: -(row["idle_gpu_hours"] or 0))
            blocks += [
                Heading(f"Most idle, by {key}"),
                Table(group_columns([key], [], total, site), rows[:_TOP]),
            ]
        keys = ["job", "name", "user", "gpu_count", "gpu_hours", "idle_gpu_hours", "utilization", "findings"]
        lines = [job_rows.line(summary, site) for summary in reversed(self._idlest.rising())]
        return [
            *blocks,
            Heading("Most idle jobs", "each counted whole"),
            Table(columns.choose(columns.JOB, keys), lines),
        ]


def _share_within(summary: Summary, selection: Selection) -> float:
    """How much of a run that has ended lies in the window."""
    run = summary.run
    if not run.last.dated or run.end <= run.start:
        return 1
    return max(0, min(run.end, selection.end) - max(run.start, selection.start)) / (run.end - run.start)


def _over_time(days: list[dict[str, Any]]) -> list[tuple[str, Sequence[float]]]:
    """The hours of each day, or of each week or month if there would be too many days."""
    dated = {times.parse(row["day"], 0): row for row in days if row["day"]}
    if not dated:
        return []
    span_days = (max(dated) - min(dated)) / 86400
    period = "day" if span_days < _MOST_BARS else "week" if span_days < 7 * _MOST_BARS else "month"
    edges = times.edges(period, min(dated), max(dated))
    sums = {times.bucket(period, edge).name: [0.0] * 3 for edge in edges[:-1]}
    for start, row in dated.items():
        for place, key in enumerate(("gpu_hours", "measured_gpu_hours", "busy_gpu_hours")):
            sums[times.bucket(period, start).name][place] += row[key] or 0
    return list(sums.items())
