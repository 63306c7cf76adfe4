"""Find the running jobs that were asked for, and follow each on all of its nodes."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpu_accounting.core import hostlist
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.measure import measure_node
from gpu_accounting.core.runs import Row, Run
from gpu_accounting.core.usage import GpuUsage, NodeUsage, Totals, Usage
from gpu_accounting.formats.scontrol import Gres, indexes_of
from gpu_accounting.node.environment import device_list
from gpu_accounting.node.owners import NOBODY, owner_of
from gpu_accounting.node.reading import Question, Reading
from gpu_accounting.report.live import feeds, slurm
from gpu_accounting.report.live.slurm import Job
from gpu_accounting.report.summary import Summary


class Sight(NamedTuple):
    """A job at one moment."""

    summary: Summary
    readings: dict[str, Reading]
    is_shared: bool
    troubles: list[str]  # why nodes are missing


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def own_job_id() -> int:
    """The job that this process runs in or was started for, or 0. An ssh login gets no variables."""
    return (owner_of(os.getpid()) or NOBODY).job_id or _number("SLURM_JOB_ID")


def find(ids: Sequence[JobId], warn: Callable[[str], None]) -> tuple[list[Job], list[JobId]]:
    """The jobs as Slurm has them, and the ids that it does not know."""
    own = own_job_id()
    try:
        listed = slurm.jobs("--states=all", f"--jobs={','.join(map(str, ids))}")
    except SourceError as error:
        job = _by_the_environment()
        if not job or not all(one.selects(job.row) for one in ids):
            raise
        warn(f"{str(error).partition(';')[0]}; going by the job's environment, which tells only of this node")
        return [job], []

    def selects(one: JobId, row: Row) -> bool:
        # The last task of an array has the array's own id, and means itself by it.
        return one.selects(row) and (one != JobId(own) or row.array_job is None or row.job_id == own)

    found = [job for job in listed if any(selects(one, job.row) for one in ids)]
    unknown = [one for one in ids if not any(selects(one, job.row) for job in found)]
    return sorted(found, key=lambda job: (job.row.start, job.row.job_id)), unknown


def _by_the_environment() -> Job | None:
    """For a container without Slurm's commands, or while slurmctld is away."""
    get = os.environ.get
    names = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")
    devices = next(filter(None, (device_list(get(name, "")) for name in names)), ())
    if not _number("SLURM_JOB_ID") or not devices:
        return None
    indexes = tuple(int(name) if name.isdigit() else place for place, name in enumerate(devices))
    shards, node = _number("SLURM_SHARDS_ON_NODE"), slurm.this_node()
    row = Row(
        get("SLURM_CLUSTER_NAME", "").lower(),
        _number("SLURM_JOB_ID"),
        "RUNNING",
        start=_number("SLURM_JOB_START_TIME") or 1,
        dated=bool(_number("SLURM_JOB_START_TIME")),
        nodelist=get("SLURM_JOB_NODELIST", node),
        name=get("SLURM_JOB_NAME", ""),
        user=get("SLURM_JOB_USER", ""),
        account=get("SLURM_JOB_ACCOUNT", ""),
        partition=get("SLURM_JOB_PARTITION", ""),
        array_job=_number("SLURM_ARRAY_JOB_ID") or None,
        array_tasks=get("SLURM_ARRAY_TASK_ID", ""),
    )
    held = Gres("shard", "", shards, indexes) if shards else Gres("gpu", "", len(indexes), indexes)
    return Job(
        replace(row, timed=row.dated, nodelist=row.nodelist if node in row.nodes else node),
        os.getuid(),
        {node: (held,)},
        _number("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") or None,
    )


def why_not_running(row: Row) -> str | None:
    job = f"Job {row.label}"
    if row.state == "RUNNING":
        return None
    if row.state in ("PENDING", "CONFIGURING") or row.state.startswith("REQUEUE"):
        return f"{job} is pending, so it has no GPUs to show yet."
    if row.state in ("SUSPENDED", "STOPPED"):
        return f"{job} is suspended. Its GPUs can be shown once it runs again."
    outcome = f" ({row.state})" * (row.state != "COMPLETING")
    return f"{job} has ended{outcome}. For its figures, run gpu-report --job {row.label}"


class Follower:
    """The readers of one running job. It has none if `refusal` says why not."""

    def __init__(self, job: Job) -> None:
        self.from_slurm = not job.places
        self.job = job = slurm.placed(job) if self.from_slurm else job
        self.feeds: list[feeds.Feed] = []
        self.refusal = self._refusal()
        if self.refusal:
            return
        here, inside = slurm.this_node(), own_job_id() == job.row.job_id
        self._old = slurm.before_23_02() if self.from_slurm else not job.row.dated
        local = [here] if here in job.places and self._can_read_here(job.places[here], inside) else []
        if local:
            self.feeds.append(feeds.Local(local, self._question(local, inside)))
        alike: dict[tuple[Gres, ...], list[str]] = {}
        for node, held in job.places.items():
            if node not in local and job.uid == os.getuid():
                alike.setdefault(tuple(item._replace(indexes=None) for item in held), []).append(node)
        for held, nodes in alike.items():
            question = self._question(nodes, inside=True)
            self.feeds.append(feeds.Step(nodes, question, _naming(job.row), partial(_requests, held)))
        if not self.feeds:
            self.refusal = self._not_yours()

    def _refusal(self) -> str | None:
        row = self.job.row
        if not self.job.places:
            if row.count("gpu") or row.count("shard") or row.count("mps"):
                return f"Job {row.label} has GPUs, but scontrol -d show job does not say which."
            return f"Job {row.label} has no GPUs: Slurm lists none in its allocation."
        return None if os.getuid() in (0, self.job.uid) else self._not_yours()

    def _not_yours(self) -> str:
        row = self.job.row
        remedy = (
            f"Run gpu-report --live on {hostlist.fold(self.job.places)}, or this command as {row.user}."
            if os.getuid() == 0
            else f"Once it has ended, run gpu-report --job {row.label}"
        )
        return f"Job {row.label} is {row.user}'s, and Slurm lets only its owner reach its nodes. {remedy}"

    def _can_read_here(self, held: tuple[Gres, ...], inside: bool) -> bool:
        """Another job's cgroup hides this one's GPUs, and a step's may hide some of them."""
        if not self.from_slurm:
            return True
        visible = device_list(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        named = inside and len(visible) == len(indexes_of(held)) and not any(map(str.isdigit, visible))
        if any(item.is_slice for item in held) and not named:
            return False  # only a step is told which slices are the job's
        if inside and "SLURM_STEP_ID" in os.environ:
            return len(device_list(os.environ.get("SLURM_STEP_GPUS", ""))) == len(indexes_of(held))
        return inside or not own_job_id()

    def _question(self, nodes: Sequence[str], inside: bool) -> Question:
        alike: dict[tuple[int, ...], list[str]] = {}
        for node in nodes:
            alike.setdefault(tuple(indexes_of(self.job.places[node])), []).append(node)
        places = [(hostlist.fold(names), indexes) for indexes, names in alike.items()]
        row = self.job.row
        return Question(row.job_id, row.start * row.dated, places, inside, self._old, feeds.PATIENCE_SECONDS)

    def sight(self) -> Sight:
        """From the readings that were last collected."""
        readings = {node: one for feed in self.feeds for node, one in feed.readings.items()}
        run = self._run(max((one.record.epilog_at for one in readings.values()), default=time.time()))
        usage = Usage(saw_allocation=True)
        for node, one in readings.items():
            record = one.record._replace(mps_percent=self.job.mps_percent)
            gpus = tuple(GpuUsage(gpu.identity, Totals(notes=gpu.notes)) for gpu in record.gpus)
            usage = usage.merge(
                run, measure_node(record, run) if run.last.timed else NodeUsage(node, 0, Totals(), gpus)
            )
        troubles = [
            f"No reading came from {hostlist.fold(silent)}: {_cause(feed)}."
            for feed in self.feeds
            if (silent := set(feed.nodes) - set(feed.readings))
        ]
        if unasked := set(self.job.places).difference(*(feed.nodes for feed in self.feeds)):
            troubles.append(f"Slurm lets only {run.last.user} reach the job on {hostlist.fold(unasked)}.")
        shared = bool(run.shared_units or self.job.mps_percent)
        return Sight(Summary(run, usage), readings, shared, troubles)

    def _run(self, now: float) -> Run:
        row, places = self.job.row, self.job.places
        gres: dict[str, int] = {}
        for item in (item for held in places.values() for item in held):
            gres[item.kind] = gres.get(item.kind, 0) + item.number
        if self.from_slurm:
            row = replace(row, nodelist=",".join(places))
        elif len(row.nodes) > 1:  # what it holds elsewhere is not known
            gres = {kind: count * len(row.nodes) for kind, count in gres.items() if kind != "gpu"}
        return Run((replace(row, gres=gres, reached=now if row.timed else row.start),))

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()


def _cause(feed: feeds.Feed) -> str:
    return feed.complaint.rstrip(".") or ("it did not answer in time" if feed.is_open else "its reader ended")


def _naming(row: Row) -> list[str]:
    if row.het_job is None:
        return [f"--jobid={row.job_id}"]
    return [f"--jobid={row.het_job}", f"--het-group={row.het_offset}"]


def _requests(held: tuple[Gres, ...], node_count: int) -> list[str]:
    """Left alone, a step repeats its job's request, which fits neither one task nor some of the nodes.

    Which other wording is taken depends on the job's and on the release. The last does where devices are
    not constrained.
    """
    kind, count = held[0].kind, sum(item.number for item in held if item.kind == held[0].kind)
    typed = ",".join(":".join(filter(None, [item.kind, item.type, str(item.number)])) for item in held)
    ways = [f"--gres={kind}:{count}", f"--gres={typed}", *[f"--gpus={count * node_count}"] * (kind == "gpu")]
    return [*dict.fromkeys(ways), "--gres=none"]
