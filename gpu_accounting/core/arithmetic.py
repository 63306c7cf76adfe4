"""From a GPU's processes to its figures. None is unknown, and never stands for zero."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpu_accounting.core import notes
from gpu_accounting.core.record import Figures, Process

# Slurm's times are whole seconds, and the clocks that we compare agree no better than that.
_CLOCK_GRAIN_US = 1_000_000
SKEW_LIMIT_SECONDS = 300  # munge refuses hosts whose clocks are further apart
IGNORED_DOUBT = 0.05  # of a GPU's run


def known_sum(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def known_max(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def percent(busy_ms: float | None, measured_ms: float) -> float | None:
    if busy_ms is None or not measured_ms:
        return None
    exact = 100 * busy_ms / measured_ms
    return round(exact, 2) or float(f"{exact:.1g}")  # a little use must not round to none


def from_thousandths(value: int | None) -> float | None:
    """Sums are kept as integers, so that their order cannot matter. This is their outward form."""
    if value is None:
        return None
    return value / 1000 if value % 1000 else value // 1000


def began_in_run(process: Process, start: float) -> bool:
    """Slurm's start is a whole second, at some point in which the last job's processes had all ended."""
    start_us = start * 1_000_000
    return process.start_us >= start_us - _CLOCK_GRAIN_US and process.end_us >= start_us + _CLOCK_GRAIN_US


def may_be_of_run(process: Process, start: float) -> bool:
    """One that began and ended within that second is this run's or the last one's."""
    return process.start_us >= start * 1_000_000 and not began_in_run(process, start)


def alive_ms(processes: Iterable[Process]) -> int:
    return alive_us(processes) // 1000


def alive_us(processes: Iterable[Process], reached: int = 0) -> int:
    """For how long at least one of the processes lived, after the moment `reached`."""
    total_us = 0
    for process in sorted(processes, key=lambda process: process.start_us):
        total_us += max(0, process.end_us - max(reached, process.start_us))
        reached = max(reached, process.end_us)
    return total_us


def percent_ms(processes: Iterable[Process]) -> int:
    """Utilisation times lifetime, as far as it is known."""
    return sum((process.utilization or 0) * process.milliseconds for process in processes)


def busy_ms(processes: Sequence[Process], held_ms: int) -> int | None:
    if not processes:
        return 0
    weighted = known_sum(None if p.utilization is None else p.utilization * p.milliseconds for p in processes)
    return None if weighted is None else min(round(weighted / 100), alive_ms(processes), held_ms)


def peak_memory_mib(processes: Sequence[Process]) -> int | None:
    """The largest process's peak: the GPU certainly held this much."""
    return known_max(process.peak_memory_mib for process in processes) if processes else 0


def peak_memory_upper_mib(processes: Sequence[Process], total_mib: int | None) -> int | None:
    """The largest sum of peaks over processes alive together: the GPU cannot have held more."""
    highest = peak_memory_mib(processes)
    if highest is None:
        return None
    changes = []
    for process in processes:
        mib = process.peak_memory_mib or 0
        changes += [(process.start_us, mib), (process.end_us, -mib)]
    held = 0
    for _, change in sorted(changes):
        held += change
        highest = max(highest, min(held, total_mib or held))
    return highest


def figures(processes: Sequence[Process], held_ms: int, total_mib: int | None) -> Figures:
    return Figures(
        process_count=len(processes),
        busy_ms=busy_ms(processes, held_ms),
        peak_memory_mib=peak_memory_mib(processes),
        peak_memory_upper_mib=peak_memory_upper_mib(processes, total_mib),
        first_start=min((process.start_us // 1_000_000 for process in processes), default=None),
        last_end=max((process.end_us // 1_000_000 for process in processes), default=None),
    )


def gaps(processes: Sequence[Process]) -> set[str]:
    """A figure that the driver gave for only some of the processes is a lower bound."""
    found = set()
    for values in ([p.utilization for p in processes], [p.peak_memory_mib for p in processes]):
        if None in values:
            found.add(notes.UNSUPPORTED)
            if values.count(None) < len(values):
                found.add(notes.TRUNCATED)
    return found
