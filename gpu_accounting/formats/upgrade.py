"""All that is known of older stored versions. What is read passes through here, and comes out as today's.

The ledger's tables are upgraded by db/migrations. Keys that an older file lacks need nothing here: their
codecs give a value for an absent key.
"""

from __future__ import annotations

from typing import Any

from gpu_accounting.model import arithmetic, notes
from gpu_accounting.model.measure import measure_gpu
from gpu_accounting.model.metrics import WHOLE, Totals
from gpu_accounting.model.record import FINAL, GpuRecord, Record
from gpu_accounting.model.usage import GpuUsage, Usage
from gpu_accounting.slurm.runs import Run

# With one of these notes, nothing but the absence of processes said that a run was idle.
UNWITNESSED = frozenset({notes.NO_PROLOG, notes.LEGACY})


_ALWAYS_MS = 2**53


def record_object(values: dict[str, Any]) -> dict[str, Any]:
    """Today's JSON of a record. Version 1 had only final records, and no key for the kind."""
    return {**values, "kind": FINAL} if values["v"] < 2 else values


def record(stored: Record) -> Record:
    """Today's record. The watcher of 0.1 said that records were lost, but not for how long."""

    def gpu(one: GpuRecord) -> GpuRecord:
        if one.figures and one.figures.doubt_ms is None and notes.TRUNCATED in one.notes:
            one = one._replace(figures=one.figures._replace(doubt_ms=_ALWAYS_MS))
        return one._replace(own=one.own and gpu(one.own))

    return stored._replace(gpus=tuple(map(gpu, stored.gpus)))


def may_change(totals: Totals) -> bool:
    """Whether `usage` may change the measured and busy time of a run with these totals."""
    is_unwitnessed = totals.peak_memory_mib == 0 and not UNWITNESSED.isdisjoint(totals.notes)
    return notes.TRUNCATED in totals.notes or is_unwitnessed


def usage(stored: Usage, run: Run) -> Usage:
    """Today's figures, from a comment or the ledger.

    Those of 0.1 have a busy time without an upper end, and were not held to the rule that idle time needs
    evidence. They are judged by it as far as they tell. The queries in sql/ apply the same two tests.
    """
    reported = stored.reported
    if not _is_unjudged(reported):
        return stored
    if reported.peak_memory_mib == 0 and not reported.busy_ms and reported.notes & UNWITNESSED:
        return stored.with_each_gpu(_without_evidence)
    judged = stored.with_each_gpu(lambda gpu: _rejudged(gpu, run))
    if may_change(reported):
        return judged
    return judged._replace(reported=reported._replace(busy_upper_ms=judged.reported.busy_upper_ms))


def _is_unjudged(totals: Totals) -> bool:
    return totals.busy_ms is not None and totals.busy_upper_ms is None


def _without_evidence(gpu: GpuUsage) -> GpuUsage:
    if not _is_unjudged(gpu.totals):
        return gpu
    totals = gpu.totals.unmeasured()._replace(
        peak_memory_mib=None, peak_memory_upper_mib=None, notes=gpu.totals.notes | {notes.NO_EVIDENCE}
    )
    return GpuUsage(gpu.identity, totals)


def _rejudged(gpu: GpuUsage, run: Run) -> GpuUsage:
    totals = gpu.totals
    if not _is_unjudged(totals):
        return gpu
    busy_ms = totals.busy_ms or 0
    if notes.TRUNCATED in totals.notes and busy_ms < (1 - arithmetic.IGNORED_DOUBT) * totals.measured_ms:
        if not gpu.processes or gpu.activity or totals.milligpus != WHOLE or notes.LEGACY in totals.notes:
            return gpu._replace(totals=totals.unmeasured(), first_start=None)
        again = measure_gpu(
            GpuRecord(gpu.identity, gpu.processes, notes=totals.notes), totals.gpu_ms or 0, run.start
        )
        return again._replace(totals=again.totals._replace(energy_joules=totals.energy_joules))
    if gpu.processes is not None and len(gpu.processes) == gpu.process_count:
        rounding_ms = arithmetic.rounding_ms(gpu.processes)
    else:
        rounding_ms = (gpu.process_count or 1) * totals.measured_ms / 100
    upper_ms = min(totals.measured_ms, busy_ms + round(rounding_ms))
    return gpu._replace(totals=totals._replace(busy_upper_ms=upper_ms))
