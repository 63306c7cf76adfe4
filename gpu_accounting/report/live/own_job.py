"""A job's report on itself. It does not depend on slurmdbd, which may not have heard of the job yet."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpu_accounting.core import notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.selection import Selection
from gpu_accounting.report import words
from gpu_accounting.report.live import feeds, jobs
from gpu_accounting.report.live.following import Follower
from gpu_accounting.report.sources import Source
from gpu_accounting.report.summary import Summary


class Runs(NamedTuple):
    summaries: list[Summary]
    remarks: list[str]


def runs(ids: Sequence[JobId], source: Source) -> Runs | None:
    """None if Slurm does not have the job running."""
    try:
        running = [job for job in jobs.find(ids, source.warn)[0] if job.row.state == "RUNNING"]
        with contextlib.ExitStack() as stack:
            followers = [stack.enter_context(contextlib.closing(Follower(job))) for job in running]
            feeds.collect([feed for follower in followers for feed in follower.feeds])
            sights = [follower.sight() for follower in followers if not follower.refusal]
    except SourceError as error:
        source.warn(f"the figures so far cannot be read: {error}")
        return None
    if not running:
        return None
    summaries: list[Summary] = [sight.summary for sight in sights]
    remarks = [follower.refusal for follower in followers if follower.refusal]
    remarks += [trouble for sight in sights for trouble in sight.troubles]
    remarks += [_so_far(summary) for summary in summaries if summary.has_record]
    if "SLURM_RESTART_COUNT" in os.environ:
        earlier = _earlier(ids, {summary.run.last.job_id for summary in summaries}, source)
        summaries[:0] = earlier
        remarks[:0] = [why for one in earlier if (why := words.why_no_figures(one, time.time()))]
    return Runs(summaries, remarks)


def _earlier(ids: Sequence[JobId], job_ids: set[int], source: Source) -> list[Summary]:
    try:
        found = source.named(ids, Selection())[0]
    except SourceError as error:
        source.warn(f"earlier runs are left out: {error}")
        return []
    return [one for one in found if one.run.start and one.run.end and one.run.last.job_id in job_ids]


def _so_far(summary: Summary) -> str:
    totals = summary.totals
    never = {notes.SHARED, notes.MIG, notes.UNSUPPORTED}
    awaited = totals.energy_joules is None and never.isdisjoint(totals.notes)
    sentence = f"Job {summary.run.last.label} is still running, so these are its figures so far."
    return sentence + " Its energy is recorded when it ends." * awaited
