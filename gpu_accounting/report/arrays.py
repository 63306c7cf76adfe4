"""The tasks of an array, seen as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gpu_accounting import units
from gpu_accounting.model.arithmetic import from_thousandths, known_max
from gpu_accounting.model.metrics import Totals, add
from gpu_accounting.report import findings
from gpu_accounting.report.findings import Finding
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.slurm.runs import Run

_OUTLIER_POINTS = 25
_NAMED_OUTLIERS = 5
_OF_MEMORY = ("smaller_gpu", "memory_full")


@dataclass(frozen=True)
class JobArray:
    runs: list[Summary]

    @property
    def label(self) -> str:
        return str(self.runs[0].run.last.array_job)

    @property
    def task_count(self) -> int:
        return len({summary.run.last.label for summary in self.runs})

    @cached_property
    def totals(self) -> Totals:
        return add(summary.totals for summary in self.runs)

    @cached_property
    def shares(self) -> list[tuple[float, str]]:
        """Each run's utilisation, where it is a true figure, with its task; the lowest first."""
        return sorted(
            (one.totals.utilization or 0, one.run.last.label) for one in self.runs if one.trust.is_whole
        )

    @property
    def _percents(self) -> list[float]:
        return [share for share, _ in self.shares]

    @property
    def _median(self) -> float:
        from statistics import median  # it takes 4 ms to import, which a single job's report need not pay

        return median(self._percents)

    @property
    def gpu_count(self) -> float | None:
        """The number of GPUs of its largest task."""
        return from_thousandths(known_max(one.totals.milligpus for one in self.runs))

    @property
    def spread(self) -> list[float] | None:
        return [min(self._percents), max(self._percents)] if self.shares else None

    @property
    def outliers(self) -> list[tuple[float, str]]:
        """The tasks that are far from the median, the farthest first."""
        if len(self.shares) < 3:
            return []
        middle = self._median
        distances = {(share, task): abs(share - middle) for share, task in self.shares}
        far = [one for one in self.shares if distances[one] >= _OUTLIER_POINTS]
        return sorted(far, key=lambda one: -distances[one])

    @property
    def fullest(self) -> Summary | None:
        known = [summary for summary in self.runs if summary.totals.peak_memory_upper_mib is not None]
        return max(known, key=lambda summary: summary.totals.peak_memory_upper_mib or 0, default=None)

    def findings(self, site: Site) -> list[Finding]:
        """The findings that hold for at least half of the runs. Advice on memory goes by the fullest."""
        judged = [one for one in self.runs if one.has_record and findings.can_judge(one, site.thresholds)]
        found = [(one, finding) for one in judged for finding in findings.of(one, site)]
        counts = Counter(finding.code for _, finding in found)
        all_known = all(one.trust.is_whole for one in self.runs if one.run.end)
        fullest = self.fullest
        chosen: dict[str, Finding] = {}
        for one, finding in found:
            task = one.run.last.label
            if finding.code in _OF_MEMORY:
                if one is fullest and (all_known or finding.code == "memory_full"):
                    chosen[finding.code] = finding._replace(
                        evidence=f"In the fullest task, {task}: {finding.evidence}"
                    )
            elif 2 * counts[finding.code] >= len(judged):
                often = f"In {counts[finding.code]} of {len(judged)} runs, as in {task}"
                chosen.setdefault(finding.code, finding._replace(evidence=f"{often}: {finding.evidence}"))
        return list(chosen.values())

    def describe(self) -> str:
        sentences = [f"Array {self.label} has {units.count(self.task_count, 'task')} here."]
        if self.shares:
            low, middle, high = min(self._percents), self._median, max(self._percents)
            sentences.append(
                f"Utilisation runs from {units.percent(low)} to {units.percent(high)},"
                f" with a median of {units.percent(middle)}."
            )
        if self.outliers:
            named = [f"{task} ({units.percent(share)})" for share, task in self.outliers[:_NAMED_OUTLIERS]]
            more = len(self.outliers) - len(named)
            sentences.append(f"Outliers: {', '.join(named)}{f' and {more} more' if more else ''}.")
        if fullest := self.fullest:
            peak = units.memory(fullest.totals.peak_memory_mib, fullest.totals.peak_memory_upper_mib)
            sentences.append(f"The largest peak of memory is {peak}, in {fullest.run.last.label}.")
        return " ".join(sentences)


def array_key(run: Run) -> tuple[str, int, str] | None:
    row = run.last
    return (row.cluster, row.array_job, row.user) if row.array_job else None


def fold(summaries: Iterable[Summary]) -> list[Summary | JobArray]:
    """Put each array of several tasks in the place of its first."""
    groups: dict[object, list[Summary]] = {}
    for summary in summaries:
        groups.setdefault(array_key(summary.run) or id(summary), []).append(summary)
    folded: list[Summary | JobArray] = []
    for runs in groups.values():
        folded += [JobArray(runs)] if JobArray(runs).task_count > 1 else runs
    return folded


def runs_of(item: Summary | JobArray) -> list[Summary]:
    return item.runs if isinstance(item, JobArray) else [item]


def findings_of(item: Summary | JobArray, site: Site) -> list[Finding]:
    return item.findings(site) if isinstance(item, JobArray) else findings.of(item, site)


def id_of(item: Summary | JobArray) -> str:
    """The id as --job takes it."""
    return item.label if isinstance(item, JobArray) else item.run.last.label
