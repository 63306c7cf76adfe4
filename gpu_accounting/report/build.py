"""From what was asked to what is printed: one job, a list or a roll-up, in any format."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_accounting.model.selection import FOREVER, Selection
from gpu_accounting.model.sums import Grouping, Sum
from gpu_accounting.report import columns, csv_columns, explain, job_rows
from gpu_accounting.report.arrays import JobArray, fold, runs_of
from gpu_accounting.report.columns import Column
from gpu_accounting.report.pages import job_page, list_page
from gpu_accounting.report.render import output, terminal
from gpu_accounting.report.render.blocks import Block, Heading
from gpu_accounting.report.sources.source import Source, oldest_first
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.slurm.jobids import JobId

if TYPE_CHECKING:
    from gpu_accounting.report.pages.overview import Overview


class Answer(NamedTuple):
    output: str
    remarks: list[str]  # for standard error, where the format has no room for sentences
    succeeded: bool


class FoundRuns(NamedTuple):
    summaries: list[Summary]
    remarks: list[str]  # why any have no figures


@dataclass(frozen=True)
class ReportRequest:
    selection: Selection
    site: Site
    ids: Sequence[JobId] = ()
    grouping: Grouping = field(default_factory=Grouping)
    columns: Sequence[str] = ()
    sort: Sequence[str] = ()
    top: int | None = None
    processes: bool = False
    unfold: bool = False
    form: str = "table"
    style: terminal.Style = field(default_factory=terminal.Style)

    def answer(self, source: Source) -> Answer:
        table = columns.GROUP if self.grouping.keys else columns.JOB
        chosen = columns.choose(table, self.columns)
        self._ordered([], table)  # a bad name is refused before a long read
        if self.grouping.keys:
            return self._rollup(source, chosen)
        if self.ids:
            return self.answer_with(self.named(source))
        return self._list(oldest_first(source.runs(self.selection)), [], chosen)

    def answer_with(self, found: FoundRuns) -> Answer:
        """The report on named jobs whose runs have been read."""
        chosen = columns.choose(columns.JOB, self.columns)
        return self._list(*found, chosen) if chosen or self.sort or self.top else self._jobs(*found)

    def named(self, source: Source, apart: Sequence[JobId] = ()) -> FoundRuns:
        """The runs of the jobs named, less the running ones that are read `apart`."""
        ids = [one for one in self.ids if one not in apart]
        found, unknown = source.named(ids, self.selection) if ids else ([], [])
        found = [s for s in found if s.run.end or not any(one.selects(s.run.last) for one in apart)]
        now = time.time()
        remarks = [remark for summary in found if (remark := explain.why_no_figures(summary, now))]
        remarks += [
            f"Job {job} is unknown: Slurm's accounting has no such job that you may see." for job in unknown
        ]
        return FoundRuns([one for one in found if one.run.start and one.held_gpus], remarks)

    def _jobs(self, summaries: list[Summary], remarks: list[str]) -> Answer:
        shown = [summary for summary in summaries if summary.run.end or summary.has_record]
        has_figures = any(summary.has_record for summary in shown)
        if self.form == "json":
            return self._answer(job_rows.jobs(shown, self.site), remarks, has_figures)
        if self.form == "csv":
            return self._answer(csv_columns.jobs(shown, processes=self.processes), remarks, has_figures)
        blocks = job_page.jobs(
            [one.as_if_ended() for one in shown], self.site, processes=self.processes, unfold=self.unfold
        )
        return self._answer(blocks, remarks, has_figures)

    def _list(self, summaries: list[Summary], remarks: list[str], chosen: list[Column]) -> Answer:
        # Programs get every run, and people one line for an array.
        folded = not self.unfold and self.form not in output.FOR_PROGRAMS
        items: Sequence[Summary | JobArray] = fold(summaries) if folded else summaries
        rows = self._ordered(
            [{**job_rows.line(item, self.site), "item": item} for item in items], columns.JOB
        )
        items = [row["item"] for row in rows]
        keys = [column.key for column in chosen]
        if self.form == "json" and keys:
            return self._answer({"jobs": _narrowed(rows, keys)}, remarks, bool(rows))
        if self.form == "json":
            runs = [run for item in items for run in runs_of(item)]
            return self._answer(job_rows.jobs(runs, self.site), remarks, bool(rows))
        if self.form == "csv":
            return self._answer(csv_columns.listing(rows, keys), remarks, bool(rows))
        if not rows:
            return self._answer([], remarks, False)
        blocks = [
            Heading("GPU jobs", explain.window(self.selection)),
            *list_page.page(items, rows, chosen, self.site),
        ]
        if overview := self._overview():
            for summary in summaries:
                overview.add(summary)
            blocks += overview.blocks(self.site)
        return self._answer(blocks, remarks, True)

    def _rollup(self, source: Source, chosen: list[Column]) -> Answer:
        # A single job's report does without these.
        from gpu_accounting.report.pages import rollup_page
        from gpu_accounting.report.rollup import Rollup

        rollup, overview = Rollup(self.grouping, self.selection), self._overview()
        items: Iterable[Sum | Summary]
        if self.ids:
            items = self.named(source).summaries
        elif overview:
            items = source.runs(self.selection, self.grouping)
        else:
            items = source.sums(self.selection, self.grouping)
        for item in items:
            rollup.add(item)
            if overview and isinstance(item, Summary):
                overview.add(item)
        groups, total = rollup.result(self.site)
        rows = self._ordered(groups, columns.GROUP)
        shown = rollup_page.group_columns(self.grouping.keys, chosen, total, self.site)
        keys = [column.key for column in shown] if chosen else []
        if self.form == "json":
            content = {
                "group_by": self.grouping.keys,
                "start": self.selection.start or None,
                "end": self.selection.end if self.selection.end < FOREVER else None,
                "currency": self.site.currency or None,
                "groups": _narrowed(rows, keys) if keys else rows,
                "total": total,
            }
            return self._answer(content, [], bool(rows))
        if self.form == "csv":
            return self._answer(csv_columns.rollup(self.grouping.keys, rows, total, keys), [], bool(rows))
        if not rows:
            return self._answer([], [], False)
        blocks = rollup_page.page(self.grouping.keys, rows, total, shown, self.selection, self.site)
        blocks += overview.blocks(self.site) if overview else []
        cut = f"The total is of all {len(groups)} groups, of which {len(rows)} are shown."
        return self._answer(blocks, [cut] if len(rows) < len(groups) else [], True)

    def _overview(self) -> Overview | None:
        if self.form != "html":
            return None
        from gpu_accounting.report.pages.overview import Overview

        return Overview(self.selection)

    def _ordered(self, rows: list[dict[str, Any]], table: dict[str, Column]) -> list[dict[str, Any]]:
        sort = ["idle_gpu_hours"] if self.top and not self.sort else self.sort
        return columns.ordered(rows, table, sort)[: self.top]

    def _answer(
        self, content: dict[str, Any] | str | list[Block], remarks: list[str], has_figures: bool
    ) -> Answer:
        """Render the `content`, which is JSON's values, CSV's text, or a page."""
        if not has_figures and not remarks:
            remarks = [explain.nothing_matches(self.selection)]
        if isinstance(content, list):
            return Answer(output.page(content, remarks, self.form, self.style), [], has_figures)
        return Answer(
            content if isinstance(content, str) else json.dumps(content, indent=2), remarks, has_figures
        )


def _narrowed(rows: list[dict[str, Any]], keys: list[str]) -> list[dict[str, Any]]:
    return [{key: row.get(key) for key in keys} for row in rows]
