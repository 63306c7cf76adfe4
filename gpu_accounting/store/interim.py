"""The ledger's table of running jobs: each node's last interim record, until a better one arrives."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sa

from gpu_accounting.core import record as records
from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.record import Record
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import NodeUsage
from gpu_accounting.store import rows
from gpu_accounting.store.database import Database
from gpu_accounting.store.jobtable import batches
from gpu_accounting.store.schema import interim

_SINCE_VERSION = 2


class Interim(NamedTuple):
    taken: int  # by the database's clock
    record: Record


class Interims:
    """Only a run's own node writes its row, so no lock is needed."""

    def __init__(self, database: Database, version: int) -> None:
        self._database = database
        self._version = version

    @cached_property
    def usable(self) -> bool:
        """False in an older ledger, and for a login that has not been granted the table."""
        probe = sa.select(interim.c.id_job).limit(0)
        return self._version >= _SINCE_VERSION and self._database.optional(probe) is not None

    def put(self, run: Run, record: Record, node: NodeUsage, taken: float) -> None:
        key = _key(run, node.node)
        values = {
            **key,
            "time_taken": taken,
            "idle_seconds": node.idle_seconds,
            **rows.figures(node.totals),
            "record": records.encode(record).decode(),
        }
        fitted = rows.fitted(interim, values, self._version)
        old = self._database.execute(sa.select(interim.c.time_taken).filter_by(**key)).first()
        if old is None:
            self._database.execute(interim.insert(), [fitted])
        elif old.time_taken <= taken:
            self._database.execute(interim.update().filter_by(**key), [fitted])

    def remove(self, run: Run, node: str) -> None:
        key = _key(run, node)
        if self.usable and self._database.execute(sa.select(interim.c.id_job).filter_by(**key)).first():
            self._database.execute(interim.delete().filter_by(**key))

    def of(self, cluster: str, runs: Iterable[Run]) -> defaultdict[tuple[int, float], list[Interim]]:
        """By the key of their run."""
        found: defaultdict[tuple[int, float], list[Interim]] = defaultdict(list)
        for batch in batches(run.last.job_id for run in runs):
            query = interim.select().where(interim.c.cluster == cluster, interim.c.id_job.in_(batch))
            for row in self._database.execute(query) if self.usable else ():
                with contextlib.suppress(FormatError):
                    found[row.id_job, row.time_submit].append(
                        Interim(row.time_taken, records.decode(row.record.encode()))
                    )
        return found


def _key(run: Run, node: str) -> dict[str, object]:
    job_id, submit = run.key
    return {"cluster": run.last.cluster, "id_job": job_id, "time_submit": int(submit), "node": node}
