"""Make the comments and the ledger agree again, for the runs that ended lately."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import FormatError, SourceError
from gpu_accounting.core.runs import Run, chain
from gpu_accounting.core.usage import Usage
from gpu_accounting.formats import comment as comments
from gpu_accounting.formats import legacy, styles
from gpu_accounting.store import jobtable
from gpu_accounting.store.database import StatementError, connect
from gpu_accounting.store.delivery import Delivery, NotYetError
from gpu_accounting.store.jobtable import JobTable
from gpu_accounting.store.ledger import Ledger

# Nodes are still trying until then. A record that comes later replaces the entry all the same.
UNREPORTED_SECONDS = 600


@dataclass
class Repairs:
    rebuilt: int = 0
    copied: int = 0
    unreported: int = 0
    problems: list[str] = field(default_factory=list)


def repair(config: Config, days: float, clusters: Sequence[str]) -> Repairs:
    done = Repairs()
    now = int(time.time())
    with connect(config, reply_seconds=300) as database:
        delivery = Delivery(database, config)
        ledger = delivery.ledger
        if ledger is None:
            raise SourceError(
                "this login sees no ledger; run gpu-accounting init-db, and give it the grant in sql/"
            )
        for cluster in clusters or jobtable.clusters(database):
            table = delivery.table(cluster)
            for batch in jobtable.batches(table.ids_ended(max(0, round(now - days * 86400)))):
                kept = ledger.counted(cluster, batch)
                for run in chain(table.rows_of(batch)):
                    if not run.start or run.end < max(1, now - days * 86400):
                        continue
                    try:
                        _Mender(delivery, table, ledger, run, done).mend(
                            kept.get(run.key), config.format, now
                        )
                    except NotYetError:
                        pass  # the next repair will find it settled
                    except (FormatError, StatementError) as error:
                        done.problems.append(f"job {run.last.label} on {cluster} is left as it is: {error}")
    return done


@dataclass
class _Mender:
    delivery: Delivery
    table: JobTable
    ledger: Ledger
    run: Run
    done: Repairs

    def mend(self, kept: int | None, style: str, now: int) -> None:
        """`kept` is the bitmap of the run's nodes in the ledger, or None if the run is not there."""
        run = self.run
        commented = comments.read(run.last.comment) or Usage()
        if commented.counted & ~(kept or 0):
            self._copy(commented)
        if (kept or 0) & ~commented.counted and style != "none":
            self._rebuild(style)
        silent = kept is None and not commented.counted and now - run.end > UNREPORTED_SECONDS
        # A job that another tool recorded did report.
        if silent and (run.gpu_count or run.shared_units) and not legacy.supplemented(Usage(), run).nodes:
            with self.delivery.turn(run):
                self.done.unreported += self.ledger.enter(run, Usage())

    def _copy(self, commented: Usage) -> None:
        """Records that were delivered before there was a ledger, or by a login that cannot write to it."""
        with self.delivery.turn(self.run):
            if self.ledger.enter(self.run, commented):
                self.done.copied += 1
                return
            lacking = [node for node in commented.nodes if node.gpus and not self.ledger.has(self.run, node)]
            for node in lacking:
                self.ledger.add(self.run, node)
            self.done.copied += bool(lacking)

    def _rebuild(self, style: str) -> None:
        run = self.run
        self.delivery.wait_for_slurmdbd(self.table, run)
        with self.delivery.turn(run):
            kept = self.ledger.usage(run) or Usage()

            def rebuilt(text: str) -> str:
                if kept.nodes:
                    return styles.merge(text, run, kept.nodes, style)
                present = comments.read(text) or Usage()
                return text if present.counted & ~kept.counted else comments.write(text, run, kept, style)

            self.done.rebuilt += self.delivery.rewrite(self.table, run, rebuilt)
