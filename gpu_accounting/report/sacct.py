"""Jobs from sacct, which needs no credentials and honours Slurm's PrivateData."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence

from gpu_accounting.core.errors import FormatError, SourceError
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.runs import Row, chain
from gpu_accounting.formats import sacct
from gpu_accounting.report.summary import Summary, summarise

_BATCH = 1000


def named(ids: Sequence[JobId], clusters: Sequence[str], warn: Callable[[str], None]) -> list[Summary]:
    options = [f"--clusters={','.join(clusters)}"] if clusters else []
    rows: dict[tuple[str, int, float], Row] = {}
    for first in range(0, len(ids), _BATCH):
        for line in _ask([*options, "--jobs=" + ",".join(map(str, ids[first : first + _BATCH]))]):
            try:
                row = sacct.read_row(line)
            except FormatError as error:
                warn(f"a line from sacct is skipped: {error}")
            else:
                rows[row.cluster, row.job_id, row.submit] = row
    return [summarise(run) for run in chain(rows.values())]


def _ask(options: Sequence[str]) -> list[dict[str, str]]:
    # sacct escapes nothing, so the delimiter is one that no job's owner can have put into a name.
    delimiter = f"|{os.urandom(6).hex()}|"
    command = [
        "sacct",
        "-a",
        "-X",
        "-D",
        "-P",
        "-n",
        f"--delimiter={delimiter}",
        f"--format={','.join(sacct.FIELDS)}",
    ]
    try:
        # Local times are ambiguous in the hour that repeats each autumn.
        reply = subprocess.run(
            [*command, *options],
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        cause = "it is not on PATH" if isinstance(error, FileNotFoundError) else error.strerror
        raise SourceError(
            f"cannot run sacct: {cause}; run this on a Slurm host, or use --source db"
        ) from error
    complaints = reply.stderr.decode(errors="replace").splitlines()
    if any("too wide of a date range" in line.lower() for line in complaints):
        raise SourceError(
            "slurmdbd refuses so wide a window (MaxQueryTimeRange); ask for less, or use --source db"
        )
    # sacct can exit 0 after failing to reach slurmdbd.
    if reply.returncode or (not reply.stdout and any("error" in line for line in complaints)):
        cause = complaints[-1].removeprefix("sacct: ") if complaints else f"exit status {reply.returncode}"
        raise SourceError(f"sacct failed: {cause}; check that plain sacct works, or use --source db")
    try:
        return list(sacct.split(reply.stdout.decode(errors="replace"), delimiter))
    except FormatError as error:
        raise SourceError(
            f"sacct failed: {error}; check that it is Slurm's own, or use --source db"
        ) from error
