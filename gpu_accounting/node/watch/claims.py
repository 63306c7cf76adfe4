"""Whether a process on one of a run's GPUs is charged to the run."""

from __future__ import annotations

from typing import NamedTuple

from gpu_accounting.node.environment import Job
from gpu_accounting.node.owners import NOBODY, Owner

OWN = "own"
UNSEEN = "unseen"  # it ended before anyone could ask
LOOSE = "loose"  # of no job, but its user is the job's: started over ssh, or an orphan
STRAY = "stray"  # of no job, and another user's
OTHER = "other"  # of another job


class Claim(NamedTuple):
    kind: str = UNSEEN
    step: str | None = None

    def is_charged(self, *, shared: bool) -> bool:
        """On a GPU that the job holds whole, a process is the job's unless it is shown to be another's."""
        return self.kind == OWN or (not shared and self.kind in (UNSEEN, LOOSE))


def claim(job: Job, owner: Owner, uid: int | None) -> Claim:
    if owner.is_job(job.job_id, job.sluid):
        return Claim(OWN, owner.step)
    if owner != NOBODY:
        return Claim(OTHER)
    return Claim(LOOSE if job.uid is None or uid in (None, job.uid) else STRAY)
