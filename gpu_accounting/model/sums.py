"""What a source gives a roll-up in place of whole runs."""

from __future__ import annotations

from typing import NamedTuple

from gpu_accounting.errors import UsageError
from gpu_accounting.model.kinds import Kinds
from gpu_accounting.model.metrics import Totals
from gpu_accounting.slurm import times

GROUP_FIELDS = ("user", "account", "partition", "qos", "cluster", "name")
GROUP_PLACES = ("node", "model")
GROUP_KEYS = (*GROUP_FIELDS, *GROUP_PLACES, *times.PERIODS)


class Grouping(NamedTuple):
    """The keys of a roll-up."""

    keys: tuple[str, ...] = ()
    cuts: tuple[int, ...] = ()  # the moments at which rates change. A database's sum must not span one
    prices_models: bool = False  # whether a rate can depend on the recorded model
    optional: tuple[str, ...] = ()  # keys that may be unknown for every run

    @property
    def period(self) -> str | None:
        return next((key for key in self.keys if key in times.PERIODS), None)

    @property
    def fields(self) -> list[str]:
        """The keys other than the period."""
        return [key for key in self.keys if key not in times.PERIODS]

    @property
    def required(self) -> list[str]:
        """The fields that a source must have."""
        return [field for field in self.fields if field not in self.optional]

    @property
    def needs_models(self) -> bool:
        return self.prices_models or "model" in self.keys

    @property
    def is_by_place(self) -> bool:
        """Whether a run must be divided by node or model, which takes more than its totals."""
        return any(key in GROUP_PLACES for key in self.keys)


def group_by(*keys: str) -> Grouping:
    if unknown := [key for key in keys if key not in GROUP_KEYS]:
        raise UsageError(f"cannot group by {unknown[0]!r}", f"choose from {', '.join(GROUP_KEYS)}")
    periods = [key for key in keys if key in times.PERIODS]
    if len(periods) > 1:
        raise UsageError(f"cannot group by both {periods[0]} and {periods[1]}", "choose one")
    return Grouping(keys)


class Sum(NamedTuple):
    """GPU time that is spread evenly from start to end: a run, a part of one, or several runs added up."""

    values: tuple[str, ...]  # of the grouping's fields
    start: float
    end: float
    kinds: Kinds
    totals: Totals
    reported_ms: float  # the part of its GPU time that nodes have reported
    jobs: int = 1
    # Of a run that was summed from one line of sacct: its job, and the line's columns and values.
    line: tuple[str, list[str], list[str]] | None = None
