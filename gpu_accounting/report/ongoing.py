"""A run that goes on, as its nodes have just been read."""

from __future__ import annotations

from dataclasses import replace

from gpu_accounting.core.runs import Run
from gpu_accounting.report.summary import Summary


class Ongoing(Summary):
    """Its figures are up to this moment, unlike those of interim records."""


def judged(summary: Summary) -> Summary:
    """Findings and charts need an end, and figures that are up to this moment can have it for one."""
    if not isinstance(summary, Ongoing):
        return summary
    row = summary.run.last
    return Summary(Run((replace(row, end=row.reached, state="RUNNING (so far)"),)), summary.usage)
