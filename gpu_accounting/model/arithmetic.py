"""From a GPU's processes to its figures. None is unknown, and never stands for zero."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpu_accounting.model.readings import Process
from gpu_accounting.model.record import ProcessFigures

# Slurm's times are whole seconds, and the clocks that we compare agree no better than that.
_CLOCK_GRAIN_US = 1_000_000
_NOISE_MS = 5000  # the driver samples in batches of a second
SKEW_LIMIT_SECONDS = 300  # munge refuses hosts whose clocks are further apart
# Doubt of this share of a GPU's run is ignored. A figure may be out by 5 points, and clocks take the rest.
IGNORED_DOUBT = 0.04
# Each process can lose a point to rounding, so the sum over more than this many says too little.
MOST_AT_ONCE = 32


def known_sum(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def known_max(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return max(known) if known else None


def percent(busy_ms: float | None, measured_ms: float) -> float | None:
    if busy_ms is None or not measured_ms:
        return None
    exact = 100 * busy_ms / measured_ms
    return round(exact, 2) or float(f"{exact:.1g}")  # a little use must not round to none


def from_thousandths(value: int | None) -> float | None:
    """A number of thousandths as a number, without a point where it is whole."""
    if value is None:
        return None
    return value / 1000 if value % 1000 else value // 1000


def began_in_run(process: Process, start: float) -> bool:
    """Whether a process is the run's. The last job's had all ended within the second of Slurm's `start`."""
    start_us = start * 1_000_000
    return process.start_us >= start_us - _CLOCK_GRAIN_US and process.end_us >= start_us + _CLOCK_GRAIN_US


def may_be_of_run(process: Process, start: float) -> bool:
    """Whether it began and ended within the run's first second, and so may be the last job's."""
    return process.start_us >= start * 1_000_000 and not began_in_run(process, start)


def straddles_start(process: Process, start: float) -> bool:
    """Whether it began before the run and lived on in it."""
    return not began_in_run(process, start) and process.end_us > (start + 1) * 1_000_000


def may_be_by_a_slow_clock(process: Process, start: float) -> bool:
    """Whether a process that seems older than the run may be its own, timed by a clock that was behind."""
    return straddles_start(process, start) and began_in_run(process, start - SKEW_LIMIT_SECONDS)


def after(process: Process, moment_us: int) -> Process:
    """The part of its life after a moment."""
    start_us = max(process.start_us, moment_us)
    return process._replace(start_us=start_us, milliseconds=max(0, process.end_us - start_us) // 1000)


def alive_ms(processes: Iterable[Process]) -> int:
    return alive_us(processes) // 1000


def alive_us(processes: Iterable[Process], reached: int = 0) -> int:
    """For how long at least one of the processes lived, after the moment `reached`."""
    total_us = 0
    for process in sorted(processes, key=lambda process: process.start_us):
        total_us += max(0, process.end_us - max(reached, process.start_us))
        reached = max(reached, process.end_us)
    return total_us


def utilization_of(process: Process) -> float:
    """The best figure that the driver gave, and 0 where it gave none."""
    return process.exact_utilization or process.utilization or 0


def percent_ms(processes: Iterable[Process]) -> int:
    """Utilisation times lifetime, as far as it is known."""
    return round(sum(utilization_of(process) * process.milliseconds for process in processes))


def busy_ms(processes: Sequence[Process], held_ms: int) -> int | None:
    if processes and all(process.utilization is None for process in processes):
        return None
    return min(round(percent_ms(processes) / 100), alive_ms(processes), held_ms)


def rounded_down(processes: Iterable[Process]) -> list[Process]:
    return [process for process in processes if process.exact_utilization is None]


def rounding_ms(processes: Iterable[Process]) -> float:
    """The most busy time that rounding can have hidden: a point of each process's life."""
    return sum(process.milliseconds for process in rounded_down(processes)) / 100


def most_at_once(processes: Iterable[Process]) -> int:
    """The most processes that were alive together. An overlap of a millisecond is only rounding."""
    return _highest_sum((p._replace(milliseconds=max(0, p.milliseconds - 1)), 1) for p in processes)


def _highest_sum(amounts: Iterable[tuple[Process, int]]) -> int:
    """The largest sum over processes that were alive together."""
    changes = []
    for process, amount in amounts:
        changes += [(process.start_us, amount), (process.end_us, -amount)]
    highest = held = 0
    for _, change in sorted(changes):
        held += change
        highest = max(highest, held)
    return highest


def peak_memory_mib(processes: Sequence[Process]) -> int | None:
    """The largest process's peak: the GPU certainly held this much."""
    peaks = [process.peak_memory_mib for process in processes]
    return known_max(peaks) or (None if None in peaks else 0)


def peak_memory_upper_mib(processes: Sequence[Process], total_mib: int | None) -> int | None:
    """The largest sum of peaks over processes alive together: the GPU cannot have held more."""
    highest = peak_memory_mib(processes)
    if highest is None:
        return None
    if total_mib and any(process.peak_memory_mib is None for process in processes):
        return max(highest, total_mib)
    together = _highest_sum((process, process.peak_memory_mib or 0) for process in processes)
    return max(highest, min(together, total_mib or together))


def overflow_ms(work_percent_ms: int, lives_ms: int) -> int:
    """The work that does not fit into the processes' lives, which shows that a clock went back."""
    excess_ms = round(work_percent_ms / 100) - lives_ms
    return excess_ms if excess_ms > _NOISE_MS else 0


def is_crowded(found: ProcessFigures, held_ms: int) -> bool:
    """Whether rounding may have hidden too much of the work."""
    hidden_ms = min(found.rounding_ms or 0, held_ms - (found.busy_ms or 0))
    return (found.most_at_once or 0) > MOST_AT_ONCE and hidden_ms > IGNORED_DOUBT * held_ms
