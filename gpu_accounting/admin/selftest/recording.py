"""What a selftest asked, and what the driver answered; and its form in the file of --save."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpu_accounting.formats.codec import (
    DICT,
    INTEGER,
    NUMBER,
    TEXT,
    JsonObject,
    compact_json,
    load_json,
    optional,
    required,
    tuple_of,
)
from gpu_accounting.formats.parts import SNAPSHOT
from gpu_accounting.model.readings import Snapshot

VERSION = 1


class TrialLoad(NamedTuple):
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


class GpuSample(NamedTuple):
    """The whole GPU at one moment of a trial."""

    at: float
    utilization: int | None
    memory_used_mib: int | None
    power_watts: int | None
    process_count: int | None


class Trial(NamedTuple):
    order: TrialLoad
    before: Snapshot
    after: Snapshot
    loads: tuple[Load, ...] = ()
    samples: tuple[GpuSample, ...] = ()
    settle_seconds: float | None = None  # from the last exit until no record read as running
    skipped: str | None = None  # why it was not run


class Recording(NamedTuple):
    facts: dict[str, Any]  # about the machine; no verdict depends on them
    first: Snapshot
    trials: tuple[Trial, ...]
    stopped: str | None = None  # why the rest of the trials were not run


LOAD = JsonObject(
    Load,
    required("pid", INTEGER),
    required("uuid", TEXT),
    required("cuda_version", INTEGER),
    required("memory_total_mib", INTEGER),
    required("launched", NUMBER),
    required("began", NUMBER),
    required("ended", NUMBER),
    required("busy_seconds", NUMBER),
)
_TRIAL_LOAD = JsonObject(
    TrialLoad,
    required("kind", TEXT),
    required("percent", INTEGER),
    required("seconds", NUMBER),
    required("mib", INTEGER),
    required("together", INTEGER),
    required("repeat", INTEGER),
)
_SAMPLE = JsonObject(
    GpuSample,
    required("at", NUMBER),
    optional("utilization", INTEGER),
    optional("memory_used_mib", INTEGER),
    optional("power_watts", INTEGER),
    optional("process_count", INTEGER),
    whole=True,
)
_TRIAL = JsonObject(
    Trial,
    required("order", _TRIAL_LOAD),
    required("before", SNAPSHOT),
    required("after", SNAPSHOT),
    required("loads", tuple_of(LOAD)),
    required("samples", tuple_of(_SAMPLE)),
    optional("settle_seconds", NUMBER),
    optional("skipped", TEXT),
    whole=True,
)
_RECORDING = JsonObject(
    Recording,
    required("facts", DICT),
    required("first", SNAPSHOT),
    required("trials", tuple_of(_TRIAL)),
    optional("stopped", TEXT),
    whole=True,
)


def encode(recording: Recording) -> str:
    return compact_json({"v": VERSION, **_RECORDING.write(recording)}) + "\n"


def decode(data: bytes) -> Recording:
    return _RECORDING.read(load_json(data, VERSION))
