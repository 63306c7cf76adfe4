"""Every column of every table. A key names it in JSON, CSV, -o and --sort; the rest is for people."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpu_accounting import units
from gpu_accounting.errors import UsageError
from gpu_accounting.model import trust
from gpu_accounting.model.metrics import COUNT, LISTED, MIB, Metric
from gpu_accounting.model.sums import GROUP_PLACES
from gpu_accounting.site_config import Site
from gpu_accounting.slurm import times
from gpu_accounting.units import UNKNOWN

Show = Callable[[Any, Mapping[str, Any]], str]


class Column(NamedTuple):
    key: str
    head: str
    show: Show
    is_text: bool = False
    bar: bool = False
    spark: bool = False

    def cell(self, row: Mapping[str, Any]) -> str:
        return self.show(row[self.key], row) if self.key in row else ""


def text(key: str, head: str, unknown: str = "") -> Column:
    def show(value: Any, _: object) -> str:
        return unknown if value is None else ",".join(value) if isinstance(value, list) else str(value)

    return Column(key, head, show, is_text=True)


def figure(key: str, head: str, show: Callable[[Any], str] = str, unknown: str = UNKNOWN) -> Column:
    return Column(key, head, lambda value, _: unknown if value is None else show(value))


def share(value: float | None, row: Mapping[str, Any]) -> str:
    if value is None:
        return UNKNOWN if row.get("busy_seconds") is None else "n/a"
    return f"~{units.percent(value)}" if is_partial(row) else units.percent(value)


def is_partial(row: Mapping[str, Any]) -> bool:
    """Whether the row has a utilisation that covers too little of its allocation to stand for it."""
    unit = "hours" if "gpu_hours" in row else "seconds"
    measured, allocated = row.get(f"measured_gpu_{unit}"), row.get(f"gpu_{unit}")
    return bool(measured and allocated and not trust.covers(measured, allocated))


def _memory(value: int | None, row: Mapping[str, Any]) -> str:
    return units.memory(value, row.get("peak_memory_upper_mib"), row.get("memory_total_mib"))


def _model(value: str | None, row: Mapping[str, Any]) -> str:
    return units.model(value or row.get("serial") or row.get("uuid") or UNKNOWN)


def _spread(value: Sequence[float] | None, _: object) -> str:
    return "-".join(units.percent(end).removesuffix(" %") for end in value) + " %" if value else ""


def _busy_line(timeline: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    return units.sparkline(timeline["utilization"], row["span"], 100, lambda cell: sum(cell) / len(cell))


def _memory_line(timeline: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    top_mib = row["memory_total_mib"] or row["peak_memory_mib"] or 1
    return units.sparkline(timeline["memory_mib"], row["span"], top_mib, max)


def _seconds(seconds: float) -> str:
    return units.duration(seconds * 1000)


def _by_key(*columns: Column) -> dict[str, Column]:
    return {column.key: column for column in columns}


def _of_metric(metric: Metric) -> Column:
    shown = {MIB: units.memory, COUNT: "{:,.0f}".format}.get(metric.unit, units.amount)
    return figure(metric.list_key, metric.heading, shown)


# CSV goes by the order of JOB and GROUP. A metric that is not placed in them comes last.
_METRICS = _by_key(*map(_of_metric, LISTED))
_METRICS["peak_memory_mib"] = _METRICS["peak_memory_mib"]._replace(show=_memory)
_COMMON = [
    *(text(key, key.title(), UNKNOWN) for key in ("user", "account", "partition", "cluster")),
    text("qos", "QOS", UNKNOWN),
    *(_METRICS[key] for key in ("gpu_hours", "measured_gpu_hours", "busy_gpu_hours")),
    figure("idle_gpu_hours", "Idle", units.amount),
    Column("utilization", "Util", share),
    *(_METRICS[key] for key in ("peak_memory_mib", "kwh")),
    figure("cost", "Cost", "{:,.2f}".format, "no rate"),
    text("notes", "Notes"),
]

JOB = _by_key(
    text("job", "Job"),
    text("name", "Name"),
    text("state", "State"),
    text("nodes", "Nodes"),
    text("model", "Model"),
    figure("start", "Started", units.moment),
    figure("end", "Ended", units.moment, ""),
    figure("elapsed_seconds", "Elapsed", _seconds),
    figure("tasks", "Tasks"),
    figure("gpu_count", "GPUs"),
    Column("spread", "Spread", _spread),
    *_COMMON,
    text("findings", "Findings"),
    figure("age_seconds", "Age", _seconds),
    figure("idle_for_seconds", "Idle for", _seconds),
    *_METRICS.values(),
)
SO_FAR = ("age_seconds", "idle_for_seconds")
JOB_DEFAULT = (
    "job",
    "name",
    "user",
    "state",
    "gpu_count",
    "gpu_hours",
    "utilization",
    "spread",
    "peak_memory_mib",
)

GROUP = _by_key(
    *(text(key, key.title(), UNKNOWN) for key in (*GROUP_PLACES, *times.PERIODS)),
    figure("jobs", "Jobs", "{:,}".format),
    *_COMMON,
    figure("co2_kg", "CO2 kg", units.amount),
    figure("slice_hours", "MIG slice-h", units.amount),
    figure("unpriced_hours", "Unpriced h", units.amount),
    *_METRICS.values(),
)
GROUP_DEFAULT = (
    "jobs",
    "gpu_hours",
    "measured_gpu_hours",
    "busy_gpu_hours",
    "idle_gpu_hours",
    "utilization",
    "peak_memory_mib",
    "kwh",
)

NODE, INDEX = _PLACE = [text("node", "Node", "?"), figure("index", "GPU", unknown="?")]
MODEL = Column("name", "Model", _model, is_text=True)
GPU = [
    *_PLACE,
    MODEL,
    Column("utilization", "Utilisation", share, bar=True),
    Column("peak_memory_mib", "Peak memory", _memory),
    figure("energy_joules", "Energy", units.energy),
]
WATCHED = [
    *_PLACE,
    Column("timeline", "Utilisation over time", _busy_line, is_text=True, spark=True),
    Column("timeline", "Memory over time", _memory_line, is_text=True, spark=True),
]
GPM = [figure("sm_activity", "SM", units.percent), figure("tensor_activity", "Tensor", units.percent)]
STEP = text("step", "Step")
PROCESS = [
    *_PLACE,
    figure("pid", "PID"),
    figure("start", "Started", units.moment)._replace(is_text=True),
    figure("seconds", "Lived", _seconds),
    figure("utilization", "Busy", units.percent),
    figure("memory_utilization", "Mem busy", units.percent),
    figure("peak_memory_mib", "Peak", "{} MiB".format),
]


def choose(table: Mapping[str, Column], words: Iterable[str]) -> list[Column]:
    """Find columns by key or by heading, in any letter case."""
    names = {**{column.head.lower(): column for column in table.values()}, **table}
    try:
        return [names[word.lower().replace("utilisation", "utilization")] for word in words]
    except KeyError as error:
        raise UsageError(f"there is no column {error} here", f"choose from {', '.join(table)}") from error


def priced(chosen: Sequence[Column], site: Site) -> list[Column]:
    return [
        column._replace(head=f"Cost {site.currency}".strip()) if column.key == "cost" else column
        for column in chosen
    ]


def ordered(
    rows: list[dict[str, Any]], table: Mapping[str, Column], words: Sequence[str]
) -> list[dict[str, Any]]:
    """Sort rows: figures largest first and text from A, unless a + or - says otherwise. Unknown goes last."""
    for word in reversed(words):
        [column] = choose(table, [word.lstrip("+-")])
        down = word.startswith("-") or not (column.is_text or word.startswith("+"))
        known = [row for row in rows if row.get(column.key) is not None]
        known.sort(key=lambda row: _sortable(row, column.key), reverse=down)
        rows = known + [row for row in rows if row.get(column.key) is None]
    return rows


def _sortable(row: Mapping[str, Any], key: str) -> Any:
    return (len(row[key].partition("_")[0].partition("+")[0]), row[key]) if key == "job" else row[key]


def present(keys: Iterable[str], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys that some row has. The watcher's columns are shown unasked only where it ran."""
    return [key for key in keys if any(key in row for row in rows)]
