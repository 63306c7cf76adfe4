"""Sums of GPU time by group. Every run is clipped to the window and to each day, week or month."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from gpu_accounting.core import notes, times
from gpu_accounting.core.arithmetic import percent
from gpu_accounting.core.errors import UsageError
from gpu_accounting.core.runs import count_of
from gpu_accounting.core.selection import Selection
from gpu_accounting.core.site import Site
from gpu_accounting.core.usage import Totals, Usage, add
from gpu_accounting.report.summary import Summary

FIELDS = ("user", "account", "partition", "qos", "cluster")
PLACES = ("node", "model")
KEYS = (*FIELDS, *PLACES, *times.PERIODS)
RUNNING = "running"
HOUR_MS = 3_600_000

# Each GRES type of an allocation ("" if it has none), with its share of the GPUs.
Kinds = tuple[tuple[str, float], ...]
# Allocated, reported, measured and busy milliseconds; joules; peak MiB.
Figures = Sequence[Optional[float]]

_SLICE = re.compile(r"\dg\.\d+gb")
_NO_RECORD_CAUSES = (RUNNING, notes.NO_RECORD, notes.MISSING_NODES, notes.MISSING_GPUS)
_RECORD_CAUSES = (
    notes.SHARED,
    notes.ACCOUNTING_OFF,
    notes.CLEARED,
    notes.PID_NAMESPACE,
    notes.TIMEOUT,
    notes.NVML_ERROR,
    notes.NODE_LOST,
    notes.UNSUPPORTED,
    notes.MIG,
    notes.LEGACY,
)


def kinds_of(gres: Mapping[str, int] | None) -> Kinds:
    kind = next((kind for kind in ("gpu", "shard", "mps") if count_of(gres, kind)), "gpu")
    total = count_of(gres, kind)
    typed = {
        name.partition(":")[2]: n for name, n in (gres or {}).items() if name.startswith(f"{kind}:") and n
    }
    if total > sum(typed.values()) or not total:
        typed[""] = total - sum(typed.values()) or 1
    return tuple((name, count / sum(typed.values())) for name, count in sorted(typed.items()))


@dataclass
class Group:
    jobs: int = 0
    gpu_ms: float = 0  # of whole GPUs, as are the times below
    measured_ms: float = 0
    busy_ms: float = 0
    slice_ms: float = 0
    unpriced_ms: float = 0
    cost: float | None = None
    joules: float | None = None
    peak_memory_mib: int | None = None
    truncated: bool = False
    unmeasured_ms: Counter[str] = field(default_factory=Counter)

    def add(
        self, jobs: int, cell: Sequence[Any], kinds: Kinds, codes: set[str], rates: Mapping[str, float]
    ) -> None:
        gpu_ms, reported_ms, measured_ms, busy_ms, joules, peak_mib = cell
        self.jobs += jobs
        slice_ms = gpu_ms * sum(share for kind, share in kinds if _SLICE.search(kind))
        if not slice_ms and notes.MIG in codes:  # the site does not count GPUs by type
            slice_ms = gpu_ms if not measured_ms else reported_ms - measured_ms
        self.slice_ms += slice_ms
        self.gpu_ms += gpu_ms - slice_ms
        self.measured_ms += measured_ms
        self.busy_ms += busy_ms
        self.truncated |= notes.TRUNCATED in codes
        if joules is not None:
            self.joules = (self.joules or 0) + joules
        if peak_mib is not None:
            self.peak_memory_mib = max(self.peak_memory_mib or 0, peak_mib)
        for kind, share in kinds:
            # A slice is never charged as a whole GPU for want of a rate of its own.
            is_slice = _SLICE.search(kind) or (not kind and slice_ms)
            rate = rates.get(kind.lower(), None if is_slice else rates.get("default"))
            if rate is None:
                self.unpriced_ms += gpu_ms * share
            else:
                self.cost = (self.cost or 0) + gpu_ms * share / HOUR_MS * rate
        unmeasured_ms = max(0, gpu_ms - slice_ms - measured_ms)
        unreported_ms = min(unmeasured_ms, max(0, gpu_ms - reported_ms))
        for causes, part in [
            (_NO_RECORD_CAUSES, unreported_ms),
            (_RECORD_CAUSES, unmeasured_ms - unreported_ms),
        ]:
            if part >= 1:
                self.unmeasured_ms[next((code for code in causes if code in codes), causes[-1])] += part

    def figures(self, site: Site) -> dict[str, Any]:
        kwh = None if self.joules is None else self.joules / 3_600_000
        known = self.measured_ms > 0
        return {
            "jobs": self.jobs,
            "gpu_hours": self.gpu_ms / HOUR_MS,
            "measured_gpu_hours": self.measured_ms / HOUR_MS,
            "busy_gpu_hours": self.busy_ms / HOUR_MS if known else None,
            "idle_gpu_hours": (self.measured_ms - self.busy_ms) / HOUR_MS if known else None,
            "utilization": percent(self.busy_ms, self.measured_ms),
            "peak_memory_mib": self.peak_memory_mib,
            "kwh": kwh,
            "cost": self.cost,
            "co2_kg": None
            if kwh is None or site.co2_grams_per_kwh is None
            else kwh * site.co2_grams_per_kwh / 1000,
            "slice_hours": self.slice_ms / HOUR_MS,
            "unpriced_hours": self.unpriced_ms / HOUR_MS,
            "unmeasured_gpu_hours": {code: ms / HOUR_MS for code, ms in self.unmeasured_ms.most_common()},
            "notes": [notes.TRUNCATED] if self.truncated else [],
        }


class _Piece(NamedTuple):
    """A part of a run that holds its GPUs evenly from start to end."""

    place: dict[str, str]
    start: float
    end: float
    kinds: Kinds
    totals: Totals
    reported_ms: float
    share: float = 1


class Rollup:
    def __init__(self, keys: Sequence[str], selection: Selection) -> None:
        if unknown := [key for key in keys if key not in KEYS]:
            raise UsageError(f"cannot group by {unknown[0]!r}; choose from {', '.join(KEYS)}")
        periods = [key for key in keys if key in times.PERIODS]
        if len(periods) > 1:
            raise UsageError(f"cannot group by both {periods[0]} and {periods[1]}; choose one")
        self.keys = list(keys)
        self.period = periods[0] if periods else None
        self.fields = [key for key in keys if key != self.period]
        self.takes_sums = selection.is_simple and set(self.fields) <= set(FIELDS)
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
        for piece in _by_place(summary) if set(PLACES) & set(self.fields) else _by_row(summary):
            values = tuple(
                piece.place[key] if key in PLACES else getattr(run.last, key) for key in self.fields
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
            group = groups.setdefault(tuple(named.get(key, name) for key in self.keys), Group())
            group.add(jobs, cell, kinds, set(codes.split(",")), site.rates)
            total.add(first, cell, kinds, set(codes.split(",")), site.rates)
        rows = [
            {**{key: value or None for key, value in zip(self.keys, values)}, **groups[values].figures(site)}
            for values in sorted(groups)
        ]
        return rows, total.figures(site)


def _by_row(summary: Summary) -> Iterator[_Piece]:
    run, totals = summary.run, summary.totals
    weights = [(row.count("gpu") if run.gpu_ms else 1) * milliseconds for row, milliseconds in run.spans]
    start = run.start
    for row, weight in zip(run.rows, weights):
        end = max(start, row.end or row.reached)
        share = weight / sum(weights) if sum(weights) else 1 / len(weights)
        yield _Piece({}, start, end, kinds_of(row.gres), totals, summary.usage.reported.gpu_ms or 0, share)
        start = end


def _by_place(summary: Summary) -> Iterator[_Piece]:
    """What the records do not place is spread over the nodes that owe one, or else has no node."""
    run, totals = summary.run, summary.totals
    kinds = kinds_of(run.rows[0].gres)
    last = max(run.start, run.last.end or run.last.reached)

    def piece(node: str, model: str | None, part: Totals, reported_ms: float, share: float = 1) -> _Piece:
        end = (node in run.nodes and run.released_at(node)) or last
        words = (model or "").lower().replace(" ", "_")
        own = [(kind, 1.0) for kind, _ in kinds if kind and kind.lower() in words]
        model = model or (kinds[0][0] if len(kinds) == 1 else "")
        return _Piece(
            {"node": node, "model": model}, run.start, end, tuple(own[-1:]) or kinds, part, reported_ms, share
        )

    for node in summary.usage.nodes:
        for name, part in [(gpu.identity.name, gpu.totals) for gpu in node.gpus] or [(None, node.totals)]:
            yield piece(node.node, name, part, part.gpu_ms or 0)
    placed = add(node.totals for node in summary.usage.nodes)
    if summary.has_record and not summary.usage.nodes:
        placed = summary.usage.reported
        yield piece("", None, placed, placed.gpu_ms or 0)
    rest = Totals(gpu_ms=(totals.gpu_ms or 0) - (placed.gpu_ms or 0), notes=totals.notes - placed.notes)
    if rest.gpu_ms or not summary.has_record:
        owing = summary.missing_nodes or (run.nodes if len(run.nodes) == 1 else [""])
        held = [run.held_ms(node) or 1 for node in owing]
        yield from (piece(node, None, rest, 0, time / sum(held)) for node, time in zip(owing, held))
