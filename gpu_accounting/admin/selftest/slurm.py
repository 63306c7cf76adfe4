"""Slurm's commands, and what they say is allocated on this node."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from gpu_accounting.core import config, hostlist
from gpu_accounting.core.errors import SourceError
from gpu_accounting.node.environment import device_list
from gpu_accounting.node.gres import Card, Layout
from gpu_accounting.node.nvml import Device
from gpu_accounting.node.owners import owner_of

_COMMAND_SECONDS = 60
_CONFIGLESS = "/run/slurm/conf/slurm.conf"
# Such as gpu:a100:2(IDX:0,3), gpu:0, or shard:(null):2(2/4,0/4).
_GRES = re.compile(r"(?:^|,)(gpu|shard|mps)(?::[^:,]+)?:(\d+)(?=[(,]|$)(?:\(IDX:([\d,-]+)\))?")
# Users' defaults that would narrow a listing, and GPUs that a new job must not inherit.
_MISLEADING = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "CUDA_VISIBLE_DEVICES")


def command(*words: str, text: str = "") -> str:
    try:
        done = subprocess.run(
            words,
            input=text,
            env={key: value for key, value in os.environ.items() if not key.startswith(_MISLEADING)},
            capture_output=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
            start_new_session=True,  # Ctrl-C must not lose the id of a job that sbatch has just submitted
        )
    except OSError as error:
        raise SourceError(f"cannot run {words[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SourceError(f"{words[0]} does not answer") from error
    if done.returncode:
        said = [line for line in (done.stderr or done.stdout).splitlines() if line]
        raise SourceError("; ".join(said[-2:]) or f"{words[0]} failed with status {done.returncode}")
    return done.stdout


class Held(NamedTuple):
    gpus: int = 0
    indexes: frozenset[int] = frozenset()  # GRES indexes
    shares: int = 0  # shards and MPS units


def parse_held(gres: str) -> Held:
    counts, indexes = {True: 0, False: 0}, set[int]()
    for name, count, listed in _GRES.findall(gres):
        counts[name == "gpu"] += int(count)
        if name == "gpu" and listed:
            indexes.update(map(int, hostlist.expand(f"[{listed}]")))
    return Held(counts[True], frozenset(indexes), counts[False])


def why_taken(device: Device, cards: list[Card]) -> str | None:
    """Why the GPU is, or may be, allocated to a job other than the one that this process runs in."""
    if not shutil.which("scontrol"):
        return None
    try:
        host = os.uname().nodename.partition(".")[0]
        # A host can have several nodes, and one that registered by itself has no alias.
        names = os.environ.get("SLURMD_NODENAME") or command("scontrol", "show", "aliases", host)
        nodes = names.split() or [host]
        return next(filter(None, (_why_taken_on(node, device, cards) for node in nodes)), None)
    except SourceError as error:
        return f"jobs run here, and Slurm cannot say on which GPUs ({error})" if _jobs_run() else None


def _why_taken_on(node: str, device: Device, cards: list[Card]) -> str | None:
    # The node's own figures include the jobs that PrivateData hides.
    listed = re.search(r"^ *GresUsed=(\S*)", command("scontrol", "--details", "show", "node", node), re.M)
    used, own = parse_held(listed[1] if listed else ""), _own(node)
    if own.gpus and (
        device.uuid in device_list(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        if device.card.mig
        else len(cards) <= own.gpus  # the job's cgroup hides every other
    ):
        return None
    conf = config.slurm_conf(os.environ)
    layout = Layout.read(conf if os.path.exists(conf) else _CONFIGLESS, node)

    def places(indexes: frozenset[int]) -> set[int | None]:
        return {placement.index for placement in layout.place(sorted(indexes), cards)}

    taken = places(used.indexes - own.indexes)
    if device.card.index in taken:
        return "Slurm has allocated it to another job"
    if not device.card.mig and device.card.index in places(own.indexes):
        return None
    # Releases differ in what they count of shards, and in how they say on which GPU.
    if None in taken or used.gpus > len(used.indexes) or used.shares:
        return "Slurm may have allocated it, or a share of it, to another job"
    return None


def _own(node: str) -> Held:
    owner = owner_of(os.getpid())  # sudo and ssh leave a job's variables behind
    job = str(owner.job_id) if owner and owner.job_id else os.environ.get("SLURM_JOB_ID", "")
    if job.isdigit():
        with contextlib.suppress(SourceError, ValueError):
            # The id of an array's last task names all of them.
            for text in command("scontrol", "--details", "show", "job", job).split("\n\n"):
                if text.startswith(f"JobId={job} ") and "JobState=RUNNING" in text:
                    for nodes, gres in re.findall(r"^ +Nodes=(\S+) .* GRES=(\S*)", text, re.M):
                        if hostlist.contains(nodes, node):
                            return parse_held(gres)
    return Held()


def _jobs_run() -> bool:
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes().startswith(b"slurmstepd: ["):
                return True
    return False
