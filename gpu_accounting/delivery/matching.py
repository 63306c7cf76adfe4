"""Which of a job id's runs a record belongs to. Requeues, resizes and reused ids all make more rows."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.model.record import Record
from gpu_accounting.slurm.runs import Run

# How far a node's clock may still be from Slurm's after correction by the database's.
_SKEW_SECONDS = 5
# How long after a run's end its Epilog may come, where nothing else ties the record to the run.
_EPILOG_DELAY_SECONDS = 3600
# Each of these is followed by another run under the same id, or may be.
_RESTARTED = ("REQUEUED", "PREEMPTED", "NODE_FAIL")


def candidates(record: Record, runs: Sequence[Run], clock_offset: float = 0) -> list[Run]:
    """The runs that fit the record: none if its row has not come yet, several if that cannot be told."""
    runs = [run for run in runs if record.node in run.nodes]
    if record.sluid is not None:
        named = [run for run in runs if any(row.key == record.sluid for row in run.rows)]
        if named:
            return named
        # Both attempts of a quick requeue can start in one second, but only one has ended as ours did.
        runs = [run for run in runs if run.last.state not in _RESTARTED]
    if record.start is not None:
        return [run for run in runs if record.start in (row.start for row in run.rows)]
    return _by_clock(record, runs, clock_offset)


def _by_clock(record: Record, runs: Sequence[Run], clock_offset: float) -> list[Run]:
    """Slurm 22.05 tells hooks no start time: take the run that let go of the node nearest the Epilog."""
    epilog_at = record.epilog_at - clock_offset
    # No skew is allowed here: a run that starts after the Epilog may be the job's next, with ours lost.
    started = [run for run in runs if run.start <= epilog_at]
    if record.prolog_at is not None:
        prolog_at = record.prolog_at - clock_offset
        fitting = [
            run
            for run in started
            if run.start <= prolog_at + _SKEW_SECONDS
            and (not run.end or prolog_at <= run.end + _SKEW_SECONDS)
        ]
    else:
        fitting = [run for run in started if not run.end or epilog_at - run.end <= _EPILOG_DELAY_SECONDS]
    if record.follows is not None:
        # An earlier Epilog has accounted for a restarted run that had ended by then.
        follows = record.follows - clock_offset
        fitting = [run for run in fitting if not (run.last.state in _RESTARTED and run.end <= follows + 0.5)]
        if record.prolog_at is None:  # it may be that Epilog's repeat, which is not the next run's
            fitting = [run for run in fitting if run.released_at(record.node) <= epilog_at + _SKEW_SECONDS]
    # A run that is still open cannot be ruled out unless it began after the Epilog, or a later one exists.
    if fitting and not fitting[-1].released_at(record.node) and fitting[-1].start < int(epilog_at):
        return fitting[-1:]
    ended = [run for run in fitting if run.released_at(record.node)]
    if not ended:
        return fitting[-1:]

    def distance(run: Run) -> float:
        return abs(epilog_at - (run.released_at(record.node) + 0.5))

    nearest = min(map(distance, ended))
    return [run for run in ended if distance(run) == nearest]
