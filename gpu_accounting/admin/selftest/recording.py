"""What a selftest asked, and what the driver answered; and its form in the file of --save."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.fields import Fields
from gpu_accounting.node import snapshot as snapshots
from gpu_accounting.node.snapshot import Snapshot

VERSION = 1


class Order(NamedTuple):
    """One trial's load."""

    kind: str
    percent: int
    seconds: float
    mib: int = 0
    together: int = 1  # processes at once
    repeat: int = 1  # processes one after another

    @property
    def processes(self) -> int:
        return self.together * self.repeat


class Load(NamedTuple):
    """What one process did, by its own account. Its busy time is by the GPU's clock."""

    pid: int
    uuid: str
    cuda_version: int
    memory_total_mib: int
    launched: float
    began: float
    ended: float
    busy_seconds: float


class Sample(NamedTuple):
    """The whole GPU at one moment of a trial."""

    at: float
    utilization: int | None
    memory_used_mib: int | None
    power_watts: int | None
    process_count: int | None


class Trial(NamedTuple):
    order: Order
    before: Snapshot
    after: Snapshot
    loads: tuple[Load, ...] = ()
    samples: tuple[Sample, ...] = ()
    settle_seconds: float | None = None  # from the last exit until no record read as running
    skipped: str | None = None  # why it was not run


class Recording(NamedTuple):
    facts: dict[str, Any]  # about the machine; no verdict depends on them
    first: Snapshot
    trials: tuple[Trial, ...]
    stopped: str | None = None  # why the rest of the trials were not run


def encode(recording: Recording) -> str:
    trials = [
        {
            **trial._asdict(),
            "order": trial.order._asdict(),
            "before": snapshots.encode(trial.before),
            "after": snapshots.encode(trial.after),
            "loads": [load._asdict() for load in trial.loads],
            "samples": [sample._asdict() for sample in trial.samples],
        }
        for trial in recording.trials
    ]
    values = {"v": VERSION, **recording._asdict(), "first": snapshots.encode(recording.first)}
    return json.dumps({**values, "trials": trials}, separators=(",", ":")) + "\n"


def decode(data: bytes) -> Recording:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError("it is not JSON") from error
    fields = Fields(values)
    fields.require_version(VERSION)
    fields.child("facts")
    return Recording(
        values["facts"],
        snapshots.decode(values.get("first")),
        tuple(map(_read_trial, fields.items("trials"))),
        fields.maybe_text("stopped"),
    )


def read_load(values: object) -> Load:
    fields = Fields(values)
    return Load(
        fields.integer("pid"),
        fields.text("uuid"),
        fields.integer("cuda_version"),
        fields.integer("memory_total_mib"),
        *map(fields.number, ("launched", "began", "ended", "busy_seconds")),
    )


def _read_trial(values: Any) -> Trial:
    fields = Fields(values)
    order = fields.child("order")
    return Trial(
        Order(
            order.text("kind"),
            order.integer("percent"),
            order.number("seconds"),
            *map(order.integer, ("mib", "together", "repeat")),
        ),
        snapshots.decode(values.get("before")),
        snapshots.decode(values.get("after")),
        tuple(map(read_load, fields.items("loads"))),
        tuple(
            Sample(sample.number("at"), *map(sample.maybe_integer, Sample._fields[1:]))
            for sample in map(Fields, fields.items("samples"))
        ),
        fields.maybe_number("settle_seconds"),
        fields.maybe_text("skipped"),
    )
