"""The work of a Prolog and of an Epilog, apart from how GPUs are read and where records go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpu_accounting.core.arithmetic import SKEW_LIMIT_SECONDS
from gpu_accounting.core.record import GpuRecord, Record
from gpu_accounting.node.environment import Job
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.state import NodeState, Visit

if TYPE_CHECKING:
    from gpu_accounting.node.harvest import Readings
    from gpu_accounting.node.watch.hooks import Watch

Reader = Callable[[Sequence[str]], Sequence[Snapshot]]


def prolog(job: Job, read: Reader, state: NodeState, watch: Watch | None = None) -> None:
    if not job.devices or (job.run is not None and state.prolog(job)):
        return
    snapshots = tuple(read(job.devices))
    devices = tuple(snapshot.identity.uuid or device for snapshot, device in zip(snapshots, job.devices))
    state.save_prolog(Visit(job.job_id, job.run, devices, snapshots))
    if watch:
        watch.order(snapshots)


def epilog(
    job: Job, read: Reader, state: NodeState, keep: Callable[[Record], None], watch: Watch | None = None
) -> None:
    """Hand the run's record to `keep`, and only then move the node's memory on."""
    opened = state.prolog(job)
    if watch and not watch.take_over(opened.snapshots if opened else ()):
        return
    before_reboot = None if opened else state.prolog_before_reboot(job)
    # After an irregular end the Epilog may be told of no GPUs, or of another node's.
    noted = opened or before_reboot
    devices = noted.devices if noted else job.devices
    if not devices:
        return
    harvests = state.last_harvests()
    own = [visit for visit in harvests if visit.job_id == job.job_id]
    if job.run is not None and any(visit.run == job.run for visit in own):
        state.close_prolog(job)
        return  # this run's Epilog has run before
    snapshots = tuple(read(devices))
    # The hook loads these while it waits for NVML.
    from gpu_accounting.node import energy
    from gpu_accounting.node.harvest import Readings, after_reboot, harvest_all

    epilog_at = max(snapshot.at for snapshot in snapshots)
    start = _start_by_our_clock(job, epilog_at)
    previous = {snapshot.identity.uuid: snapshot for visit in harvests for snapshot in visit.snapshots}
    readings = [
        Readings(now, opened.snapshots[place] if opened else None, previous.get(now.identity.uuid))
        for place, now in enumerate(snapshots)
    ]
    gpus = list(map(after_reboot, snapshots)) if before_reboot else harvest_all(readings, start)
    gpus = [
        gpu._replace(contended=True)
        if gpu.divisions is not None and (_overlapped(seen, start) or _held_by_another(gpu, job, state))
        else gpu
        for gpu, seen in zip(gpus, readings)
    ]
    if watch:
        gpus = watch.finish(snapshots, gpus)
    record = job.record(
        epilog_at, gpus, min(snapshot.at for snapshot in opened.snapshots) if opened else None
    )
    keep(
        record._replace(
            follows=max((snapshot.at for visit in own for snapshot in visit.snapshots), default=None)
        )
    )
    if watch:
        watch.close()
    remembered = tuple(seen.now._replace(lowest_watts=energy.lowest_watts(*seen)) for seen in readings)
    state.save_harvest(Visit(job.job_id, job.run, devices, remembered))
    state.close_prolog(job)


def _start_by_our_clock(job: Job, now: float) -> float | None:
    """An Epilog cannot come before its job's end. If it seems to, this node's clock is that far behind."""
    if job.start is None:
        return None
    behind = (job.end or 0) - now
    return job.start - behind if 0 < behind <= SKEW_LIMIT_SECONDS else job.start


def _overlapped(seen: Readings, start: float | None) -> bool:
    """Whether another job's Epilog came during the run, or a process outlasts it."""
    began = seen.prolog.at if seen.prolog else start
    return bool(seen.now.running) or bool(seen.previous and began and seen.previous.at > began + 1)


def _held_by_another(gpu: GpuRecord, job: Job, state: NodeState) -> bool:
    return any(
        visit.job_id != job.job_id and gpu.identity.uuid in visit.devices for visit in state.open_prologs()
    )
