"""A run in the parts that a roll-up sums: by Slurm's rows, or by node and GPU model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpu_accounting.core.runs import count_of
from gpu_accounting.core.usage import Totals, add
from gpu_accounting.report.summary import Summary

# Each GRES type of an allocation ("" if it has none), with its share of the GPUs.
Kinds = tuple[tuple[str, float], ...]


class Piece(NamedTuple):
    """A part of a run that holds its GPUs evenly from start to end."""

    place: dict[str, str]
    start: float
    end: float
    kinds: Kinds
    totals: Totals
    reported_ms: float
    share: float = 1


def kinds_of(gres: Mapping[str, int] | None) -> Kinds:
    kind = next((kind for kind in ("gpu", "shard", "mps") if count_of(gres, kind)), "gpu")
    total = count_of(gres, kind)
    typed = {
        name.partition(":")[2]: n for name, n in (gres or {}).items() if name.startswith(f"{kind}:") and n
    }
    if total > sum(typed.values()) or not total:
        typed[""] = total - sum(typed.values()) or 1
    return tuple((name, count / sum(typed.values())) for name, count in sorted(typed.items()))


def by_row(summary: Summary) -> Iterator[Piece]:
    run, totals = summary.run, summary.totals
    weights = [(row.count("gpu") if run.gpu_ms else 1) * milliseconds for row, milliseconds in run.spans]
    start = run.start
    for row, weight in zip(run.rows, weights):
        end = max(start, row.end or row.reached)
        share = weight / sum(weights) if sum(weights) else 1 / len(weights)
        yield Piece({}, start, end, kinds_of(row.gres), totals, summary.usage.reported.gpu_ms or 0, share)
        start = end


def by_place(summary: Summary) -> Iterator[Piece]:
    """What the records do not place is spread over the nodes that owe one, or else has no node."""
    run, totals = summary.run, summary.totals
    kinds = kinds_of(run.rows[0].gres)
    last = max(run.start, run.last.end or run.last.reached)

    def piece(node: str, model: str | None, part: Totals, reported_ms: float, share: float = 1) -> Piece:
        end = (node in run.nodes and run.released_at(node)) or last
        words = (model or "").lower().replace(" ", "_")
        own = [(kind, 1.0) for kind, _ in kinds if kind and kind.lower() in words]
        model = model or (kinds[0][0] if len(kinds) == 1 else "")
        return Piece(
            {"node": node, "model": model}, run.start, end, tuple(own[-1:]) or kinds, part, reported_ms, share
        )

    for node in summary.usage.nodes:
        for name, part in [(gpu.identity.name, gpu.totals) for gpu in node.gpus] or [(None, node.totals)]:
            yield piece(node.node, name, part, part.gpu_ms or 0)
    placed = add(node.totals for node in summary.usage.nodes)
    if summary.has_record and not summary.usage.nodes:
        placed = summary.usage.reported
        yield piece("", None, placed, placed.gpu_ms or 0)
    rest = Totals(gpu_ms=(totals.gpu_ms or 0) - (placed.gpu_ms or 0), notes=totals.notes - placed.notes)
    if rest.gpu_ms or not summary.has_record:
        owing = summary.missing_nodes or (run.nodes if len(run.nodes) == 1 else [""])
        held = [run.held_ms(node) or 1 for node in owing]
        yield from (piece(node, None, rest, 0, time / sum(held)) for node, time in zip(owing, held))
