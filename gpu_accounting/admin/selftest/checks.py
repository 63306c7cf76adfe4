"""From a recording, through the product's own arithmetic, to expected beside measured. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from statistics import mean
from typing import NamedTuple

from gpu_accounting.admin.selftest.recording import GpuSample, Load, Recording, Trial, TrialLoad
from gpu_accounting.model import notes
from gpu_accounting.model.arithmetic import busy_ms, known_max
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.readings import DRIVER_KEEPS, Identity, Process
from gpu_accounting.model.record import Record
from gpu_accounting.model.usage import GpuUsage
from gpu_accounting.node.attribute import harvest
from gpu_accounting.slurm.runs import Row, Run

OK, FAILED, UNCHECKED, NOTED = "ok", "FAILED", "unchecked", "noted"

# docs/admins/selftest.md gives the reason for each.
BUSY_SHARE = 0.10
SAMPLED_POINTS = 15
MEMORY_MIB = 32
CONTEXT_MIB = 1536
RESERVED_SHARE = 0.15
POWER_SHARE = 0.20
CLOCK_SECONDS = 0.25


_NOT_SAMPLED = "the driver gave no reading while the load ran"


class Comparison(NamedTuple):
    trial: str
    figure: str
    unit: str
    expected: float | None  # None where only a range is known
    measured: float | None
    allowed: tuple[float, float] | None  # None: it is only noted
    excuse: str | None = None  # why it cannot be measured here, if it was not
    of_accounting: bool = False

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return UNCHECKED if self.excuse else FAILED
        if self.allowed is None:
            return NOTED
        return OK if self.allowed[0] <= self.measured <= self.allowed[1] else FAILED


def title(order: TrialLoad) -> str:
    return {
        "memory": f"{order.mib} MiB" if order.mib else "context",
        "duty": f"{order.percent} % duty",
        "together": f"{order.together} at once",
        "brief": f"{order.seconds:.2g} s alive",
        "many": f"{order.repeat} short",
    }.get(order.kind, order.kind)


def with_context(processes: Iterable[Process]) -> list[Process]:
    """The processes that held memory. The driver also has records of clients that only look."""
    return [process for process in processes if process.peak_memory_mib != 0]


def measured(trial: Trial) -> GpuUsage:
    """The figures that a job would get, had its Prolog and Epilog taken these snapshots."""
    start, end = trial.before.at, trial.after.at
    run = Run((Row("", 0, "COMPLETED", start, start, end, nodelist="here"),))
    record = Record("", 0, "here", end, (harvest(trial.after, trial.before, None, None),))
    return measure_node(record, run).gpus[0]


def replay(recording: Recording) -> list[Comparison]:
    """Make every comparison from the readings alone, so that a live run and a saved one are judged alike."""
    loads = [load for trial in recording.trials for load in trial.loads]
    found = [total_memory(recording.first.identity, loads[0])] if loads else []
    context = next((trial for trial in recording.trials if trial.order.kind == "memory"), None)
    for trial in recording.trials:
        order = trial.order
        figures = LoadChecks(title(order), measured(trial), trial.loads)
        if not trial.loads:
            excuse = trial.skipped or figures.excuse
            found.append(Comparison(figures.trial, "all", "", None, None, None, excuse, not trial.skipped))
        elif order.kind == "memory":
            found += _memory(trial, figures, context or trial)
        elif order.kind == "duty":
            found += [figures.busy(), _sampled(trial, figures), _power(trial, figures)]
            if order.percent == 100:
                found.append(figures.lifetime(trial.after.at))
        elif order.kind == "together":
            found += [figures.count(order.together), figures.busy(), *figures.shares()]
        elif order.kind == "brief":
            found.append(figures.busy()._replace(allowed=None))
        elif order.kind == "many":
            found += _many(trial, figures)
    return found


def total_memory(identity: Identity, load: Load) -> Comparison:
    """Compare NVML's total with CUDA's, which leaves out what the driver reserves."""
    total = load.memory_total_mib
    allowed = total - MEMORY_MIB, total * (1 + RESERVED_SHARE)
    return Comparison(
        "identity", "total memory", "MiB", total, identity.memory_total_mib, allowed, notes.UNSUPPORTED
    )


class LoadChecks:
    """The checks of what the product made of some loads."""

    def __init__(self, trial: str, usage: GpuUsage, loads: Sequence[Load]) -> None:
        self.trial, self.usage, self.loads = trial, usage, loads
        self.processes = None if usage.processes is None else with_context(usage.processes)
        found = usage.totals.notes
        lost = found & (notes.UNREAD | {notes.CLEARED})
        self.excuse = None if lost else min(found & notes.WITHOUT_ACCOUNTING, default=None)

    @property
    def seconds(self) -> float:
        return max(load.ended for load in self.loads) - min(load.began for load in self.loads)

    def check(
        self, figure: str, unit: str, expected: float, value: float | None, below: float, above: float
    ) -> Comparison:
        allowed = max(0, expected - below), expected + above
        return Comparison(self.trial, figure, unit, expected, value, allowed, self.excuse, of_accounting=True)

    def count(self, expected: int) -> Comparison:
        return self.check(
            "processes", "", expected, None if self.processes is None else len(self.processes), 0, 0
        )

    def _busy(self, figure: str, expected: float, milliseconds: int | None) -> Comparison:
        slack = BUSY_SHARE * self.seconds
        return self.check(
            figure, "s", expected, None if milliseconds is None else milliseconds / 1000, slack, slack
        )

    def busy(self) -> Comparison:
        return self._busy("busy", sum(load.busy_seconds for load in self.loads), self.usage.totals.busy_ms)

    def shares(self) -> Iterator[Comparison]:
        """Compare the least and the most busy process. The driver's pids are not a container's."""
        asked = [load.busy_seconds for load in self.loads]
        each = [busy_ms([process], process.milliseconds) for process in self.processes or ()]
        known = [value for value in each if value is not None]
        yield self._busy("least busy", min(asked), min(known, default=None))
        yield self._busy("most busy", max(asked), max(known, default=None))

    def lifetime(self, gone: float) -> Comparison:
        """Compare the lifetime. The process began somewhere in CUDA's start, and had ended by `gone`."""
        longest = known_max(process.milliseconds for process in self.processes or ())
        value = None if longest is None else longest / 1000
        extra = gone - self.loads[0].launched - self.seconds
        return self.check("lifetime", "s", self.seconds, value, CLOCK_SECONDS, extra + CLOCK_SECONDS)

    def peak(self, mib: int) -> Comparison:
        """Compare the peak with an allocation, and a context whose size is the driver's affair."""
        value = self.usage.totals.peak_memory_mib
        return self.check("peak memory", "MiB", mib + 1, value, 0, CONTEXT_MIB - 1)._replace(expected=None)


def _memory(trial: Trial, figures: LoadChecks, context: Trial) -> list[Comparison]:
    mib = trial.order.mib
    if not mib:
        return [figures.count(1), figures.peak(0)]
    grown = _less(figures.usage.totals.peak_memory_mib, measured(context).totals.peak_memory_mib)
    used, idle = (known_max(sample.memory_used_mib for sample in _during(one)) for one in (trial, context))
    allowed = mib - MEMORY_MIB, mib + MEMORY_MIB
    return [
        figures.check("peak - context", "MiB", mib, grown, MEMORY_MIB, MEMORY_MIB),
        Comparison(figures.trial, "used - context", "MiB", mib, _less(used, idle), allowed, _NOT_SAMPLED),
    ]


def _less(value: int | None, base: int | None) -> int | None:
    return None if value is None or base is None else value - base


def _during(trial: Trial, skipping: float = 0) -> list[GpuSample]:
    began, ended = trial.loads[0].began, trial.loads[0].ended
    return [sample for sample in trial.samples if began + skipping * (ended - began) <= sample.at <= ended]


def _sampled(trial: Trial, figures: LoadChecks) -> Comparison:
    """Compare the samples of the trial's second half. Each describes the time before it."""
    values = [sample.utilization for sample in _during(trial, 0.5) if sample.utilization is not None]
    expected = min(100, 100 * trial.loads[0].busy_seconds / figures.seconds)
    allowed = max(0, expected - SAMPLED_POINTS), min(100, expected + SAMPLED_POINTS)
    excuse = notes.MIG if notes.MIG in trial.after.notes else _NOT_SAMPLED
    return Comparison(
        figures.trial, "sampled use", "%", expected, mean(values) if values else None, allowed, excuse
    )


def _power(trial: Trial, figures: LoadChecks) -> Comparison:
    """Compare the energy counter with the driver's readings of power. No load has a known energy."""
    readings = [trial.before.power_watts, *(sample.power_watts for sample in trial.samples)]
    watts = [value for value in readings if value is not None]
    joules, seconds = figures.usage.totals.energy_joules, trial.after.at - trial.before.at
    return Comparison(
        figures.trial,
        "energy / time",
        "W",
        mean(watts) if watts else None,
        None if joules is None or seconds <= 0 else joules / seconds,
        (min(watts) * (1 - POWER_SHARE), max(watts) * (1 + POWER_SHARE)) if watts else None,
        next((note for note in (notes.MIG, notes.UNSUPPORTED) if note in trial.after.notes), None),
    )


def _many(trial: Trial, figures: LoadChecks) -> list[Comparison]:
    usage = figures.usage
    flagged = None if usage.processes is None else int(notes.TRUNCATED in usage.totals.notes)
    ended = len([process for process in usage.processes or () if process.pid not in trial.after.running])
    return [
        figures.check("processes kept", "", DRIVER_KEEPS, None if flagged is None else ended, 0, 0),
        figures.check(notes.TRUNCATED, "flag", 1, flagged, 0, 0),
    ]
