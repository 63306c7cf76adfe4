"""Which of a GPU's processes are the run's, and whether they are all of them. Pure.

Records vanish in many ways, so a GPU without any counts as idle only on evidence: see docs/users/figures.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_accounting.model import arithmetic, evidence, notes
from gpu_accounting.model.arithmetic import began_in_run, known_max, may_be_of_run
from gpu_accounting.model.readings import DRIVER_KEEPS, Identity, Process, Snapshot, seconds_between
from gpu_accounting.model.record import GpuRecord
from gpu_accounting.node import energy

_SECOND_US = 1_000_000


class HookSnapshots(NamedTuple):
    """The snapshots of one GPU: the Epilog's, the Prolog's, and that of the Epilog before."""

    now: Snapshot
    prolog: Snapshot | None = None
    previous: Snapshot | None = None

    @property
    def before(self) -> Snapshot | None:
        """The latest earlier one that lists processes."""
        return self.prolog if self.prolog and self.prolog.processes is not None else self.previous


class _OwnProcesses(NamedTuple):
    own: list[Process]
    missing_before_us: int | None
    truncated: bool  # processes are known to be missing
    records_were_kept: bool  # one from before the run is still there


class _Unknown(Exception):
    """The run's processes cannot be told. The argument is the note that says why."""


def harvest_all(
    gpus: Sequence[HookSnapshots], start: float | None, *, has_ended: bool = True
) -> list[GpuRecord]:
    """The records of a run's GPUs on one node. `start` is the run's, by this node's clock, if it is known."""
    records = [harvest(*readings, start) for readings in gpus]
    # A finished record on any of them shows that nobody cleared at the run's end. Until then, any will do.
    kept_beside = any(
        record.processes is not None
        and any(map(evidence.is_a_user, readings.now.finished if has_ended else record.processes))
        for readings, record in zip(gpus, records)
    )
    if not kept_beside or any(notes.CLEARED in record.notes for record in records):
        return records
    return [
        harvest(*readings, start, kept_beside=True) if notes.NO_EVIDENCE in record.notes else record
        for readings, record in zip(gpus, records)
    ]


def harvest(
    now: Snapshot,
    prolog: Snapshot | None,
    previous: Snapshot | None,
    start: float | None,
    *,
    kept_beside: bool = False,
) -> GpuRecord:
    """Compare the Epilog's snapshot with the Prolog's, or else with the previous Epilog's."""
    readings = HookSnapshots(now, prolog, previous)
    found_notes = set(now.notes)
    if prolog is None and notes.MIG not in found_notes:
        found_notes.add(notes.NO_PROLOG)
    if prolog and prolog.energy_millijoules is None:
        found_notes |= prolog.notes & notes.UNREAD
    if _was_occupied(readings, start):
        found_notes.add(notes.SHARED)
    unfiltered = prolog is None and start is None
    gpu = GpuRecord(
        identity=_identity(now, prolog),
        processes=None,
        divisions=prolog.divisions if prolog and now.divisions is None else now.divisions,
        unfiltered=unfiltered,
        unconstrained=now.unconstrained,
        booted_at=None if prolog else _booted_at(now),
    )
    try:
        found = _processes(readings, start)
        _check_against_energy(readings, found)
        if not (kept_beside or _has_evidence(readings, found)):
            raise _Unknown(notes.NO_EVIDENCE)
        gpu = gpu._replace(processes=tuple(found.own), missing_before_us=found.missing_before_us)
        if found.truncated:
            found_notes.add(notes.TRUNCATED)
    except _Unknown as cause:
        found_notes.update(cause.args)
    if prolog and notes.SHARED not in found_notes:
        gpu = gpu._replace(energy_millijoules=energy.used_millijoules(prolog, now))
    return gpu._replace(notes=frozenset(found_notes))


def after_reboot(now: Snapshot) -> GpuRecord:
    """The record of a run under which the node has restarted. The driver knows nothing of that run."""
    return GpuRecord(now.identity, None, notes=now.notes | {notes.REBOOTED}, divisions=now.divisions)


def is_clock_step(step_seconds: float, run_seconds: float) -> bool:
    """Whether setting the clock by this much spoils the lifetimes that the driver has timed by it."""
    return abs(step_seconds) > max(1, run_seconds / 200)


def _identity(now: Snapshot, prolog: Snapshot | None) -> Identity:
    """The GPU's identity. One that is lost by the Epilog is still named as the Prolog saw it."""
    earlier = prolog.identity if prolog else Identity()
    return Identity._make(old if new is None else new for new, old in zip(now.identity, earlier))


def _booted_at(now: Snapshot) -> int | None:
    return None if now.uptime is None else max(0, int(now.at - now.uptime))


def _was_occupied(readings: HookSnapshots, start: float | None) -> bool:
    """Whether a process from before the run went on into it. A record can lag its process by a second."""
    now, prolog, _ = readings
    if prolog:
        older = {process.key for process in prolog.processes or () if process.pid in prolog.running}
        return bool(prolog.unaccounted) or any(
            process.key in older
            and process.end_us > (prolog.at + 1) * _SECOND_US
            and evidence.occupies(process)
            for process in now.processes or ()
        )
    occupying = filter(evidence.occupies, now.processes or ())
    return start is not None and any(arithmetic.straddles_start(process, start) for process in occupying)


def _processes(readings: HookSnapshots, start: float | None) -> _OwnProcesses:
    now, prolog, previous = readings
    before = readings.before
    if prolog and energy.counter_fell(prolog.energy_millijoules, now.energy_millijoules):
        raise _Unknown(notes.CLEARED)
    if now.processes is None:
        raise _Unknown
    if now.switched_on or (prolog and (prolog.mode_refused or notes.ACCOUNTING_OFF in prolog.notes)):
        raise _Unknown(notes.ACCOUNTING_OFF)
    if now.unaccounted - (prolog.unaccounted if prolog else frozenset()):
        raise _Unknown(notes.UNRECORDED_WORK)
    new = _new_since(before, now, is_prolog=prolog is not None)
    if new and before and _clock_stepped(before, now, prolog.at if prolog else start):
        raise _Unknown(notes.CLOCK_STEP)

    own, missing_before_us = new, []
    if prolog is not None and (before is not prolog or prolog.incomplete):
        own = [process for process in new if process.start_us >= prolog.at * _SECOND_US]
    elif prolog is None and start is not None:
        own = [process for process in new if began_in_run(process, start)]
        if any(arithmetic.may_be_by_a_slow_clock(one, start) and evidence.occupies(one) for one in new):
            raise _Unknown(notes.SHARED)
        if any(may_be_of_run(process, start) for process in new):
            missing_before_us.append(round((start + 1) * _SECOND_US))
    if (now.mps_servers | (prolog.mps_servers if prolog else frozenset())) - {process.pid for process in own}:
        raise _Unknown(notes.SHARED)  # the driver charges all work to a server that is older than the run
    if now.incomplete and not own:
        raise _Unknown(notes.NVML_ERROR)
    if now.incomplete:
        missing_before_us.append(evidence.END_OF_TIME_US)

    # Eviction goes in order of exit, so a survivor from before the run proves that all of ours are here.
    kept = bool(_survivors(readings, own, start))
    buffer_full = len(now.finished) >= DRIVER_KEEPS
    if buffer_full and not kept:
        missing_before_us.append(min(process.end_us for process in now.finished))
    truncated = bool(missing_before_us)
    if before and not buffer_full and _vanished(before, now) and before is prolog:
        raise _Unknown(notes.CLEARED)
    if before and before is previous and _was_wiped(before, now, kept=kept or buffer_full):
        # It may have happened between jobs, and a process of the run suggests that it did.
        if not own:
            raise _Unknown(notes.CLEARED)
        missing_before_us.append(min(process.start_us for process in own))
    return _OwnProcesses(own, known_max(missing_before_us), truncated, kept)


def _new_since(before: Snapshot | None, now: Snapshot, *, is_prolog: bool) -> list[Process]:
    # What still ran at an earlier Epilog may be this run's, if Slurm told that Epilog of the wrong GPUs.
    earlier = [] if before is None else (before.processes or ()) if is_prolog else before.finished
    seen = {process.key for process in earlier}
    return [process for process in now.processes or () if process.key not in seen]


def _clock_stepped(before: Snapshot, now: Snapshot, start: float | None) -> bool:
    seconds = seconds_between(before, now)
    return is_clock_step(now.at - before.at - seconds, 0 if start is None else min(seconds, now.at - start))


def _survivors(readings: HookSnapshots, own: list[Process], start: float | None) -> list[Process]:
    """The records of processes that had finished when the run began."""
    now, prolog, _ = readings
    before = readings.before
    finished_before = {process.key for process in before.finished} if before else set()
    began = prolog.at if prolog else start
    keys = {process.key for process in own}
    return [
        process
        for process in now.finished
        if process.key in finished_before
        or (began is not None and process.key not in keys and process.end_us <= (began + 1) * _SECOND_US)
    ]


def _vanished(before: Snapshot, now: Snapshot) -> bool:
    """Whether a record has gone. A reused pid replaces the older record, and so does not count."""
    pids = {process.pid for process in now.processes or ()}
    return not now.incomplete and any(process.pid not in pids for process in before.processes or ())


def _was_wiped(previous: Snapshot, now: Snapshot, *, kept: bool) -> bool:
    """Whether the GPU was reset or its records cleared at some time since the last Epilog."""
    was_reset = energy.counter_fell(previous.energy_millijoules, now.energy_millijoules)
    return was_reset or (not kept and _vanished(previous, now))


def _check_against_energy(readings: HookSnapshots, found: _OwnProcesses) -> None:
    now, _, previous = readings
    before = readings.before
    if before is None or before.unaccounted:
        return
    since = [
        arithmetic.after(process, round(before.at * _SECOND_US)) if process.pid in before.running else process
        for process in _new_since(before, now, is_prolog=False)
    ]
    evicted_until_us = found.missing_before_us if found.truncated else None
    if len(now.finished) >= DRIVER_KEEPS and len(since) >= DRIVER_KEEPS:
        evicted_until_us = known_max([evicted_until_us, min(process.end_us for process in now.finished)])
    if energy.shows_more_work(
        before,
        now,
        previous,
        list(filter(evidence.occupies, since)),
        records_were_kept=found.records_were_kept,
        unknown_seconds=max(0, (evicted_until_us or 0) / _SECOND_US - before.at),
    ):
        raise _Unknown(notes.UNRECORDED_WORK if found.records_were_kept else notes.CLEARED)


def _has_evidence(readings: HookSnapshots, found: _OwnProcesses) -> bool:
    """Whether something shows that the records tell the whole story."""
    now, prolog, previous = readings
    # A living process survives any clearing, so it counts only if it is a real part of the job.
    if found.records_were_kept or any(
        evidence.occupies(process) if process.pid in now.running else evidence.is_a_user(process)
        for process in found.own
    ):
        return True
    return prolog is not None and energy.shows_idle(prolog, now, previous)
