"""Figures that were stored before idle time needed evidence, judged by today's rule as far as they tell.

Such figures have a busy time without an upper end. The queries in sql/ apply the same two tests.
"""

from __future__ import annotations

from collections.abc import Callable

from gpu_accounting.core import arithmetic, notes
from gpu_accounting.core.measure import measure_gpu
from gpu_accounting.core.record import GpuRecord, Identity
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import WHOLE, GpuUsage, NodeUsage, Totals, Usage, add

# With one of these notes, nothing but the absence of processes said that a run was idle.
UNWITNESSED = frozenset({notes.NO_PROLOG, notes.LEGACY})
EMPTY_ARRAY = frozenset({notes.LEGACY, notes.NO_EVIDENCE})


def rejudged(usage: Usage, run: Run) -> Usage:
    reported = usage.reported
    if not _is_unjudged(reported):
        return usage
    if reported.peak_memory_mib == 0 and not reported.busy_ms and reported.notes & UNWITNESSED:
        return _changed(usage, _without_evidence)
    return _changed(usage, lambda gpu: _rejudged(gpu, run))


def with_empty_arrays_as_idle(usage: Usage) -> Usage:
    """For a site that knows that accounting was on while the IU script ran."""

    def idle(gpu: GpuUsage) -> GpuUsage:
        if not gpu.totals.notes >= EMPTY_ARRAY:
            return gpu
        record = GpuRecord(gpu.identity, (), notes=gpu.totals.notes - {notes.NO_EVIDENCE})
        return measure_gpu(record, gpu.totals.gpu_ms or 0)

    return _changed(usage, idle) if usage.reported.notes >= EMPTY_ARRAY else usage


def _is_unjudged(totals: Totals) -> bool:
    return totals.busy_ms is not None and totals.busy_upper_ms is None


def _changed(usage: Usage, change: Callable[[GpuUsage], GpuUsage]) -> Usage:
    """Where a comment has shed its GPUs, the totals that it kept stand for one."""

    def changed_totals(totals: Totals) -> Totals:
        return change(GpuUsage(Identity(), totals)).totals

    def changed_node(node: NodeUsage) -> NodeUsage:
        if not node.gpus:
            return node._replace(totals=changed_totals(node.totals))
        gpus = tuple(map(change, node.gpus))
        return node._replace(totals=add(gpu.totals for gpu in gpus), gpus=gpus)

    nodes = tuple(map(changed_node, usage.nodes))
    if add(node.totals for node in usage.nodes).gpu_ms != usage.reported.gpu_ms or not nodes:
        return usage._replace(reported=changed_totals(usage.reported), nodes=nodes)
    return usage._replace(reported=add(node.totals for node in nodes), nodes=nodes)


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
