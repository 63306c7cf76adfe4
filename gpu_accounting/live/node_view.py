"""Every GPU of this node, with the jobs that hold it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

from gpu_accounting import units
from gpu_accounting.errors import SourceError
from gpu_accounting.live import agent_pipe, gauges
from gpu_accounting.live.screen import Frame
from gpu_accounting.model import notes
from gpu_accounting.model.record import GpuRecord
from gpu_accounting.node.live_protocol import NO_JOB, NodeReading, Now, Question
from gpu_accounting.report import columns, job_rows
from gpu_accounting.report.columns import Column
from gpu_accounting.report.render.blocks import Block, Heading, Table, text_if_any
from gpu_accounting.slurm import commands, scontrol, squeue, variables
from gpu_accounting.slurm.gres import KINDS, indexes_of
from gpu_accounting.slurm.squeue import QueuedJob

_RECHECK_SECONDS = 10  # and at once when a new job has a process here
_MARKS = {
    "idle": "allocated, and doing nothing at this moment",
    "no_job": "in use by a process of no job",
    "wrong_job": "in use by a job that was not given it",
}
_KEYS = ["at", *gauges.IDENTITY_KEYS, *gauges.KEYS, "allocated", "jobs", "users", "mark", "stray_pids"]


def _shown(mark: str) -> str:
    return mark.upper().replace("_", " ")


def _holders(jobs: list[str], row: Mapping[str, Any]) -> str:
    if jobs:
        first = f"{jobs[0]} {row['users'][0]}"
        return f"{first} +{len(jobs) - 1}" if len(jobs) > 1 else first
    return {True: "hidden", False: "", None: units.UNKNOWN}[row["allocated"]]


_COLUMNS = [
    columns.INDEX,
    columns.MODEL,
    *gauges.COLUMNS,
    Column("jobs", "Job", _holders, is_text=True),
    Column("mark", "Mark", lambda mark, _: _shown(mark or ""), is_text=True),
]


class Allocations(NamedTuple):
    """What Slurm has given out on a node."""

    jobs: list[QueuedJob]
    used: list[int]  # GRES indexes, also of jobs that PrivateData hides
    is_complete: bool  # no other index is in use
    problem: str | None = None


def frames(interval_seconds: float) -> Generator[Frame, None, None]:
    node, before_23_02 = variables.node_name(os.environ), False
    with contextlib.suppress(SourceError, IndexError):
        before_23_02 = squeue.before_23_02()
        if "SLURMD_NODENAME" not in os.environ:
            node = commands.ask_if_known("scontrol", "show", "aliases").split()[0]
    question = Question(NO_JOB, 0, [], False, before_23_02, agent_pipe.GPU_TIMEOUT_SECONDS)
    with contextlib.closing(agent_pipe.LocalPipe([node], question)) as pipe:
        allocations, checked = None, 0.0
        checked_for: set[int] = set()
        while True:
            began = time.monotonic()
            agent_pipe.collect([pipe])
            reading = pipe.readings.get(node)
            if not reading or (not reading.now and not allocations):
                cause = reading.problem if reading else pipe.complaint or "the agent did not answer"
                raise SourceError(
                    f"cannot read the GPUs of {node}: {cause or 'NVML lists none'}",
                    "check that nvidia-smi works here, or name a running job with --job",
                )
            present = {holder.job_id for now in reading.now for holder in now.holders or () if holder.job_id}
            if not allocations or present - checked_for or began - checked >= _RECHECK_SECONDS:
                allocations = _allocations(node, allocations.jobs if allocations else [])
                checked, checked_for = time.monotonic(), checked_for | present
            yield frame(reading, allocations)
            time.sleep(max(0, began + interval_seconds - time.monotonic()))


def _allocations(node: str, before: list[QueuedJob]) -> Allocations:
    """Ask Slurm what is allocated. A run keeps its GPUs, so scontrol is asked about each job once."""
    known = {(job.row.job_id, job.row.start): job for job in before}
    try:
        found = scontrol.nodes(node)
        if not found:
            return Allocations([], [], False, f"Slurm has no node {node}")
        used = found[0].used
        jobs = squeue.jobs("--states=RUNNING,SUSPENDED,COMPLETING", f"--nodelist={node}")
        # Where Slurm counts GPUs at all, a job whose allocation lists none need not be asked about.
        counted = any(job.row.count("gpu") for job in jobs)
        whole = not any(item.number for item in used if item.kind != "gpu")
        jobs = [
            job
            if counted and whole and not job.row.gres
            else known.get((job.row.job_id, job.row.start)) or squeue.placed(job)
            for job in jobs
        ]
    except SourceError as error:
        return Allocations([], [], False, error.cause)
    # One whose GPUs scontrol does not place is as good as hidden, and not to be called a trespasser.
    jobs = [job for job in jobs if job.places or not any(map(job.row.count, KINDS))]
    held = tuple(item for job in jobs for item in job.places.get(node, ()))
    # Slurm 22.05 gives a node's untyped GPUs as a count alone, which the jobs have to account for.
    is_complete = all(
        item.indexes is not None or item.number <= sum(one.number for one in held if one.kind == item.kind)
        for item in used
    )
    return Allocations(jobs, indexes_of((*used, *held)), is_complete)


def frame(reading: NodeReading, allocations: Allocations) -> Frame:
    at, node = int(time.time()), reading.record.node
    placed = {now.gres_index for now in reading.now}
    rows = [_row(node, gpu, now, allocations, placed) for gpu, now in zip(reading.record.gpus, reading.now)]
    sentences = [
        f"{_shown(mark)}: {meaning}."
        for mark, meaning in _MARKS.items()
        if any(r["mark"] == mark for r in rows)
    ]
    for row in rows:
        if len(row["jobs"]) > 1:
            jobs = ", ".join(f"{job} ({user})" for job, user in zip(row["jobs"], row["users"]))
            sentences.append(f"GPU {row['index']} is shared by {jobs}.")
        if row["stray_pids"]:
            sentences.append(
                f"GPU {row['index']} was not given to PID {', '.join(map(str, row['stray_pids']))}."
            )
    listed = {job for row in rows for job in row["jobs"]}
    remarks = [
        f"Job {job.row.label} of {job.row.user} is seen on no GPU, and which it holds cannot be told."
        for job in allocations.jobs
        if node in job.places and job.row.label not in listed
    ]
    remarks += [f"GPU {row['index']}: {now.problem}." for row, now in zip(rows, reading.now) if now.problem]
    if reading.problem:
        remarks.append(f"{reading.problem}.")
    if allocations.problem:
        remarks.append(f"What is allocated is unknown: {allocations.problem}.")
    blocks: list[Block] = [Heading(f"GPUs of {node}", f"at {units.moment(at)}"), Table(_COLUMNS, rows)]
    return Frame(
        [*blocks, *text_if_any(sentences)],
        {"at": at, "node": node, "gpus": rows},
        _KEYS,
        [{**row, "at": at} for row in rows],
        remarks,
    )


def _row(
    node: str, gpu: GpuRecord, now: Now, allocations: Allocations, placed: set[int | None]
) -> dict[str, Any]:
    holders, used = now.holders or (), allocations.used
    present = {holder.job_id for holder in holders if holder.job_id}
    known = {job.row.job_id: job.row for job in allocations.jobs}
    allocated: bool | None
    if not allocations.problem and now.gres_index is not None:
        ids = [j.row.job_id for j in allocations.jobs if now.gres_index in indexes_of(j.places.get(node, ()))]
        allocated = now.gres_index in used or (False if allocations.is_complete else None)
    else:  # Slurm's numbers do not name MIG slices, so the processes have to tell
        allocated = False if allocations.is_complete and placed.issuperset(used) else bool(present) or None
        ids = sorted(present) if allocated else []
    # A job that is hidden from this user may well be the one that holds it.
    trespassers = present & known.keys() - set(ids) if allocated is not False else present
    strays = [h.pid for h in holders if h.job_id == NO_JOB or h.job_id in trespassers or allocated is False]
    mark = None
    if trespassers:
        mark = "wrong_job"
    elif strays or (allocated is False and now.utilization):
        mark = "no_job"
    elif allocated and (now.utilization == 0 or (now.utilization is None and now.holders == ())):
        mark = "idle"
    return {
        "node": node,
        **job_rows.identity(gpu.identity),
        **gauges.public(now),
        "allocated": allocated,
        "jobs": [known[one].label if one in known else str(one) for one in ids],
        "users": [known[one].user if one in known else units.UNKNOWN for one in ids],
        "mark": mark,
        "stray_pids": strays,
        "notes": sorted(gpu.notes & (notes.UNREAD | {notes.MIG})),
    }
