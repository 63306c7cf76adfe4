"""From what was asked to what is printed: one job, a list or a roll-up, in any format."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.selection import FOREVER, Selection
from gpu_accounting.core.site import Site
from gpu_accounting.report import columns, document, output, sheets, text, views, words
from gpu_accounting.report.arrays import Array, fold, runs_of
from gpu_accounting.report.columns import Column
from gpu_accounting.report.ongoing import judged
from gpu_accounting.report.page import Block, Heading
from gpu_accounting.report.sources import Source, oldest_first
from gpu_accounting.report.summary import Summary

if TYPE_CHECKING:
    from gpu_accounting.report.overview import Overview


class Answer(NamedTuple):
    output: str
    remarks: list[str]  # for standard error, where the format has no room for sentences
    succeeded: bool


@dataclass
class Request:
    selection: Selection
    site: Site
    ids: Sequence[JobId] = ()
    own_ids: Sequence[JobId] = ()  # those of them that name the job in which the report is made
    group_by: Sequence[str] = ()
    columns: Sequence[str] = ()
    sort: Sequence[str] = ()
    top: int | None = None
    processes: bool = False
    unfold: bool = False
    form: str = "table"
    style: text.Style = field(default_factory=text.Style)

    def answer(self, source: Source) -> Answer:
        table = columns.GROUP if self.group_by else columns.JOB
        chosen = columns.choose(table, self.columns)
        self._ordered([], table)  # a bad name is refused before a long read
        if self.group_by:
            return self._rollup(source, chosen)
        if not self.ids:
            return self._list(oldest_first(source.selected(self.selection)), [], chosen)
        own = None
        if self.own_ids and self.selection == Selection() and source.name != "-":
            from gpu_accounting.report.live import own_job

            own = own_job.runs(self.own_ids, source)
        summaries, remarks = self._named(source, self.own_ids if own else ())
        if own:
            summaries, remarks = summaries + own.summaries, remarks + own.remarks
        listed = chosen or self.sort or self.top
        answer = self._list(summaries, remarks, chosen) if listed else self._jobs(summaries, remarks)
        # As a script's last line, its status is the job's, which must not fail for want of figures.
        return answer._replace(succeeded=True) if own else answer

    def _named(self, source: Source, apart: Sequence[JobId] = ()) -> tuple[list[Summary], list[str]]:
        """The runs of the jobs named, less those that are read `apart`, and why any have no figures."""
        ids = [one for one in self.ids if one not in apart]
        found, unknown = source.named(ids, self.selection) if ids else ([], [])
        found = [s for s in found if s.run.end or not any(one.selects(s.run.last) for one in apart)]
        now = time.time()
        remarks = [remark for summary in found if (remark := words.why_no_figures(summary, now))]
        remarks += [
            f"Job {job} is unknown: Slurm's accounting has no such job that you may see." for job in unknown
        ]
        return [one for one in found if one.run.start and one.held_gpus], remarks

    def _jobs(self, summaries: list[Summary], remarks: list[str]) -> Answer:
        shown = [summary for summary in summaries if summary.run.end or summary.has_record]
        has_figures = any(summary.has_record for summary in shown)
        if self.form == "json":
            return self._answer(document.jobs(shown, self.site), remarks, has_figures)
        if self.form == "csv":
            return self._answer(sheets.jobs(shown, processes=self.processes), remarks, has_figures)
        blocks = views.jobs(list(map(judged, shown)), self.site, processes=self.processes, unfold=self.unfold)
        return self._answer(blocks, remarks, has_figures)

    def _list(self, summaries: list[Summary], remarks: list[str], chosen: list[Column]) -> Answer:
        # Programs get every run, and people one line for an array.
        folded = not self.unfold and self.form not in output.FOR_PROGRAMS
        items: Sequence[Summary | Array] = fold(summaries) if folded else summaries
        rows = self._ordered(
            [{**document.line(item, self.site), "item": item} for item in items], columns.JOB
        )
        items = [row["item"] for row in rows]
        keys = [column.key for column in chosen]
        if self.form == "json" and keys:
            return self._answer({"jobs": _narrowed(rows, keys)}, remarks, bool(rows))
        if self.form == "json":
            runs = [run for item in items for run in runs_of(item)]
            return self._answer(document.jobs(runs, self.site), remarks, bool(rows))
        if self.form == "csv":
            return self._answer(sheets.listing(rows, keys), remarks, bool(rows))
        if not rows:
            return self._answer([], remarks, False)
        blocks = [
            Heading("GPU jobs", words.window(self.selection)),
            *views.list_page(items, rows, chosen, self.site),
        ]
        if overview := self._overview():
            for summary in summaries:
                overview.add(summary)
            blocks += overview.blocks(self.site)
        return self._answer(blocks, remarks, True)

    def _rollup(self, source: Source, chosen: list[Column]) -> Answer:
        from gpu_accounting.report import period
        from gpu_accounting.report.rollup import Rollup

        rollup, overview = Rollup(self.group_by, self.selection), self._overview()
        for summary in (
            self._named(source)[0]
            if self.ids
            else source.selected(self.selection, self.group_by, None if overview else rollup)
        ):
            rollup.add_summary(summary)
            if overview:
                overview.add(summary)
        groups, total = rollup.result(self.site)
        rows = self._ordered(groups, columns.GROUP)
        shown = period.group_columns(self.group_by, chosen, total, self.site)
        keys = [column.key for column in shown] if chosen else []
        if self.form == "json":
            content = {
                "group_by": self.group_by,
                "start": self.selection.start or None,
                "end": self.selection.end if self.selection.end < FOREVER else None,
                "currency": self.site.currency or None,
                "groups": _narrowed(rows, keys) if keys else rows,
                "total": total,
            }
            return self._answer(content, [], bool(rows))
        if self.form == "csv":
            return self._answer(sheets.rollup(self.group_by, rows, total, keys), [], bool(rows))
        if not rows:
            return self._answer([], [], False)
        blocks = period.rollup_page(self.group_by, rows, total, shown, self.selection, self.site)
        blocks += overview.blocks(self.site) if overview else []
        cut = f"The total is of all {len(groups)} groups, of which {len(rows)} are shown."
        return self._answer(blocks, [cut] * (len(rows) < len(groups)), True)

    def _overview(self) -> Overview | None:
        if self.form != "html":
            return None
        from gpu_accounting.report.overview import Overview

        return Overview(self.selection)

    def _ordered(self, rows: list[dict[str, Any]], table: dict[str, Column]) -> list[dict[str, Any]]:
        return columns.ordered(rows, table, self.sort or ["idle_gpu_hours"] * bool(self.top))[: self.top]

    def _answer(
        self, content: dict[str, Any] | str | list[Block], remarks: list[str], has_figures: bool
    ) -> Answer:
        """`content` is JSON's values, CSV's text, or a page."""
        if not has_figures and not remarks:
            remarks = [words.nothing_matches(self.selection)]
        if isinstance(content, list):
            return Answer(output.page(content, remarks, self.form, self.style), [], has_figures)
        return Answer(
            content if isinstance(content, str) else json.dumps(content, indent=2), remarks, has_figures
        )


def _narrowed(rows: list[dict[str, Any]], keys: list[str]) -> list[dict[str, Any]]:
    return [{key: row.get(key) for key in keys} for row in rows]
