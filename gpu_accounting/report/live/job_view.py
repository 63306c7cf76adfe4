"""Running jobs: their GPUs now, beside their figures so far."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from gpu_accounting.core.errors import SourceError, UsageError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.site import Site
from gpu_accounting.node.reading import Now
from gpu_accounting.report import columns, document, units, words
from gpu_accounting.report.columns import Column
from gpu_accounting.report.live import feeds, gauges, jobs, slurm
from gpu_accounting.report.live.following import Follower, Sight
from gpu_accounting.report.live.frames import Frame
from gpu_accounting.report.page import Block, Heading, Table, Text

_MOST_JOBS = 16  # each takes an srun on this host
_RECHECK_SECONDS = 5
_SO_FAR = ["gpu_seconds", "measured_gpu_seconds", "busy_seconds", "peak_memory_mib", "peak_memory_upper_mib"]
_KEYS = ["at", "job", "user", *gauges.IDENTITY_KEYS, *gauges.KEYS, "utilization_so_far", *_SO_FAR, "notes"]
_COLUMNS = [
    columns.NODE,
    columns.INDEX,
    columns.MODEL,
    *gauges.COLUMNS,
    Column("utilization_so_far", "So far", columns.share),
    Column("peak_memory_mib", "Peak GiB", lambda mib, row: gauges.gib(mib, row["peak_memory_upper_mib"])),
]


def frames(
    ids: Sequence[JobId], site: Site, interval_seconds: float, warn: Callable[[str], None]
) -> Generator[Frame, None, None]:
    """One in each interval, and a last one without rows when no job is left."""
    with contextlib.ExitStack() as stack:
        followers, remarks = _follow(ids, stack, warn)
        checked, first = time.monotonic(), True
        heeded: set[tuple[int, int | None]] = set()
        while followers:
            began = time.monotonic()
            feeds.collect([feed for follower in followers for feed in follower.feeds])
            signs = _signs_of_an_end(followers)
            if time.monotonic() - checked >= _RECHECK_SECONDS or signs - heeded:
                followers = _still_running(followers, remarks, stack)
                checked, heeded = time.monotonic(), heeded | signs
            sights = [follower.sight() for follower in followers]
            hopeless = first or all(follower.is_cut_off for follower in followers)
            if sights and hopeless and not any(sight.readings for sight in sights):
                raise SourceError(_failure(sights[0]))
            if sights:
                yield _frame(sights, remarks, site)
                time.sleep(max(0, began + interval_seconds - time.monotonic()))
            first = False
        yield _frame([], remarks, site)


def _follow(
    ids: Sequence[JobId], stack: contextlib.ExitStack, warn: Callable[[str], None]
) -> tuple[list[Follower], list[str]]:
    found, unknown = jobs.find(ids, warn)
    running = [job for job in found if job.row.state == "RUNNING"]
    if len(running) > _MOST_JOBS:
        raise UsageError(
            f"that is {len(running)} running jobs, and --live follows at most {_MOST_JOBS};"
            f" name fewer, as in --job {running[0].row.label}"
        )
    # The rest of an array is of no interest while some of it runs.
    arrays = {job.row.array_job for job in running} - {None}
    others = [job for job in found if job.row.array_job not in arrays]
    remarks = [why for job in others[-_MOST_JOBS:] if (why := jobs.why_not_running(job.row))]
    remarks += [
        f"Job {one} is not running: Slurm has no such job that you may see."
        f" If it has ended, run gpu-report --job {one}"
        for one in unknown
    ]
    followers = [stack.enter_context(contextlib.closing(Follower(job))) for job in running]
    remarks += [follower.refusal for follower in followers if follower.refusal]
    return [follower for follower in followers if not follower.refusal], remarks


def _signs_of_an_end(followers: list[Follower]) -> set[tuple[int, int | None]]:
    """Each job with the others that are on its GPUs, and with None if its readers have all gone."""
    signs: set[tuple[int, int | None]] = set()
    for follower in followers:
        own = follower.job.row.job_id
        every = (now for feed in follower.feeds for one in feed.readings.values() for now in one.now)
        signs |= {(own, h.job_id) for now in every for h in now.holders or () if h.job_id not in (None, own)}
        signs |= {(own, None)} if follower.is_cut_off else set()
    return signs


def _still_running(
    followers: list[Follower], remarks: list[str], stack: contextlib.ExitStack
) -> list[Follower]:
    if not followers[0].from_slurm:
        return followers  # this process is the job's, and ends with it
    try:
        # Given several ids, squeue fetches every job of the cluster.
        ids = [follower.job.row.job_id for follower in followers]
        listed = {job.row.job_id: job for one in ids for job in slurm.jobs("--states=all", f"--jobs={one}")}
    except SourceError:
        return followers  # the readers do not need slurmctld
    left = []
    for follower in followers:
        before = follower.job.row
        job = listed.get(before.job_id)
        why = jobs.why_not_running(job.row) if job else f"Job {before.label} has ended."
        if job and not why and (job.row.start, job.row.nodelist) == (before.start, before.nodelist):
            follower.job = follower.job._replace(row=job.row)
            left.append(follower)
            continue
        follower.close()
        if job and not why:  # it was requeued or resized
            anew = stack.enter_context(contextlib.closing(Follower(job)))
            feeds.collect(anew.feeds)
            why = anew.refusal
            left += [anew] * (not why)
        remarks += [why] if why else []
    return left


def _failure(sight: Sight) -> str:
    row = sight.summary.run.last
    cause = " ".join(sight.troubles).removesuffix(".")
    return (
        f"cannot reach job {row.label}. {cause}; check that"
        f" srun --jobid={row.job_id} --overlap gpu-report --version works for its owner"
    )


def own_part(now: Now, job_id: int, is_mps: bool) -> Now:
    """Of a shared GPU, only what can be shown to be this job's. Its power is no one job's."""
    now = now._replace(power_watts=None)
    # Under MPS the server, which is of no job, may stand for them all.
    if now.holders is None or is_mps or any(holder.job_id is None for holder in now.holders):
        return now._replace(utilization=None, memory_used_mib=None)
    if now.utilization and not now.holders:  # a container can hide them all
        return now._replace(utilization=None, memory_used_mib=None)
    sizes = [holder.memory_mib for holder in now.holders if holder.job_id == job_id]
    return now._replace(
        utilization=0 if not sizes else now.utilization if len(sizes) == len(now.holders) else None,
        memory_used_mib=None if None in sizes else sum(filter(None, sizes)),
    )


def _now(sight: Sight) -> list[Now]:
    """For each of the summary's GPUs."""
    row = sight.summary.run.last
    every = [now for node in sight.summary.usage.nodes for now in sight.readings[node.node].now]
    return [own_part(now, row.job_id, not row.count("shard")) for now in every] if sight.is_shared else every


def _frame(sights: Sequence[Sight], remarks: Sequence[str], site: Site) -> Frame:
    at = int(time.time())
    blocks: list[Block] = []
    entries: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    for sight in sights:
        entry = document.run(sight.summary, site)
        first = len(rows)
        for gpu, now in zip(entry["gpus"], map(gauges.public, _now(sight))):
            facts = {"at": at, "job": entry["job"], "user": entry["user"]}
            rows.append({**facts, **gpu, "utilization_so_far": gpu["utilization"], **now})
            gpu["now"] = now
        entries.append(entry)
        blocks += _page(sight, rows[first:], at)
    said = [*(text for sight in sights for text in sight.troubles), *remarks]
    return Frame(blocks, {"at": at, "jobs": entries}, _KEYS, rows, said)


def _page(sight: Sight, rows: list[dict[str, Any]], at: int) -> list[Block]:
    summary = sight.summary
    row = summary.run.last
    alone = len(row.nodes) == 1
    facts = [
        row.user and f"user {row.user}",
        f"on {row.nodelist}" * alone,
        f"elapsed {units.duration(summary.run.elapsed_ms)}" * row.timed,
        f"at {units.moment(at)}",
    ]
    if row.timed:
        sentences = [f"So far, {words.gpu_time(summary.totals).replace('The', 'the', 1)}"]
        sentences += words.explanations(summary)
    else:
        sentences = ["The figures so far are unknown, because this Slurm does not tell a job when it began."]
    strangers = [
        (node, gpu.identity.index)
        for (node, gpu), now in zip(summary.gpus, _now(sight))
        if any(holder.job_id not in (None, row.job_id) for holder in now.holders or ())
    ]
    if strangers and not sight.is_shared:
        sentences.append(f"A process that is not the job's is on {words.which(strangers, summary)}.")
    title = f"Job {row.label}: {row.name}" if row.name else f"Job {row.label}"
    table = Table(_COLUMNS[alone:], rows, keys=2 - alone)
    return [Heading(title, ", ".join(filter(None, facts))), table, Text(sentences)]
