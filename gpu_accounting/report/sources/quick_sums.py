"""The sum of an ordinary line of sacct, without making a run of it. That is over ten times as quick.

Any other line is left to the general path, with which this must agree on every input. A property test holds
the two together.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter

from gpu_accounting.errors import FormatError
from gpu_accounting.formats import upgrade
from gpu_accounting.formats.comment_object import opening_totals
from gpu_accounting.model import notes
from gpu_accounting.model.metrics import WHOLE, Totals
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Grouping, Kinds, Sum, kinds_of
from gpu_accounting.report.sources.sacct_lines import COLUMNS, job_column
from gpu_accounting.slurm import sacct
from gpu_accounting.slurm.gres import count_of

_NEEDED = ("AdminComment", "AllocTRES", "State", "Start", "End")


def summer(
    columns: list[str], selection: Selection, grouping: Grouping
) -> Callable[[list[str]], Sum | None] | None:
    """A function from a line's values to its sum, or to None if the line is not ordinary."""
    places = {name: place for place, name in enumerate(columns)}
    if not all(name in places for name in _NEEDED):
        return None
    pick = itemgetter(places[job_column(columns)], *(places[name] for name in _NEEDED))
    raw_job, submit = places.get("JobIDRaw"), places.get("Submit")
    elapsed = places.get("ElapsedRaw", places.get("Elapsed"))
    group = [places[COLUMNS[field]] for field in grouping.fields]

    def quick_sum(values: list[str]) -> Sum | None:
        job, comment, tres, state, began, ended = pick(values)
        totals = opening_totals(comment)
        if totals is None or "RESIZING" in state or (totals.notes and _is_judged_afresh(totals)):
            return None
        if not sacct.is_job_id(job, "" if raw_job is None else values[raw_job]):
            return None
        try:
            start, end = sacct.read_time(began.strip()), sacct.read_time(ended.strip())
            if submit is not None and start < sacct.read_time(values[submit].strip()):
                return None
            if elapsed is not None and sacct.read_elapsed(values[elapsed]) != end - start:
                return None
        except FormatError:
            return None
        gpus, kinds = _allocation(tres)
        # Suspended and resized runs fail this, as do local times around a change of the clocks.
        if (
            not start
            or totals.milligpus != gpus * WHOLE
            or totals.gpu_ms != gpus * (end - start) * 1000
            or not gpus
        ):
            return None
        return Sum(
            tuple([values[place].strip() for place in group]), start, end, kinds, totals, totals.gpu_ms
        )

    conditions = [(field, places[COLUMNS[field]], wanted) for field, wanted in selection.by_column.items()]

    def selected_sum(values: list[str]) -> Sum | None:
        summed = quick_sum(values)
        for field, place, wanted in conditions:
            if summed and (values[place] if field == "name" else values[place].strip()) not in wanted:
                return _NOTHING
        return summed

    return selected_sum if conditions else quick_sum


# Stands for an ordinary line that is not selected. It ends before it starts, and so lies in no window.
_NOTHING = Sum((), 1, 0, (), Totals(), 0, jobs=0)


def _is_judged_afresh(totals: Totals) -> bool:
    return upgrade.may_change(totals) or notes.LEGACY in totals.notes


@lru_cache(maxsize=50_000)
def _allocation(tres: str) -> tuple[int, Kinds]:
    """The number of whole GPUs, which is 0 for a job with shares, and their kinds."""
    held = sacct.read_tres(tres.strip())
    return 0 if count_of(held, "shard") or count_of(held, "mps") else count_of(held, "gpu"), kinds_of(held)
