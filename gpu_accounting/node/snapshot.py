"""What the driver says of one GPU at one moment."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from gpu_accounting.core.fields import Fields
from gpu_accounting.core.record import (
    Identity,
    Process,
    known_fields,
    read_identity,
    read_processes,
    write_processes,
)


class Snapshot(NamedTuple):
    identity: Identity
    at: float
    processes: tuple[Process, ...] | None = None  # None: they could not be listed, and `notes` says why
    running: frozenset[int] = frozenset()  # the pids among them that have not finished
    incomplete: bool = False  # some of the listed processes could not be read
    switched_on: bool = False  # accounting was off until this very reading
    mps_servers: frozenset[int] = frozenset()
    energy_millijoules: int | None = None
    power_watts: int | None = None
    divisions: int | None = None
    notes: frozenset[str] = frozenset()
    problem: str | None = None  # for the log
    uptime: float | None = None  # CLOCK_BOOTTIME at `at`, which no setting of the clock moves
    unaccounted: frozenset[int] = frozenset()  # pids that are on the GPU, though it has no record of them
    unconstrained: bool = False  # Slurm does not keep the node's jobs to their own GPUs
    lowest_watts: int | None = None  # the least that any hook has seen it draw since the node started
    mode_refused: bool = False  # the driver would not switch accounting on

    @property
    def finished(self) -> list[Process]:
        return [process for process in self.processes or () if process.pid not in self.running]


class Gauge(NamedTuple):
    """What a GPU or MIG slice is doing at one moment. None is unknown."""

    utilization: int | None = None  # of the whole GPU, over the driver's last sample period
    memory_used_mib: int | None = None  # drivers before 510 include what they keep for themselves
    processes: dict[int, int | None] | None = None  # the MiB that each living pid holds
    # The mean of the driver's own samples since the watcher's last look, if they cover all of that time.
    mean_utilization: float | None = None


def seconds_between(before: Snapshot, now: Snapshot) -> float:
    """Whatever was done to the clock meanwhile, as far as the snapshots can tell."""
    if before.uptime is None or now.uptime is None:
        return now.at - before.at
    return now.uptime - before.uptime


def unread(identity: Identity, note: str, problem: str | None = None) -> Snapshot:
    return Snapshot(identity, time.time(), notes=frozenset({note}), problem=problem)


def encode(snapshot: Snapshot) -> dict[str, Any]:
    values = {**snapshot.identity._asdict(), **snapshot._asdict(), "identity": None}
    values.update(write_processes(snapshot.processes))
    return known_fields({key: sorted(v) if isinstance(v, frozenset) else v for key, v in values.items()})


def decode(values: object) -> Snapshot:
    fields = Fields(values)
    return Snapshot(
        identity=read_identity(fields),
        at=fields.number("at"),
        processes=read_processes(fields),
        running=frozenset(fields.items("running")),
        incomplete=fields.flag("incomplete"),
        switched_on=fields.flag("switched_on"),
        mps_servers=frozenset(fields.items("mps_servers")),
        energy_millijoules=fields.maybe_integer("energy_millijoules"),
        power_watts=fields.maybe_integer("power_watts"),
        divisions=fields.maybe_integer("divisions"),
        notes=fields.words("notes"),
        problem=fields.maybe_text("problem"),
        uptime=fields.maybe_number("uptime"),
        unaccounted=frozenset(fields.items("unaccounted") if "unaccounted" in fields else ()),
        unconstrained=fields.flag("unconstrained"),
        lowest_watts=fields.maybe_integer("lowest_watts"),
        mode_refused=fields.flag("mode_refused"),
    )
