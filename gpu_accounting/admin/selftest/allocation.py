"""What Slurm's commands say is allocated on this node."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from gpu_accounting.errors import SourceError
from gpu_accounting.gpu.backend import Device
from gpu_accounting.slurm import commands, scontrol, settings, variables
from gpu_accounting.slurm.cgroup import owner_of
from gpu_accounting.slurm.gpu_order import Card, Layout
from gpu_accounting.slurm.gres import Gres, indexes_of
from gpu_accounting.system import proc
from gpu_accounting.system.rootfs import RootFs

_COMMAND_SECONDS = 60


def command(*words: str, text: str = "") -> str:
    """Run a Slurm command in a session of its own, so that Ctrl-C cannot lose the id of a new job."""
    return commands.ask(
        *words, seconds=_COMMAND_SECONDS, users_cluster=True, input=text, start_new_session=True
    )


class Held(NamedTuple):
    gpus: int = 0
    indexes: frozenset[int] = frozenset()  # GRES indexes
    shares: int = 0  # shards and MPS units


def held(gres: Sequence[Gres]) -> Held:
    whole = tuple(item for item in gres if item.kind == "gpu")
    shares = sum(item.number for item in gres if item.kind != "gpu")
    return Held(sum(item.number for item in whole), frozenset(indexes_of(whole)), shares)


def why_taken(device: Device, cards: list[Card]) -> str | None:
    """Why the GPU is, or may be, allocated to a job other than the one that this process runs in."""
    try:
        host = os.uname().nodename.partition(".")[0]
        # A host can have several nodes, and one that registered by itself has no alias.
        names = os.environ.get("SLURMD_NODENAME") or command("scontrol", "show", "aliases", host)
        nodes = names.split() or [host]
        return next(filter(None, (_why_taken_on(node, device, cards) for node in nodes)), None)
    except SourceError as error:  # as under sudo, whose PATH may lack scontrol
        jobs_run = 0 in proc.depths("slurmstepd")
        return f"jobs run here, and Slurm cannot say on which GPUs ({error.cause})" if jobs_run else None


def _why_taken_on(node: str, device: Device, cards: list[Card]) -> str | None:
    # The node's own figures include the jobs that PrivateData hides.
    listed = scontrol.read_nodes(command("scontrol", "--details", "show", "node", node))
    used, own = held(listed[0].used if listed else ()), _own(node)
    if own.gpus and (
        device.outline.uuid in variables.visible_devices(os.environ)
        if device.card.mig
        else len(cards) <= own.gpus  # the job's cgroup hides every other
    ):
        return None
    layout = Layout.read(settings.read(RootFs(), os.environ).path, node)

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
                    places = scontrol.read_places(text.replace(":(null)", ""), int(job), "")
                    return held(places.get(node, ()))
    return Held()
