"""A record: what one node measured of one run, and its form in the spool."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.fields import Fields

VERSION = 1


class Process(NamedTuple):
    """One process on one GPU, as the driver accounted for it. None is the driver's "not available"."""

    pid: int
    start_us: int
    milliseconds: int
    utilization: int | None
    memory_utilization: int | None
    peak_memory_mib: int | None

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


def known_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Stored forms leave out what is unknown, to stay small."""
    return {key: value for key, value in values.items() if value is not None and value is not False}


def read_processes(fields: Fields) -> tuple[Process, ...] | None:
    if "processes" not in fields:
        return None
    return tuple(map(_read_process, fields.items("processes")))


def _read_process(values: object) -> Process:
    if not isinstance(values, list):
        raise FormatError("a process is not a list")
    fields = Fields(dict(zip(Process._fields, values)))
    return Process(
        fields.integer("pid"),
        fields.integer("start_us"),
        fields.integer("milliseconds"),
        fields.maybe_integer("utilization"),
        fields.maybe_integer("memory_utilization"),
        fields.maybe_integer("peak_memory_mib"),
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
    )


def encode(record: Record) -> bytes:
    gpus = [
        known_fields(
            {**gpu.identity._asdict(), **gpu._asdict(), "identity": None, "notes": sorted(gpu.notes)}
        )
        for gpu in record.gpus
    ]
    values = known_fields({"v": VERSION, **record._asdict(), "gpus": gpus})
    return json.dumps(values, separators=(",", ":")).encode() + b"\n"


def decode(data: bytes) -> Record:
    try:
        fields = Fields(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise FormatError("it is not a JSON object") from error
    fields.require_version(VERSION)
    return Record(
        cluster=fields.text("cluster"),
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
    )
