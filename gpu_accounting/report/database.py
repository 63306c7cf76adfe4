"""Jobs from the job table and the ledger together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.runs import chain
from gpu_accounting.report.summary import Summary, summarise
from gpu_accounting.store import jobtable
from gpu_accounting.store.database import connect
from gpu_accounting.store.jobtable import JobTable
from gpu_accounting.store.ledger import Ledger
from gpu_accounting.store.schema import LedgerVersionError

_REPLY_SECONDS = 300


def named(
    ids: Sequence[JobId], clusters: Sequence[str], config: Config, warn: Callable[[str], None]
) -> list[Summary]:
    numbers = [job_id.number for job_id in ids]
    summaries = []
    with connect(config, _REPLY_SECONDS) as database:
        try:
            ledger = Ledger.open(database)
        except LedgerVersionError as error:
            ledger = None
            warn(f"only the comments are read: {error}")
        present = jobtable.clusters(database)
        known = sorted({*present, *(ledger.clusters() if ledger else ())})
        wanted = [name.lower() for name in clusters or ([config.cluster] if config.cluster else ["all"])]
        if unknown := [name for name in wanted if name not in known and (name != "all" or not known)]:
            raise SourceError(
                f"the database shows this login no job table for cluster {unknown[0]}"
                f" (it shows {', '.join(known) or 'none'}); check the name, and the login's grant"
            )
        for cluster in known if "all" in wanted else dict.fromkeys(wanted):
            kept = {
                run.key: (run, usage) for run, usage in (ledger.named(cluster, numbers) if ledger else ())
            }
            rows = JobTable(database, cluster).rows_named(numbers) if cluster in present else []
            # A purge can take a resized run's first row before its last.
            parts = {(row.job_id, row.submit) for run, _ in kept.values() for row in run.rows[1:]}
            for run in chain(rows):
                if run.key in kept or run.key not in parts:
                    summaries.append(summarise(run, kept.pop(run.key, (run, None))[1]))
            summaries += [summarise(run, usage) for run, usage in kept.values()]
    return summaries
