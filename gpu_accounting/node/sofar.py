"""A running job's figures on this node, as its owner can have them."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.core import notes
from gpu_accounting.core.arithmetic import SKEW_LIMIT_SECONDS
from gpu_accounting.core.record import GpuRecord
from gpu_accounting.node import owners
from gpu_accounting.node.harvest import Readings, harvest_all
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.watch import checkpoints
from gpu_accounting.node.watch.look import Look
from gpu_accounting.node.watch.run import WatchedRun


def gpus_so_far(job_id: int, start: float, snapshots: Sequence[Snapshot]) -> tuple[GpuRecord, ...]:
    """What an Epilog would record of these GPUs now. It changes nothing, and needs no privilege."""
    runs = [run for run in checkpoints.published(job_id) if run.began >= start - SKEW_LIMIT_SECONDS]
    unwatched = harvest_all([Readings(now) for now in snapshots], start, has_ended=False)
    return tuple(
        _watched(runs, now) or gpu._replace(notes=gpu.notes - {notes.NO_PROLOG})
        for now, gpu in zip(snapshots, unwatched)
    )


def _watched(runs: Sequence[WatchedRun], now: Snapshot) -> GpuRecord | None:
    for run in reversed(runs):
        for gpu in run.gpus:
            if gpu.looks and gpu.prolog.identity.uuid == now.identity.uuid:
                alone = run._replace(gpus=[gpu])
                if now.at > gpu.tracks[0].at:  # the watcher may have looked since the snapshot was taken
                    alone = alone.follow({now.identity.uuid: Look(now)}, owners.of_all(now.running))
                return alone.gpus[0].so_far()
    return None
