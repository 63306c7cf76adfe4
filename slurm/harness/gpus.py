"""Descriptions of stand-in GPUs, and of the loads that gpu-load put on them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4


@dataclass(frozen=True)
class MigSlice:
    name: str = "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    uuid: str = field(default_factory=lambda: f"MIG-{uuid4()}")
    memory_mib: int = 4864


@dataclass(frozen=True)
class Gpu:
    """None for serial, memory_mib, power_limit_watts or accounting means "not supported"."""

    name: str | bytes = "NVIDIA A100-SXM4-40GB"
    uuid: str = field(default_factory=lambda: f"GPU-{uuid4()}")
    serial: str | None = field(default_factory=lambda: str(uuid4().int)[:13])
    minor: int | None = None  # None: its NVML index
    memory_mib: int | None = 40960
    power_limit_watts: int | None = 400
    idle_watts: int = 50
    energy: bool = True  # whether it has the counter
    accounting: bool | None = False
    persistence: bool = True
    mig_capable: bool = True
    mig_slices: Sequence[MigSlice] = ()
    speed: int = 10  # CUDA numbers faster GPUs first
    gpm: bool = False  # whether it answers for SM and tensor activity, as Hopper and later do
    samples: bool = True  # whether it answers nvmlDeviceGetSamples
    reserved_mib: int = 512  # what the driver keeps for itself
    loses_peaks: bool = False  # a finished process has a peak of 0

    def joules(self, seconds: float, busy_seconds: float = 0) -> float:
        """What the counter gains in `seconds`, given the sum of lifetime times utilisation."""
        load_watts = max((self.power_limit_watts or 0) - self.idle_watts, 0)
        return self.idle_watts * seconds + load_watts * busy_seconds


def captured(model: str, **changes: Any) -> Gpu:
    """A card with the sizes, idle draw and habits that public output from a real one shows."""
    name, memory_mib, reserved_mib, idle_watts, limit_watts = {
        "H100": ("NVIDIA H100 80GB HBM3", 81559, 479, 70, 700),
        "H200": ("NVIDIA H200", 143771, 614, 78, 700),
        "L40S": ("NVIDIA L40S", 46068, 609, 37, 350),
    }[model]
    is_ada = model == "L40S"
    gpu = Gpu(
        name=name,
        memory_mib=memory_mib,
        reserved_mib=reserved_mib,
        idle_watts=idle_watts,
        power_limit_watts=limit_watts,
        mig_capable=not is_ada,
        gpm=not is_ada,
        loses_peaks=is_ada,
    )
    return replace(gpu, **changes)


@dataclass(frozen=True)
class Load:
    """What one gpu-load did on one GPU, by its own account."""

    pid: int
    uuid: str
    start_us: int
    utilization: int
    memory_utilization: int
    peak_memory_mib: int
    milliseconds: int | None  # None if it was killed, or is still running


def loads(output: str) -> list[Load]:
    """The loads in a job's output. A line printed at exit replaces the one printed at the start."""
    found = (Load(**json.loads(line)) for line in output.splitlines() if line.startswith('{"pid": '))
    return list({(load.uuid, load.pid, load.start_us): load for load in found}.values())
