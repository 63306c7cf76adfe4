"""The page that lists jobs, one line for each."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpu_accounting import units
from gpu_accounting.model.metrics import Totals, add
from gpu_accounting.model.sums import Sum
from gpu_accounting.report import columns, explain, job_rows
from gpu_accounting.report.arrays import JobArray, id_of, runs_of
from gpu_accounting.report.bills import Bill
from gpu_accounting.report.columns import Choice
from gpu_accounting.report.render.blocks import Block, Cells, Table, Text
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.system.spill import Spill

_SHOWN_IF_FILLED = ("spread", "name", "state")


class ListRows:
    """The rows of a list, and what its total and its sentences need to know of them."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.rows: Spill[dict[str, Any]] = Spill()
        self.totals, self.bill = Totals(), Bill()
        self.filled: set[str] = set()  # the keys with a value in some row
        self.varied: set[str] = set()  # the keys whose value is not the same in all
        self.has_partial = False
        self.flagged, self.last_flagged = 0, ""  # the rows with findings
        self._first: Cells = {}
        self._costs = array("d")

    @staticmethod
    def of(items: Iterable[Summary | JobArray], site: Site) -> ListRows:
        found = ListRows(site)
        for item in items:
            found.add(item)
        return found

    def add(self, item: Summary | JobArray, sums: Sequence[Sum | Summary] = ()) -> None:
        """Its runs are quicker to price as `sums`, where those are at hand."""
        bill = job_rows.bill_of(sums or runs_of(item), self._site)
        row = job_rows.line(item, self._site, bill)
        self.rows.append(row)
        self.totals = add([self.totals, item.totals])
        self.bill.add_bill(bill)
        self._costs.append(bill.cost or 0)
        self._first = self._first or row
        self.filled.update(key for key in _SHOWN_IF_FILLED if row[key])
        self.filled.update(key for key in columns.SO_FAR if key in row)
        self.varied.update(key for key in ("user", "state", "cluster") if row[key] != self._first[key])
        self.has_partial = self.has_partial or columns.is_partial(row)
        if row["findings"]:
            self.flagged, self.last_flagged = self.flagged + 1, id_of(item)

    @property
    def total(self) -> dict[str, Any]:
        return total_of(self.totals, self.bill, self._site)

    def __iter__(self) -> Iterator[Cells]:
        """The rows for people, with costs that add up to the total's to the cent."""
        for row, cost in zip(self.rows, units.rounded_to_add_up(self._costs, 2)):
            yield row if row["cost"] is None else {**row, "rounded": {"cost": cost}}


def total_of(totals: Totals, bill: Bill, site: Site) -> dict[str, Any]:
    figures = {**job_rows.hours(totals), **bill.figures(totals, site)}
    return {key: value for key, value in figures.items() if key != "gpu_count"}


def table(found: ListRows, choice: Choice, site: Site) -> Table:
    chosen = columns.choose(columns.JOB, choice.keys(_usual_keys(found, site)))
    total = found.total if len(found.rows) > 1 else None
    if total and chosen[0].is_text:
        total[chosen[0].key] = "Total"
    return Table(columns.priced(chosen, site), found, total)


def _usual_keys(found: ListRows, site: Site) -> list[str]:
    """The usual columns, less those that would be empty or the same on every line."""
    so_far = [key for key in columns.SO_FAR if key in found.filled]
    dull = set(_SHOWN_IF_FILLED) - found.filled | {"state" if so_far else "user"} - found.varied
    keys = [key for key in (*columns.JOB_DEFAULT, *so_far) if key not in dull]
    if "cluster" in found.varied:
        keys.insert(1, "cluster")
    return keys + columns.billed(site, found.total)


def page(found: ListRows, choice: Choice, site: Site) -> list[Block]:
    slice_ms = round(found.bill.slice_ms)
    whole_gpus = (
        found.totals._replace(gpu_ms=(found.totals.gpu_ms or 0) - slice_ms) if slice_ms else found.totals
    )
    sentences = [explain.gpu_time(whole_gpus), explain.SHARE_OF_MEASURED]
    if found.has_partial or columns.is_partial(found.total):
        sentences.append(explain.PARTIAL)
    sentences += found.bill.sentences(site.rates)
    if "age_seconds" in found.filled:
        sentences.append("Age is how old a running job's figures are. Idle for is counted up to that moment.")
    if found.flagged:
        sentences.append(
            f"{units.count(found.flagged, 'job')} could do better: see gpu-report --job {found.last_flagged}"
        )
    return [table(found, choice, site), Text(sentences)]
