"""Every column of every table. A key names it in JSON, CSV, -o and --sort; the rest is for people."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpu_accounting.core import notes
from gpu_accounting.core.errors import UsageError
from gpu_accounting.report import units
from gpu_accounting.report.units import UNKNOWN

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


def _text(key: str, head: str, unknown: str = "") -> Column:
    def show(value: Any, _: object) -> str:
        return unknown if value is None else ",".join(value) if isinstance(value, list) else str(value)

    return Column(key, head, show, is_text=True)


def _figure(key: str, head: str, show: Callable[[Any], str] = str, unknown: str = UNKNOWN) -> Column:
    return Column(key, head, lambda value, _: unknown if value is None else show(value))


def _share(value: float | None, row: Mapping[str, Any]) -> str:
    if value is None:
        return UNKNOWN if row.get("busy_seconds") is None else "n/a"
    if notes.TRUNCATED in row.get("notes", ()):
        return f">={int(value)} %"
    return units.percent(value)


def _memory(value: int | None, row: Mapping[str, Any]) -> str:
    return units.memory(value, row.get("peak_memory_upper_mib"), row.get("memory_total_mib"))


def _model(value: str | None, row: Mapping[str, Any]) -> str:
    return str(value or row.get("serial") or row.get("uuid") or UNKNOWN).removeprefix("NVIDIA ")


def _spread(value: Sequence[float] | None, _: object) -> str:
    return "-".join(units.percent(end).removesuffix(" %") for end in value) + " %" if value else ""


def _busy_line(timeline: Mapping[str, Any], _: object) -> str:
    return units.sparkline(timeline["utilization"], 100, lambda pair: sum(pair) / len(pair))


def _memory_line(timeline: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    return units.sparkline(
        timeline["memory_mib"], row["memory_total_mib"] or row["peak_memory_mib"] or 1, max
    )


def _seconds(seconds: float) -> str:
    return units.duration(seconds * 1000)


def _by_key(*columns: Column) -> dict[str, Column]:
    return {column.key: column for column in columns}


_COMMON = [
    *(_text(key, key.title(), UNKNOWN) for key in ("user", "account", "partition", "cluster")),
    _text("qos", "QOS", UNKNOWN),
    _figure("gpu_hours", "GPU-h", units.amount),
    _figure("measured_gpu_hours", "Measured", units.amount),
    _figure("busy_gpu_hours", "Busy", units.amount),
    _figure("idle_gpu_hours", "Idle", units.amount),
    Column("utilization", "Util", _share),
    Column("peak_memory_mib", "Peak mem", _memory),
    _figure("kwh", "kWh", units.amount),
    _figure("cost", "Cost", "{:,.2f}".format, "no rate"),
    _text("notes", "Notes"),
]

JOB = _by_key(
    _text("job", "Job"),
    _text("name", "Name"),
    _text("state", "State"),
    _text("nodes", "Nodes"),
    _text("model", "Model"),
    _figure("start", "Started", units.moment),
    _figure("end", "Ended", units.moment, ""),
    _figure("elapsed_seconds", "Elapsed", _seconds),
    _figure("tasks", "Tasks"),
    _figure("gpu_count", "GPUs"),
    Column("spread", "Spread", _spread),
    *_COMMON,
    _text("findings", "Findings"),
    _figure("age_seconds", "Age", _seconds),
    _figure("idle_for_seconds", "Idle for", _seconds),
)
SO_FAR = ("age_seconds", "idle_for_seconds")  # shown unasked only where a row has them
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
    *(_text(key, key.title(), UNKNOWN) for key in ("node", "model", "day", "week", "month")),
    _figure("jobs", "Jobs", "{:,}".format),
    *_COMMON,
    _figure("co2_kg", "CO2 kg", units.amount),
    _figure("slice_hours", "MIG slice-h", units.amount),
    _figure("unpriced_hours", "Unpriced h", units.amount),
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

_PLACE = [_text("node", "Node", "?"), _figure("index", "GPU", unknown="?")]
GPU = [
    *_PLACE,
    Column("name", "Model", _model, is_text=True),
    Column("utilization", "Utilisation", _share, bar=True),
    Column("peak_memory_mib", "Peak memory", _memory),
    _figure("energy_joules", "Energy", units.energy),
]
WATCHED = [
    *_PLACE,
    Column("timeline", "Utilisation over time", _busy_line, is_text=True, spark=True),
    Column("timeline", "Memory over time", _memory_line, is_text=True, spark=True),
]
GPM = [_figure("sm_activity", "SM", units.percent), _figure("tensor_activity", "Tensor", units.percent)]
STEP = _text("step", "Step")
PROCESS = [
    *_PLACE,
    _figure("pid", "PID"),
    _figure("start", "Started", units.moment)._replace(is_text=True),
    _figure("seconds", "Lived", _seconds),
    _figure("utilization", "Busy", units.percent),
    _figure("memory_utilization", "Mem busy", units.percent),
    _figure("peak_memory_mib", "Peak", "{} MiB".format),
]


def choose(table: Mapping[str, Column], words: Iterable[str]) -> list[Column]:
    """By key or by heading, in any letter case."""
    names = {**{column.head.lower(): column for column in table.values()}, **table}
    try:
        return [names[word.lower().replace("utilisation", "utilization")] for word in words]
    except KeyError as error:
        raise UsageError(f"there is no column {error} here; choose from {', '.join(table)}") from error
