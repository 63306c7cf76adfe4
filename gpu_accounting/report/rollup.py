"""Sums of GPU time by group. Every run is clipped to the window and to each day, week or month."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Optional

from gpu_accounting.core import history, times
from gpu_accounting.core.errors import UsageError
from gpu_accounting.core.selection import Selection
from gpu_accounting.core.site import Site
from gpu_accounting.core.usage import Usage
from gpu_accounting.report import pieces
from gpu_accounting.report.columns import GROUP_FIELDS, GROUP_KEYS, GROUP_PLACES
from gpu_accounting.report.groups import RUNNING, Group
from gpu_accounting.report.pieces import Kinds
from gpu_accounting.report.summary import Summary

# Allocated, reported, measured and busy milliseconds; joules; peak MiB.
Figures = Sequence[Optional[float]]


class Rollup:
    def __init__(self, keys: Sequence[str], selection: Selection) -> None:
        if unknown := [key for key in keys if key not in GROUP_KEYS]:
            raise UsageError(f"cannot group by {unknown[0]!r}; choose from {', '.join(GROUP_KEYS)}")
        periods = [key for key in keys if key in times.PERIODS]
        if len(periods) > 1:
            raise UsageError(f"cannot group by both {periods[0]} and {periods[1]}; choose one")
        self.keys = list(keys)
        self.period = periods[0] if periods else None
        self.fields = [key for key in keys if key != self.period]
        self.takes_sums = selection.is_simple and set(self.fields) <= set(GROUP_FIELDS)
        self._start, self._end = selection.start, selection.end
        self._bucket = ("", 0, 0)
        # By group, bucket, kinds and notes: runs in the group, runs in the total, and the figures.
        self._cells: dict[tuple[Any, str, Kinds, str], list[Any]] = {}

    def edges(self, start: float, end: float) -> list[int]:
        """The starts of the buckets between two times, and the end of the last."""
        edges = list(times.bucket(self.period or "", start)[1:])
        while edges[-1] <= end:
            edges.append(times.bucket(self.period or "", edges[-1])[2])
        return edges

    def add(
        self,
        values: Any,
        start: float,
        end: float,
        kinds: Kinds,
        codes: str,
        figures: Figures,
        seen: set[Any] | None = None,
    ) -> None:
        """Add a run, or with `seen` one of several parts of a run. This is a hot loop."""
        low = start if start > self._start else self._start
        high = end if end < self._end else self._end
        if low > high or low >= self._end or (low == high and start < end):
            return
        first = 1
        while True:
            name, until = "", high
            if self.period:
                if not self._bucket[1] <= low < self._bucket[2]:
                    self._bucket = times.bucket(self.period, low)
                name, until = self._bucket[0], min(high, self._bucket[2])
            jobs = 1
            if seen is not None:
                jobs, first = (values, name) not in seen, not seen
                seen.add((values, name))
            share = (until - low) / (end - start) if end > start else 1
            self._count((values, name, kinds, codes), jobs, first, figures, share)
            if until >= high:
                return
            low, first = until, 0

    def add_sum(self, values: Any, start: float, kinds: Kinds, codes: str, figures: Figures) -> None:
        """Add runs that lie within one bucket. `figures` begins with their number."""
        name = times.bucket(self.period, start)[0] if self.period else ""
        jobs = int(figures[0] or 0)
        self._count((values, name, kinds, codes), jobs, jobs, figures[1:], 1)

    def _count(
        self, key: tuple[Any, str, Kinds, str], jobs: int, first: int, figures: Figures, share: float
    ) -> None:
        cell = self._cells.get(key)
        if cell is None:
            cell = self._cells[key] = [0, 0, 0, 0, 0, 0, None, None]
        gpu_ms, reported_ms, measured_ms, busy_ms, joules, peak_mib = figures
        cell[0] += jobs
        cell[1] += first
        if gpu_ms:
            cell[2] += gpu_ms * share
        if reported_ms:
            cell[3] += reported_ms * share
        if measured_ms:
            cell[4] += measured_ms * share
        if busy_ms:
            cell[5] += busy_ms * share
        if joules is not None:
            cell[6] = (cell[6] or 0) + joules * share
        if peak_mib is not None and (cell[7] is None or peak_mib > cell[7]):
            cell[7] = peak_mib

    def add_summary(self, summary: Summary) -> None:
        run = summary.run
        if summary.age_seconds is not None:  # a sum must not depend on when the watchers last spoke
            summary = Summary(run, Usage())
        seen: set[Any] = set()
        divide = pieces.by_place if set(GROUP_PLACES) & set(self.fields) else pieces.by_row
        for piece in divide(summary):
            values = tuple(
                piece.place[key] if key in GROUP_PLACES else getattr(run.last, key) for key in self.fields
            )
            totals = piece.totals
            parts = [
                totals.gpu_ms,
                piece.reported_ms,
                totals.measured_ms,
                totals.busy_ms,
                totals.energy_joules,
            ]
            figures = [
                *(None if part is None else part * piece.share for part in parts),
                totals.peak_memory_mib,
            ]
            codes = ",".join(sorted(totals.notes if run.last.end else {RUNNING}))
            if run.last.dated:
                self.add(values, piece.start, piece.end, piece.kinds, codes, figures, seen)
            else:
                self._count((values, "", piece.kinds, codes), values not in seen, not seen, figures, 1)
                seen.add(values)

    def result(self, site: Site) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """A row for each group, in the order of their keys, and the total."""
        groups: dict[tuple[str, ...], Group] = {}
        total = Group()
        for (values, name, kinds, codes), (jobs, first, *cell) in self._cells.items():
            named = dict(zip(self.fields, values))
            if site.empty_means_idle and set(codes.split(",")) >= history.EMPTY_ARRAY:
                cell[2] = cell[1]  # the ledger's sums: all that was reported counts as measured
            group = groups.setdefault(tuple(named.get(key, name) for key in self.keys), Group())
            group.add(jobs, cell, kinds, set(codes.split(",")), site.rates)
            total.add(first, cell, kinds, set(codes.split(",")), site.rates)
        rows = [
            {**{key: value or None for key, value in zip(self.keys, values)}, **groups[values].figures(site)}
            for values in sorted(groups)
        ]
        return rows, total.figures(site)
