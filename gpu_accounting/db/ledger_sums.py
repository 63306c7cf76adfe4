"""A roll-up's sums over the ledger, done by the database."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from gpu_accounting.db import ledger_rows
from gpu_accounting.db.connection import Database
from gpu_accounting.db.job_table import batches
from gpu_accounting.db.schema import runs
from gpu_accounting.formats import upgrade
from gpu_accounting.model import notes
from gpu_accounting.model.metrics import LISTED, SUM, Totals
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Grouping, Sum
from gpu_accounting.slurm import times

_SHORT_KEY, _LONG_KEY = 100, 4000
_run = runs.c

# As upgrade.may_change.
_MAY_CHANGE = sa.or_(
    _run.notes.like(f"%{notes.TRUNCATED}%"),
    sa.and_(
        sa.func.coalesce(_run.peak_memory_mib, 1) == 0,
        sa.or_(*(_run.notes.like(f"%{note}%") for note in sorted(upgrade.UNWITNESSED))),
    ),
)
_STEADY = sa.and_(
    sa.func.coalesce(_run.gpu_ms * 1000 == _run.milligpus * _run.elapsed_ms, False), ~_MAY_CHANGE
)
_UNEVEN_NOTES = (notes.MISSING_NODES, notes.SHARED)
# These runs can be summed: they hold their GPUs evenly from start to end, at one rate, and no other tool has
# figures to add to them.
_EVEN = sa.and_(
    _STEADY, _run.gpu_types.not_like("%,%"), *(_run.notes.not_like(f"%{note}%") for note in _UNEVEN_NOTES)
)


def _column(field: str) -> sa.ColumnElement[Any]:
    return runs.c["job_name" if field == "name" else field]


def selected(selection: Selection) -> sa.ColumnElement[bool]:
    window = [
        _run.time_start < selection.end,
        _run.time_end >= selection.start,
        sa.or_(_run.time_end > selection.start, _run.time_start >= selection.start),
    ]
    return sa.and_(*window, *(_column(field).in_(values) for field, values in selection.by_column.items()))


def sums(database: Database, cluster: str, selection: Selection, grouping: Grouping) -> Iterator[Sum | int]:
    """The sums of the selected runs, and the job ids of those that have to be read whole."""
    exact = [
        sa.cast(_column(field), sa.LargeBinary).in_([value.encode() for value in values])
        for field, values in selection.by_column.items()
    ]
    chosen = sa.and_(_run.cluster == cluster, selected(selection), *exact)
    # The database adds up the runs that lie within the window, and within one day, week or month.
    within = [_run.time_start >= selection.start, _run.time_end <= selection.end]
    starts = [selection.start]
    bucket: sa.ColumnElement[Any] = sa.literal_column("1")
    if grouping.period:
        starts += _edges(database, selection, grouping.period)
        numbers = [sa.literal_column(str(int(start)), sa.Integer) for start in starts]
        bucket = sa.func.interval(_run.time_start, *numbers)
        within.append(
            bucket == sa.func.interval(sa.func.greatest(_run.time_start, _run.time_end - 1), *numbers)
        )
    key = [sa.case((sa.and_(*within, _STEADY), bucket), else_=0), _run.gpu_types, _run.notes]
    key += map(_column, grouping.fields)
    any_left_out = False
    for row in _grouped(database, chosen, key):
        number, kind, codes, *values = bytes(row.name).decode().split("\n", len(key) - 1)
        if not int(number) or "," in kind or any(note in codes for note in _UNEVEN_NOTES):
            any_left_out = True
        else:
            start = starts[int(number) - 1]
            yield Sum(tuple(values), start, start, ((kind, 1),), *_figures(row, codes), row.jobs)
    if any_left_out:
        yield from _one_by_one(database, sa.and_(chosen, ~sa.and_(*within, _EVEN)), grouping)


def summed_among(database: Database, cluster: str, job_ids: Iterable[int]) -> set[tuple[int, float]]:
    """The keys of those runs of these jobs that `sums` has counted."""
    query = sa.select(_run.id_job, _run.time_submit).where(_run.cluster == cluster, _EVEN)
    found = (database.execute(query.where(_run.id_job.in_(batch))) for batch in batches(job_ids))
    return {(row.id_job, row.time_submit) for rows in found for row in rows}


def _edges(database: Database, selection: Selection, period: str) -> list[int]:
    query = sa.select(sa.func.min(_run.time_end).label("first"), sa.func.max(_run.time_end).label("last"))
    ends = database.execute(query).one()
    start, end = max(selection.start, (ends.first or 1) - 1), min(selection.end, ends.last or 0)
    return [edge for edge in times.edges(period, start, end) if edge > selection.start]


def _grouped(
    database: Database, chosen: sa.ColumnElement[bool], key: Sequence[sa.ColumnElement[Any]]
) -> Sequence[sa.Row[Any]]:
    def added(name: str, adding: object = SUM) -> sa.Label[Any]:
        # Doubles add faster than decimals, and are exact up to 285,000 GPU-years.
        column = runs.c[name]
        return (
            sa.func.sum(column + sa.literal_column("0e0")) if adding is SUM else sa.func.max(column)
        ).label(name)

    figures = [sa.func.count().label("jobs"), added("reported_gpu_ms")]
    figures += [added(metric.column, metric.adding) for metric in LISTED]
    # One short binary key keeps the server's temporary table in memory, and tells Alice from alice.
    for length in (_SHORT_KEY, _LONG_KEY):
        name = sa.cast(sa.func.left(sa.func.concat_ws("\n", *key), length), sa.LargeBinary).label("name")
        rows = database.execute(_scan(name, *figures).where(chosen).group_by(sa.text("name"))).all()
        if all(len(row.name) < length for row in rows):
            break
    return rows


def _one_by_one(
    database: Database, chosen: sa.ColumnElement[bool], grouping: Grouping
) -> Iterator[Sum | int]:
    """A sum for each run that crosses an edge, and the job id of each that is uneven."""
    labels = [f"by_{field}" for field in grouping.fields]
    query = _scan(
        _EVEN.label("even"),
        *runs.c["id_job", "time_start", "time_end", "gpu_types", "notes", "reported_gpu_ms"],
        *(runs.c[metric.column] for metric in LISTED),
        *(_column(field).label(label) for field, label in zip(grouping.fields, labels)),
    )
    for row in database.execute(query.where(chosen)):
        if row.even:
            values = tuple(getattr(row, label) for label in labels)
            yield Sum(values, row.time_start, row.time_end, ((row.gpu_types, 1),), *_figures(row, row.notes))
        else:
            yield row.id_job


def _scan(*columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    """Select by a scan. An index that begins with the cluster narrows nothing, and is slower."""
    return sa.select(*columns).with_hint(runs, "IGNORE INDEX (gpu_run_identity, gpu_run_parent)")


def _figures(row: sa.Row[Any], codes: str) -> tuple[Totals, float]:
    """The totals of a row, and its reported milliseconds."""
    stored = {metric.field: getattr(row, metric.column) for metric in LISTED}
    known: dict[str, Any] = {field: int(value) for field, value in stored.items() if value is not None}
    return Totals(notes=ledger_rows.read_notes(codes), **known), row.reported_gpu_ms or 0
