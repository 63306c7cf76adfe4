"""Agents on other nodes, as a step of the job that must leave no mark on it."""

from __future__ import annotations

import os
import pwd
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from gpu_accounting.errors import SourceError
from gpu_accounting.live.agent_pipe import AgentPipe
from gpu_accounting.node.live_protocol import TAG, Question
from gpu_accounting.slurm import commands, hostlist
from gpu_accounting.slurm.gres import Gres
from gpu_accounting.slurm.runs import Row
from gpu_accounting.slurm.squeue import QueuedJob

_EXIT_SECONDS = 3
_OPTIONS = [
    "--overlap",
    "--job-name=gpu-report",
    "--ntasks-per-node=1",
    "--cpus-per-task=1",
    "--mem=0",
    "--mpi=none",
    "--chdir=/",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--no-kill",
    "--quiet",
]
# A step's exit status becomes its job's derived one, and --signal reaches every step.
# The nodes may have the command where this host has it, or only elsewhere on PATH.
_SCRIPT = (
    'trap "" HUP INT QUIT ALRM USR1 USR2 XCPU; trap : TERM;'
    f' PATH="$1:$PATH"; gpu-report --serve-readings; echo "{TAG} $SLURMD_NODENAME"; exit 0'
)
# All that another user may see of root's environment.
_LENT = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET")


class SrunPipe(AgentPipe):
    """The agents on those nodes where the job holds the same GRES."""

    _srun: subprocess.Popen[bytes] | None = None

    def __init__(
        self, nodes: Sequence[str], question: Question, job: QueuedJob, held: tuple[Gres, ...]
    ) -> None:
        self._job, self._held, self._reachable = job, held, set(nodes)
        self._refusals = 0
        super().__init__(nodes, question)

    def _spawn(self, stdin: int, stdout: int) -> None:
        count = len(self._reachable)
        request = _requests(self._held, count)[self._refusals]
        where = [f"--nodelist={hostlist.fold(self._reachable)}", f"--nodes={count}", f"--ntasks={count}"]
        reader = ["/bin/sh", "-c", _SCRIPT, "sh", os.path.dirname(os.path.abspath(sys.argv[0]))]
        self._srun = commands.start(
            "srun",
            *[*_naming(self._job.row), *_OPTIONS, *where, request, *reader],
            stdin=stdin,
            stdout=stdout,
            stderr=self._errors,
            # Ctrl-C would have it kill the step, and root's terminal is not for the owner.
            start_new_session=True,
            **_as_user(self._job.uid),
        )

    def _prepare_retry(self) -> bool:
        if self.asked > 1:
            return False
        said = self._said()
        # One node that cannot be reached fails the whole step.
        if failed := self._reachable.intersection(re.findall(r"failed on node (\S+):", said)):
            self._reachable -= failed
            self.awaited -= failed
            self._said_before = said
            return bool(self._reachable)
        self._refusals += 1
        return "gres" in said.lower() and self._refusals < len(_requests(self._held, len(self._reachable)))

    def _reap(self) -> None:
        if self._srun is None:
            return
        for stop in (self._srun.terminate, self._srun.kill):
            try:
                self._srun.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                stop()


def _as_user(uid: int) -> dict[str, Any]:
    """The options that run srun with only the owner's rights. Slurm refuses root a step in another's job."""
    if uid == os.getuid():
        return {}
    try:
        owner = pwd.getpwuid(uid)
    except KeyError as error:
        raise SourceError(f"this host does not know the job's owner, uid {uid}") from error
    return {
        "env": {key: os.environ[key] for key in _LENT if key in os.environ},
        "cwd": "/",
        "user": uid,
        "group": owner.pw_gid,
        "extra_groups": os.getgrouplist(owner.pw_name, owner.pw_gid),
    }


def _naming(row: Row) -> list[str]:
    if row.het_job is None:
        return [f"--jobid={row.job_id}"]
    return [f"--jobid={row.het_job}", f"--het-group={row.het_offset}"]


def _requests(held: tuple[Gres, ...], node_count: int) -> list[str]:
    """The ways to ask for the job's GPUs, to be tried in turn.

    Left alone, a step repeats its job's request, which fits neither one task nor some of the nodes.
    Which other wording is taken depends on the job's and on the release. The last does where devices are
    not constrained.
    """
    kind, count = held[0].kind, sum(item.number for item in held if item.kind == held[0].kind)
    typed = ",".join(":".join(filter(None, [item.kind, item.type, str(item.number)])) for item in held)
    ways = [f"--gres={kind}:{count}", f"--gres={typed}"]
    if kind == "gpu":
        ways.append(f"--gpus={count * node_count}")
    return [*dict.fromkeys(ways), "--gres=none"]
