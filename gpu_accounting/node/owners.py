"""From a living process to its job. Its environment is its user's to forge, and is never read."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple, Optional

from gpu_accounting.node.environment import parse_sluid

# The first job_ below Slurm's own directory: a job that is given a cgroup can name what lies below it.
_CGROUP = re.compile(
    r"\d+:[^:]*:(?:(?:/(?!user\.slice/)[^/]+)*?/[^/]*slurmstepd\.scope|/slurm(?:_[^/]+)?/uid_\d+)"
    r"/(?:job_(?P<job>\d+)|(?P<sluid>s\w{13}))(?:/step_(?P<step>\w+))?(?:/|$)"
)
_STEP_DAEMON = re.compile(r"slurmstepd: \[(?:(?P<job>\d+)|(?P<sluid>s\w{13}))\.(?P<step>\w+)")
_DEEPEST = 200


class Owner(NamedTuple):
    """Slurm names a job by its id, or from 26.05 by its SLUID."""

    job_id: int | None = None
    sluid: int | None = None
    step: str | None = None

    def is_job(self, job_id: int, sluid: int | None) -> bool:
        return self.job_id == job_id or (sluid is not None and self.sluid == sluid)


NOBODY = Owner()
# The job of each living pid that could be asked, and its user if it has no job.
Owners = dict[int, tuple[Owner, Optional[int]]]


def owner_of(pid: int, proc: str = "/proc") -> Owner | None:
    """NOBODY for a process of no job; None if it has gone, or cannot be seen."""
    try:
        lines = _read(proc, pid, "cgroup").splitlines()
        owners = [_owner(match) for line in lines if (match := _CGROUP.match(line))]
        if owners:
            return max(owners, key=lambda owner: owner.step is not None)
        return _by_ancestor(pid, proc)
    except (OSError, IndexError, ValueError):
        return None


def of_all(pids: Iterable[int]) -> Owners:
    return {pid: (owner, _user(pid) if owner == NOBODY else None) for pid in pids if (owner := owner_of(pid))}


def _user(pid: int) -> int | None:
    try:
        return int(_status("/proc", pid)["Uid"].split()[0])
    except (OSError, LookupError, ValueError):
        return None


def jobs_with_steps() -> set[Owner]:
    """The steps that have a slurmstepd on this host."""
    found = set()
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):
            if _read("/proc", pid, "comm") == "slurmstepd\n":
                found.add(_step("/proc", pid, _status("/proc", pid)) or NOBODY)
    return found - {NOBODY}


def _by_ancestor(pid: int, proc: str) -> Owner:
    for _ in range(_DEEPEST):
        status = _status(proc, pid)
        if owner := _step(proc, pid, status):
            return owner
        pid = int(status.get("PPid", ""))
        if not pid:
            break
    return NOBODY


def _status(proc: str, pid: int) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in _read(proc, pid, "status").split("\n"))


def _step(proc: str, pid: int, status: dict[str, str]) -> Owner | None:
    """Anyone can call a process slurmstepd, even a setuid one, but only root can start it as root."""
    if status.get("Name", "").strip() != "slurmstepd" or status.get("Uid", "").split()[:1] != ["0"]:
        return None
    match = _STEP_DAEMON.match(_read(proc, pid, "cmdline"))
    return _owner(match) if match else None


def _owner(match: re.Match[str]) -> Owner:
    return Owner(
        int(match["job"]) if match["job"] else None, parse_sluid(match["sluid"] or ""), match["step"]
    )


def _read(proc: str, pid: int, name: str) -> str:
    with open(f"{proc}/{pid}/{name}", errors="replace") as file:
        return file.read(2**16)
