"""What a report was asked for, and how its content becomes text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Grouping
from gpu_accounting.report import explain
from gpu_accounting.report.csv_columns import CsvTable
from gpu_accounting.report.render import csv_text, json_text, output, terminal
from gpu_accounting.report.render.blocks import Block
from gpu_accounting.report.render.csv_text import CsvStyle
from gpu_accounting.site_config import Site
from gpu_accounting.slurm.jobids import JobId


class Answer(NamedTuple):
    pieces: Iterable[str]  # the output, as it comes
    remarks: Sequence[str]  # for standard error, where the format has no room for sentences
    succeeded: bool


class ReportRequest(NamedTuple):
    selection: Selection
    site: Site
    ids: Sequence[JobId] = ()
    grouping: Grouping = Grouping()
    columns: Sequence[str] = ()
    sort: Sequence[str] = ()
    top: int | None = None
    processes: bool = False
    unfold: bool = False
    form: str = "table"
    style: terminal.Style = terminal.Style()
    csv_style: CsvStyle = CsvStyle()

    def as_json(self, members: Iterable[tuple[str, object]], remarks: Sequence[str], found: bool) -> Answer:
        return Answer(json_text.pieces(members), remarks, found)

    def as_csv(self, table: CsvTable, remarks: Sequence[str], found: bool) -> Answer:
        return Answer(csv_text.pieces(*table, self.csv_style), remarks, found)

    def as_page(self, blocks: Sequence[Block], remarks: Sequence[str], found: bool) -> Answer:
        if not self.csv_style.with_head:
            return Answer(terminal.rows_alone(blocks, self.style), remarks, found)
        return Answer(output.page(blocks, remarks, self.form, self.style), [], found)

    def remarks(self, given: Sequence[str], found: bool) -> Sequence[str]:
        """The remarks, or else why nothing was found."""
        return given if found or given else [explain.nothing_matches(self.selection)]
