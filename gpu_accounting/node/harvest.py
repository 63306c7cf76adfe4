"""Which of a GPU's processes are the run's, and whether they are all of them. Pure."""

from __future__ import annotations

from gpu_accounting.core import notes
from gpu_accounting.core.arithmetic import began_in_run, may_be_of_run
from gpu_accounting.core.record import DRIVER_KEEPS, GpuRecord, Identity, Process
from gpu_accounting.node.snapshot import Snapshot

# A GPU with no record that drew this much of its power limit above idle was not idle.
_WORKING_SHARE_OF_LIMIT = 0.2
_SETTLED_SECONDS = 30


class _Unknown(Exception):
    """The run's processes cannot be told. The argument is the note that says why."""


def harvest(
    now: Snapshot, prolog: Snapshot | None, previous: Snapshot | None, start: float | None
) -> GpuRecord:
    """Compare the Epilog's snapshot with the Prolog's, or else with the previous Epilog's.

    `start` is the run's, by this node's clock, where Slurm tells hooks.
    """
    found = set(now.notes)
    energy = None
    if prolog is None:
        if notes.MIG not in found:
            found.add(notes.NO_PROLOG)
    elif prolog.energy_millijoules is None:
        found |= prolog.notes & {notes.NVML_ERROR, notes.TIMEOUT}
    elif now.energy_millijoules is not None and now.energy_millijoules >= prolog.energy_millijoules:
        energy = now.energy_millijoules - prolog.energy_millijoules
    try:
        processes, complete = _processes(now, prolog, previous, start)
        if not processes and prolog and _drew_working_power(energy, now, prolog):
            raise _Unknown(notes.CLEARED)
        if not complete:
            found.add(notes.TRUNCATED)
    except _Unknown as cause:
        processes = None
        found.update(cause.args)
    return GpuRecord(
        identity=_identity(now, prolog),
        processes=processes,
        energy_millijoules=None if notes.SHARED in found else energy,
        notes=frozenset(found),
        divisions=prolog.divisions if prolog and now.divisions is None else now.divisions,
        unfiltered=prolog is None and start is None,
    )


def _identity(now: Snapshot, prolog: Snapshot | None) -> Identity:
    """A GPU that is lost by the Epilog is still named as the Prolog saw it."""
    earlier = prolog.identity if prolog else Identity()
    return Identity._make(old if new is None else new for new, old in zip(now.identity, earlier))


def _processes(
    now: Snapshot, prolog: Snapshot | None, previous: Snapshot | None, start: float | None
) -> tuple[tuple[Process, ...], bool]:
    """The run's processes, and whether none is missing."""
    if prolog and _counter_fell(prolog, now):
        raise _Unknown(notes.CLEARED)
    if now.processes is None:
        raise _Unknown
    if now.switched_on or (prolog and notes.ACCOUNTING_OFF in prolog.notes):
        raise _Unknown(notes.ACCOUNTING_OFF)
    before = prolog if prolog and prolog.processes is not None else previous
    seen = {process.key for process in before.processes or ()} if before else set()
    if prolog is None and previous:
        # What still ran at that Epilog may be this run's, if Slurm told it of the wrong GPUs.
        seen = {process.key for process in previous.finished}
    new = [process for process in now.processes if process.key not in seen]
    doubtful = False
    if prolog is not None and (before is not prolog or prolog.incomplete):
        new = [process for process in new if process.start_us >= prolog.at * 1_000_000]
    elif prolog is None and start is not None:
        doubtful = any(may_be_of_run(process, start) for process in new)
        new = [process for process in new if began_in_run(process, start)]
    if (now.mps_servers | (prolog.mps_servers if prolog else frozenset())) - {process.pid for process in new}:
        raise _Unknown(notes.SHARED)  # the driver charges all work to a server that is older than the run
    if now.incomplete and not new:
        raise _Unknown(notes.NVML_ERROR)

    buffer_full = len(now.finished) >= DRIVER_KEEPS
    # Without a Prolog the clearing may have come between jobs, and new processes suggest that it did.
    if before and not buffer_full and _vanished(before, now) and (before is prolog or not new):
        raise _Unknown(notes.CLEARED)
    # Eviction goes in order of exit, so a survivor from before the run proves that all of ours are here.
    outlived = (
        {process.key for process in before.processes or () if process.pid in before.running}
        if before
        else set()
    )
    survivors = {process.key for process in now.finished} - {process.key for process in new} - outlived
    return tuple(new), not now.incomplete and not doubtful and (not buffer_full or bool(survivors))


def _counter_fell(before: Snapshot, now: Snapshot) -> bool:
    first, last = before.energy_millijoules, now.energy_millijoules
    return first is not None and last is not None and last < first


def _vanished(before: Snapshot, now: Snapshot) -> bool:
    """A reused pid replaces the older record, so only a pid that is gone altogether counts."""
    pids = {process.pid for process in now.processes or ()}
    return not now.incomplete and any(process.pid not in pids for process in before.processes or ())


def _drew_working_power(energy_millijoules: int | None, now: Snapshot, prolog: Snapshot) -> bool:
    """Where another tool clears after every job, the Prolog finds no record whose loss would show it."""
    seconds, limit = now.at - prolog.at, now.identity.power_limit_watts
    if energy_millijoules is None or not limit or seconds < _SETTLED_SECONDS or prolog.finished:
        return False
    idle_watts = limit / 2 if prolog.power_watts is None else prolog.power_watts
    return energy_millijoules / 1000 / seconds > idle_watts + _WORKING_SHARE_OF_LIMIT * limit
