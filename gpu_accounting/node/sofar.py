"""A running job's figures on this node, as its owner can have them."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.core import notes
from gpu_accounting.core.record import GpuRecord
from gpu_accounting.node.harvest import harvest
from gpu_accounting.node.snapshot import Snapshot


def gpus_so_far(job_id: int, start: float, snapshots: Sequence[Snapshot]) -> tuple[GpuRecord, ...]:
    """What an Epilog would record of these GPUs now. It changes nothing, and needs no privilege."""
    gpus = (harvest(now, None, None, start) for now in snapshots)
    return tuple(gpu._replace(notes=gpu.notes - {notes.NO_PROLOG}) for gpu in gpus)
