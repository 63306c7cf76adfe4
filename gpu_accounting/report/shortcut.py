"""A roll-up of sacct's ordinary lines, without making a run of each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from operator import itemgetter

from gpu_accounting.core import notes
from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.runs import count_of
from gpu_accounting.core.selection import Selection
from gpu_accounting.formats import sacct
from gpu_accounting.formats.saved import Lines
from gpu_accounting.report.lines import COLUMNS
from gpu_accounting.report.pieces import Kinds, kinds_of
from gpu_accounting.report.rollup import Rollup

# The totals stand first in our object, in this order, so a roll-up need not parse the rest.
_TOTALS = re.compile(
    r'\{"gpu_accounting":\{"v":1,"gpu_count":\d+,"gpu_seconds":(\d+),"measured_gpu_seconds":(\d+),'
    r'"busy_seconds":(\d+\.\d+|null),"utilization":[^,]+,"peak_memory_mib":(\d+|null),[^,]+,'
    r'"energy_joules":(\d+|null),"notes":\[([a-z_",]*)\],"reported":\{"gpu_count":\d+,"gpu_seconds":(\d+),'
)
_CACHE_LIMIT = 50_000


def sum_the_plain(lines: Lines, selection: Selection, rollup: Rollup) -> Lines:
    """Add the ordinary lines straight to the roll-up, and leave the others to be read whole."""
    needed = ["AdminComment", "AllocTRES", "State", "Start", "End"]
    if not rollup.takes_sums or not set(needed) <= set(lines.columns):
        return lines
    return lines._replace(values=_left_over(lines, needed, selection, rollup))


def _left_over(lines: Lines, needed: list[str], selection: Selection, rollup: Rollup) -> Iterator[list[str]]:
    place = lines.columns.index
    pick = itemgetter(place("JobID" if "JobID" in lines.columns else "JobIDRaw"), *map(place, needed))
    group = [place(COLUMNS[field]) for field in rollup.fields]
    conditions = [(place(COLUMNS[field]), wanted) for field, wanted in selection.by_column.items()]
    allocations: dict[str, tuple[int, Kinds]] = {}
    read_time, match, add = sacct.read_time, _TOTALS.match, rollup.add
    for values in lines.values:
        job, comment, tres, state, began, ended = pick(values)
        if not comment and "gres/" not in tres:
            continue
        totals = match(comment)
        if not totals or state == "RESIZING" or "." in job or not job[:1].isdigit() or comment[-2:] != "}}":
            yield values
            continue
        if tres not in allocations:
            if len(allocations) > _CACHE_LIMIT:
                allocations.clear()
            gres = sacct.read_gres(tres)
            whole = not count_of(gres, "shard") and not count_of(gres, "mps")
            allocations[tres] = count_of(gres, "gpu") * whole, kinds_of(gres)
        gpus, kinds = allocations[tres]
        seconds, measured, busy, peak_mib, joules, codes, reported = totals.groups()
        try:
            start, end = read_time(began), read_time(ended)
        except FormatError:
            start = end = 0
        # Suspended and resized runs fail this, as do local times around a change of the clocks.
        if not start or not gpus or gpus * (end - start) != int(seconds):
            yield values
        elif (busy != "null" and float(busy) > int(measured)) or int(measured) > int(seconds):
            yield values  # it is damaged
        elif notes.TRUNCATED in codes or (peak_mib == "0" and notes.NO_PROLOG in codes):
            yield values  # core/history.py may judge it afresh
        elif not conditions or all(values[column] in wanted for column, wanted in conditions):
            figures = (
                gpus * (end - start) * 1000,
                int(reported) * 1000,
                int(measured) * 1000,
                None if busy == "null" else float(busy) * 1000,
                None if joules == "null" else int(joules),
                None if peak_mib == "null" else int(peak_mib),
            )
            add(
                tuple([values[column] for column in group]),
                start,
                end,
                kinds,
                codes.replace('"', ""),
                figures,
            )
