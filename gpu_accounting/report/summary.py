"""One run as a report sees it: Slurm's rows, set beside whatever was measured."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from gpu_accounting.core import notes
from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import GpuUsage, Totals, Usage
from gpu_accounting.formats import comment, legacy


@dataclass(frozen=True)
class Summary:
    run: Run
    usage: Usage
    unreadable: str | None = None  # why the comment could not be read

    @cached_property
    def totals(self) -> Totals:
        return self.usage.totals(self.run)

    @property
    def has_record(self) -> bool:
        return notes.NO_RECORD not in self.totals.notes

    @property
    def held_gpus(self) -> bool:
        return self.has_record or bool(self.run.gpu_count or self.run.shared_units)

    @property
    def gpus(self) -> list[tuple[str, GpuUsage]]:
        return [(node.node, gpu) for node in self.usage.nodes for gpu in node.gpus]

    @property
    def missing_nodes(self) -> list[str]:
        missing = {notes.MISSING_NODES, notes.NO_RECORD} & self.totals.notes
        return self.usage.silent_nodes(self.run) if missing else []


def summarise(run: Run, kept: Usage | None = None) -> Summary:
    """`kept` is what the ledger has of the run."""
    usage, unreadable = None, None
    try:
        usage = comment.read(run.last.comment)
    except FormatError as error:
        unreadable = str(error)
    if kept and kept.counted:
        usage, unreadable = _fuller(run, kept, usage or kept), None
    usage = legacy.supplemented(usage or Usage(), run)
    return Summary(run, usage.vetted(run), unreadable)


def _fuller(run: Run, kept: Usage, commented: Usage) -> Usage:
    """The comment can hold nodes that were delivered before there was a ledger, or without its grant."""
    if commented.counted & ~kept.counted:
        for node in commented.nodes:
            if node.node in run.nodes:
                kept = kept.merge(run, node)
    return commented if commented.counted & ~kept.counted else kept
