"""One small job, followed from sbatch to what gpu-report shows. A failure names its stage."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpu_accounting.admin.selftest import allocation, checks, interrupts, load, recording
from gpu_accounting.admin.selftest.checks import Comparison, LoadChecks
from gpu_accounting.admin.selftest.recording import Load
from gpu_accounting.admin.selftest.trials import ALLOCATION_MIB
from gpu_accounting.config import Config
from gpu_accounting.errors import GpuAccountingError, SourceError
from gpu_accounting.model import notes
from gpu_accounting.model.selection import Selection
from gpu_accounting.report.sources.choice import open_source
from gpu_accounting.report.sources.source import Source, SourceOptions
from gpu_accounting.report.summary import Summary
from gpu_accounting.slurm import jobids

NAME = "gpu-accounting-selftest"
_PERCENT = 50
_POLL_SECONDS = 0.5
_DELIVERY_SECONDS = 120
_HOOK_SECONDS = 10
_ENDS = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
# The load's own account travels in the job's Comment, so that no file system need be shared.
_SCRIPT = """#!/bin/sh
python={python}
[ -x "$python" ] || python=python3
case ${{CUDA_VISIBLE_DEVICES:-NoDevFiles}} in
NoDevFiles) said='Slurm set no CUDA_VISIBLE_DEVICES; check --gres, and the Flags of gres.conf' ;;
*) said=$("$python" -I -S -c {program} {order} </dev/null 2>&1) ;;
esac
exec scontrol update "JobId=$SLURM_JOB_ID" "Comment=$(printf %s "$said" | tail -n 1 | cut -c -500)"
"""


class StageError(GpuAccountingError):
    def __init__(self, stage: str, cause: str, remedy: str | None = None) -> None:
        super().__init__(f'stage "{stage}" failed: {cause}', remedy)


@contextlib.contextmanager
def _stage(name: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise StageError(name, error.cause, remedy or error.remedy) from error


def follow(
    options: Sequence[str],
    seconds: float,
    timeout_seconds: float,
    config: Config,
    warn: Callable[[str], None],
    announce: Callable[[str], None],
) -> tuple[Summary, list[Comparison]]:
    with interrupts.deferred() as pause:
        with _stage("submit", "check that sbatch works here, and --partition, --account and --gres"):
            job = _submit(options, seconds)
        try:
            announce(f"Submitted job {job}")
            state, node, said = _await_end(job, timeout_seconds, pause, announce)
        except BaseException:
            _cancel(job, warn)
            raise
        done = _account(job, state, node, said)
        announce(f"Waiting for the record of job {job}")
        source = open_source("auto", config, SourceOptions(warn))
        summary = _await_record(job, node, source, min(timeout_seconds, _DELIVERY_SECONDS), pause)
    return summary, compare(summary, done)


def _submit(options: Sequence[str], seconds: float) -> str:
    script = _SCRIPT.format(
        python=shlex.quote(sys.executable),
        program=shlex.quote(Path(load.__file__).read_text()),
        order=shlex.quote(json.dumps({"percent": _PERCENT, "seconds": seconds, "mib": ALLOCATION_MIB})),
    )
    minutes = int(seconds + load.GRACE_SECONDS) // 60 + 2
    fixed = (
        f"--parsable --job-name={NAME} --nodes=1 --time={minutes} --no-requeue --chdir=/ --output=/dev/null"
    )
    answer = allocation.command("sbatch", *fixed.split(), *options, text=script)
    if not (found := re.search(r"^(\d+)(;\S+)?$", answer, re.M)):
        raise SourceError(f"sbatch gave no job id, but {answer!r}")
    return found[1]


def _await_end(
    job: str, timeout_seconds: float, pause: interrupts.Pause, announce: Callable[[str], None]
) -> tuple[str, str, str]:
    """Its last state, its node, and its Comment."""
    until, shown = time.monotonic() + timeout_seconds, "PENDING"
    while True:
        with _stage("start" if shown == "PENDING" else "run", "check slurmctld with scontrol ping"):
            line = allocation.command(
                "squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%N|%k"
            )
            if line.count("|") < 3:
                raise SourceError(f"squeue does not list job {job}")
        state, reason, node, said = line.strip().split("|", 3)
        if state in _ENDS.split():
            return state, node, said
        if state != shown:
            announce(f"Job {job} is {state.lower()} on {node}")
        shown = state
        if time.monotonic() > until:
            late = f"job {job} is still {state.lower()} after {timeout_seconds:g} s"
            if state == "PENDING":
                raise StageError("start", f"{late} ({reason})", "raise --timeout, or try another --partition")
            raise StageError("run", late, f"raise --timeout, or see slurmd's log on {node}")
        pause(_POLL_SECONDS)


def _cancel(job: str, warn: Callable[[str], None]) -> None:
    try:
        allocation.command("scancel", job)
    except SourceError as error:
        warn(f"job {job} is not cancelled: {error}; run scancel {job}")
    else:
        warn(f"cancelled job {job}")


def _account(job: str, state: str, node: str, said: str) -> Load:
    if state != "COMPLETED":
        remedy = f"see slurmd's log{node and f' on {node}'}, and check that a job can run scontrol update"
        raise StageError("run", f"job {job} ended as {state}", remedy)
    with contextlib.suppress(ValueError, KeyError, TypeError):
        values = json.loads(said)
        if "error" not in values:
            return recording.LOAD.read(values)
        said = values["error"]
    if said in ("", "(null)"):
        said = "it died without a word; run gpu-accounting selftest there"
    raise StageError("run", f"job {job} could not load its GPU on {node}: {said}")


def _await_record(
    job: str, node: str, source: Source, timeout_seconds: float, pause: interrupts.Pause
) -> Summary:
    until = time.monotonic() + timeout_seconds
    while True:
        with _stage("report"):
            runs, _ = source.named(jobids.parse([job]), Selection())
        ended = [one for one in runs if one.run.end and node in one.run.nodes and one.run.last.name == NAME]
        if ended and ended[-1].has_record:
            return ended[-1]
        if time.monotonic() > until:
            if not ended:
                remedy = "check that slurmdbd runs, and AccountingStorageType in slurm.conf"
                raise StageError("accounting", f"slurmdbd does not have the end of job {job}", remedy)
            remedy = f"run gpu-accounting doctor and gpu-accounting flush --status on {node}"
            raise StageError("record", f"no record of job {job} came within {timeout_seconds:g} s", remedy)
        pause(_POLL_SECONDS)


def compare(summary: Summary, done: Load) -> list[Comparison]:
    trial = f"{_PERCENT} % duty"
    gpus = [gpu for _, gpu in summary.gpus]
    same = [gpu for gpu in gpus if done.uuid in (gpu.identity.uuid or "").lower()]
    if not same and not any(notes.MIG in gpu.totals.notes for gpu in gpus):
        recorded = ", ".join(filter(None, (gpu.identity.uuid for gpu in gpus))) or "no known GPU"
        raise StageError(
            "record",
            f"job {summary.run.last.label} used GPU-{done.uuid}, but its record is of {recorded}",
            f"run gpu-accounting doctor on {summary.run.last.nodelist}, and check gres.conf",
        )
    gpu = (same or gpus)[0]
    figures, totals = LoadChecks(trial, gpu, [done]), gpu.totals
    if notes.SHARED in totals.notes:
        figures.excuse = notes.SHARED
    # The hooks read the counter outside Slurm's times, so only a loose bound is known.
    most = (gpu.identity.power_limit_watts or 0) * (summary.run.elapsed_ms / 1000 + _HOOK_SECONDS)
    excuse = notes.NO_PROLOG if notes.NO_PROLOG in totals.notes else figures.excuse
    return [
        checks.total_memory(gpu.identity, done),
        figures.count(1),
        figures.busy(),
        figures.peak(ALLOCATION_MIB),
        Comparison(trial, "energy", "J", None, totals.energy_joules, (1, most) if most else None, excuse),
    ]
