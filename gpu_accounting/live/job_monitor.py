"""Follow a running job on all of its nodes."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_accounting.live import agent_pipe
from gpu_accounting.live.find_jobs import own_job_id
from gpu_accounting.live.srun import SrunPipe
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.metrics import Totals
from gpu_accounting.model.usage import GpuUsage, NodeUsage, Usage
from gpu_accounting.node.live_protocol import NodeReading, Question
from gpu_accounting.report.summary import Summary
from gpu_accounting.slurm import hostlist, squeue, variables
from gpu_accounting.slurm.gres import KINDS, Gres, indexes_of
from gpu_accounting.slurm.runs import Run
from gpu_accounting.slurm.squeue import QueuedJob
from gpu_accounting.slurm.variables import device_list


class JobMoment(NamedTuple):
    """A job at one moment."""

    summary: Summary
    readings: dict[str, NodeReading]
    is_shared: bool
    troubles: list[str]  # why nodes or GPUs could not be read


class JobMonitor:
    """The agents of one running job. It has none if `refusal` says why not."""

    def __init__(self, job: QueuedJob) -> None:
        self.from_slurm = not job.places
        self.job = job = squeue.placed(job) if self.from_slurm else job
        self.pipes: list[agent_pipe.AgentPipe] = []
        self.refusal = self._refusal()
        if self.refusal:
            return
        here, inside = variables.node_name(os.environ), own_job_id() == job.row.job_id
        self._before_23_02 = squeue.before_23_02() if self.from_slurm else not job.row.dated
        local = [here] if here in job.places and self._can_read_here(job.places[here], inside) else []
        if local:
            self.pipes.append(agent_pipe.LocalPipe(local, self._question(local, inside)))
        alike: dict[tuple[Gres, ...], list[str]] = {}
        for node, held in job.places.items():
            if node not in local:
                alike.setdefault(tuple(item._replace(indexes=None) for item in held), []).append(node)
        for held, nodes in alike.items():
            question = self._question(nodes, inside=True)
            self.pipes.append(SrunPipe(nodes, question, job, held))

    def _refusal(self) -> str | None:
        row = self.job.row
        if not self.job.places:
            if any(map(row.count, KINDS)):
                return f"Job {row.label} has GPUs, but scontrol -d show job does not say which."
            return f"Job {row.label} has no GPUs: Slurm lists none in its allocation."
        if os.getuid() in (0, self.job.uid):
            return None
        return (
            f"Job {row.label} is {row.user}'s, and Slurm lets only its owner reach its nodes."
            f" Once it has ended, run gpu-report --job {row.label}"
        )

    def _can_read_here(self, held: tuple[Gres, ...], inside: bool) -> bool:
        """Whether this process sees all the job's GPUs. Another job's cgroup hides them, and a step's may."""
        if not self.from_slurm:
            return True
        visible = variables.visible_devices(os.environ)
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
        start = row.start if row.dated else 0
        return Question(row.job_id, start, places, inside, self._before_23_02, agent_pipe.GPU_TIMEOUT_SECONDS)

    @property
    def is_cut_off(self) -> bool:
        return not any(pipe.is_open for pipe in self.pipes)

    def moment(self) -> JobMoment:
        """The job by the readings that were last collected."""
        readings = {node: one for pipe in self.pipes for node, one in pipe.readings.items()}
        run = self._run(max((one.record.epilog_at for one in readings.values()), default=time.time()))
        usage = Usage(saw_allocation=True)
        for node, one in readings.items():
            record = one.record._replace(mps_percent=self.job.mps_percent)
            gpus = tuple(GpuUsage(gpu.identity, Totals(notes=gpu.notes)) for gpu in record.gpus)
            usage = usage.merge(
                run, measure_node(record, run) if run.last.timed else NodeUsage(node, 0, Totals(), gpus)
            )
        troubles = [
            f"No reading came from {hostlist.fold(silent)}: {_cause(pipe)}."
            for pipe in self.pipes
            if (silent := set(pipe.nodes) - set(pipe.readings))
        ]
        shared = bool(run.shared_units or self.job.mps_percent)
        return JobMoment(Summary(run, usage, is_live=True), readings, shared, troubles + _problems(readings))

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
        for pipe in self.pipes:
            pipe.close()


def _cause(pipe: agent_pipe.AgentPipe) -> str:
    return pipe.complaint.rstrip(".") or ("it did not answer in time" if pipe.is_open else "its agent ended")


def _problems(readings: dict[str, NodeReading]) -> list[str]:
    nodes: dict[str, set[str]] = {}
    for node, reading in readings.items():
        for problem in filter(None, (now.problem for now in reading.now)):
            nodes.setdefault(problem, set()).add(node)
    return [f"On {hostlist.fold(names)}: {problem}." for problem, names in nodes.items()]
