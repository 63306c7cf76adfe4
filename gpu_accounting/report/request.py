"""From what was asked to what is printed: one job, a list or a roll-up, in any format."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gpu_accounting.core import notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.runs import Run
from gpu_accounting.core.selection import FOREVER, Selection
from gpu_accounting.core.site import Site
from gpu_accounting.report import columns, document, period, text, views, words
from gpu_accounting.report.arrays import Array, fold
from gpu_accounting.report.columns import Column
from gpu_accounting.report.page import Block, Cells, Heading, Text
from gpu_accounting.report.rollup import Rollup
from gpu_accounting.report.sources import Source, oldest_first
from gpu_accounting.report.summary import Summary

FORMATS = ("table", "json", "csv", "markdown", "html")

_RUN_KEYS = ["job", "cluster", "user", "account", "state", "start", "end"]
_GPU_KEYS = [
    "node",
    "index",
    "uuid",
    "name",
    "memory_total_mib",
    "gpu_seconds",
    "measured_gpu_seconds",
    "busy_seconds",
]
_GPU_KEYS += ["utilization", "peak_memory_mib", "peak_memory_upper_mib", "energy_joules", "notes"]
_WATCHED_KEYS = ("sm_activity", "tensor_activity", "longest_idle_seconds", "step")


class Answer(NamedTuple):
    output: str
    remarks: list[str]  # for standard error, where the format has no room for sentences
    has_figures: bool


class SoFar(NamedTuple):
    """The job in which the report is made, as its nodes have just been read."""

    ids: Sequence[JobId]
    summaries: Sequence[Summary]
    remarks: Sequence[str]


@dataclass
class Request:
    selection: Selection
    site: Site
    ids: Sequence[JobId] = ()
    group_by: Sequence[str] = ()
    columns: Sequence[str] = ()
    sort: Sequence[str] = ()
    top: int | None = None
    processes: bool = False
    unfold: bool = False
    format: str = "table"
    style: text.Style = field(default_factory=text.Style)
    so_far: SoFar | None = None
    requeued: bool = False  # that job has had earlier runs

    def answer(self, source: Source) -> Answer:
        table = columns.GROUP if self.group_by else columns.JOB
        chosen = columns.choose(table, self.columns)
        self._order([], table)  # a bad name is refused before a long read
        if self.group_by:
            return self._rollup(source, chosen)
        summaries, remarks = self.runs(source)
        if self.ids and not (chosen or self.sort or self.top):
            return self._jobs(summaries, remarks)
        return self._list(summaries, remarks, chosen)

    def runs(self, source: Source) -> tuple[list[Summary], list[str]]:
        """The runs asked for, and a sentence for each job that was named and has no figures."""
        if not self.ids:
            return oldest_first(source.selected(self.selection)), []
        found, unknown = self._named(source)
        now = time.time()
        remarks = [remark for summary in found if (remark := words.why_no_figures(summary, now))]
        remarks += [
            f"Job {job} is unknown: Slurm's accounting has no such job that you may see." for job in unknown
        ]
        found = [one for one in found if one.run.start and one.held_gpus]
        if self.so_far:
            found += self.so_far.summaries
            remarks += self.so_far.remarks
            remarks += [
                f"Job {one.run.last.label} is still running, so these are its figures so far."
                + " Its energy is recorded when it ends." * _awaits_energy(one)
                for one in self.so_far.summaries
                if one.has_record
            ]
        return found, remarks

    def _named(self, source: Source) -> tuple[list[Summary], list[JobId]]:
        """A job's report on itself does not depend on slurmdbd, which may not have heard of it yet."""
        if not self.so_far:
            return source.named(self.ids, self.selection)
        own = self.so_far.ids
        others = [one for one in self.ids if one not in own]
        found, unknown = source.named(others, self.selection) if others else ([], [])
        found = [s for s in found if s.run.end or not any(one.selects(s.run.last) for one in own)]
        if self.requeued:
            running = {summary.run.last.job_id for summary in self.so_far.summaries}
            try:
                earlier = source.named(own, self.selection)[0]
                found += [one for one in earlier if one.run.end and one.run.last.job_id in running]
            except SourceError as error:
                source.warn(f"earlier runs are left out: {error}")
        return found, unknown

    def _is_so_far(self, summary: Summary) -> bool:
        return self.so_far is not None and any(summary is one for one in self.so_far.summaries)

    def _judged(self, summary: Summary) -> Summary:
        """Findings and charts need an end, and a job that reports on itself is about to have one."""
        if not self._is_so_far(summary):
            return summary
        row = summary.run.last
        return replace(summary, run=Run((replace(row, end=row.reached, state="RUNNING (so far)"),)))

    def _document(self, summaries: list[Summary]) -> dict[str, Any]:
        content = document.jobs(summaries, self.site)
        for entry, summary in zip(content["jobs"], summaries):
            if self._is_so_far(summary):
                entry.update(so_far=True, findings=document.run(self._judged(summary), self.site)["findings"])
        return content

    def _jobs(self, summaries: list[Summary], remarks: list[str]) -> Answer:
        shown = [summary for summary in summaries if summary.run.end or summary.has_record]
        has_figures = any(summary.has_record for summary in shown)
        remarks = remarks or [self._nothing()] * (not has_figures)
        if self.format == "json":
            return Answer(json.dumps(self._document(shown), indent=2), remarks, has_figures)
        if self.format == "csv":
            return Answer(self._job_csv(shown), remarks, has_figures)
        blocks = views.jobs(
            list(map(self._judged, shown)), self.site, processes=self.processes, unfold=self.unfold
        )
        return self._page(blocks, remarks, has_figures)

    def _job_csv(self, summaries: list[Summary]) -> str:
        """A row for each GPU, or each process. A run whose GPUs are not listed has one row of its totals."""
        rows = []
        for summary in summaries:
            facts = {key: value for key, value in document.facts(summary).items() if key in _RUN_KEYS}
            if self.processes:
                rows += [{**facts, **row} for row in views.process_rows(summary)]
            else:
                rows += [
                    {**facts, **row} for row in list(views.gpu_rows(summary)) or [summary.totals.public()]
                ]
        keys = (
            [*_RUN_KEYS[:4], *(column.key for column in columns.PROCESS)]
            if self.processes
            else _RUN_KEYS + _GPU_KEYS
        )
        return text.comma_separated(keys + _present(_WATCHED_KEYS, rows), rows)

    def _list(self, summaries: list[Summary], remarks: list[str], chosen: list[Column]) -> Answer:
        # Programs get every run, and people one line for an array.
        folded = not self.unfold and self.format not in ("json", "csv")
        items: Sequence[Summary | Array] = fold(summaries) if folded else summaries
        rows = self._order([{**document.line(item, self.site), "item": item} for item in items], columns.JOB)
        items = [row["item"] for row in rows]
        runs = [run for item in items for run in (item.runs if isinstance(item, Array) else [item])]
        remarks = remarks or [self._nothing()] * (not rows)
        keys = [column.key for column in chosen]
        if self.format == "json":
            listed = (
                {"jobs": [{key: row.get(key) for key in keys} for row in rows]}
                if keys
                else self._document(runs)
            )
            return Answer(json.dumps(listed, indent=2), remarks, bool(rows))
        if self.format == "csv":
            every = [key for key in columns.JOB if key not in ("tasks", "spread", *columns.SO_FAR)]
            every += _present(columns.SO_FAR, rows)
            return Answer(text.comma_separated(keys or every, rows), remarks, bool(rows))
        blocks: list[Block] = []
        if rows:
            blocks = [
                Heading("GPU jobs", period.window(self.selection)),
                *views.list_page(items, rows, chosen, self.site),
            ]
        if rows and self.format == "html":
            overview = period.Overview(self.selection)
            for summary in summaries:
                overview.add(summary)
            blocks += overview.blocks(self.site)
        return self._page(blocks, remarks, bool(rows))

    def _rollup(self, source: Source, chosen: list[Column]) -> Answer:
        rollup = Rollup(self.group_by, self.selection)
        overview = period.Overview(self.selection) if self.format == "html" else None
        summed = None if overview else rollup
        for summary in (
            self.runs(source)[0] if self.ids else source.selected(self.selection, self.group_by, summed)
        ):
            rollup.add_summary(summary)
            if overview:
                overview.add(summary)
        groups, total = rollup.result(self.site)
        rows = self._order(groups, columns.GROUP)
        remarks = [self._nothing()] * (not rows)
        keys = [column.key for column in period.group_columns(self.group_by, chosen, total, self.site)]
        if self.format == "json":
            start, end = self.selection.start, self.selection.end
            window = {"start": start or None, "end": end if end < FOREVER else None}
            rows = [{key: row.get(key) for key in keys} for row in rows] if chosen else rows
            content = {
                "group_by": self.group_by,
                **window,
                "currency": self.site.currency or None,
                "groups": rows,
                "total": total,
            }
            return Answer(json.dumps(content, indent=2), remarks, bool(rows))
        if self.format == "csv":
            causes = sorted(total["unmeasured_gpu_hours"])
            rows = [
                {**row, **{f"unmeasured_{c}": row["unmeasured_gpu_hours"].get(c, 0) for c in causes}}
                for row in rows
            ]
            every = [
                *self.group_by,
                *(key for key in total if key in columns.GROUP),
                *(f"unmeasured_{c}" for c in causes),
            ]
            return Answer(text.comma_separated(keys if chosen else every, rows), remarks, bool(rows))
        if not rows:
            return self._page([], remarks, False)
        blocks = period.rollup_page(self.group_by, rows, total, chosen, self.selection, self.site)
        if len(rows) < len(groups):
            remarks = [f"The total is of all {len(groups)} groups, of which {len(rows)} are shown."]
        return self._page(blocks + (overview.blocks(self.site) if overview else []), remarks, True)

    def _order(self, rows: list[dict[str, Any]], table: dict[str, Column]) -> list[dict[str, Any]]:
        """Figures sort largest first and text from A, unless a + or - says otherwise. Unknown goes last."""
        for word in reversed(self.sort or ["idle_gpu_hours"] * bool(self.top)):
            [column] = columns.choose(table, [word.lstrip("+-")])
            down = word.startswith("-") or not (column.is_text or word.startswith("+"))
            known = [row for row in rows if row.get(column.key) is not None]
            known.sort(key=lambda row: _sortable(row, column.key), reverse=down)
            rows = known + [row for row in rows if row.get(column.key) is None]
        return rows[: self.top]

    def _nothing(self) -> str:
        users = self.selection.users
        whose = f" of {', '.join(sorted(users))}" * bool(users)
        hint = " Widen the search with -S for an earlier start" + ", or -a for all users" * bool(users) + "."
        window = period.window(self.selection)
        return f"No GPU job{whose} matches{f' {window}' * bool(window)}." + hint * bool(window)

    def _page(self, blocks: list[Block], remarks: list[str], has_figures: bool) -> Answer:
        blocks = blocks + [Text(remarks)] * bool(remarks)
        if self.format == "html":
            from gpu_accounting.report import web

            return Answer(web.render(blocks), [], has_figures)
        return Answer(
            text.markdown(blocks) if self.format == "markdown" else text.terminal(blocks, self.style),
            [],
            has_figures,
        )


def _present(keys: Sequence[str], rows: Sequence[Cells]) -> list[str]:
    """The watcher's columns come last, and only where it ran."""
    return [key for key in keys if any(key in row for row in rows)]


def _awaits_energy(summary: Summary) -> bool:
    never = {notes.SHARED, notes.MIG, notes.UNSUPPORTED}
    return summary.totals.energy_joules is None and never.isdisjoint(summary.totals.notes)


def _sortable(row: Cells, key: str) -> Any:
    return (len(row[key].partition("_")[0].partition("+")[0]), row[key]) if key == "job" else row[key]
