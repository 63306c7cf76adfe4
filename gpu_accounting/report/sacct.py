"""Lines from sacct, which needs no credentials and honours Slurm's PrivateData."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence

from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.selection import Selection
from gpu_accounting.formats.sacct import FIELDS
from gpu_accounting.formats.saved import Lines

_BATCH = 1000


def named(ids: Sequence[object], clusters: Iterable[str]) -> Lines:
    options = ["-a", "-D", *_listed("--clusters", clusters)]
    batches = (",".join(map(str, ids[first : first + _BATCH])) for first in range(0, len(ids), _BATCH))
    return Lines(list(FIELDS), (values for batch in batches for values in ask([*options, f"--jobs={batch}"])))


def between(selection: Selection) -> Lines:
    """sacct narrows what it can do so safely. The selection itself is applied to every source alike."""
    options = [
        "-D",
        *(_listed("--user", selection.users) or ["-a"]),
        *_listed("--accounts", selection.accounts),
        *_listed("--partition", selection.partitions),
        *_listed("--clusters", selection.clusters),
        # Earlier or later values than these, sacct refuses.
        f"--starttime=uts{max(10**6, int(selection.start))}",
        f"--endtime=uts{max(10**6, int(selection.start), int(min(selection.end, time.time()))) + 1}",
    ]
    return Lines(list(FIELDS), ask(options))


def _listed(option: str, values: Iterable[str]) -> list[str]:
    return [f"{option}={','.join(sorted(values))}"] if values else []


def ask(options: Sequence[str]) -> Iterator[list[str]]:
    # sacct escapes nothing, so the delimiter is one that no job's owner can have put into a name.
    delimiter = f"|{os.urandom(6).hex()}|"
    command = [
        "sacct",
        "-X",
        "-P",
        "-n",
        f"--delimiter={delimiter}",
        f"--format={','.join(FIELDS)}",
        *options,
    ]
    # Local times are ambiguous in the hour that repeats each autumn.
    environment = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            child = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
            )
        except OSError as error:
            cause = "it is not on PATH" if isinstance(error, FileNotFoundError) else error.strerror
            raise SourceError(
                f"cannot run sacct: {cause}; run this on a Slurm host, or use --source db"
            ) from error
        held, answered = "", False
        with child:
            for line in child.stdout or ():
                held += line.decode(errors="replace")
                values = held.removesuffix("\n").split(delimiter)
                if len(values) == len(FIELDS):
                    held, answered = "", True
                    yield values
        errors.seek(0)
        _check(child.returncode, errors.read().splitlines(), answered)
    if held.strip():
        raise SourceError(
            "sacct failed: its output does not have the columns that were asked for;"
            " check that it is Slurm's own, or use --source db"
        )


def _check(status: int, complaints: list[str], answered: bool) -> None:
    if any("too wide of a date range" in line.lower() for line in complaints):
        raise SourceError(
            "slurmdbd refuses so wide a window (MaxQueryTimeRange); ask for less, or use --source db"
        )
    # sacct can exit 0 after failing to reach slurmdbd.
    if status or (not answered and any("error" in line for line in complaints)):
        cause = complaints[-1].removeprefix("sacct: ") if complaints else f"exit status {status}"
        raise SourceError(f"sacct failed: {cause}; check that plain sacct works, or use --source db")
