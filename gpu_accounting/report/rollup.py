"""Sums of GPU time by group. Every run is clipped to the window and to each day, week or month."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpu_accounting.model import notes
from gpu_accounting.model.metrics import Totals, add
from gpu_accounting.model.selection import FOREVER, Selection
from gpu_accounting.model.sums import Grouping, Kinds, Sum, kinds_of
from gpu_accounting.model.usage import Usage
from gpu_accounting.report.groups import Group
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.slurm import times

_MOST_PARTS = 32  # adding totals up in batches is several times quicker than one by one


@dataclass
class _Cell:
    """The runs of one group that have the same kinds of GPU and the same notes."""

    jobs: int = 0
    jobs_in_total: int = 0  # a run that spans several groups counts in the total once
    reported_ms: float = 0
    parts: list[Totals] = field(default_factory=list)


class RollupRows(NamedTuple):
    groups: list[dict[str, Any]]  # in the order of their keys
    total: dict[str, Any]


class Rollup:
    def __init__(self, grouping: Grouping, selection: Selection) -> None:
        self._grouping, self._period = grouping, grouping.period
        self._start, self._end = selection.start, selection.end
        self._bucket_name, self._bucket_start, self._bucket_end = "", 0, 0 if self._period else FOREVER**2
        self._cells: defaultdict[tuple[tuple[str, ...], str, Kinds, frozenset[str]], _Cell] = defaultdict(
            _Cell
        )

    def add(self, item: Sum | Summary) -> None:
        if isinstance(item, Sum):
            self._add_sum(item, None)
            return
        run = item.run
        if item.age_seconds is not None:  # a sum must not depend on when the watchers last spoke
            item = Summary(run, Usage())
        counted_in: set[object] = set()
        for part in (_by_place if self._grouping.is_by_place else _by_row)(item, self._grouping.fields):
            if not run.last.end:
                part = part._replace(totals=part.totals._replace(notes=frozenset({notes.RUNNING})))
            if run.last.dated:
                self._add_sum(part, counted_in)
            else:
                self._count(part, "", 1, counted_in)

    def _add_sum(self, part: Sum, counted_in: set[object] | None) -> None:
        """Add what lies in the window, to each bucket that it touches. This is a hot loop."""
        start, end = part.start, part.end
        low = start if start > self._start else self._start
        high = end if end < self._end else self._end
        if low > high or low >= self._end or (low == high and start < end):
            return
        while True:
            if self._period and not self._bucket_start <= low < self._bucket_end:
                self._bucket_name, self._bucket_start, self._bucket_end = times.bucket(self._period, low)
            until = high if high < self._bucket_end else self._bucket_end
            if until < high and counted_in is None:
                counted_in = set()
            self._count(
                part, self._bucket_name, (until - low) / (end - start) if end > start else 1, counted_in
            )
            if until >= high:
                return
            low = until

    def _count(self, part: Sum, bucket: str, share: float, counted_in: set[object] | None) -> None:
        """Add a share of a part. `counted_in` has the groups that already count a divided run."""
        values, _, _, kinds, totals, reported_ms, jobs = part
        cell = self._cells[values, bucket, kinds, totals.notes]
        if not counted_in:
            cell.jobs_in_total += jobs
        if not counted_in or (values, bucket) not in counted_in:
            cell.jobs += jobs
        if counted_in is not None:
            counted_in.add((values, bucket))
        cell.reported_ms += reported_ms * share
        cell.parts.append(totals if share == 1 else totals.part(share))
        if len(cell.parts) >= _MOST_PARTS:
            cell.parts = [add(cell.parts)]

    def result(self, site: Site) -> RollupRows:
        keys = self._grouping.keys
        groups: defaultdict[tuple[str, ...], Group] = defaultdict(Group)
        total = Group()
        for (values, bucket, kinds, _), cell in self._cells.items():
            named, totals = dict(zip(self._grouping.fields, values)), add(cell.parts)
            group = groups[tuple(named.get(key, bucket) for key in keys)]
            group.add(cell.jobs, totals, cell.reported_ms, kinds, site.rates)
            total.add(cell.jobs_in_total, totals, cell.reported_ms, kinds, site.rates)
        rows = [
            {**{key: value or None for key, value in zip(keys, values)}, **groups[values].figures(site)}
            for values in sorted(groups)
        ]
        return RollupRows(rows, total.figures(site))


def _by_row(summary: Summary, fields: Sequence[str]) -> Iterator[Sum]:
    """Divide a run by Slurm's rows, of which a resized run has several."""
    run = summary.run
    values = tuple(getattr(run.last, field) for field in fields)
    weights = [(row.count("gpu") if run.gpu_ms else 1) * milliseconds for row, milliseconds in run.spans]
    start, reported_ms = run.start, summary.usage.reported.gpu_ms or 0
    for row, weight in zip(run.rows, weights):
        end = max(start, row.end or row.reached)
        share = weight / sum(weights) if sum(weights) else 1 / len(weights)
        yield Sum(values, start, end, kinds_of(row.gres), summary.totals.part(share), reported_ms * share)
        start = end


def _by_place(summary: Summary, fields: Sequence[str]) -> Iterator[Sum]:
    """Divide a run by node and GPU model. GPUs without a record go to the nodes that have not reported."""
    run, totals = summary.run, summary.totals
    kinds = kinds_of(run.rows[0].gres)
    last = max(run.start, run.last.end or run.last.reached)

    def at(node: str, model: str | None, part: Totals, reported_ms: float) -> Sum:
        end = (node in run.nodes and run.released_at(node)) or last
        words = (model or "").lower().replace(" ", "_")
        own = [(kind, 1.0) for kind, _ in kinds if kind and kind.lower() in words]
        if not model and len(kinds) == 1:
            [(model, _)] = kinds
        place = {"node": node, "model": model or ""}
        values = tuple(place[field] if field in place else getattr(run.last, field) for field in fields)
        return Sum(values, run.start, end, tuple(own[-1:]) or kinds, part, reported_ms)

    for node in summary.usage.nodes:
        for name, part in [(gpu.identity.name, gpu.totals) for gpu in node.gpus] or [(None, node.totals)]:
            yield at(node.node, name, part, part.gpu_ms or 0)
    placed = add(node.totals for node in summary.usage.nodes)
    if summary.has_record and not summary.usage.nodes:
        placed = summary.usage.reported
        yield at("", None, placed, placed.gpu_ms or 0)
    rest = Totals(gpu_ms=(totals.gpu_ms or 0) - (placed.gpu_ms or 0), notes=totals.notes - placed.notes)
    if rest.gpu_ms or not summary.has_record:
        owing = summary.missing_nodes or (run.nodes if len(run.nodes) == 1 else [""])
        held = [run.held_ms(node) or 1 for node in owing]
        yield from (at(node, None, rest.part(time / sum(held)), 0) for node, time in zip(owing, held))
