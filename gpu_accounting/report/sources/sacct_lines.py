"""From sacct's lines to runs, whether sacct has just printed them or they were saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from gpu_accounting.errors import FormatError
from gpu_accounting.formats import admin_comment, jobstats
from gpu_accounting.model.sums import Sum
from gpu_accounting.report.summary import Summary, summarise
from gpu_accounting.slurm import sacct
from gpu_accounting.slurm.runs import MOST_GPUS, Row, Run, chain
from gpu_accounting.slurm.sacct import Lines
from gpu_accounting.slurm.skipped import SkippedLines

COLUMNS = {
    "user": "User",
    "account": "Account",
    "partition": "Partition",
    "qos": "QOS",
    "cluster": "Cluster",
    "name": "JobName",
}


def job_column(columns: Sequence[str]) -> str:
    return "JobID" if "JobID" in columns else "JobIDRaw"


def rows(lines: Lines, skipped: SkippedLines) -> Iterator[Row]:
    any_read = False
    for values in lines.values:
        if row := _row(lines.columns, values, skipped):
            any_read = True
            yield row
    skipped.finish(any_read=any_read)


def _row(columns: Sequence[str], values: Sequence[str], skipped: SkippedLines) -> Row | None:
    """None for a step, and for a line that cannot be read."""
    line = _by_name(columns, values)
    job = line[job_column(columns)]
    try:
        if sacct.is_step(job):
            skipped.has_steps = True
            return None
        return sacct.read_row(line, _by_the_comment)
    except FormatError as error:
        skipped.add(f"the line of job {job[:40]!r}", error)
        return None


def _by_name(columns: Sequence[str], values: Sequence[str]) -> dict[str, str]:
    return {name: value if name == "JobName" else value.strip() for name, value in zip(columns, values)}


def row_of(summed: Sum) -> Row:
    """The row of a run that was summed from its line."""
    assert summed.line
    _, columns, values = summed.line
    return sacct.read_row(_by_name(columns, values), _by_the_comment)


def _by_the_comment(text: str) -> tuple[int | None, int | None]:
    """The run's seconds and its number of GPUs, as far as our object or a jobstats blob gives them."""
    blob = jobstats.find(text)
    content = blob.content if blob else {}
    seconds, gpus = content.get("total_time"), content.get("gpus")
    ours = admin_comment.find_object(text)
    if ours and type(count := ours.get("gpu_count")) is int and count > 0:
        gpu_seconds = ours.get("gpu_seconds")
        seconds, gpus = gpu_seconds // count if type(gpu_seconds) is int else None, count
    return (
        int(seconds) if isinstance(seconds, (int, float)) and 0 <= seconds < 2**31 else None,
        gpus if type(gpus) is int and 0 < gpus <= MOST_GPUS else None,
    )


def read(
    lines: Lines,
    quick_sum: Callable[[list[str]], Sum | None] | None,
    complete: Callable[[list[Row]], Iterable[Row]],
    skipped: SkippedLines,
) -> Iterator[Sum | Summary]:
    """The runs with GPUs. It holds no more lines than resized runs need.

    `quick_sum` gives the sum of an ordinary line. `complete` is given the rows of resized runs, and returns
    them with any others of those runs.
    """
    places = {name: place for place, name in enumerate(lines.columns)}
    comment, tres = places["AdminComment"], places.get("AllocTRES")
    held, any_read = [], False
    for values in lines.values:
        if tres is not None and not values[comment] and "gres/" not in values[tres]:
            any_read = True
        elif quick_sum and (summed := quick_sum(values)):
            any_read = True
            if summed.jobs:
                yield summed
        elif row := _row(lines.columns, values, skipped):
            any_read = True
            if row.state == "RESIZING" or (row.dated and 0 < row.start < row.submit):
                held.append(row)
            elif row.comment or row.gres:
                summary = summarise(Run((row,)))
                if _began_in_an_earlier_row(summary):
                    held.append(row)
                else:
                    yield summary
    skipped.finish(any_read=any_read)
    yield from map(summarise, chain(complete(held)))


def _began_in_an_earlier_row(summary: Summary) -> bool:
    """Whether the comment counts more than its row held."""
    run = summary.run
    return bool(run.gpu_count) and run.last.timed and (summary.usage.reported.gpu_ms or 0) > run.gpu_ms
