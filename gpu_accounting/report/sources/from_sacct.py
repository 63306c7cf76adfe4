"""Runs from sacct, which needs no credentials and honours Slurm's PrivateData."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence

from gpu_accounting.errors import SourceError
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Grouping, Sum
from gpu_accounting.report.sources import quick_sums, sacct_lines
from gpu_accounting.report.sources.source import Source
from gpu_accounting.report.summary import Summary, summarise
from gpu_accounting.slurm import sacct
from gpu_accounting.slurm.jobids import JobId
from gpu_accounting.slurm.runs import Row, chain
from gpu_accounting.slurm.sacct import FIELDS, Lines

_BATCH = 1000


class SacctSource(Source):
    def _read_named(self, ids: Sequence[JobId], selection: Selection) -> list[Summary]:
        return list(map(summarise, chain(self._rows_of(ids, selection))))

    def _read(self, selection: Selection, grouping: Grouping, may_sum: bool) -> Iterable[Sum | Summary]:
        # sacct narrows what it safely can. The selection itself is applied to every source alike.
        options = [
            "-D",
            *(_listed("--user", selection.users) or ["-a"]),
            *_listed("--accounts", selection.accounts),
            *_listed("--partition", selection.partitions),
            *_listed("--clusters", selection.clusters),
            # sacct refuses earlier or later values than these.
            f"--starttime=uts{max(10**6, int(selection.start))}",
            f"--endtime=uts{max(10**6, int(selection.start), int(min(selection.end, time.time()))) + 1}",
        ]
        lines = Lines(list(FIELDS), self.options.counted(_ask(options)))
        quick_sum = quick_sums.summer(lines.columns, selection, grouping) if may_sum else None
        return sacct_lines.read(lines, quick_sum, lambda held: self._completed(held, selection), self.warn)

    def _rows_of(self, ids: Sequence[object], selection: Selection) -> Iterable[Row]:
        options = ["-a", "-D", *_listed("--clusters", selection.clusters)]
        batches = (",".join(map(str, ids[first : first + _BATCH])) for first in range(0, len(ids), _BATCH))
        found = (values for batch in batches for values in _ask([*options, f"--jobs={batch}"]))
        return {_key(row): row for row in sacct_lines.rows(Lines(list(FIELDS), found), self.warn)}.values()

    def _completed(self, held: list[Row], selection: Selection) -> list[Row]:
        """Ask for all the rows of resized runs. sacct has given only those that touch the window."""
        keys = set(map(_key, held))
        rows: list[Row] = []
        for run in chain(self._rows_of(sorted({row.job_id for row in held}), selection)):
            last = run.last
            # A last row that has no record and began when it was submitted has been counted by itself.
            counted = _key(last) not in keys and last.start >= last.submit and not last.comment
            if not keys.isdisjoint(map(_key, run.rows)):
                rows += run.rows[:-1] if counted else run.rows
        return rows


def _key(row: Row) -> tuple[str, int, float]:
    return row.cluster, row.job_id, row.submit


def _listed(option: str, values: Iterable[str]) -> list[str]:
    return [f"{option}={','.join(sorted(values))}"] if values else []


def _ask(options: Sequence[str]) -> Iterator[list[str]]:
    try:
        yield from sacct.ask(options)
    except SourceError as error:
        raise error.or_else("use --source db") from error
