"""One row of a roll-up: its hours, their cost, and why some were not measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_accounting.core import mig, notes
from gpu_accounting.core.arithmetic import percent
from gpu_accounting.core.site import Site
from gpu_accounting.report.pieces import Kinds
from gpu_accounting.report.units import HOUR_MS, KWH_JOULES

RUNNING = "running"

_NO_RECORD_CAUSES = (RUNNING, notes.NO_RECORD, notes.MISSING_NODES, notes.MISSING_GPUS)
_RECORD_CAUSES = (
    notes.REBOOTED,
    notes.CLOCK_STEP,
    notes.UNRECORDED_WORK,
    notes.MANY_PROCESSES,
    notes.NO_EVIDENCE,
    notes.SHARED,
    notes.ACCOUNTING_OFF,
    notes.CLEARED,
    notes.PID_NAMESPACE,
    notes.TIMEOUT,
    notes.NVML_ERROR,
    notes.NODE_LOST,
    notes.TRUNCATED,
    notes.UNSUPPORTED,
    notes.MIG,
    notes.LEGACY,
)


@dataclass
class Group:
    jobs: int = 0
    gpu_ms: float = 0  # of whole GPUs, as are the times below
    measured_ms: float = 0
    busy_ms: float = 0
    slice_ms: float = 0
    unpriced_ms: float = 0
    cost: float | None = None
    energy_joules: float | None = None
    peak_memory_mib: int | None = None
    truncated: bool = False
    unmeasured_ms: Counter[str] = field(default_factory=Counter)

    def add(
        self, jobs: int, cell: Sequence[Any], kinds: Kinds, codes: set[str], rates: Mapping[str, float]
    ) -> None:
        gpu_ms, reported_ms, measured_ms, busy_ms, joules, peak_mib = cell
        self.jobs += jobs
        slice_ms = gpu_ms * sum(share for kind, share in kinds if mig.is_profile(kind))
        if not slice_ms and notes.MIG in codes:  # the site does not count GPUs by type
            slice_ms = gpu_ms if not measured_ms else reported_ms - measured_ms
        self.slice_ms += slice_ms
        self.gpu_ms += gpu_ms - slice_ms
        self.measured_ms += measured_ms
        self.busy_ms += busy_ms
        self.truncated |= notes.TRUNCATED in codes
        if joules is not None:
            self.energy_joules = (self.energy_joules or 0) + joules
        if peak_mib is not None:
            self.peak_memory_mib = max(self.peak_memory_mib or 0, peak_mib)
        for kind, share in kinds:
            # A slice is never charged as a whole GPU for want of a rate of its own.
            is_slice = mig.is_profile(kind) or (not kind and slice_ms)
            rate = rates.get(kind.lower(), None if is_slice else rates.get("default"))
            if rate is None:
                self.unpriced_ms += gpu_ms * share
            else:
                self.cost = (self.cost or 0) + gpu_ms * share / HOUR_MS * rate
        unmeasured_ms = max(0, gpu_ms - slice_ms - measured_ms)
        unreported_ms = min(unmeasured_ms, max(0, gpu_ms - reported_ms))
        for causes, part in [
            (_NO_RECORD_CAUSES, unreported_ms),
            (_RECORD_CAUSES, unmeasured_ms - unreported_ms),
        ]:
            if part >= 1:
                self.unmeasured_ms[next((code for code in causes if code in codes), causes[-1])] += part

    def figures(self, site: Site) -> dict[str, Any]:
        kwh = None if self.energy_joules is None else self.energy_joules / KWH_JOULES
        known = self.measured_ms > 0
        return {
            "jobs": self.jobs,
            "gpu_hours": self.gpu_ms / HOUR_MS,
            "measured_gpu_hours": self.measured_ms / HOUR_MS,
            "busy_gpu_hours": self.busy_ms / HOUR_MS if known else None,
            "idle_gpu_hours": (self.measured_ms - self.busy_ms) / HOUR_MS if known else None,
            "utilization": percent(self.busy_ms, self.measured_ms),
            "peak_memory_mib": self.peak_memory_mib,
            "kwh": kwh,
            "cost": self.cost,
            "co2_kg": None
            if kwh is None or site.co2_grams_per_kwh is None
            else kwh * site.co2_grams_per_kwh / 1000,
            "slice_hours": self.slice_ms / HOUR_MS,
            "unpriced_hours": self.unpriced_ms / HOUR_MS,
            "unmeasured_gpu_hours": {code: ms / HOUR_MS for code, ms in self.unmeasured_ms.most_common()},
            "notes": [notes.TRUNCATED] if self.truncated else [],
        }
