"""The page that lists jobs, one line for each."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting import units
from gpu_accounting.model.metrics import add
from gpu_accounting.report import columns, explain, job_rows
from gpu_accounting.report.arrays import JobArray, id_of
from gpu_accounting.report.columns import Column
from gpu_accounting.report.render.blocks import Block, Cells, Table, Text
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site


def table(rows: Sequence[Cells], chosen: Sequence[Column], site: Site, total: Cells | None = None) -> Table:
    chosen = chosen or columns.choose(columns.JOB, _default_keys(rows))
    first = chosen[0]
    if total and first.is_text:
        total = {**total, first.key: "Total"}
    return Table(columns.priced(chosen, site), rows, total)


def _default_keys(rows: Sequence[Cells]) -> list[str]:
    """The usual columns, less those that would be empty or the same on every line."""

    def differs(key: str) -> bool:
        return len({row[key] for row in rows}) > 1

    so_far = columns.present(columns.SO_FAR, rows)
    dull = {key for key in ("spread", "name", "state") if not any(row[key] for row in rows)}
    if not differs(often_same := "state" if so_far else "user"):
        dull.add(often_same)
    keys = [key for key in (*columns.JOB_DEFAULT, *so_far) if key not in dull]
    if differs("cluster"):
        keys.insert(1, "cluster")
    return keys


def page(
    items: Sequence[Summary | JobArray], rows: Sequence[Cells], chosen: Sequence[Column], site: Site
) -> list[Block]:
    totals = add(item.totals for item in items)
    total = {key: value for key, value in job_rows.hours(totals).items() if key != "gpu_count"}
    sentences = [explain.gpu_time(totals), explain.SHARE_OF_MEASURED]
    if any(map(columns.is_partial, [*rows, total])):
        sentences.append(explain.PARTIAL)
    if any("age_seconds" in row for row in rows):
        sentences.append("Age is how old a running job's figures are. Idle for is counted up to that moment.")
    if flagged := [id_of(item) for item, row in zip(items, rows) if row["findings"]]:
        sentences.append(
            f"{units.count(len(flagged), 'job')} could do better: see gpu-report --job {flagged[-1]}"
        )
    return [table(rows, chosen, site, total if len(rows) > 1 else None), Text(sentences)]
