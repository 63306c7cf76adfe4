"""What slurmctld says now, through the commands that any user has."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gpu_accounting.core.errors import FormatError, SourceError
from gpu_accounting.core.runs import Row
from gpu_accounting.formats import sacct, scontrol
from gpu_accounting.formats.scontrol import Gres

_SECONDS = 30
_ROUNDING_SECONDS = 2
# squeue's fields, by the names that sacct has for them.
_FIELDS = {
    "JobIDRaw": "JobID",
    "JobID": "JobArrayID",
    "Cluster": "Cluster",
    "User": "UserName",
    "UID": "UserID",
    "Account": "Account",
    "Partition": "Partition",
    "QOS": "QOS",
    "State": "State",
    "Submit": "SubmitTime",
    "Start": "StartTime",
    "Used": "TimeUsed",
    "NodeList": "NodeList",
    "AllocTRES": "tres-alloc",
    "JobName": "Name",
}
# How to reach Slurm. Its other variables are a job's requests and a user's filters, and would become ours.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_DROPPED = ("SLURM", "SRUN_", "SQUEUE_", "SINFO_", "SCONTROL_", "CUDA_VISIBLE_DEVICES")


class Job(NamedTuple):
    row: Row
    uid: int
    places: Mapping[str, tuple[Gres, ...]] = {}  # what it holds on each node where it has GPUs
    mps_percent: int | None = None  # where only the job's environment tells of it


def environment() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key in _KEPT or not key.startswith(_DROPPED)}


def ask(*command: str) -> str:
    """The command's output. A job or node that Slurm does not know gives none."""
    try:
        done = subprocess.run(
            command,
            env={**environment(), "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise SourceError(f"{command[0]} did not answer in {_SECONDS} s; check scontrol ping") from error
    except OSError as error:
        cause = "it is not on PATH" if isinstance(error, FileNotFoundError) else error.strerror
        raise SourceError(f"cannot run {command[0]}: {cause}; run this on a Slurm host") from error
    output, complaint = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
    if not done.returncode:
        return output
    if "Invalid job id" in complaint or re.fullmatch(r"Node \S+ not found\s*", output):
        return ""
    cause = (complaint or output).strip().partition("\n")[0] or f"exit status {done.returncode}"
    cause = cause.removeprefix(f"{command[0]}: ").removeprefix("error: ").rstrip(".")
    raise SourceError(f"{command[0]} failed: {cause}; check that plain {command[0]} works")


def before_23_02() -> bool:
    return [int(part) for part in re.findall(r"\d+", ask("squeue", "--version"))] < [23, 2]


def jobs(*options: str) -> list[Job]:
    """Without their places."""
    # squeue escapes nothing, so the delimiter is one that no job's owner can have put into a name.
    delimiter = f"|{os.urandom(6).hex()}|"
    fields = ",".join(f"{name}:0{delimiter}" for name in _FIELDS.values())
    values = ask("squeue", "--noheader", "--all", f"--Format={fields}", *options).split(delimiter)
    now = time.time()
    try:
        return [_job(dict(zip(_FIELDS, line)), now) for line in zip(*[iter(values)] * len(_FIELDS))]
    except ValueError as error:
        raise SourceError(f"cannot read squeue's output: {error}; check that it is Slurm's own") from error


def _job(line: dict[str, str], now: float) -> Job:
    known = {key: "" if value in ("N/A", "(null)") else value.strip() for key, value in line.items()}
    row = sacct.read_row({**known, "JobName": line["JobName"], "End": "", "ElapsedRaw": "0"})
    try:
        paused = now - row.start - sacct.read_elapsed(line["Used"])
    except FormatError:  # INVALID, where this host's clock is behind
        paused = 0
    paused = round(paused) if paused > _ROUNDING_SECONDS else 0
    return Job(replace(row, suspended_seconds=paused), int(line["UID"]))


def placed(job: Job) -> Job:
    row = job.row
    try:
        places = scontrol.read_places(ask("scontrol", "-d", "show", "job", row.label), row.job_id, row.name)
    except ValueError as error:
        raise SourceError(f"cannot read what scontrol says of job {row.label}: {error}") from error
    return job._replace(places={node: places[node] for node in row.nodes if node in places})


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]
