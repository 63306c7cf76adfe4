"""How far a utilisation can be trusted. Whatever marks one, or calls a run under-used, asks here."""

from __future__ import annotations

from typing import NamedTuple

from gpu_accounting.model import notes
from gpu_accounting.model.metrics import Totals

WHOLE_SHARE = 0.95


class Trust(NamedTuple):
    is_whole: bool  # it is known, and covers nearly all of the allocation
    highest: float  # what it would be had all unmeasured time been busy, and with no rounding down

    def is_below(self, percent: float) -> bool:
        return self.highest < percent


def of(totals: Totals) -> Trust:
    if totals.busy_ms is None or not totals.measured_ms or not totals.gpu_ms:
        return Trust(False, float("inf"))
    unmeasured_ms = max(0, totals.gpu_ms - totals.measured_ms)
    if notes.MISSING_NODES in totals.notes and not unmeasured_ms:  # Slurm does not say what those nodes held
        return Trust(False, float("inf"))
    busy_ms = max(totals.busy_ms, totals.busy_upper_ms or 0)
    return Trust(covers(totals.measured_ms, totals.gpu_ms), 100 * (busy_ms + unmeasured_ms) / totals.gpu_ms)


def covers(measured: float, allocated: float) -> bool:
    return measured >= WHOLE_SHARE * allocated
