"""What a source gives a roll-up in place of whole runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gpu_accounting.errors import UsageError
from gpu_accounting.model.metrics import Totals
from gpu_accounting.slurm import times
from gpu_accounting.slurm.gres import count_of

GROUP_FIELDS = ("user", "account", "partition", "qos", "cluster")
GROUP_PLACES = ("node", "model")
GROUP_KEYS = (*GROUP_FIELDS, *GROUP_PLACES, *times.PERIODS)

# Each GRES type of an allocation ("" if it has none), with its share of the GPUs.
Kinds = tuple[tuple[str, float], ...]


def kinds_of(gres: Mapping[str, int] | None) -> Kinds:
    kind = next((kind for kind in ("gpu", "shard", "mps") if count_of(gres, kind)), "gpu")
    total = count_of(gres, kind)
    typed = {
        name.partition(":")[2]: n for name, n in (gres or {}).items() if name.startswith(f"{kind}:") and n
    }
    if total > sum(typed.values()) or not total:
        typed[""] = total - sum(typed.values()) or 1
    return tuple((name, count / sum(typed.values())) for name, count in sorted(typed.items()))


class Grouping(NamedTuple):
    """The keys of a roll-up."""

    keys: tuple[str, ...] = ()

    @property
    def period(self) -> str | None:
        return next((key for key in self.keys if key in times.PERIODS), None)

    @property
    def fields(self) -> list[str]:
        """The keys other than the period."""
        return [key for key in self.keys if key not in times.PERIODS]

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
