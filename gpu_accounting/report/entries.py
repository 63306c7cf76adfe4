"""A run as a source gives it: whole, or as the sum of its line. It is read whole only if it is shown."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Union

from gpu_accounting.errors import SourceError
from gpu_accounting.model.sums import Sum
from gpu_accounting.report.arrays import JobArray, array_key, fold
from gpu_accounting.report.sources import sacct_lines
from gpu_accounting.report.summary import Summary, summarise
from gpu_accounting.slurm.runs import Run

Entry = Union[Sum, Summary]


def run_of(entry: Entry) -> Run:
    return entry.run if isinstance(entry, Summary) else Run((sacct_lines.row_of(entry),))


def whole(entry: Entry) -> Summary:
    return entry if isinstance(entry, Summary) else summarise(run_of(entry))


def as_item(entries: Sequence[Entry]) -> Summary | JobArray:
    """One run, or the tasks of one array."""
    [item] = fold(map(whole, entries))
    return item


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """A database for sorting, which moves to a temporary file as it grows."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise SourceError(
            f"cannot sort the jobs: {error}", "set TMPDIR to a directory with more room"
        ) from error


class ArrayTasks:
    """Holds the tasks of arrays until all have been read."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE task (array_key, start, entry)")
        database.execute("CREATE INDEX task_array ON task (array_key, start)")

    def take(self, entry: Entry) -> bool:
        """Keep the entry if it is a task of an array."""
        if isinstance(entry, Sum) and entry.line and "_" not in entry.line[0]:
            return False
        run = run_of(entry)
        if key := array_key(run):
            self._database.execute(
                "INSERT INTO task VALUES (?, ?, ?)", (ascii(key), run.start, pickle.dumps(entry))
            )
        return bool(key)

    def lines(self) -> Iterator[list[Entry]]:
        """The entries of each line of a list: all of an array or, if it has only one task, each run."""
        rows = self._database.execute("SELECT array_key, entry FROM task ORDER BY array_key, start")
        for _, tasks in itertools.groupby(rows, itemgetter(0)):
            entries = [pickle.loads(entry) for _, entry in tasks]
            first = run_of(entries[0]).last.label
            if any(run_of(entry).last.label != first for entry in entries[1:]):
                yield entries
            else:
                yield from ([entry] for entry in entries)
