"""Which runs are over although no Epilog has said so, as after slurmd was killed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gpu_accounting.config import Config
from gpu_accounting.errors import SourceError
from gpu_accounting.node.watcher.watched_run import WatchedRun
from gpu_accounting.slurm import cgroup, commands


def superseded(watched: Mapping[str, WatchedRun]) -> list[str]:
    """The runs whose job has started again, or whose whole GPU Slurm has given to a later job."""

    def whole(run: WatchedRun) -> set[str | None]:
        return {gpu.prolog.identity.uuid for gpu in run.gpus if len(gpu.tracks) == 1} - {None}

    def job_on_node(run: WatchedRun) -> tuple[str, int, str]:
        return run.job.cluster, run.job.job_id, run.job.node

    found = []
    for name, run in watched.items():
        later = [other for other in watched.values() if other.began > run.began]
        again = any(job_on_node(other) == job_on_node(run) for other in later)
        if again or (any(whole(run) & whole(other) for other in later) and _stepless({name: run})):
            found.append(name)
    return found


def gone(watched: Mapping[str, WatchedRun], config: Config, complain: Callable[[str], None]) -> list[str]:
    """The runs that have no step here, and that Slurm does not list. An allocation can have no step."""
    stepless = _stepless(watched)
    listed = {node: _jobs_on(node, config) for node in {watched[name].job.node for name in stepless}}
    if None in listed.values():
        complain(
            "squeue is not on PATH or fails, so a job that ended without an Epilog would stay under watch"
        )
    return [
        name
        for name in stepless
        if (jobs := listed[watched[name].job.node]) is not None and str(watched[name].job.job_id) not in jobs
    ]


def _stepless(watched: Mapping[str, WatchedRun]) -> list[str]:
    steps = cgroup.jobs_with_steps()
    return [
        name
        for name, run in watched.items()
        if not any(step.is_job(run.job.job_id, run.job.sluid) for step in steps)
    ]


def _jobs_on(node: str, config: Config) -> list[str] | None:
    """The ids that squeue lists on a node. None if it fails, or complains."""
    try:
        done = commands.run(
            "squeue", "--noheader", "--all", "--format=%A", f"--nodelist={node}", config=config
        )
    except SourceError:
        return None
    return None if done.stderr else done.stdout.split()
