"""Which runs are over although no Epilog has said so, as after slurmd was killed."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Mapping

from gpu_accounting.node import owners
from gpu_accounting.node.watch.run import WatchedRun

_SQUEUE_SECONDS = 30


def superseded(watched: Mapping[str, WatchedRun]) -> list[str]:
    """Those whose job has started again, or whose whole GPU Slurm has given to a later job."""

    def whole(run: WatchedRun) -> set[str | None]:
        return {gpu.prolog.identity.uuid for gpu in run.gpus if len(gpu.tracks) == 1} - {None}

    found = []
    for name, run in watched.items():
        later = [other for other in watched.values() if other.began > run.began]
        again = any(other.job[:3] == run.job[:3] for other in later)
        if again or (any(whole(run) & whole(other) for other in later) and _stepless({name: run})):
            found.append(name)
    return found


def gone(watched: Mapping[str, WatchedRun], complain: Callable[[str], None]) -> list[str]:
    """Those that have no step here, and that Slurm does not list either. An allocation can have no step."""
    stepless = _stepless(watched)
    listed = {node: _jobs_on(node) for node in {watched[name].job.node for name in stepless}}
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
    steps = owners.jobs_with_steps()
    return [
        name
        for name, run in watched.items()
        if not any(step.is_job(run.job.job_id, run.job.sluid) for step in steps)
    ]


def _jobs_on(node: str) -> list[str] | None:
    command = ["squeue", "--noheader", "--all", "--format=%A", f"--nodelist={node}"]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SQUEUE_SECONDS,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return None if done.stderr else done.stdout.split()
