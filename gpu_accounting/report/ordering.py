"""Sort the lines of a list, in bounded memory however many there are."""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_accounting.model.metrics import add
from gpu_accounting.report import columns, entries, job_rows
from gpu_accounting.report.columns import SortKey
from gpu_accounting.report.entries import Entry
from gpu_accounting.report.sources.source import age
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site

_SPARE_LINES = 200  # beyond twice the top, before those that cannot be shown are dropped
# These follow from a line's totals and kinds, so its runs need not be read whole.
_OF_TOTALS = (
    "measured_gpu_hours",
    "busy_gpu_hours",
    "idle_gpu_hours",
    "utilization",
    "peak_memory_mib",
    "kwh",
)
_OF_BILLS = ("gpu_hours", "cost", "co2_kg", "slice_hours", "unpriced_hours")


class Ordering:
    """Unknown goes last, and lines that are level go oldest first."""

    def __init__(
        self, database: sqlite3.Connection, keys: Sequence[SortKey], top: int | None, site: Site
    ) -> None:
        self._database, self._keys, self._top, self._site = database, keys, top, site
        self._names = [key.name for key in keys]
        places = [f"key{place}" for place in range(len(keys))]
        by_keys = [
            f"{place} IS NULL, {place} {'DESC' if key.is_falling else 'ASC'}"
            for place, key in zip(places, keys)
        ]
        self._order = ", ".join([*by_keys, "start", "cluster", "job_id", "rowid"])
        self._insert = f"INSERT INTO line VALUES ({', '.join('?' * (len(keys) + 4))})"
        database.execute(
            f"CREATE TABLE line ({', '.join([*places, 'start', 'cluster', 'job_id', 'entries'])})"
        )
        self._count = 0
        self._last_of_top: Sequence[Any] | None = None  # its first key and its start

    def add(self, line: Sequence[Entry]) -> None:
        values = self._values(line)
        if self._last_of_top and self._is_beyond_top(values[0], line[0]):
            return
        start, cluster, job_id = age(entries.run_of(line[0]))
        self._database.execute(self._insert, [*values, start, ascii(cluster), job_id, pickle.dumps(line)])
        self._count += 1
        if self._top and self._count > 2 * self._top + _SPARE_LINES:
            ranked = f"FROM line ORDER BY {self._order}"
            self._database.execute(
                f"DELETE FROM line WHERE rowid NOT IN (SELECT rowid {ranked} LIMIT ?)", [self._top]
            )
            query = f"SELECT key0, start {ranked} LIMIT 1 OFFSET ?"
            self._last_of_top, self._count = (
                self._database.execute(query, [self._top - 1]).fetchone(),
                self._top,
            )

    def __iter__(self) -> Iterator[list[Entry]]:
        # Only the keys are sorted, and each line's entries fetched by themselves.
        ranked = self._database.execute(
            f"SELECT rowid FROM line ORDER BY {self._order} LIMIT ?", [self._top or -1]
        )
        for row in ranked:
            yield pickle.loads(
                self._database.execute("SELECT entries FROM line WHERE rowid = ?", row).fetchone()[0]
            )

    def _is_beyond_top(self, value: Any, entry: Entry) -> bool:
        assert self._last_of_top
        last, last_start = self._last_of_top
        if value == last:
            start = entry.run.start if isinstance(entry, Summary) else entry.start
            return len(self._keys) == 1 and bool(start > last_start)
        if value is None or last is None:
            return value is None
        return bool(value < last if self._keys[0].is_falling else value > last)

    def _values(self, line: Sequence[Entry]) -> list[Any]:
        totals = line[0].totals if len(line) == 1 else add(entry.totals for entry in line)
        if self._names == ["idle_gpu_hours"]:  # the default of --top
            return [None if (idle_ms := totals.idle_ms) is None else float(idle_ms)]
        if all(name in _OF_TOTALS for name in self._names):
            row = job_rows.hours(totals) if self._names else {}
        elif all(name in _OF_TOTALS + _OF_BILLS for name in self._names):
            row = {**job_rows.hours(totals), **job_rows.bill_of(line, self._site).figures(totals, self._site)}
        else:
            row = job_rows.line(entries.as_item(line), self._site)
        return [columns.sortable(row, name) for name in self._names]
