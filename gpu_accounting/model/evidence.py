"""How much of a GPU's run is shown to have been busy, and how much idle. The rest is unmeasured. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_accounting.model import arithmetic, notes
from gpu_accounting.model.arithmetic import IGNORED_DOUBT
from gpu_accounting.model.readings import DRIVER_KEEPS, Process
from gpu_accounting.model.record import GpuRecord, ProcessFigures

END_OF_TIME_US = 2**63
_CONTEXT_MIB = 100  # a CUDA context takes more, and a display server that stands by takes less


class Use(NamedTuple):
    """Idle time is what remains of the measured time."""

    measured_ms: int
    busy_ms: int | None
    busy_upper_ms: int | None
    in_doubt: bool = False  # some time is unmeasured because work may be missing from it


UNKNOWN = Use(0, None, None)


def occupies(process: Process) -> bool:
    """Whether it used the GPU. The driver also has records of clients that only look, as nvidia-smi does."""
    is_small = process.peak_memory_mib is not None and process.peak_memory_mib < _CONTEXT_MIB
    return bool(arithmetic.utilization_of(process)) or not is_small


def is_a_user(process: Process) -> bool:
    """Whether it was more than a glance at the GPU, such as the tool that cleared its records."""
    return occupies(process) or process.milliseconds >= 1000


def missing_before_us(gpu: GpuRecord) -> int | None:
    """The moment before which ended processes may be missing, also where only the note says that some are."""
    if gpu.missing_before_us is not None or notes.TRUNCATED not in gpu.notes:
        return gpu.missing_before_us
    ends = sorted(process.end_us for process in gpu.processes or ())
    if len(ends) >= DRIVER_KEEPS and notes.NVML_ERROR not in gpu.notes:
        return ends[-DRIVER_KEEPS]
    return END_OF_TIME_US


def of_figures(figures: ProcessFigures, span_ms: int) -> Use:
    """The use that figures show. Work that may be missing comes off the idle time, if it matters."""
    if figures.busy_ms is None:
        return UNKNOWN
    busy_ms = min(figures.busy_ms, span_ms)
    doubt_ms = min(figures.doubt_ms or 0, span_ms - busy_ms)
    if doubt_ms <= IGNORED_DOUBT * span_ms:
        return _use(span_ms, busy_ms, figures.rounding_ms or 0)
    if (figures.doubt_ms or 0) >= span_ms:  # the busy time alone would pass for a utilisation of 100 %
        return UNKNOWN._replace(in_doubt=True)
    return _use(span_ms - doubt_ms, busy_ms, figures.rounding_ms or 0)._replace(in_doubt=True)


def of_processes(
    processes: Sequence[Process],
    figures: ProcessFigures,
    held_ms: int,
    began: float,
    missing_before: int | None,
) -> Use:
    """The use that processes show. Time before `missing_before` is unmeasured, if it is enough to matter."""
    stretch_ms = 0 if missing_before is None else max(0, round(missing_before / 1000 - began * 1000))
    doubt_ms = stretch_ms + (figures.doubt_ms or 0)
    whole = of_figures(figures._replace(doubt_ms=doubt_ms), held_ms)
    if missing_before is None or not stretch_ms or not whole.in_doubt or stretch_ms >= held_ms:
        return whole
    span_ms = held_ms - stretch_ms
    parts = [arithmetic.after(process, missing_before) for process in processes]
    busy_ms = arithmetic.busy_ms(parts, span_ms) or 0
    # A process that began earlier has its mean utilisation here, though all of its work may lie here.
    most_busy_ms = sum(
        min(arithmetic.percent_ms([process]) / 100, part.milliseconds)
        for process, part in zip(processes, parts)
    )
    shown_idle_ms = max(0, span_ms - most_busy_ms - (figures.doubt_ms or 0))
    share = min(1, (shown_idle_ms + IGNORED_DOUBT * held_ms) / max(1, span_ms - busy_ms))
    use = _use(round(share * span_ms), round(share * busy_ms), round(share * arithmetic.rounding_ms(parts)))
    return use._replace(in_doubt=True)


def _use(measured_ms: int, busy_ms: int, rounding_ms: int) -> Use:
    return Use(measured_ms, busy_ms, min(measured_ms, busy_ms + rounding_ms))
