"""Turn a node's record into figures, once Slurm's row says how long the run was and what it held."""

from __future__ import annotations

from gpu_accounting.core import arithmetic, notes
from gpu_accounting.core.record import FINAL, NODE_LOST, GpuRecord, Record
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import WHOLE, GpuUsage, NodeUsage, Totals, add

# The hooks stand this far inside Slurm's times, which are whole seconds besides.
_HOOKS_MS = 5000


def measure_node(record: Record, run: Run, clock_offset: float | None = 0) -> NodeUsage:
    """`clock_offset` is how far the node's clock is ahead of Slurm's; None if that is not known."""
    held_ms = run.held_ms(record.node)
    gpus = tuple(
        _shared_gpu(gpu, _fraction(record, run), held_ms, record.kind == FINAL)
        if _is_shared(gpu, record, run)
        else measure_gpu(_since(gpu, run.start, clock_offset), held_ms, record.kind == FINAL)
        for gpu in record.gpus
    )
    if record.kind == NODE_LOST:
        gpus = tuple(
            gpu._replace(totals=gpu.totals._replace(notes=gpu.totals.notes | {notes.NODE_LOST}))
            for gpu in gpus
        )
    return NodeUsage(record.node, round(record.epilog_at * 1000), add(gpu.totals for gpu in gpus), gpus)


def measure_gpu(gpu: GpuRecord, held_ms: int, to_the_end: bool = True) -> GpuUsage:
    energy = None if gpu.energy_millijoules is None else round(gpu.energy_millijoules / 1000)
    totals = Totals(WHOLE, held_ms, energy_joules=energy, notes=gpu.notes)
    processes, figures = gpu.processes, gpu.figures
    if figures is None:
        if processes is None:
            return GpuUsage(gpu.identity, totals, activity=gpu.activity)
        figures = arithmetic.figures(processes, held_ms, gpu.identity.memory_total_mib)
        totals = totals._replace(notes=gpu.notes | arithmetic.gaps(processes))
    known_ms = figures.known_ms
    if not to_the_end and (known_ms or 0) > held_ms + _HOOKS_MS:  # the watcher went on after the run's end
        totals = totals._replace(energy_joules=None)
    if known_ms is None or known_ms >= held_ms - min(_HOOKS_MS, known_ms) * to_the_end:
        known_ms = held_ms
    if held_ms and not known_ms:
        figures = figures._replace(busy_ms=None)
    return GpuUsage(
        gpu.identity,
        totals._replace(
            measured_ms=0 if figures.busy_ms is None else known_ms,
            busy_ms=None if figures.busy_ms is None else min(figures.busy_ms, known_ms),
            peak_memory_mib=figures.peak_memory_mib,
            peak_memory_upper_mib=figures.peak_memory_upper_mib,
        ),
        figures.process_count,
        figures.first_start,
        figures.last_end,
        None
        if processes is None
        else tuple(sorted(processes, key=lambda process: (process.start_us, process.pid))),
        gpu.activity,
    )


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


def _shared_gpu(gpu: GpuRecord, fraction: float | None, held_ms: int, to_the_end: bool) -> GpuUsage:
    """Only the watcher can tell whose the processes are, and the energy is no one job's.

    A share is not a limit: a job that keeps the GPU busy for more than its fraction has used all of it.
    """
    usage = measure_gpu(gpu.own, held_ms, to_the_end) if gpu.own else GpuUsage(gpu.identity, Totals())
    totals = usage.totals._replace(energy_joules=None, notes=usage.totals.notes | {notes.SHARED})
    if fraction is None:
        return usage._replace(
            totals=totals._replace(milligpus=None, gpu_ms=None, measured_ms=0, busy_ms=None)
        )
    measured_ms = round(fraction * totals.measured_ms)
    return usage._replace(
        totals=totals._replace(
            milligpus=round(fraction * WHOLE),
            gpu_ms=round(fraction * held_ms),
            measured_ms=measured_ms,
            busy_ms=None if totals.busy_ms is None else min(totals.busy_ms, measured_ms),
        )
    )
