"""The text that sacct prints."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.runs import Row

FIELDS = (
    "Cluster",
    "JobID",
    "JobIDRaw",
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
    "JobName",
    "AdminComment",
)

_JOB = re.compile(r"([0-9]+)(?:_([0-9]+|\[.*)|\+([0-9]+))?")
_GRES = re.compile(r"(?:^|,)gres/([^=,]+)=([0-9.]+)([KM]?)(?=,|$)")
_CPUS = re.compile(r"(?:^|,)cpu=([0-9]+)")
_UNITS = {"": 1, "K": 2**10, "M": 2**20}


def split(text: str, delimiter: str) -> Iterator[dict[str, str]]:
    """Cut `sacct -P -n` output for FIELDS into lines.

    Any field may hold newlines, but the first never does: a line begins after the last newline
    before its first delimiter.
    """
    pieces = text.split(delimiter)
    step = len(FIELDS) - 1
    if (len(pieces) - 1) % step or (len(pieces) == 1 and text.strip()):
        raise FormatError("its output does not have the columns that were asked for")
    for first in range(0, len(pieces) - 1, step):
        values = pieces[first : first + step + 1]
        values[0] = values[0].rpartition("\n")[2]
        values[-1] = values[-1].rpartition("\n")[0]
        yield dict(zip(FIELDS, values))


def read_row(line: Mapping[str, str]) -> Row:
    job = _JOB.fullmatch(line["JobID"])
    if not job or not line["JobIDRaw"].isdecimal():
        raise FormatError(f"{line['JobID']!r} is not a job id")
    start, end = _epoch(line["Start"]), _epoch(line["End"])
    elapsed = _epoch(line["ElapsedRaw"])
    return Row(
        cluster=line["Cluster"],
        job_id=int(line["JobIDRaw"]),
        state=line["State"].partition(" ")[0],  # "CANCELLED by 1500"
        submit=_epoch(line["Submit"]),
        start=start,
        end=end,
        suspended_seconds=max(0, end - start - elapsed) if start else 0,
        nodelist=line["NodeList"],
        gres={
            name: round(float(count) * _UNITS[unit]) for name, count, unit in _GRES.findall(line["AllocTRES"])
        },
        comment=line["AdminComment"],
        name=line["JobName"],
        user=line["User"],
        account=line["Account"],
        partition=line["Partition"],
        qos=line["QOS"],
        cpus=int(cpus[1]) if (cpus := _CPUS.search(line["AllocTRES"])) else 0,
        array_job=int(job[1]) if job[2] else None,
        array_tasks=job[2] or "",
        het_job=int(job[1]) if job[3] else None,
        het_offset=int(job[3] or 0),
    )


def _epoch(text: str) -> int:
    if text in ("", "None", "Unknown"):
        return 0
    if not text.isdecimal():
        raise FormatError(f"{text!r} is not a number of seconds")
    return int(text)
