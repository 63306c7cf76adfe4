"""A run's figures: for each GPU, for each node, and in total; and how a node's are merged in."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from gpu_accounting.core import notes
from gpu_accounting.core.arithmetic import from_thousandths, known_max, known_sum, percent
from gpu_accounting.core.record import Activity, Identity, Process
from gpu_accounting.core.runs import Run

WHOLE = 1000  # one GPU, in thousandths: a shard job holds a fraction
# These describe a run as a whole, and are worked out afresh by `Usage.totals`.
DERIVED_NOTES = {notes.DETAIL_DROPPED, notes.MISSING_GPUS, notes.MISSING_NODES, notes.NO_RECORD}


class Totals(NamedTuple):
    """Figures that add up, over the GPUs that nodes reported."""

    milligpus: int | None = None
    gpu_ms: int | None = None
    measured_ms: int = 0
    busy_ms: int | None = None
    peak_memory_mib: int | None = None
    peak_memory_upper_mib: int | None = None
    energy_joules: int | None = None
    notes: frozenset[str] = frozenset()
    # The most that `busy_ms` can have been before the driver rounded each process's utilisation down.
    # Figures that were stored without it were not held to the rule that idle time needs evidence.
    busy_upper_ms: int | None = None

    @property
    def utilization(self) -> float | None:
        return percent(self.busy_ms, self.measured_ms)

    def unmeasured(self) -> Totals:
        return self._replace(measured_ms=0, busy_ms=None, busy_upper_ms=None)

    def public(self) -> dict[str, object]:
        """The totals under the names that the comment, the ledger's view and JSON reports share."""
        return {
            "gpu_count": from_thousandths(self.milligpus),
            "gpu_seconds": from_thousandths(self.gpu_ms),
            "measured_gpu_seconds": from_thousandths(self.measured_ms),
            "busy_seconds": None if self.busy_ms is None else self.busy_ms / 1000,
            "utilization": self.utilization,
            "peak_memory_mib": self.peak_memory_mib,
            "peak_memory_upper_mib": self.peak_memory_upper_mib,
            "energy_joules": self.energy_joules,
            "notes": sorted(self.notes),
        }


def add(parts: Iterable[Totals]) -> Totals:
    parts = list(parts)
    uppers = [part.busy_upper_ms for part in parts if part.busy_ms is not None]
    return Totals(
        milligpus=known_sum(part.milligpus for part in parts),
        gpu_ms=known_sum(part.gpu_ms for part in parts),
        measured_ms=sum(part.measured_ms for part in parts),
        busy_ms=known_sum(part.busy_ms for part in parts),
        peak_memory_mib=known_max(part.peak_memory_mib for part in parts),
        peak_memory_upper_mib=known_max(part.peak_memory_upper_mib for part in parts),
        energy_joules=known_sum(part.energy_joules for part in parts),
        notes=frozenset().union(*(part.notes for part in parts)),
        busy_upper_ms=None if None in uppers else known_sum(uppers),
    )


class GpuUsage(NamedTuple):
    identity: Identity
    totals: Totals
    # These outlast the list of processes when the comment has to shed it.
    process_count: int | None = None
    first_start: int | None = None
    last_end: int | None = None
    processes: tuple[Process, ...] | None = None  # the watcher may list only the first of very many
    activity: Activity | None = None
    unconstrained: bool = False  # Slurm does not keep the node's jobs to their own GPUs


class NodeUsage(NamedTuple):
    node: str
    epilog_ms: int
    totals: Totals
    gpus: tuple[GpuUsage, ...] = ()

    @property
    def is_lost(self) -> bool:
        return notes.NODE_LOST in self.totals.notes

    @property
    def idle_seconds(self) -> int | None:
        """For how long all of its GPUs had done nothing, at the end. None unless all were sampled."""
        spans = [gpu.activity.idle_seconds for gpu in self.gpus if gpu.activity]
        return min(spans) if spans and len(spans) == len(self.gpus) else None


def standing(is_lost: bool, epilog_ms: int) -> tuple[bool, int]:
    """Of two records of one node and run, the one for which this is less stands.

    An Epilog that runs again finds the processes already taken, and a later checkpoint has seen more.
    """
    return is_lost, -epilog_ms if is_lost else epilog_ms


class Detail(IntEnum):
    """The finest figures that a comment still holds."""

    PROCESSES = 0
    GPUS = 1
    NODES = 2
    TOTALS = 3


class Usage(NamedTuple):
    """All that the nodes of one run have reported so far."""

    reported: Totals = Totals()
    counted: int = 0  # bit i: the run's node i is in the totals
    nodes: tuple[NodeUsage, ...] = ()
    detail: Detail = Detail.PROCESSES
    # Whether delivery could read the allocation, and so would have known a shard job.
    saw_allocation: bool = False

    def merge(self, run: Run, new: NodeUsage) -> Usage:
        """Count a node once. The result is the same for any order of arrival and any repeats."""
        bit = 1 << run.nodes.index(new.node)
        if self.detail is Detail.TOTALS:
            if self.counted & bit:
                return self
            return self._replace(reported=add([self.reported, new.totals]), counted=self.counted | bit)
        nodes = {node.node: node for node in self.nodes}
        old = nodes.get(new.node)
        if old and standing(old.is_lost, old.epilog_ms) <= standing(new.is_lost, new.epilog_ms):
            return self
        nodes[new.node] = new
        return self._replace(
            reported=add(node.totals for node in nodes.values()),
            counted=self.counted | bit,
            nodes=tuple(nodes[name] for name in run.nodes if name in nodes),
        ).shed(self.detail)

    def shed(self, detail: Detail) -> Usage:
        nodes = self.nodes
        if detail is Detail.GPUS:
            nodes = self.without("processes").nodes
        elif detail is Detail.NODES:
            nodes = tuple(node._replace(gpus=()) for node in nodes)
        elif detail is Detail.TOTALS:
            nodes = ()
        return self._replace(nodes=nodes, detail=detail)

    def without(self, field: str) -> Usage:
        """With this field of every GPU unknown."""
        blank: dict[str, Any] = {field: None}
        nodes = (node._replace(gpus=tuple(gpu._replace(**blank) for gpu in node.gpus)) for node in self.nodes)
        return self._replace(nodes=tuple(nodes))

    def vetted(self, run: Run) -> Usage:
        """A shard job that delivery could not see to be one may have been given others' processes."""
        if not self.counted or not run.shared_units or self.saw_allocation:
            return self
        unknown = Totals(notes=frozenset({notes.SHARED}))
        nodes = tuple(
            node._replace(totals=unknown, gpus=tuple(GpuUsage(gpu.identity, unknown) for gpu in node.gpus))
            for node in self.nodes
        )
        return self._replace(reported=unknown, nodes=nodes)

    def silent_nodes(self, run: Run) -> list[str]:
        """The nodes whose records are lacking. A node that held none of the run's GPUs owes none."""
        if run.gpu_count and (self.reported.milligpus or 0) >= run.gpu_count * WHOLE:
            return []
        return [node for place, node in enumerate(run.nodes) if not self.counted >> place & 1]

    def totals(self, run: Run) -> Totals:
        """The reported figures, set against what Slurm allocated."""
        totals = self.reported
        found = set(totals.notes)
        if self.detail:
            found.add(notes.DETAIL_DROPPED)
        if not self.counted and totals.milligpus is None:
            found.add(notes.NO_RECORD)
        elif notes.LEGACY not in found and self.silent_nodes(run):
            found.add(notes.MISSING_NODES)
        elif (totals.milligpus or 0) < run.gpu_count * WHOLE:
            found.add(notes.MISSING_GPUS)
        if run.gpu_count:
            # Nodes can know of more: a site may track only some GPU types.
            totals = totals._replace(
                milligpus=max(run.gpu_count * WHOLE, totals.milligpus or 0),
                gpu_ms=max(run.gpu_ms, totals.gpu_ms or 0),
            )
        return totals._replace(notes=frozenset(found))
