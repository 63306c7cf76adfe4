"""From a living process to its job. Its environment is its user's to forge, and is never read."""

from __future__ import annotations

import re
from typing import NamedTuple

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


def _by_ancestor(pid: int, proc: str) -> Owner:
    for _ in range(_DEEPEST):
        status = dict(line.partition(":")[::2] for line in _read(proc, pid, "status").split("\n"))
        # Anyone can call a process slurmstepd, but only root can have it be root's.
        is_step = status.get("Name", "").strip() == "slurmstepd" and "0" in status.get("Uid", "").split()[:3]
        if is_step and (match := _STEP_DAEMON.match(_read(proc, pid, "cmdline"))):
            return _owner(match)
        pid = int(status.get("PPid", ""))
        if not pid:
            break
    return NOBODY


def _owner(match: re.Match[str]) -> Owner:
    return Owner(
        int(match["job"]) if match["job"] else None, parse_sluid(match["sluid"] or ""), match["step"]
    )


def _read(proc: str, pid: int, name: str) -> str:
    with open(f"{proc}/{pid}/{name}", errors="replace") as file:
        return file.read(2**16)
