"""What any number of processes on one GPU come to, in a fixed space. The hooks and the watcher share it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_accounting.model import arithmetic, notes
from gpu_accounting.model.arithmetic import known_max
from gpu_accounting.model.readings import Process
from gpu_accounting.model.record import ProcessFigures


class ProcessTotals(NamedTuple):
    # Of the processes that have ended.
    count: int = 0  # type: ignore[assignment]  # hides tuple.count
    percent_ms: int = 0
    without_utilization: int = 0
    without_memory: int = 0
    # Of the living ones too.
    alive_us: int = 0
    reached_us: int = 0
    first_start_us: int | None = None
    peak_memory_mib: int | None = None
    peak_memory_upper_mib: int | None = None
    most_at_once: int = 0
    # Of those that have ended, again.
    rounding_ms: float = 0
    unrated_ms: int = 0

    def add(
        self, ended: Sequence[Process], living: Sequence[Process], total_mib: int | None
    ) -> ProcessTotals:
        """Add the processes that have ended since the last call, and take note of those that live.

        A peak so far bounds only the time so far, so the upper bound is tighter than one made at the end.
        """
        both = [*ended, *living]
        if not both:
            return self
        first_us = min(process.start_us for process in both)
        return ProcessTotals(
            self.count + len(ended),
            self.percent_ms + arithmetic.percent_ms(ended),
            self.without_utilization + sum(process.utilization is None for process in ended),
            self.without_memory + sum(process.peak_memory_mib is None for process in ended),
            self.alive_us + arithmetic.alive_us(both, self.reached_us),
            max(self.reached_us, *(process.end_us for process in both)),
            min(first_us, self.first_start_us or first_us),
            known_max([self.peak_memory_mib, arithmetic.peak_memory_mib(both)]),
            known_max([self.peak_memory_upper_mib, arithmetic.peak_memory_upper_mib(both, total_mib)]),
            max(self.most_at_once, arithmetic.most_at_once(arithmetic.rounded_down(both))),
            self.rounding_ms + arithmetic.rounding_ms(ended),
            self.unrated_ms + arithmetic.alive_ms(p for p in ended if p.utilization is None),
        )

    def lived_until(self, moment_us: int) -> ProcessTotals:
        """Note that a process that was alive at the last call still is."""
        if moment_us <= self.reached_us:
            return self
        return self._replace(alive_us=self.alive_us + moment_us - self.reached_us, reached_us=moment_us)

    def figures(self) -> ProcessFigures:
        if not self.count:
            return ProcessFigures(0, 0, 0, 0, doubt_ms=0)
        rated = self.without_utilization < self.count
        return ProcessFigures(
            process_count=self.count,
            busy_ms=min(round(self.percent_ms / 100), self.alive_us // 1000) if rated else None,
            peak_memory_mib=self.peak_memory_mib,
            peak_memory_upper_mib=self.peak_memory_upper_mib,
            first_start=(self.first_start_us or 0) // 1_000_000,
            last_end=self.reached_us // 1_000_000,
            doubt_ms=self.unrated_ms + arithmetic.overflow_ms(self.percent_ms, self.alive_us // 1000),
            rounding_ms=round(self.rounding_ms),
            most_at_once=self.most_at_once,
        )

    def gaps(self) -> set[str]:
        """The notes for what the driver did not give."""
        found = set()
        if self.without_utilization or self.without_memory:
            found.add(notes.UNSUPPORTED)
        if 0 < self.without_utilization < self.count:
            found.add(notes.TRUNCATED)
        return found


def totals_of(processes: Sequence[Process], total_mib: int | None = None) -> ProcessTotals:
    return ProcessTotals().add(processes, [], total_mib)
