"""The report on jobs named by id: their runs, and a sentence for each that has no figures."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_accounting.core import jobids
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.report import sacct, words
from gpu_accounting.report.summary import Summary


class Report(NamedTuple):
    runs: list[Summary]  # those that have ended and held GPUs, oldest first
    remarks: list[str]

    @property
    def has_figures(self) -> bool:
        return any(summary.has_record for summary in self.runs)


def collect(
    ids: Sequence[JobId], source: str, clusters: Sequence[str], config: Config, warn: Callable[[str], None]
) -> Report:
    if source == "sacct" or (source == "auto" and config.database is None):
        found = sacct.named(ids, clusters, warn)
    else:
        found = _from_database(ids, clusters, config, warn)
    selected, unknown = jobids.select(ids, [summary.run for summary in found])
    chosen = set(map(id, selected))
    summaries = sorted((summary for summary in found if id(summary.run) in chosen), key=_age)
    now = time.time()
    remarks = [remark for summary in summaries if (remark := words.why_no_figures(summary, now))]
    remarks += [
        f"Job {job_id} is unknown: Slurm's accounting has no such job that you may see." for job_id in unknown
    ]
    return Report([s for s in summaries if s.run.start and s.run.end and s.held_gpus], remarks)


def _from_database(
    ids: Sequence[JobId], clusters: Sequence[str], config: Config, warn: Callable[[str], None]
) -> list[Summary]:
    if config.database is None:
        remedy = "run as root" if isinstance(config.unreadable, PermissionError) else "name one with --config"
        raise SourceError(f"{config.why_no_database}; {remedy}, or use --source sacct")
    from gpu_accounting.report import database  # SQLAlchemy takes longer to import than sacct to answer

    for problem in config.problems:
        warn(problem)
    try:
        return database.named(ids, clusters, config, warn)
    except SourceError as error:
        raise SourceError(f"{error}, or use --source sacct") from error


def _age(summary: Summary) -> tuple[float, str, int]:
    run = summary.run
    return run.start or float("inf"), run.last.cluster, run.last.job_id
