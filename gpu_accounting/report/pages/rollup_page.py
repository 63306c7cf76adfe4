"""The page of a roll-up."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting import units
from gpu_accounting.model import notes
from gpu_accounting.model.selection import Selection
from gpu_accounting.report import columns, explain
from gpu_accounting.report.columns import Column
from gpu_accounting.report.render.blocks import Block, Cells, Heading, Table, Text
from gpu_accounting.site_config import Site


def group_columns(keys: Sequence[str], chosen: Sequence[Column], total: Cells, site: Site) -> list[Column]:
    if not chosen:
        extra = {"cost": site.rates, "co2_kg": site.co2_grams_per_kwh, "slice_hours": total["slice_hours"]}
        chosen = columns.choose(
            columns.GROUP, [*columns.GROUP_DEFAULT, *(key for key in extra if extra[key])]
        )
    return columns.priced(
        [*columns.choose(columns.GROUP, keys), *(c for c in chosen if c.key not in keys)], site
    )


def page(
    keys: Sequence[str],
    rows: Sequence[Cells],
    total: Cells,
    shown: Sequence[Column],
    selection: Selection,
    site: Site,
) -> list[Block]:
    sentences = [explain.SHARE_OF_MEASURED, "Energy is that of the GPUs alone, where it was measured."]
    if total["unmeasured_gpu_hours"]:
        causes = total["unmeasured_gpu_hours"].items()
        phrases = {**notes.UNREPORTED_HOURS, **notes.UNMEASURED_HOURS}
        listed = "; ".join(f"{units.amount(hours)} GPU-hours {phrases[code]}" for code, hours in causes)
        sentences.append(f"Not measured: {listed}.")
    if any(map(columns.is_partial, [*rows, total])):
        sentences.append(explain.PARTIAL)
    if site.rates and total["unpriced_hours"]:
        sentences.append(
            f"{units.amount(total['unpriced_hours'])} hours have no rate, and are not in the cost."
        )
    table = Table(shown, rows, {**total, keys[0]: "Total"}, len(keys))
    return [Heading(f"GPU-hours by {' and '.join(keys)}", explain.window(selection)), table, Text(sentences)]
