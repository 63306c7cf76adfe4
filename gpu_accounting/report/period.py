"""The pages about a period: a roll-up, and the charts and tables of where its GPU-hours went."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import Any

from gpu_accounting.core import times
from gpu_accounting.core.selection import FOREVER, Selection
from gpu_accounting.core.site import Site
from gpu_accounting.report import columns, document, units, views, words
from gpu_accounting.report.columns import Column
from gpu_accounting.report.page import Bars, Block, Cells, Heading, Table, Text
from gpu_accounting.report.rollup import HOUR_MS, Rollup
from gpu_accounting.report.summary import Summary

_TOP = 25
_MOST_BARS = 92
_CAUSES = {
    "running": "still running",
    "no_record": "no record",
    "missing_nodes": "nodes that did not report",
    "missing_gpus": "GPUs that no record covers",
    "shared": "shared GPUs",
    "accounting_off": "accounting off",
    "cleared": "records cleared",
    "pid_namespace": "hidden by a PID namespace",
    "timeout": "the driver did not answer",
    "nvml_error": "the driver failed",
    "node_lost": "lost nodes",
    "unsupported": "not supported",
    "legacy": "not in an older tool's comment",
}


def window(selection: Selection) -> str:
    parts = [f"from {units.moment(selection.start)}"] * bool(selection.start)
    return " ".join(parts + [f"to {units.moment(selection.end)}"] * (selection.end < FOREVER))


def group_columns(
    keys: Sequence[str], chosen: Sequence[Column] | None, total: Cells, site: Site
) -> list[Column]:
    if not chosen:
        extra = {"cost": site.rates, "co2_kg": site.co2_grams_per_kwh, "slice_hours": total["slice_hours"]}
        chosen = columns.choose(
            columns.GROUP, [*columns.GROUP_DEFAULT, *(key for key in extra if extra[key])]
        )
    return views.priced(
        [*columns.choose(columns.GROUP, keys), *(c for c in chosen if c.key not in keys)], site
    )


def rollup_page(
    keys: Sequence[str],
    rows: Sequence[Cells],
    total: Cells,
    chosen: Sequence[Column] | None,
    selection: Selection,
    site: Site,
) -> list[Block]:
    sentences = [words.SHARE_OF_MEASURED, "Energy is that of the GPUs alone, where it was measured."]
    if total["unmeasured_gpu_hours"]:
        causes = total["unmeasured_gpu_hours"].items()
        listed = "; ".join(f"{units.amount(hours)} {_CAUSES.get(code, code)}" for code, hours in causes)
        sentences.append(f"GPU-hours not measured: {listed}.")
    if total["notes"]:
        sentences.append("A figure with >= is a lower bound: the records of some processes were lost.")
    if site.rates and total["unpriced_hours"]:
        sentences.append(
            f"{units.amount(total['unpriced_hours'])} hours have no rate, and are not in the cost."
        )
    table = Table(group_columns(keys, chosen, total, site), rows, {**total, keys[0]: "Total"}, len(keys))
    return [Heading(f"GPU-hours by {' and '.join(keys)}", window(selection)), table, Text(sentences)]


class Overview:
    """Gathers, in bounded memory, what a period's charts and its tables of idleness show."""

    def __init__(self, selection: Selection) -> None:
        self._rollups = {key: Rollup([key], selection) for key in ("day", "user", "account", "model")}
        self._selection = selection
        self._spread_ms = [0.0] * 10
        self._idlest: list[tuple[int, int, Summary]] = []
        self._order = itertools.count()

    def add(self, summary: Summary) -> None:
        for rollup in self._rollups.values():
            rollup.add_summary(summary)
        if summary.is_whole:
            place = min(9, int((summary.totals.utilization or 0) // 10))
            self._spread_ms[place] += summary.totals.measured_ms * share_within(summary, self._selection)
            keep = heapq.heappush if len(self._idlest) < _TOP else heapq.heappushpop
            keep(self._idlest, (summary.idle_ms or 0, next(self._order), summary))

    def blocks(self, site: Site) -> list[Block]:
        spread = [(f"{10 * n}-{10 * n + 10} %", [ms / HOUR_MS]) for n, ms in enumerate(self._spread_ms)]
        blocks: list[Block] = [
            Heading("Allocated against busy"),
            Bars(
                ["allocated", "measured", "busy"],
                _over_time(self._rollups["day"].result(site)[0]),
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
                Table(group_columns([key], None, total, site), rows[:_TOP]),
            ]
        keys = ["job", "name", "user", "gpu_count", "gpu_hours", "idle_gpu_hours", "utilization", "findings"]
        lines = [document.line(summary, site) for *_, summary in sorted(self._idlest, reverse=True)]
        return [
            *blocks,
            Heading("Most idle jobs", "each counted whole"),
            Table(columns.choose(columns.JOB, keys), lines),
        ]


def share_within(summary: Summary, selection: Selection) -> float:
    """How much of a run that has ended lies in the window."""
    run = summary.run
    if not run.last.dated or run.end <= run.start:
        return 1
    return max(0, min(run.end, selection.end) - max(run.start, selection.start)) / (run.end - run.start)


def _over_time(days: list[dict[str, Any]]) -> list[tuple[str, Sequence[float]]]:
    """By day, or by week or month if there would be too many. Those without jobs are there too."""
    dated = {times.parse(row["day"], 0): row for row in days if row["day"]}
    if not dated:
        return []
    span_days = (max(dated) - min(dated)) / 86400
    period = "day" if span_days < _MOST_BARS else "week" if span_days < 7 * _MOST_BARS else "month"
    edges = Rollup([period], Selection()).edges(min(dated), max(dated))
    sums = {times.bucket(period, edge)[0]: [0.0] * 3 for edge in edges[:-1]}
    for start, row in dated.items():
        for place, key in enumerate(("gpu_hours", "measured_gpu_hours", "busy_gpu_hours")):
            sums[times.bucket(period, start)[0]][place] += row[key] or 0
    return list(sums.items())
