"""The pages about single jobs and lists of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_accounting.core.arithmetic import from_thousandths
from gpu_accounting.core.site import Site
from gpu_accounting.core.usage import add
from gpu_accounting.report import columns, document, findings, units, words
from gpu_accounting.report.arrays import Array, fold, id_of
from gpu_accounting.report.columns import Column
from gpu_accounting.report.findings import Finding
from gpu_accounting.report.page import Block, Cells, Heading, Table, Text, Timeline
from gpu_accounting.report.summary import Summary

_UNFOLDED_TASKS = 8  # an array with more is one line unless it is unfolded


def jobs(
    summaries: Sequence[Summary], site: Site, *, processes: bool = False, unfold: bool = False
) -> list[Block]:
    """A table for each run that has figures, and their total if there are several."""
    runs_of = Counter(map(_job, summaries))
    seen: Counter[tuple[str, str]] = Counter()
    several_clusters = len({cluster for cluster, _ in runs_of}) > 1

    def titled(summary: Summary, found: Sequence[Finding]) -> list[Block]:
        cluster, label = job = _job(summary)
        seen[job] += 1
        title = f"Job {label}" + f" on {cluster}" * several_clusters
        title += f", run {seen[job]} of {runs_of[job]}" * (runs_of[job] > 1)
        return run(title, summary, found, processes=processes) if summary.has_record else []

    blocks: list[Block] = []
    for item in fold(summaries):
        if isinstance(item, Summary):
            blocks += titled(item, findings.of(item, site))
            continue
        if unfold or processes or item.task_count <= _UNFOLDED_TASKS:
            blocks += [block for summary in item.runs for block in titled(summary, [])]
        else:
            blocks.append(_listing([document.line(item, site)], [], site))
        blocks += [Text([item.describe()]), *advice(item.findings(site))]
    if blocks and len(summaries) > 1:
        total = add(summary.totals for summary in summaries)
        share = columns.share(total.utilization, total.public())
        figures = f"Utilisation {share}, energy {units.energy(total.energy_joules)}."
        blocks.append(Text([f"Total of {len(summaries)} runs: {words.gpu_time(total)} {figures}"]))
    return blocks


def _job(summary: Summary) -> tuple[str, str]:
    return summary.run.last.cluster, summary.run.last.label


def run(title: str, summary: Summary, found: Sequence[Finding], *, processes: bool = False) -> list[Block]:
    whole, row = summary.run, summary.run.last
    facts = [
        row.user and f"user {row.user}",
        row.state,
        f"started {units.moment(whole.start)}" * row.dated,
        f"elapsed {units.duration(whole.elapsed_ms)}" * row.timed,
    ]
    count = from_thousandths(summary.totals.milligpus)
    total = {
        **summary.totals.public(),
        "node": "Total",
        **({"name": words.count(count, "GPU")} if count else {}),
    }
    gpus = list(gpu_rows(summary))
    blocks: list[Block] = [
        Heading(f"{title}: {row.name}" if row.name else title, ", ".join(filter(None, facts))),
        Table(columns.GPU, gpus, total, keys=2),
        *_watched([gpu for gpu in gpus if "timeline" in gpu]),
        Timeline(summary),
    ]
    if processes:
        rows = process_rows(summary)
        blocks.append(
            Table(_process_columns(rows), rows, keys=3) if rows else Text(["No processes are on record."])
        )
    said = any(finding.code in ("unused_gpus", "exclusive_gpus", "crowded_gpu") for finding in found)
    sentences = [words.gpu_time(summary.totals), *words.explanations(summary, unused=not said)]
    return [*blocks, Text(sentences + words.unlisted(summary) * processes), *advice(found)]


def _watched(rows: Sequence[Cells]) -> list[Block]:
    """The rows share one axis of time, since a node can join late or be lost."""
    if not rows:
        return []
    spans = [(one["start"], one["start"] + one["seconds"]) for one in (row["timeline"] for row in rows)]
    first = min(start for start, _ in spans)
    seconds = max(end for _, end in spans) - first or 1
    rows = [{**row, "span": [(at - first) / seconds for at in span]} for row, span in zip(rows, spans)]
    metered = any(row[column.key] is not None for row in rows for column in columns.GPM)
    return [
        Table(columns.WATCHED + columns.GPM * metered, rows, keys=2),
        *[Text([words.GPM_APART])] * metered,
    ]


def _process_columns(rows: Sequence[Cells]) -> list[Column]:
    """A terminal has room for the step only in place of the least telling figure."""
    if not any("step" in row for row in rows):
        return columns.PROCESS
    return [column for column in (*columns.PROCESS, columns.STEP) if column.key != "memory_utilization"]


def gpu_rows(summary: Summary) -> Iterator[dict[str, Any]]:
    for node in summary.usage.nodes:
        if not node.gpus:
            count = from_thousandths(node.totals.milligpus)
            yield {
                "node": node.node,
                "name": words.count(count, "GPU") if count else None,
                **node.totals.public(),
            }
        yield from (document.gpu(node.node, gpu) for gpu in node.gpus)


def process_rows(summary: Summary) -> list[dict[str, Any]]:
    return [
        {"node": node or None, "index": gpu.identity.index, **document.process(process)}
        for node, gpu in summary.gpus
        for process in gpu.processes or ()
    ]


def advice(found: Sequence[Finding]) -> list[Block]:
    sentences = [" ".join(filter(None, [one.evidence, one.advice, one.help])) for one in found]
    return [Text(sentences, bullets=True)] if found else []


def _listing(
    rows: Sequence[Cells], chosen: Sequence[Column], site: Site, total: Cells | None = None
) -> Table:
    if not chosen:
        dull = {"spread"} if not any(row["spread"] for row in rows) else set()
        dull |= {key for key in ("name", "state") if not any(row[key] for row in rows)}
        so_far = columns.present(columns.SO_FAR, rows)
        dull |= {"user"} if not so_far and len({row["user"] for row in rows}) == 1 else set()
        dull |= {"state"} if so_far and len({row["state"] for row in rows}) == 1 else set()
        keys = [key for key in (*columns.JOB_DEFAULT, *so_far) if key not in dull]
        keys[1:1] = ["cluster"] * (len({row["cluster"] for row in rows}) > 1)
        chosen = columns.choose(columns.JOB, keys)
    return Table(
        columns.priced(chosen, site),
        rows,
        total and {**total, chosen[0].key: "Total"} if chosen[0].is_text else total,
    )


def list_page(
    items: Sequence[Summary | Array], rows: Sequence[Cells], chosen: Sequence[Column], site: Site
) -> list[Block]:
    totals = add(item.totals for item in items)
    total = {key: value for key, value in document.hours(totals).items() if key != "gpu_count"}
    sentences = [words.gpu_time(totals), words.SHARE_OF_MEASURED]
    if any(map(columns.is_partial, [*rows, total])):
        sentences.append(words.PARTIAL)
    if any("age_seconds" in row for row in rows):
        sentences.append(
            "A running job's figures are as old as its Age, and Idle for goes up to that moment."
        )
    if flagged := [id_of(item) for item, row in zip(items, rows) if row["findings"]]:
        sentences.append(
            f"{words.count(len(flagged), 'job')} could do better: see gpu-report --job {flagged[-1]}"
        )
    return [_listing(rows, chosen, site, total if len(rows) > 1 else None), Text(sentences)]
