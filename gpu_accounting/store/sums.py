"""A roll-up's sums over the ledger, done by the database."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from gpu_accounting.core import history
from gpu_accounting.core.selection import Selection
from gpu_accounting.store.database import Database
from gpu_accounting.store.jobtable import batches
from gpu_accounting.store.schema import runs

_SHORT_KEY, _LONG_KEY = 100, 4000
_run = runs.c
_FIGURES = (_run.gpu_ms, _run.reported_gpu_ms, _run.measured_ms, _run.busy_ms, _run.energy_joules)

# Runs that can be summed hold their GPUs evenly from start to end, at one rate, and no other tool has
# figures to add to them.
# Nor can they be among those that core/history.py may judge afresh.
_REJUDGED = sa.or_(
    _run.notes.like("%truncated%"),
    sa.and_(
        sa.func.coalesce(_run.peak_memory_mib, 1) == 0,
        sa.or_(*(_run.notes.like(f"%{note}%") for note in sorted(history.UNWITNESSED))),
    ),
)
_STEADY = sa.and_(sa.func.coalesce(_run.gpu_ms * 1000 == _run.milligpus * _run.elapsed_ms, False), ~_REJUDGED)
_UNEVEN_NOTES = ("missing_nodes", "shared")
_EVEN = sa.and_(
    _STEADY, _run.gpu_types.not_like("%,%"), *(_run.notes.not_like(f"%{note}%") for note in _UNEVEN_NOTES)
)


class Group(NamedTuple):
    values: tuple[str, ...]
    start: float
    end: float
    kinds: tuple[tuple[str, float], ...]
    notes: str
    figures: tuple[Any, ...]  # as a roll-up takes them
    job_id: int = 0  # of a run that has to be read whole


def _column(field: str) -> sa.ColumnElement[Any]:
    return runs.c["job_name" if field == "name" else field]


def selected(selection: Selection) -> sa.ColumnElement[bool]:
    window = [
        _run.time_start < selection.end,
        _run.time_end >= selection.start,
        sa.or_(_run.time_end > selection.start, _run.time_start >= selection.start),
    ]
    return sa.and_(*window, *(_column(field).in_(values) for field, values in selection.by_column.items()))


class Sums:
    """Call `groups` first, then `others` for the runs that it left out."""

    def __init__(self, database: Database, cluster: str, selection: Selection) -> None:
        self._database = database
        self._selection = selection
        exact = [
            sa.cast(_column(field), sa.LargeBinary).in_([v.encode() for v in values])
            for field, values in selection.by_column.items()
        ]
        self._cluster = _run.cluster == cluster
        self._chosen = sa.and_(self._cluster, selected(selection), *exact)
        self._inside: sa.ColumnElement[bool] = sa.true()
        self._left_out = False

    def extent(self) -> tuple[float, float]:
        query = sa.select(sa.func.min(_run.time_end).label("first"), sa.func.max(_run.time_end).label("last"))
        row = self._database.execute(query).one()
        return max(self._selection.start, (row.first or 1) - 1), min(self._selection.end, row.last or 0)

    def groups(self, fields: Sequence[str], edges: Sequence[int]) -> Iterator[Group]:
        """The sums of the runs that lie within the window, and between two neighbouring edges."""
        bounds = [self._selection.start, *(edge for edge in edges if edge > self._selection.start)]
        numbers = [sa.literal_column(str(int(bound)), sa.Integer) for bound in bounds]
        first = sa.func.interval(_run.time_start, *numbers)
        last = sa.func.interval(sa.func.greatest(_run.time_start, _run.time_end - 1), *numbers)
        within = [_run.time_start >= self._selection.start, _run.time_end <= self._selection.end]
        within += [first == last] if edges else []
        self._inside = sa.and_(*within, _EVEN)
        # One short binary key keeps the server's temporary table in memory, and tells Alice from alice.
        parts = [
            sa.case((sa.and_(*within, _STEADY), first if edges else 1), else_=0),
            _run.gpu_types,
            _run.notes,
            *map(_column, fields),
        ]
        key = sa.func.concat_ws("\n", *parts)
        # Doubles add faster than decimals, and are exact up to 285,000 GPU-years.
        doubles = (sa.func.sum(column + sa.literal_column("0e0")) for column in _FIGURES)
        figures = [sa.func.count(), *doubles, sa.func.max(_run.peak_memory_mib)]
        for length in (_SHORT_KEY, _LONG_KEY):
            name = sa.cast(sa.func.left(key, length), sa.LargeBinary).label("name")
            query = self._scan(sa.select(name, *figures)).where(self._chosen).group_by(sa.text("name"))
            rows = self._database.execute(query).all()
            if all(len(row.name) < length for row in rows):
                break
        for text, *sums in map(tuple, rows):
            place, kind, notes, *values = bytes(text).decode().split("\n", 2 + len(fields))
            if not int(place) or "," in kind or any(note in notes for note in _UNEVEN_NOTES):
                self._left_out = True
                continue
            start = bounds[int(place) - 1]
            yield Group(tuple(values), start, start, ((kind, 1),), notes, tuple(map(_integer, sums)))

    def others(self, fields: Sequence[str]) -> Iterator[Group]:
        """Those that cross an edge, one by one; and only the ids of the uneven ones."""
        if not self._left_out:
            return
        facts = [_EVEN.label("even"), _run.id_job, _run.time_start, _run.time_end, _run.gpu_types, _run.notes]
        query = sa.select(
            *facts, *_FIGURES, _run.peak_memory_mib, *(_column(f).label(f"by_{f}") for f in fields)
        )
        rows = self._database.execute(self._scan(query).where(self._chosen, ~self._inside))
        for even, job_id, start, end, kind, notes, *rest in map(tuple, rows):
            yield Group(
                tuple(rest[6:]), start, end, ((kind, 1),), notes, tuple(rest[:6]), 0 if even else job_id
            )

    def summed_among(self, job_ids: Iterable[int]) -> set[tuple[int, float]]:
        """The keys of those runs of these jobs that need not be read whole."""
        query = sa.select(_run.id_job, _run.time_submit).where(self._cluster, _EVEN)
        found = (self._database.execute(query.where(_run.id_job.in_(batch))) for batch in batches(job_ids))
        return {(row.id_job, row.time_submit) for rows in found for row in rows}

    def _scan(self, query: sa.Select[Any]) -> sa.Select[Any]:
        """An index that begins with the cluster narrows nothing, and reading by it is slower than a scan."""
        return query.with_hint(runs, "IGNORE INDEX (gpu_run_identity, gpu_run_parent)")


def _integer(value: Any) -> int | None:
    return None if value is None else int(value)
