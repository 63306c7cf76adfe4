"""The page of a roll-up."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.core.selection import Selection
from gpu_accounting.core.site import Site
from gpu_accounting.report import columns, units, words
from gpu_accounting.report.columns import Column
from gpu_accounting.report.page import Block, Cells, Heading, Table, Text

_CAUSES = {
    "running": "still running",
    "no_record": "no record",
    "missing_nodes": "nodes that did not report",
    "missing_gpus": "GPUs that no record covers",
    "shared": "shared GPUs",
    "accounting_off": "accounting off",
    "cleared": "records cleared",
    "pid_namespace": "hidden by a PID namespace",
    "timeout": "the driver did not answer",
    "nvml_error": "the driver failed",
    "node_lost": "lost nodes",
    "unsupported": "not supported",
    "rebooted": "nodes that restarted",
    "clock_step": "the clock was set",
    "unrecorded_work": "work without a record",
    "many_processes": "too many processes at once",
    "no_evidence": "no evidence of idleness",
    "truncated": "records lost",
    "legacy": "not in an older tool's comment",
}


def group_columns(keys: Sequence[str], chosen: Sequence[Column], total: Cells, site: Site) -> list[Column]:
    if not chosen:
        extra = {"cost": site.rates, "co2_kg": site.co2_grams_per_kwh, "slice_hours": total["slice_hours"]}
        chosen = columns.choose(
            columns.GROUP, [*columns.GROUP_DEFAULT, *(key for key in extra if extra[key])]
        )
    return columns.priced(
        [*columns.choose(columns.GROUP, keys), *(c for c in chosen if c.key not in keys)], site
    )


def rollup_page(
    keys: Sequence[str],
    rows: Sequence[Cells],
    total: Cells,
    shown: Sequence[Column],
    selection: Selection,
    site: Site,
) -> list[Block]:
    sentences = [words.SHARE_OF_MEASURED, "Energy is that of the GPUs alone, where it was measured."]
    if total["unmeasured_gpu_hours"]:
        causes = total["unmeasured_gpu_hours"].items()
        listed = "; ".join(f"{units.amount(hours)} {_CAUSES.get(code, code)}" for code, hours in causes)
        sentences.append(f"GPU-hours not measured: {listed}.")
    if any(map(columns.is_partial, [*rows, total])):
        sentences.append(words.PARTIAL)
    if site.rates and total["unpriced_hours"]:
        sentences.append(
            f"{units.amount(total['unpriced_hours'])} hours have no rate, and are not in the cost."
        )
    table = Table(shown, rows, {**total, keys[0]: "Total"}, len(keys))
    return [Heading(f"GPU-hours by {' and '.join(keys)}", words.window(selection)), table, Text(sentences)]
