"""A record: what one node measured of one run, and its form in the spool."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.fields import Fields

VERSION = 2  # a record that owes nothing to the watcher is written as version 1
_LONGEST_CLUSTER = 54  # its tables' names must fit into 64 letters
DRIVER_KEEPS = 128  # finished processes for each GPU; the earliest to exit goes first

# A node's record of a run that has ended, of one whose Epilog never came, and of one that goes on.
FINAL = "final"
NODE_LOST = "node_lost"
INTERIM = "interim"


class Process(NamedTuple):
    """One process on one GPU, as the driver accounted for it. None is the driver's "not available"."""

    pid: int
    start_us: int
    milliseconds: int
    utilization: int | None
    memory_utilization: int | None
    peak_memory_mib: int | None
    step: str | None = None  # only the watcher can tell
    # `utilization` before it was rounded down, from a driver that has the v2 statistics.
    exact_utilization: float | None = None

    @property
    def end_us(self) -> int:
        return self.start_us + self.milliseconds * 1000

    @property
    def key(self) -> tuple[int, int]:
        """Tells processes of one GPU apart, since pids are reused."""
        return self.pid, self.start_us


class Identity(NamedTuple):
    """Which GPU or MIG slice it is, and how large."""

    index: int | None = None  # type: ignore[assignment]  # hides tuple.index
    minor: int | None = None
    uuid: str | None = None
    serial: str | None = None
    name: str | None = None
    memory_total_mib: int | None = None
    power_limit_watts: int | None = None
    driver_version: str | None = None


class Figures(NamedTuple):
    """What all of a GPU's processes come to, listed or not."""

    process_count: int | None = None
    busy_ms: int | None = None
    peak_memory_mib: int | None = None
    peak_memory_upper_mib: int | None = None
    first_start: int | None = None
    last_end: int | None = None
    known_ms: int | None = None  # how much of the run `busy_ms` is about; None if all of it
    doubt_ms: int | None = None  # the most work that may be missing from `busy_ms`, rounding aside
    rounding_ms: int | None = None  # and the most that rounding down may have hidden
    most_at_once: int | None = None  # of the processes whose utilisation was rounded


class Activity(NamedTuple):
    """What the watcher's samples show of one GPU. The two series divide `milliseconds` evenly."""

    start: int
    milliseconds: int
    utilization: tuple[int | None, ...]
    memory_mib: tuple[int | None, ...]
    idle_seconds: int  # for how long, at the end, it had been seen to do nothing
    longest_idle_seconds: int
    sm_activity: float | None = None
    tensor_activity: float | None = None


class GpuRecord(NamedTuple):
    identity: Identity
    processes: tuple[Process, ...] | None  # None: unknown. Empty: the GPU was not used.
    energy_millijoules: int | None = None
    notes: frozenset[str] = frozenset()
    # How many shards or MPS units gres.conf divides the GPU into; 0 if it does, into an unknown number.
    divisions: int | None = None
    # Another job was seen on this divided GPU during the run.
    contended: bool = False
    # The node knew no start time, so some processes may be from before the run.
    unfiltered: bool = False
    # These are the watcher's. With `figures`, `processes` may be only some of them.
    figures: Figures | None = None
    activity: Activity | None = None
    own: GpuRecord | None = None  # what stands in its place if the job had only a share of the GPU
    # Slurm does not keep the node's jobs to their own GPUs.
    unconstrained: bool = False
    # Processes that ended before this moment may be missing.
    missing_before_us: int | None = None
    # When the node started, where no Prolog has run since.
    booted_at: int | None = None


class Record(NamedTuple):
    cluster: str
    job_id: int
    node: str
    epilog_at: float  # by the node's clock, as are prolog_at and follows
    gpus: tuple[GpuRecord, ...]
    node_count: int = 1
    user: str | None = None
    start: int | None = None  # by Slurm's clock; hooks get it from 23.02
    sluid: int | None = None  # hooks get it from 25.11
    prolog_at: float | None = None
    follows: float | None = None  # when an earlier Epilog of the same job id ran on these GPUs
    mps_percent: int | None = None
    kind: str = FINAL  # in any other, epilog_at is the moment up to which it goes
    renewed_seconds: int | None = None  # when an interim record's successor is due


def known_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Stored forms leave out what is unknown, to stay small."""
    return {key: value for key, value in values.items() if value is not None and value is not False}


def read_processes(fields: Fields) -> tuple[Process, ...] | None:
    if "processes" not in fields:
        return None
    processes = tuple(map(_read_process, fields.items("processes")))
    if "steps" in fields:
        steps = _beside(fields, "steps", len(processes))
        processes = tuple(p._replace(step=one.maybe_text("steps")) for p, one in zip(processes, steps))
    if "exact_utilizations" in fields:
        shares = _beside(fields, "exact_utilizations", len(processes))
        processes = tuple(
            process._replace(exact_utilization=one.maybe_number("exact_utilizations"))
            for process, one in zip(processes, shares)
        )
    return processes


def _beside(fields: Fields, key: str, count: int) -> list[Fields]:
    """The items of a list that has one for each process."""
    if len(fields.items(key)) != count:
        raise FormatError(f"{key} is not valid")
    return [Fields({key: item}) for item in fields.items(key)]


def write_processes(processes: Sequence[Process] | None) -> dict[str, Any]:
    """Later fields stand apart, since readers may count on a process being a list of six."""
    steps = [process.step for process in processes or ()]
    shares = [process.exact_utilization for process in processes or ()]
    return {
        "processes": processes and [process[:6] for process in processes],
        "steps": steps if any(steps) else None,
        "exact_utilizations": shares if shares.count(None) < len(shares) else None,
    }


def _read_process(values: object) -> Process:
    if not isinstance(values, list):
        raise FormatError("a process is not a list")
    # The usual case, checked at once: an Epilog reads thousands of these while the node waits.
    if len(values) == 6 and set(map(type, values)) == {int} and min(values) >= 0 and max(values) < 2**64:
        return Process(*values)
    fields = Fields(dict(zip(Process._fields, values)))
    return Process(
        fields.integer("pid"),
        fields.integer("start_us"),
        fields.integer("milliseconds"),
        fields.maybe_integer("utilization"),
        fields.maybe_integer("memory_utilization"),
        fields.maybe_integer("peak_memory_mib"),
    )


def write_activity(activity: Activity | None) -> dict[str, Any] | None:
    return known_fields(activity._asdict()) if activity else None


def read_activity(holder: Fields) -> Activity | None:
    if "activity" not in holder:
        return None
    fields = holder.child("activity")
    return Activity(
        fields.integer("start"),
        fields.integer("milliseconds"),
        fields.series("utilization"),
        fields.series("memory_mib"),
        fields.integer("idle_seconds"),
        fields.integer("longest_idle_seconds"),
        fields.maybe_number("sm_activity"),
        fields.maybe_number("tensor_activity"),
    )


def read_identity(fields: Fields) -> Identity:
    return Identity(
        fields.maybe_integer("index"),
        fields.maybe_integer("minor"),
        fields.maybe_text("uuid"),
        fields.maybe_text("serial"),
        fields.maybe_text("name"),
        fields.maybe_integer("memory_total_mib"),
        fields.maybe_integer("power_limit_watts"),
        fields.maybe_text("driver_version"),
    )


def encode(record: Record) -> bytes:
    values = {"v": VERSION, **record._asdict(), "gpus": list(map(_write_gpu, record.gpus))}
    if record.kind == FINAL and not any(gpu.figures or gpu.activity or gpu.own for gpu in record.gpus):
        values.update(v=1, kind=None)
    return json.dumps(known_fields(values), separators=(",", ":")).encode() + b"\n"


def _write_gpu(gpu: GpuRecord) -> dict[str, Any]:
    return known_fields(
        {
            **gpu.identity._asdict(),
            **gpu._asdict(),
            "identity": None,
            **write_processes(gpu.processes),
            "notes": sorted(gpu.notes),
            "figures": known_fields(gpu.figures._asdict()) if gpu.figures else None,
            "activity": write_activity(gpu.activity),
            "own": _write_gpu(gpu.own) if gpu.own else None,
        }
    )


def decode(data: bytes) -> Record:
    try:
        fields = Fields(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise FormatError("it is not a JSON object") from error
    fields.require_version(VERSION)
    kind = fields.maybe_text("kind") or FINAL
    if kind not in (FINAL, NODE_LOST, INTERIM):
        raise FormatError("kind is not valid")
    cluster = fields.text("cluster")
    if len(cluster) > _LONGEST_CLUSTER or not cluster.isprintable():
        raise FormatError("cluster is not valid")
    return Record(
        cluster=cluster,
        job_id=fields.integer("job_id"),
        node=fields.text("node"),
        epilog_at=fields.number("epilog_at"),
        gpus=tuple(_read_gpu(Fields(gpu)) for gpu in fields.items("gpus")),
        node_count=fields.integer("node_count"),
        user=fields.maybe_text("user"),
        start=fields.maybe_integer("start"),
        sluid=fields.maybe_integer("sluid"),
        prolog_at=fields.maybe_number("prolog_at"),
        follows=fields.maybe_number("follows"),
        mps_percent=fields.maybe_integer("mps_percent"),
        kind=kind,
        renewed_seconds=fields.maybe_integer("renewed_seconds"),
    )


def _read_gpu(fields: Fields) -> GpuRecord:
    return GpuRecord(
        identity=read_identity(fields),
        processes=read_processes(fields),
        energy_millijoules=fields.maybe_integer("energy_millijoules"),
        notes=fields.words("notes"),
        divisions=fields.maybe_integer("divisions"),
        contended=fields.flag("contended"),
        unfiltered=fields.flag("unfiltered"),
        figures=Figures(*map(fields.child("figures").maybe_integer, Figures._fields))
        if "figures" in fields
        else None,
        activity=read_activity(fields),
        own=_read_gpu(fields.child("own")) if "own" in fields else None,
        unconstrained=fields.flag("unconstrained"),
        missing_before_us=fields.maybe_integer("missing_before_us"),
        booted_at=fields.maybe_integer("booted_at"),
    )
