"""One row of a roll-up: its hours, their cost, and why some were not measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from gpu_accounting.model import notes
from gpu_accounting.model.arithmetic import percent
from gpu_accounting.model.metrics import Totals, add
from gpu_accounting.model.sums import Kinds
from gpu_accounting.site_config import Site
from gpu_accounting.slurm.gres import is_mig_profile
from gpu_accounting.units import HOUR_MS


@dataclass
class Group:
    jobs: int = 0
    totals: Totals = field(default_factory=Totals)
    slice_ms: float = 0  # of the totals' GPU time
    unpriced_ms: float = 0
    cost: float | None = None
    unmeasured_ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by cause

    def add(
        self, jobs: int, totals: Totals, reported_ms: float, kinds: Kinds, rates: Mapping[str, float]
    ) -> None:
        """Add runs that have the same kinds of GPU and the same notes."""
        gpu_ms: float = totals.gpu_ms or 0
        measured_ms = totals.measured_ms
        slice_ms: float = gpu_ms * sum(share for kind, share in kinds if is_mig_profile(kind))
        if not slice_ms and notes.MIG in totals.notes:  # the site does not count GPUs by type
            slice_ms = gpu_ms if not measured_ms else reported_ms - measured_ms
        self.jobs += jobs
        self.totals = add([self.totals, totals])
        self.slice_ms += slice_ms
        for kind, share in kinds:
            # A slice is never charged as a whole GPU for want of a rate of its own.
            is_slice = is_mig_profile(kind) or (not kind and slice_ms)
            rate = rates.get(kind.lower(), None if is_slice else rates.get("default"))
            if rate is None:
                self.unpriced_ms += gpu_ms * share
            else:
                self.cost = (self.cost or 0) + gpu_ms * share / HOUR_MS * rate
        unmeasured_ms = max(0, gpu_ms - slice_ms - measured_ms)
        unreported_ms = min(unmeasured_ms, max(0, gpu_ms - reported_ms))
        for causes, part in [
            (notes.UNREPORTED_HOURS, unreported_ms),
            (notes.UNMEASURED_HOURS, unmeasured_ms - unreported_ms),
        ]:
            if part >= 1:
                *_, last = causes
                self.unmeasured_ms[next((code for code in causes if code in totals.notes), last)] += part

    def figures(self, site: Site) -> dict[str, Any]:
        """Its row. CSV goes by this order, and a metric that is not placed here comes last."""
        totals, listed = self.totals, self.totals.listed()
        busy_ms, kwh = totals.busy_ms or 0, listed["kwh"]
        is_measured = totals.measured_ms > 0
        largest_first = sorted(self.unmeasured_ms.items(), key=itemgetter(1), reverse=True)
        row = {
            "jobs": self.jobs,
            "gpu_hours": ((totals.gpu_ms or 0) - self.slice_ms) / HOUR_MS,
            "measured_gpu_hours": listed["measured_gpu_hours"],
            "busy_gpu_hours": busy_ms / HOUR_MS if is_measured else None,
            "idle_gpu_hours": (totals.measured_ms - busy_ms) / HOUR_MS if is_measured else None,
            "utilization": percent(busy_ms, totals.measured_ms),
            "peak_memory_mib": listed["peak_memory_mib"],
            "kwh": kwh,
            "cost": self.cost,
            "co2_kg": None
            if kwh is None or site.co2_grams_per_kwh is None
            else kwh * site.co2_grams_per_kwh / 1000,
            "slice_hours": self.slice_ms / HOUR_MS,
            "unpriced_hours": self.unpriced_ms / HOUR_MS,
            "unmeasured_gpu_hours": {code: milliseconds / HOUR_MS for code, milliseconds in largest_first},
            "notes": sorted(totals.notes & {notes.TRUNCATED}),
        }
        return {**row, **{key: value for key, value in listed.items() if key not in row}}
