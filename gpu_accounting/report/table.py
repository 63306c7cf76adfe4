"""A report as text for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate

from gpu_accounting.core import notes
from gpu_accounting.core.arithmetic import from_thousandths
from gpu_accounting.core.usage import GpuUsage, Totals, add
from gpu_accounting.report import units, words
from gpu_accounting.report.summary import Summary
from gpu_accounting.report.units import UNKNOWN, plain

WIDTH = 80
_NARROWEST_MODEL = 10


class Style(NamedTuple):
    unicode: bool = False
    processes: bool = False


def render(summaries: Sequence[Summary], style: Style) -> str:
    """The runs that have figures, and their total if there are several."""
    runs_of = Counter(_job(summary) for summary in summaries)
    seen: Counter[tuple[str, int]] = Counter()
    several_clusters = len({cluster for cluster, _ in runs_of}) > 1
    blocks = []
    for summary in summaries:
        job = _job(summary)
        seen[job] += 1
        title = f"Job {summary.run.last.label}" + (f" on {job[0]}" if several_clusters else "")
        if runs_of[job] > 1:
            title += f", run {seen[job]} of {runs_of[job]}"
        if summary.has_record:
            blocks.append(run_block(title, summary, style))
    if blocks and len(summaries) > 1:
        total = add(summary.totals for summary in summaries)
        share = units.percent(total.utilization)
        sentence = f"{_gpu_time(total)} Utilisation {share}, energy {units.energy(total.energy_joules)}."
        blocks.append(paragraph(f"Total of {len(summaries)} runs: {sentence}"))
    return "\n\n".join(blocks)


def run_block(title: str, summary: Summary, style: Style) -> str:
    run = summary.run
    facts = [
        f"user {run.last.user}",
        run.last.state,
        f"started {units.moment(run.start)}",
        f"elapsed {units.duration(run.elapsed_ms)}",
    ]
    parts = [
        plain(f"{title}: {run.last.name}") + "\n" + paragraph(", ".join(facts)),
        _gpu_table(summary, style),
    ]
    if style.processes:
        parts.append(_process_table(summary))
    parts.append("\n".join(map(paragraph, [_gpu_time(summary.totals), *words.explanations(summary)])))
    return "\n\n".join(parts)


def paragraph(text: str) -> str:
    # A figure stays on one line with its percent sign.
    lines = textwrap.wrap(
        plain(text).replace(" %", "\0%"), WIDTH, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


def _job(summary: Summary) -> tuple[str, int]:
    return summary.run.last.cluster, summary.run.last.job_id


def _gpu_time(totals: Totals) -> str:
    """Idle is the rest of the measured time. What was not measured is neither."""
    if totals.gpu_ms is None:
        return "The job's share of GPU time is unknown."
    unit, unit_ms = ("GPU-hours", 3_600_000) if totals.gpu_ms >= 3_600_000 else ("GPU-seconds", 1000)

    def amount(milliseconds: int) -> str:
        return (
            "<0.1" if 0 < milliseconds < unit_ms / 20 else f"{milliseconds / unit_ms:,.1f}".removesuffix(".0")
        )

    parts = []
    if totals.busy_ms is not None:
        parts += [f"{amount(totals.busy_ms)} busy", f"{amount(totals.measured_ms - totals.busy_ms)} idle"]
    if totals.gpu_ms > totals.measured_ms:
        parts.append(f"{amount(totals.gpu_ms - totals.measured_ms)} not measured")
    return f"{amount(totals.gpu_ms)} {unit} allocated" + (f": {', '.join(parts)}." if parts else ".")


def _figures(totals: Totals, total_mib: int | None, style: Style) -> list[str]:
    at_least = ">=" if notes.TRUNCATED in totals.notes else ""
    if totals.utilization is None:
        utilization = UNKNOWN if totals.busy_ms is None else "n/a"
    else:
        share = at_least + units.percent(totals.utilization).replace("<1", "0" if at_least else "<1")
        utilization = f"{units.bar(totals.utilization, style.unicode)} {share:>5}"
    memory = units.memory(totals.peak_memory_mib, totals.peak_memory_upper_mib, total_mib)
    return [utilization, memory, units.energy(totals.energy_joules)]


def _gpu_rows(summary: Summary, style: Style) -> Iterator[list[str]]:
    for node in summary.usage.nodes:
        if not node.gpus:
            yield [
                node.node,
                f"x{from_thousandths(node.totals.milligpus) or '?'}",
                "",
                *_figures(node.totals, None, style),
            ]
        for gpu in node.gpus:
            figures = _figures(gpu.totals, gpu.identity.memory_total_mib, style)
            yield [node.node or "?", _index(gpu), _model(gpu), *figures]
    count = from_thousandths(summary.totals.milligpus)
    allocated = "" if count is None else f"{count} GPU{'s' * (count > 1)}"
    yield ["Total", "", allocated, *_figures(summary.totals, None, style)]


def _index(gpu: GpuUsage) -> str:
    return "?" if gpu.identity.index is None else str(gpu.identity.index)


def _model(gpu: GpuUsage) -> str:
    identity = gpu.identity
    return (identity.name or identity.serial or identity.uuid or UNKNOWN).removeprefix("NVIDIA ")


def _gpu_table(summary: Summary, style: Style) -> str:
    heads = ["Node", "GPU", "Model", "Utilisation", "Peak memory", "Energy"]
    rows = [list(map(plain, row)) for row in _gpu_rows(summary, style)]
    widths = [max(map(len, column)) for column in zip(heads, *rows)]
    room = max(_NARROWEST_MODEL, WIDTH - sum(widths) + widths[2] - 2 * (len(heads) - 1))
    for row in rows:
        if len(row[2]) > room:  # a MIG slice's profile stands at the end of its name
            row[2] = row[2][: (room - 2) // 2] + ".." + row[2][-((room - 1) // 2) :]
    return grid(heads, rows, "lrllrr")


def _process_table(summary: Summary) -> str:
    rows = [
        [
            plain(node or "?"),
            _index(gpu),
            str(process.pid),
            units.moment(process.start_us / 1e6) if process.start_us else UNKNOWN,
            units.duration(process.milliseconds),
            units.percent(process.utilization),
            units.percent(process.memory_utilization),
            UNKNOWN if process.peak_memory_mib is None else f"{process.peak_memory_mib} MiB",
        ]
        for node, gpu in summary.gpus
        for process in gpu.processes or ()
    ]
    heads = ["Node", "GPU", "PID", "Started", "Lived", "Busy", "Mem busy", "Peak"]
    return grid(heads, rows, "lrrlrrrr") if rows else "No processes are on record."


def grid(heads: Sequence[str], rows: Sequence[Sequence[str]], sides: str) -> str:
    """The heads go in as a row, since tabulate pads those that it is told of."""
    alignment = [{"l": "left", "r": "right"}[side] for side in sides]
    return tabulate([heads, *rows], tablefmt="plain", disable_numparse=True, colalign=alignment)
