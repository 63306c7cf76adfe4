"""Runs from the job table and the ledger together, or from the ledger alone."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError, UsageError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.runs import chain
from gpu_accounting.core.selection import Selection
from gpu_accounting.report.rollup import Rollup
from gpu_accounting.report.summary import Summary, so_far, summarise
from gpu_accounting.store import jobtable, schema, sums
from gpu_accounting.store.database import Database, connect
from gpu_accounting.store.jobtable import JobTable
from gpu_accounting.store.ledger import Ledger

_REPLY_SECONDS = 600


def named(
    ids: Sequence[JobId],
    clusters: Iterable[str],
    config: Config,
    warn: Callable[[str], None],
    ledger_only: bool = False,
) -> list[Summary]:
    numbers = [job_id.number for job_id in ids]
    with _readers(clusters, config, warn, ledger_only) as readers:
        return [summary for reader in readers for summary in reader.read(numbers, members=True)]


def between(
    selection: Selection,
    config: Config,
    warn: Callable[[str], None],
    ledger_only: bool,
    rollup: Rollup | None,
) -> Iterator[Summary]:
    """The runs in the window, less those that the database could sum into `rollup` itself."""
    with _readers(selection.clusters, config, warn, ledger_only) as readers:
        for reader in readers:
            yield from reader.between(selection, rollup)


@contextlib.contextmanager
def _readers(
    clusters: Iterable[str], config: Config, warn: Callable[[str], None], ledger_only: bool
) -> Iterator[list[_Reader]]:
    with connect(config, _REPLY_SECONDS) as database:
        try:
            ledger = Ledger.open(database)
        except schema.LedgerVersionError as error:
            if ledger_only:
                raise
            ledger = None
            warn(f"only the comments are read: {error}")
        if ledger_only and not ledger:
            raise SourceError("this login sees no ledger; run gpu-accounting init-db, and give it its grant")
        present = jobtable.clusters(database)
        wanted = sorted({name.lower() for name in clusters or [config.cluster or "all"]})
        known = set(present)
        if ledger and not known.issuperset(wanted):
            known.update(ledger.clusters())
        if unknown := [name for name in wanted if name not in known and (name != "all" or not known)]:
            raise SourceError(
                f"the database shows this login no job table for cluster {unknown[0]}"
                f" (it shows {', '.join(sorted(known)) or 'none'}); check the name, and the login's grant"
            )
        yield [
            _Reader(
                database,
                name,
                JobTable(database, name) if name in present and not ledger_only else None,
                ledger,
            )
            for name in (sorted(known) if "all" in wanted else wanted)
        ]


class _Reader:
    """One cluster."""

    def __init__(
        self, database: Database, cluster: str, table: JobTable | None, ledger: Ledger | None
    ) -> None:
        self._database = database
        self._cluster = cluster
        self._table = table
        self._ledger = ledger

    def read(self, numbers: Sequence[int], *, members: bool) -> list[Summary]:
        entries = self._ledger.named(self._cluster, numbers, members) if self._ledger else []
        kept = {run.key: (run, usage) for run, usage in entries}
        rows = (
            []
            if not self._table
            else self._table.rows_named(numbers)
            if members
            else self._table.rows_of(numbers)
        )
        # A purge can take a resized run's first row before its last.
        parts = {(row.job_id, row.submit) for run, _ in entries for row in run.rows[1:]}
        runs = [run for run in chain(rows) if run.key in kept or run.key not in parts]
        summaries = [summarise(run, kept.pop(run.key, (run, None))[1]) for run in runs]
        return self._with_interims(summaries) + [summarise(run, usage) for run, usage in kept.values()]

    def _with_interims(self, summaries: list[Summary]) -> list[Summary]:
        running = [one.run for one in summaries if one.run.start and not one.run.end]
        interims = self._ledger.interims.of(self._cluster, running) if self._ledger else {}
        if not interims:
            return summaries
        now = time.time() - self._database.clock_offset()

        def current(summary: Summary) -> Summary:
            run = summary.run
            aged = [(now - taken, r) for taken, r in interims.get(run.key, ()) if r.node in run.nodes]
            return so_far(run, aged) if aged and not run.end else summary

        return list(map(current, summaries))

    def between(self, selection: Selection, rollup: Rollup | None) -> Iterator[Summary]:
        if selection.idle_seconds is not None and not (self._ledger and self._ledger.interims.usable):
            raise UsageError(
                "--idle-for needs the ledger's table gpu_interim, which this login does not see;"
                " run gpu-accounting init-db, and give the login its grant from sql/"
            )
        summing = None
        ids = []
        # One snapshot, so that a run that is delivered meanwhile counts once. It locks no row.
        with self._database.snapshot():
            if self._ledger and rollup and rollup.takes_sums and self._database.is_mysql:
                summing = sums.Sums(self._database, self._cluster, selection)
                ids += self._sum(summing, rollup)
            elif self._ledger:
                ids += self._ledger.ids_where(self._cluster, sums.selected(selection))
            if self._table:
                ids += self._table.ids_with_gpus(
                    selection.start, selection.end, schema.runs if summing else None
                )
            summed = summing.summed_among(ids) if summing else set()
        for batch in jobtable.batches(ids):
            yield from (one for one in self.read(batch, members=False) if one.run.key not in summed)

    def _sum(self, summing: sums.Sums, rollup: Rollup) -> list[int]:
        """Add what the database can sum, and return the ids of the other runs."""
        for group in summing.groups(rollup.fields, rollup.edges(*summing.extent()) if rollup.period else []):
            rollup.add_sum(group.values, group.start, group.kinds, group.notes, group.figures)
        ids = []
        for run in summing.others(rollup.fields):
            if run.job_id:
                ids.append(run.job_id)
            else:
                rollup.add(run.values, run.start, run.end, run.kinds, run.notes, run.figures)
        return ids
