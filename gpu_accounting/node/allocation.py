"""The job's GPUs where Slurm's variables leave some out, as only a Prolog can learn them from slurmctld.

On a node with several GPU types each type overwrites the variables. Under PrologFlags=Alloc they are absent
for a few seconds after slurmctld starts, and then a GPU job looks like any other.
"""

from __future__ import annotations

import re
import time

from gpu_accounting.config import Config
from gpu_accounting.errors import SourceError
from gpu_accounting.node.state import NodeState
from gpu_accounting.slurm.gpu_order import Layout
from gpu_accounting.slurm.variables import HookJob

_LONGEST_SECONDS = 10
# For jobs that most likely have no GPUs. It bounds what a storm of them costs slurmctld.
ASKS_A_MINUTE = 30


def completed(job: HookJob, layout: Layout, state: NodeState, config: Config, until: float) -> HookJob:
    """The job with all of its GPUs. Slurm has until then (monotonic) to answer."""
    if not _must_ask(job, layout, state):
        return job
    indexes = _ask(job, config, min(until, time.monotonic() + _LONGEST_SECONDS))
    if indexes and not job.devices:
        state.give_back_turn_to_ask()
    return job._replace(devices=tuple(dict.fromkeys([*map(str, indexes), *job.devices])))


def _must_ask(job: HookJob, layout: Layout, state: NodeState) -> bool:
    if not layout.whole_gpus or not layout.is_nvidia:
        return False
    if job.devices:
        is_numbered = all(map(str.isdigit, job.devices))
        return is_numbered and layout.has_several_types and len(job.devices) < len(layout.whole_gpus)
    if not layout.controller_names_gpus or _gpus_in_use(job, state) >= len(layout.whole_gpus):
        return False
    return state.take_turn_to_ask(ASKS_A_MINUTE)


def _gpus_in_use(job: HookJob, state: NodeState) -> int:
    """Those that other jobs hold whole. A Prolog before the GPU's last Epilog is of a run that is over."""
    released = {one.identity.uuid: one.at for note in state.last_harvests() for one in note.snapshots}
    held = {
        one.identity.uuid
        for note in state.open_prologs()
        for one in note.snapshots
        if note.job_id != job.job_id
        and one.divisions is None
        and one.identity.minor is not None
        and one.at > released.get(one.identity.uuid, 0)
    }
    return len(held)


def _ask(job: HookJob, config: Config, until: float) -> list[int]:
    from gpu_accounting.slurm import commands, scontrol  # most Prologs do without them

    def ask(*command: str) -> str:
        return commands.ask(*command, config=config, seconds=max(0.01, until - time.monotonic()))

    found = scontrol.held_on(ask("scontrol", "--details", "show", "job", str(job.job_id)), job.node)
    if len(found) > 1:  # the id also stands for a whole array, or a heterogeneous job
        labels = ask("squeue", "--noheader", "--format=%A %i", f"--jobs={job.job_id}")
        if label := re.search(rf"(?m)^{job.job_id} (\d+[_+]\d+)$", labels):
            found = scontrol.held_on(ask("scontrol", "--details", "show", "job", label[1]), job.node)
    if len(found) > 1:
        raise SourceError("the job's name or comment looks like an allocation")
    return found[0] if found else []
