"""A line of sacct as a row, from whichever of its columns there are."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache

from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.runs import Row, count_of
from gpu_accounting.formats import comment, jobstats

# What we ask for. Any field may hold newlines but the first and the last.
FIELDS = (
    "Cluster",
    "JobID",
    "User",
    "Account",
    "Partition",
    "QOS",
    "State",
    "Submit",
    "Start",
    "End",
    "ElapsedRaw",
    "NodeList",
    "AllocTRES",
    "ReqTRES",
    "JobName",
    "AdminComment",
    "JobIDRaw",
)

_JOB = re.compile(r"([0-9]{1,10})(?:_([0-9]{1,10}|\[.*)|\+([0-9]{1,10}))?")
_GRES = re.compile(r"(?:^|,)gres/([^=,]+)=([0-9]{1,10}(?:\.[0-9]+)?)([KM]?)(?=,|$)")
_CPUS = re.compile(r"(?:^|,)cpu=([0-9]{1,10})")
_DURATION = re.compile(r"(?:(?:([0-9]{1,5})-)?([0-9]{1,5}):)?([0-9]{1,2}):([0-9]{2})")
_UNITS = {"": 1, "K": 2**10, "M": 2**20}
_UNDATED = 1  # any start will do, but 0 means "not started"


def read_gres(tres: str) -> dict[str, int]:
    return {name: round(float(count) * _UNITS[unit]) for name, count, unit in _GRES.findall(tres)}


def read_time(text: str) -> int:
    """Seconds since the epoch, or sacct's default form in this host's time zone. 0 if there is none."""
    if len(text) <= 10 and text.isdecimal():
        return int(text)
    try:
        if len(text) == 19:
            return _hour(text[:13]) + int(text[14:16]) * 60 + int(text[17:])
        return 0 if text in ("", "None", "Unknown") else int(datetime.fromisoformat(text).timestamp())
    except (ValueError, OverflowError) as error:
        raise FormatError(f"{text!r} is not a time; run sacct with SLURM_TIME_FORMAT=%s") from error


@lru_cache(maxsize=2**16)
def _hour(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


def read_elapsed(text: str) -> int:
    if len(text) <= 10 and text.isdecimal():
        return int(text)
    match = _DURATION.fullmatch(text)
    if not match:
        raise FormatError(f"{text!r} is not an elapsed time")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def read_row(line: Mapping[str, str]) -> Row:
    label = line.get("JobID") or line.get("JobIDRaw", "")
    job, raw = _JOB.fullmatch(label), line.get("JobIDRaw", "")
    if not job or not re.fullmatch("[0-9]{0,10}", raw):
        raise FormatError(f"{label!r} is not a job id")
    text, tres, state = line.get("AdminComment", ""), line.get("AllocTRES"), line.get("State", "")
    gres = None if tres is None else read_gres(tres)
    start, end = read_time(line.get("Start", "")), read_time(line.get("End", ""))
    given = line.get("ElapsedRaw") or line.get("Elapsed")
    elapsed = read_elapsed(given) if given else None
    waiting = state == "PENDING" or (job[2] or "").startswith("[")
    if tres is None or not (given or (start and end)):
        seconds, gpus = _by_the_comment(text)
        elapsed = seconds if elapsed is None and not (start and end) else elapsed
        gres = {"gpu": gpus} if gres is None and gpus else gres
    dated = "Start" in line or bool(end and elapsed is not None)
    if "Start" not in line and not waiting:
        start = end - (elapsed or 0) if dated else _UNDATED
    if ("End" not in line or not dated) and start and state not in ("RUNNING", "SUSPENDED"):
        end = start + (elapsed or 0)
    if end and elapsed and end - start < elapsed <= end - start + 3600:
        end += 3600  # local times, around the hour that repeats
    return Row(
        cluster=line.get("Cluster", ""),
        # An array task's raw id cannot be worked out.
        job_id=int(raw) if raw else 0 if job[2] else int(job[1]) + int(job[3] or 0),
        state=state.partition(" ")[0],  # "CANCELLED by 1500"
        submit=read_time(line.get("Submit", "")),
        start=start,
        end=end,
        suspended_seconds=max(0, end - start - elapsed) if start and elapsed is not None else 0,
        reached=start + (elapsed or 0) if start and not end else 0,
        dated=dated,
        timed=elapsed is not None or ("Start" in line and bool(read_time(line.get("End", "")))),
        nodelist=line.get("NodeList", ""),
        gres=gres,
        requested_gpus=count_of(read_gres(line["ReqTRES"]), "gpu") if line.get("ReqTRES") else None,
        comment=text,
        name=line.get("JobName", ""),
        user=line.get("User", ""),
        account=line.get("Account", ""),
        partition=line.get("Partition", ""),
        qos=line.get("QOS", ""),
        cpus=int(cpus[1]) if (cpus := _CPUS.search(tres or "")) else 0,
        array_job=int(job[1]) if job[2] else None,
        array_tasks=job[2] or "",
        het_job=int(job[1]) if job[3] else None,
        het_offset=int(job[3] or 0),
    )


def _by_the_comment(text: str) -> tuple[int | None, int | None]:
    """The run's seconds and its number of GPUs, as far as our object or a jobstats blob gives them."""
    blob = jobstats.find(text)
    content = blob.content if blob else {}
    seconds, gpus = content.get("total_time"), content.get("gpus")
    ours = comment.find_object(text)
    if ours and type(count := ours.get("gpu_count")) is int and count > 0:
        gpu_seconds = ours.get("gpu_seconds")
        seconds, gpus = gpu_seconds // count if type(gpu_seconds) is int else None, count
    return (
        int(seconds) if isinstance(seconds, (int, float)) and 0 <= seconds < 2**31 else None,
        gpus if type(gpus) is int and 0 < gpus < 2**31 else None,
    )
