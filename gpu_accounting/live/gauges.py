"""The columns of what a GPU is doing now, kept narrow so that a row fits on one line."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpu_accounting import units
from gpu_accounting.node.live_protocol import Now
from gpu_accounting.report import columns
from gpu_accounting.report.columns import Column
from gpu_accounting.units import UNKNOWN

KEYS = ["utilization", "memory_used_mib", "temperature_celsius", "power_watts"]
IDENTITY_KEYS = ["node", "index", "uuid", "name", "memory_total_mib", "power_limit_watts"]


def gib(mib: int | None, upper_mib: int | None = None) -> str:
    return units.memory(mib, upper_mib).removesuffix(" GiB")


def _memory(used_mib: int | None, row: Mapping[str, Any]) -> str:
    total_mib = row.get("memory_total_mib")
    return gib(used_mib) + (f"/{gib(total_mib)}" if total_mib and used_mib is not None else "")


def _power(watts: int | None, row: Mapping[str, Any]) -> str:
    limit = row.get("power_limit_watts")
    return UNKNOWN if watts is None else f"{watts}/{limit}" if limit else str(watts)


COLUMNS = [
    columns.figure("utilization", "Util", units.percent),
    Column("memory_used_mib", "Mem GiB", _memory),
    columns.figure("temperature_celsius", "Temp", "{} C".format, "?"),
    Column("power_watts", "Power W", _power),
]


def public(now: Now) -> dict[str, Any]:
    return {key: getattr(now, key) for key in KEYS}
