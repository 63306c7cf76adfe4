"""Between the ledger's rows and the values that they hold. Pure."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NamedTuple

import sqlalchemy as sa

from gpu_accounting.core.fields import Fields
from gpu_accounting.core.record import Identity, Process, read_activity, write_activity
from gpu_accounting.core.runs import Row, Run
from gpu_accounting.core.usage import DERIVED_NOTES, Detail, GpuUsage, Totals, Usage
from gpu_accounting.store import schema

_ROW_FIELDS = [
    field.name for field in dataclasses.fields(Row) if field.name not in ("comment", "suspended_so_far")
]
_LARGEST = {sa.SmallInteger: 2**15 - 1, sa.Integer: 2**31 - 1, sa.BigInteger: 2**63 - 1}


class Entry(NamedTuple):
    """A run in the ledger."""

    run_id: int
    run: Run  # as Slurm had it when it was last written
    usage: Usage  # without its nodes


def figures(totals: Totals) -> dict[str, Any]:
    return {**totals._asdict(), "notes": ",".join(sorted(totals.notes))}


def read_totals(row: sa.Row[Any]) -> Totals:
    totals = Totals._make(getattr(row, key, None) for key in Totals._fields)
    return totals._replace(notes=frozenset(row.notes.split(",")) - {""})


def fitted(table: sa.Table, values: dict[str, Any], version: int) -> dict[str, Any]:
    """The values that the table has columns for. One that does not fit must not cost the record."""
    return {
        column.name: _fit(column, values.get(column.name))
        for column in schema.columns(table, version)
        if column.name in values or column.nullable
    }


def _fit(column: sa.ColumnElement[Any], value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()[: getattr(column.type, "length", None)]
    if value is None or isinstance(column.type, sa.Float):
        return value
    largest = _LARGEST[type(column.type)]  # type: ignore[index]
    return int(value) if value <= largest else None if getattr(column, "nullable", False) else largest


def write_rows(run: Run) -> str:
    rows = [{key: getattr(row, key) for key in _ROW_FIELDS} for row in run.rows]
    return json.dumps(rows, separators=(",", ":"), sort_keys=True)


def read_entry(row: sa.Row[Any]) -> Entry:
    rows = (Row(**{key: v[key] for key in _ROW_FIELDS if key in v}) for v in json.loads(row.slurm_rows))
    totals = read_totals(row)
    reported = totals._replace(
        milligpus=row.reported_milligpus, gpu_ms=row.reported_gpu_ms, notes=totals.notes - DERIVED_NOTES
    )
    usage = Usage(reported, int(row.reported_nodes, 16), (), Detail(row.detail), bool(row.saw_allocation))
    return Entry(row.run_id, Run(tuple(rows)), usage)


def write_gpu(gpu: GpuUsage) -> dict[str, Any]:
    activity = write_activity(gpu.activity)
    return {
        **gpu.identity._asdict(),
        **gpu._asdict(),
        **figures(gpu.totals),
        **(activity or {}),
        "gpu_index": gpu.identity.index,
        "activity": activity and json.dumps(activity, separators=(",", ":")),
    }


def read_gpu(row: sa.Row[Any], listed: list[Process]) -> GpuUsage:
    identity = Identity(row.gpu_index, *(getattr(row, key, None) for key in Identity._fields[1:]))
    kept = tuple(listed) if listed or row.process_count == 0 else None
    activity = read_activity(Fields({"activity": json.loads(getattr(row, "activity", None) or "null")}))
    unconstrained = bool(getattr(row, "unconstrained", False))
    return GpuUsage(
        identity,
        read_totals(row),
        row.process_count,
        row.first_start,
        row.last_end,
        kept,
        activity,
        unconstrained,
    )
