"""Turn a node's record into figures, once Slurm's row says how long the run was and what it held."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.core import arithmetic, notes
from gpu_accounting.core.record import GpuRecord, Process, Record
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import WHOLE, GpuUsage, NodeUsage, Totals, add


def measure_node(record: Record, run: Run, clock_offset: float | None = 0) -> NodeUsage:
    """`clock_offset` is how far the node's clock is ahead of Slurm's; None if that is not known."""
    held_ms = run.held_ms(record.node)
    gpus = tuple(
        _shared_gpu(gpu, _fraction(record, run), held_ms)
        if _is_shared(gpu, record, run)
        else measure_gpu(_since(gpu, run.start, clock_offset), held_ms)
        for gpu in record.gpus
    )
    return NodeUsage(record.node, round(record.epilog_at * 1000), add(gpu.totals for gpu in gpus), gpus)


def measure_gpu(gpu: GpuRecord, held_ms: int) -> GpuUsage:
    energy = None if gpu.energy_millijoules is None else round(gpu.energy_millijoules / 1000)
    totals = Totals(WHOLE, held_ms, energy_joules=energy, notes=gpu.notes)
    processes = gpu.processes
    if processes is None:
        return GpuUsage(gpu.identity, totals)
    busy_ms = arithmetic.busy_ms(processes, held_ms)
    totals = totals._replace(
        measured_ms=0 if busy_ms is None else held_ms,
        busy_ms=busy_ms,
        peak_memory_mib=arithmetic.peak_memory_mib(processes),
        peak_memory_upper_mib=arithmetic.peak_memory_upper_mib(processes, gpu.identity.memory_total_mib),
        notes=gpu.notes | _gaps(processes),
    )
    return GpuUsage(
        gpu.identity,
        totals,
        process_count=len(processes),
        first_start=min((process.start_us // 1_000_000 for process in processes), default=None),
        last_end=max((process.end_us // 1_000_000 for process in processes), default=None),
        processes=tuple(sorted(processes, key=lambda process: (process.start_us, process.pid))),
    )


def _gaps(processes: Sequence[Process]) -> set[str]:
    """A figure that the driver gave for only some of the processes is a lower bound."""
    found = set()
    for values in ([p.utilization for p in processes], [p.peak_memory_mib for p in processes]):
        if None in values:
            found.add(notes.UNSUPPORTED)
            if values.count(None) < len(values):
                found.add(notes.TRUNCATED)
    return found


def _since(gpu: GpuRecord, start: float, clock_offset: float | None) -> GpuRecord:
    if not gpu.unfiltered or gpu.processes is None:
        return gpu
    start += clock_offset or 0
    if clock_offset is None and any(
        arithmetic.began_in_run(process, start - arithmetic.SKEW_LIMIT_SECONDS)
        and not arithmetic.began_in_run(process, start)
        and process.end_us > (start + 1) * 1_000_000
        for process in gpu.processes
    ):  # it is somebody else's, or else the run's own by a clock that is behind
        return gpu._replace(processes=None, notes=gpu.notes | {notes.SHARED})
    # The driver evicts in order of exit, so an older record that survives proves that ours all did.
    complete = any(process.end_us < start * 1_000_000 for process in gpu.processes)
    found = gpu.notes - {notes.TRUNCATED} if complete and notes.NVML_ERROR not in gpu.notes else gpu.notes
    if any(arithmetic.may_be_of_run(process, start) for process in gpu.processes):
        found |= {notes.TRUNCATED}
    own = tuple(process for process in gpu.processes if arithmetic.began_in_run(process, start))
    return gpu._replace(processes=own, notes=found)


def _is_shared(gpu: GpuRecord, record: Record, run: Run) -> bool:
    if run.shared_units or record.mps_percent is not None:
        return True
    if run.gpu_count or gpu.divisions is None:
        return False
    # Slurm counts whole GPUs here and lists none, so the job had shards that it does not count.
    return "gpu" in (run.last.gres or {}) or gpu.contended


def _fraction(record: Record, run: Run) -> float | None:
    """How much of each of the record's GPUs a shard or MPS job held."""
    divisions = [gpu.divisions or 0 for gpu in record.gpus]
    if run.shared_units and all(divisions):
        return min(1, run.shared_units / len(run.rows[0].nodes) / sum(divisions))
    return None if record.mps_percent is None else min(1, record.mps_percent / 100)


def _shared_gpu(gpu: GpuRecord, fraction: float | None, held_ms: int) -> GpuUsage:
    """Two snapshots cannot tell whose processes they show, and the energy is no one job's."""
    totals = Totals(notes=frozenset({notes.SHARED}))
    if fraction is not None:
        totals = totals._replace(milligpus=round(fraction * WHOLE), gpu_ms=round(fraction * held_ms))
    return GpuUsage(gpu.identity, totals)
