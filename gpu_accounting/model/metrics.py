"""The figures that add up over GPUs, nodes and runs.

A figure is a field of `Totals` and a row of `METRICS`. The comment, the ledger, sums, JSON and the columns of
reports all follow from that row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpu_accounting.model.arithmetic import known_max, known_sum, percent

WHOLE = 1000  # one GPU, in thousandths: a shard job holds a fraction


class Totals(NamedTuple):
    """Whole numbers, so that the order of adding cannot matter. None is unknown."""

    milligpus: int | None = None
    gpu_ms: int | None = None
    measured_ms: int = 0
    busy_ms: int | None = None
    peak_memory_mib: int | None = None
    peak_memory_upper_mib: int | None = None
    energy_joules: int | None = None
    # The fields above are those of PUBLIC, in its order.
    notes: frozenset[str] = frozenset()
    # The most that `busy_ms` can have been before the driver rounded each process's utilisation down.
    busy_upper_ms: int | None = None

    @property
    def utilization(self) -> float | None:
        return percent(self.busy_ms, self.measured_ms)

    @property
    def idle_ms(self) -> int | None:
        return None if self.busy_ms is None else self.measured_ms - self.busy_ms

    def unmeasured(self) -> Totals:
        return self._replace(measured_ms=0, busy_ms=None, busy_upper_ms=None)

    def public(self) -> dict[str, Any]:
        """The totals under the keys that the comment and JSON reports share."""
        values = {metric.key: metric.outward(self) for metric in PUBLIC}
        values.update(utilization=self.utilization)
        return {**{key: values[key] for key in PUBLIC_KEYS}, "notes": sorted(self.notes)}

    def listed(self) -> dict[str, float | None]:
        """The totals under the keys, and in the units, of lists and roll-ups."""
        return {metric.list_key: metric.in_list(self) for metric in LISTED}

    def part(self, share: float) -> Totals:
        """A share of each sum, for a roll-up. Peaks stay whole."""
        if share == 1:
            return self
        values: Iterable[Any] = self
        parts: list[Any] = [one * share if one and is_sum else one for one, is_sum in zip(values, _IS_SUM)]
        return Totals(*parts)


class Unit(NamedTuple):
    """A field's unit, and how many of it make one of its key's, and one of its list column's."""

    name: str
    per_key: int
    per_list_key: int


COUNT = Unit("count", 1, 1)
MIB = Unit("MiB", 1, 1)
THOUSANDTHS = Unit("thousandths", 1000, 1000)
MILLISECONDS = Unit("ms", 1000, 3_600_000)  # seconds, and hours
JOULES = Unit("J", 1, 3_600_000)  # joules, and kWh

# The ways of adding up. Both pass over what is unknown.
SUM = known_sum
LARGEST = known_max


class Metric(NamedTuple):
    field: str  # of Totals
    unit: Unit
    adding: Callable[[Iterable[int | None]], int | None]
    key: str  # in the comment and in JSON; stored, so it never changes
    column: str  # in the ledger; stored too
    list_key: str = ""  # in lists and roll-ups, if they have it
    heading: str = ""
    is_public: bool = True  # JSON reports have it
    has_point: bool = False  # it is written as 800.0, and not as 800

    def of(self, totals: Totals) -> int | None:
        value: int | None = getattr(totals, self.field)
        return value

    def outward(self, totals: Totals) -> float | None:
        """Its value in the unit of its key."""
        value, per_key = self.of(totals), self.unit.per_key
        if value is None:
            return None
        return value / per_key if value % per_key or self.has_point else value // per_key

    def in_list(self, totals: Totals) -> float | None:
        value, per_list_key = self.of(totals), self.unit.per_list_key
        return value if value is None or per_list_key == 1 else value / per_list_key


METRICS = (
    Metric("milligpus", THOUSANDTHS, SUM, "gpu_count", "milligpus"),
    Metric("gpu_ms", MILLISECONDS, SUM, "gpu_seconds", "gpu_ms", "gpu_hours", "GPU-h"),
    Metric(
        "measured_ms",
        MILLISECONDS,
        SUM,
        "measured_gpu_seconds",
        "measured_ms",
        "measured_gpu_hours",
        "Measured",
    ),
    Metric("busy_ms", MILLISECONDS, SUM, "busy_seconds", "busy_ms", "busy_gpu_hours", "Busy", has_point=True),
    Metric(
        "peak_memory_mib", MIB, LARGEST, "peak_memory_mib", "peak_memory_mib", "peak_memory_mib", "Peak mem"
    ),
    Metric("peak_memory_upper_mib", MIB, LARGEST, "peak_memory_upper_mib", "peak_memory_upper_mib"),
    Metric("energy_joules", JOULES, SUM, "energy_joules", "energy_joules", "kwh", "kWh"),
    Metric("busy_upper_ms", MILLISECONDS, SUM, "busy_upper_seconds", "busy_upper_ms", is_public=False),
)
PUBLIC = [metric for metric in METRICS if metric.is_public]
LISTED = [metric for metric in METRICS if metric.list_key]
PUBLIC_KEYS = [metric.key for metric in PUBLIC]
PUBLIC_KEYS.insert(PUBLIC_KEYS.index("busy_seconds") + 1, "utilization")
_IS_SUM = [any(one.field == field and one.adding is SUM for one in METRICS) for field in Totals._fields]
_NOTHING = Totals()


def add(parts: Iterable[Totals]) -> Totals:
    parts = [part for part in parts if part != _NOTHING]
    if len(parts) < 2 and all(part.busy_ms is not None or part.busy_upper_ms is None for part in parts):
        return parts[0] if parts else _NOTHING
    columns = dict(zip(Totals._fields, zip(*parts)))
    total: dict[str, Any] = {metric.field: metric.adding(columns[metric.field]) for metric in METRICS}
    # An upper end that leaves out some of the busy time would be no upper end.
    uppers = [upper for busy, upper in zip(columns["busy_ms"], columns["busy_upper_ms"]) if busy is not None]
    total["busy_upper_ms"] = None if None in uppers else known_sum(uppers)
    return Totals(notes=frozenset().union(*columns["notes"]), **total)
