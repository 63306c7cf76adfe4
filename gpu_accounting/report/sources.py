"""Where runs come from: sacct, the database, the ledger alone, or text."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_accounting.core import history, jobids
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError, UsageError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.runs import Row, chain
from gpu_accounting.core.selection import Selection
from gpu_accounting.formats import saved
from gpu_accounting.report import lines, sacct
from gpu_accounting.report.summary import Summary, summarise
from gpu_accounting.report.units import HOUR_MS

if TYPE_CHECKING:
    from gpu_accounting.report.rollup import Rollup

NAMES = ("auto", "sacct", "db", "ledger", "-")
_MOST_WARNINGS = 5


class Source(NamedTuple):
    name: str
    config: Config
    warn: Callable[[str], None]
    text: Iterable[str] = ()
    # Passes items through, and may show how many there have been.
    counted: Callable[[Iterable[Any]], Iterable[Any]] = iter
    empty_means_idle: bool = False  # as [HISTORY] in gpu-report.conf says

    @property
    def _is_database(self) -> bool:
        return self.name in ("db", "ledger") or (self.name == "auto" and self.config.database is not None)

    def named(self, ids: Sequence[JobId], selection: Selection) -> tuple[list[Summary], list[JobId]]:
        """The runs of these jobs that the selection admits, oldest first, and the ids that name no job."""
        self._check(selection)
        if self._is_database:
            with self._remedied():
                from gpu_accounting.report import database  # it takes longer to import than sacct to answer

                found = database.named(ids, selection.clusters, self.config, self.warn, self.name == "ledger")
        elif self.name == "-":
            rows = lines.rows(self._text(selection, []), self.warn)
            numbers = {job_id.number for job_id in ids}
            wanted = (row for row in rows if not numbers.isdisjoint((row.job_id, row.array_job, row.het_job)))
            found = list(map(summarise, chain(wanted)))
        else:
            found = list(map(summarise, chain(self._ask_sacct(ids, selection))))
        selected, unknown = jobids.select(ids, [summary.run for summary in found])
        chosen = set(map(id, selected))
        found = [self._as_the_site_says(summary) for summary in found if id(summary.run) in chosen]
        return oldest_first(summary for summary in found if _admits(selection, summary)), unknown

    def selected(
        self, selection: Selection, keys: Sequence[str] = (), rollup: Rollup | None = None
    ) -> Iterator[Summary]:
        """The runs that held GPUs, in no order. Those that can be summed unread go into `rollup` instead."""
        self._check(selection)
        if self._is_database:
            found = self.counted(self._from_database(selection, rollup))
        else:
            read = self._text(selection, keys) if self.name == "-" else sacct.between(selection)
            read = read._replace(values=self.counted(read.values))
            if rollup:
                from gpu_accounting.report import shortcut

                read = shortcut.sum_the_plain(read, selection, rollup)
            rows = lines.rows(read, self.warn)
            found = lines.summaries(rows, lambda held: self._completed(held, selection))
        held = (self._as_the_site_says(one) for one in found if one.run.start and one.held_gpus)
        return (one for one in self._warning_of_damage(held, selection) if _admits(selection, one))

    def _as_the_site_says(self, summary: Summary) -> Summary:
        if not self.empty_means_idle:
            return summary
        return replace(summary, usage=history.with_empty_arrays_as_idle(summary.usage))

    def _warning_of_damage(self, summaries: Iterable[Summary], selection: Selection) -> Iterator[Summary]:
        count = 0
        for summary in summaries:
            if summary.unreadable and selection.admits(summary.run):
                count += 1
                if count <= _MOST_WARNINGS:
                    self.warn(
                        f"the record of job {summary.run.last.label} cannot be read: {summary.unreadable}"
                    )
            yield summary
        if count > _MOST_WARNINGS:
            self.warn(f"the records of {count - _MOST_WARNINGS:,} more runs cannot be read")

    def _check(self, selection: Selection) -> None:
        if selection.idle_seconds is not None and (not self._is_database or self.name == "ledger"):
            raise UsageError(
                "--idle-for needs --source db, as only the database has the figures of running jobs;"
                " for one job of your own, use --live"
            )

    def _text(self, selection: Selection, keys: Sequence[str]) -> saved.Lines:
        read = saved.read(self.text, self.warn)
        lines.require(read.columns, selection, keys)
        return read

    def _ask_sacct(self, ids: Sequence[object], selection: Selection) -> Iterable[Row]:
        rows = lines.rows(sacct.named(ids, selection.clusters), self.warn)
        return {(row.cluster, row.job_id, row.submit): row for row in rows}.values()

    def _completed(self, held: list[Row], selection: Selection) -> Iterable[Row]:
        """sacct gives only those rows of a resized run that touch the window, so ask for the others."""
        if self.name == "-":
            return held
        keys = {(row.cluster, row.job_id, row.submit) for row in held}
        runs = chain(self._ask_sacct(sorted({row.job_id for row in held}), selection))
        rows: list[Row] = []
        for run in runs:
            own = [(row.cluster, row.job_id, row.submit) in keys for row in run.rows]
            # A last row that has no record and began when it was submitted has been counted by itself.
            counted = not own[-1] and run.last.start >= run.last.submit and not run.last.comment
            if any(own):
                rows += run.rows[:-1] if counted else run.rows
        return rows

    def _from_database(self, selection: Selection, rollup: Rollup | None) -> Iterator[Summary]:
        with self._remedied():
            from gpu_accounting.report import database

            yield from database.between(selection, self.config, self.warn, self.name == "ledger", rollup)

    @contextlib.contextmanager
    def _remedied(self) -> Iterator[None]:
        config = self.config
        if config.database is None:
            remedy = (
                "run as root" if isinstance(config.unreadable, PermissionError) else "name one with --config"
            )
            raise SourceError(f"{config.why_no_database}; {remedy}, or use --source sacct")
        for problem in config.problems:
            self.warn(problem)
        try:
            yield
        except SourceError as error:
            raise SourceError(f"{error}, or use --source sacct") from error


def choose(name: str, config: Config, *, named: bool) -> str:
    """A file that was asked for by name must not be passed over in silence."""
    return "db" if named and config.unreadable and name == "auto" else name


def oldest_first(summaries: Iterable[Summary]) -> list[Summary]:
    def age(summary: Summary) -> tuple[float, str, int]:
        run = summary.run
        return run.start or float("inf"), run.last.cluster, run.last.job_id

    return sorted(summaries, key=age)


def _admits(selection: Selection, summary: Summary) -> bool:
    if not selection.admits(summary.run):
        return False
    totals = summary.totals
    if selection.min_gpu_hours is not None and (totals.gpu_ms or 0) < selection.min_gpu_hours * HOUR_MS:
        return False
    if selection.below is not None and not summary.trust.is_below(selection.below):
        return False
    if selection.idle_seconds is not None and (summary.idle_for_seconds or 0) < max(
        1, selection.idle_seconds
    ):
        return False
    if selection.models:
        names = [gpu.identity.name or "" for _, gpu in summary.gpus]
        names += [name.partition(":")[2] for name in summary.run.rows[0].gres or ()]
        return any(model.lower() in name.lower() for model in selection.models for name in names)
    return True
