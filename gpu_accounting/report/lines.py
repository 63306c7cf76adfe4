"""From sacct's lines to runs, without holding more of them than resized jobs need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from gpu_accounting.core.errors import FormatError, UsageError
from gpu_accounting.core.runs import Row, Run, chain
from gpu_accounting.core.selection import Selection
from gpu_accounting.formats import sacct
from gpu_accounting.formats.saved import Lines
from gpu_accounting.report.summary import Summary, summarise

COLUMNS = {
    "user": "User",
    "account": "Account",
    "partition": "Partition",
    "qos": "QOS",
    "cluster": "Cluster",
    "name": "JobName",
}


def require(columns: list[str], selection: Selection, keys: Iterable[str]) -> None:
    """A condition on a column that is not there would silently select nothing."""
    needed = [COLUMNS[field] for field in (*selection.by_column, *keys) if field in COLUMNS]
    needed += ["NodeList"] * bool(selection.nodes) + ["State"] * bool(selection.states)
    if selection.window_given or {"day", "week", "month"} & set(keys):
        needed += [] if "End" in columns and {"Elapsed", "ElapsedRaw"} & set(columns) else ["Start"]
    if lacking := [name for name in needed if name not in columns]:
        raise UsageError(
            f"standard input has no {lacking[0]} column; add it to sacct's --format, with its header"
        )


def rows(lines: Lines, warn: Callable[[str], None]) -> Iterator[Row]:
    job = lines.columns.index("JobID" if "JobID" in lines.columns else "JobIDRaw")
    for values in lines.values:
        if "." in values[job]:
            continue  # a step
        try:
            yield sacct.read_row(dict(zip(lines.columns, map(_trimmed, lines.columns, values))))
        except FormatError as error:
            warn(f"the line of job {values[job][:40]!r} is skipped: {error}")


def _trimmed(column: str, value: str) -> str:
    return value if column == "JobName" else value.strip()


def summaries(found: Iterable[Row], complete: Callable[[list[Row]], Iterable[Row]]) -> Iterator[Summary]:
    """`complete` is given the rows of resized runs, and returns them with any others of those runs."""
    held = []
    for row in found:
        if row.state == "RESIZING" or (row.dated and 0 < row.start < row.submit):
            held.append(row)
        elif row.comment or row.gres:
            summary = summarise(Run((row,)))
            # A comment that counts more than its row held is of a run that began in an earlier row.
            if (
                summary.run.gpu_count
                and row.timed
                and (summary.usage.reported.gpu_ms or 0) > summary.run.gpu_ms
            ):
                held.append(row)
            else:
                yield summary
    yield from map(summarise, chain(complete(held)))
