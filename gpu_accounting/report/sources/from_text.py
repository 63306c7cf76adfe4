"""Runs from sacct's output that somebody has saved, or pipes in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpu_accounting.errors import UsageError
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Grouping, Sum
from gpu_accounting.report.sources import quick_sums, sacct_lines
from gpu_accounting.report.sources.sacct_lines import COLUMNS
from gpu_accounting.report.sources.source import Source, SourceOptions
from gpu_accounting.report.summary import Summary, summarise
from gpu_accounting.slurm import sacct_text
from gpu_accounting.slurm.jobids import JobId
from gpu_accounting.slurm.runs import chain
from gpu_accounting.slurm.sacct import Lines


class TextSource(Source):
    def __init__(self, options: SourceOptions, text: Iterable[str]) -> None:
        super().__init__(options)
        self._text = text

    def _read_named(self, ids: Sequence[JobId], selection: Selection) -> list[Summary]:
        numbers = {job_id.number for job_id in ids}
        rows = sacct_lines.rows(self._lines(selection, Grouping()), self.warn)
        wanted = (row for row in rows if not numbers.isdisjoint((row.job_id, row.array_job, row.het_job)))
        return list(map(summarise, chain(wanted)))

    def _read(self, selection: Selection, grouping: Grouping, may_sum: bool) -> Iterable[Sum | Summary]:
        columns, values = self._lines(selection, grouping)
        quick_sum = quick_sums.summer(columns, selection, grouping) if may_sum else None
        return sacct_lines.read(Lines(columns, self.options.counted(values)), quick_sum, list, self.warn)

    def _lines(self, selection: Selection, grouping: Grouping) -> Lines:
        """Cut the text into columns. A condition on one that is not there would silently select nothing."""
        lines = sacct_text.read(self._text, self.warn)
        present = set(lines.columns)
        needed = [COLUMNS[field] for field in (*selection.by_column, *grouping.fields) if field in COLUMNS]
        if selection.nodes:
            needed.append("NodeList")
        if selection.states:
            needed.append("State")
        start_follows = "End" in present and {"Elapsed", "ElapsedRaw"} & present
        if (selection.window_given or grouping.period) and not start_follows:
            needed.append("Start")
        if lacking := next((name for name in needed if name not in present), None):
            raise UsageError(
                f"standard input has no {lacking} column", "add it to sacct's --format, with its header"
            )
        return lines
