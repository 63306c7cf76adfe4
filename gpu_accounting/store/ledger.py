"""Our own tables, which keep every GPU and process, and outlive Slurm's purges."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from gpu_accounting.core import notes
from gpu_accounting.core.record import Process
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import Detail, NodeUsage, Totals, Usage, add, standing
from gpu_accounting.store import rows, schema
from gpu_accounting.store.database import Database, StatementError
from gpu_accounting.store.interim import Interims
from gpu_accounting.store.jobtable import batches
from gpu_accounting.store.rows import Entry
from gpu_accounting.store.schema import (
    FINAL,
    LEGACY,
    MISSING,
    NODE_LOST,
    devices,
    nodes,
    processes,
    runs,
    sources,
)

_INSERT_ROWS = 2000


class Ledger:
    """Writers hold the run's turn (see `Database.turn`), and where the server has none they compare and set.

    They use no FOR UPDATE, and delete only what they have seen: on a row that is not there, either
    locks a gap, and the writers of two different runs deadlock.
    """

    def __init__(self, database: Database, version: int = len(schema.STEPS)) -> None:
        self._database = database
        self._version = version
        self._entries = self._select(runs, sources.c.slurm_rows).join_from(
            runs, sources, sources.c.run_id == runs.c.run_id
        )
        self.interims = Interims(database, version)

    @classmethod
    def open(cls, database: Database) -> Ledger | None:
        version = schema.version(database)
        return cls(database, version) if version else None

    def has(self, run: Run, node: NodeUsage) -> bool:
        """Whether the node is there already, by this record or a better one."""
        query = sa.select(nodes.c.kind, nodes.c.epilog_ms, nodes.c.detail)
        query = query.join_from(runs, nodes, nodes.c.run_id == runs.c.run_id)
        return _stands(self._database.execute(query.where(_is(run), nodes.c.node == node.node)).first(), node)

    def add(self, run: Run, node: NodeUsage) -> bool:
        """Count a node once, by its best record. False if that changed nothing."""
        with self._database.transaction():
            changed = self._add(run, node)
        self.interims.remove(run, node.node)
        return changed

    def enter(self, run: Run, usage: Usage) -> bool:
        """Enter a run, with whatever a comment knows of it. False if the ledger knew as much."""
        with self._database.transaction():
            entry = self._entry(run)
            if entry:  # a record named the user, of whom Slurm's tables may have only the number
                run = Run(tuple(dataclasses.replace(row, user=entry.run.last.user) for row in run.rows))
            if usage.nodes:
                changes = [self._add(run, node) for node in usage.nodes]
                return any(changes)
            if entry:
                if not usage.counted & ~entry.usage.counted:
                    return False
                # Totals cannot be taken apart, but the nodes that they lack can be added to them.
                for node in self._nodes([entry.run_id], Detail.NODES)[entry.run_id]:
                    usage = usage.merge(run, node)
                if entry.usage.counted & ~usage.counted:
                    return False
            self._put_run(entry, run, usage)
        return True

    def enter_legacy(self, run: Run, usage: Usage) -> bool:
        """Enter a run that only another tool recorded. False if the ledger has figures of it."""
        with self._database.transaction():
            entry = self._entry(run)
            if entry and entry.usage.reported != Totals():
                return False
            if entry:
                self._empty(entry.run_id)
            run_id = self._put_run(entry, run, usage)
            for node in usage.nodes:
                self._put_node(run_id, node, LEGACY)
        return True

    def mark_silent(self, run: Run) -> None:
        """Make the nodes that are listed as missing those that still owe the run a record."""
        with self._database.transaction():
            entry = self._entry(run)
            if not entry:
                return
            query = sa.select(nodes.c.node, nodes.c.kind).where(nodes.c.run_id == entry.run_id)
            kinds = {row.node: row.kind for row in self._database.execute(query)}
            silent = set(entry.usage.silent_nodes(run))
            for name, kind in kinds.items():
                if kind == MISSING and name not in silent:
                    self._delete(nodes, entry.run_id, name)
            unknown = rows.figures(Totals(notes=frozenset({notes.NO_RECORD})))
            values = {"run_id": entry.run_id, "kind": MISSING, "detail": Detail.NODES, **unknown}
            self._insert(nodes, [{**values, "node": name} for name in sorted(silent - set(kinds))])

    def entries(self, cluster: str, numbers: Iterable[int], column: str = "id_job") -> list[Entry]:
        """The runs with these raw ids."""
        return [
            rows.read_entry(row)
            for batch in batches(numbers)
            for row in self._database.execute(
                self._entries.where(runs.c.cluster == cluster, runs.c[column].in_(batch))
            )
        ]

    def missing(self, entries: Iterable[Entry]) -> defaultdict[int, set[str]]:
        """The nodes that are listed as missing, by run id."""
        found = defaultdict(set)
        query = sa.select(nodes.c.run_id, nodes.c.node).where(nodes.c.kind == MISSING)
        for batch in batches(entry.run_id for entry in entries):
            for row in self._database.execute(query.where(nodes.c.run_id.in_(batch))):
                found[row.run_id].add(row.node)
        return found

    def usage(self, run: Run) -> Usage | None:
        entry = self._entry(run)
        return _with_nodes(entry, self._nodes([entry.run_id])[entry.run_id]) if entry else None

    def ids_where(self, cluster: str, condition: sa.ColumnElement[bool]) -> list[int]:
        query = sa.select(runs.c.id_job).where(runs.c.cluster == cluster, condition)
        return list(self._database.execute(query).scalars())

    def named(self, cluster: str, numbers: Sequence[int], members: bool = True) -> list[tuple[Run, Usage]]:
        """The runs with these raw ids, and the `members` of arrays and heterogeneous jobs with them."""
        with self._database.transaction():  # one snapshot, while nodes may still be arriving
            found = {
                entry.run_id: entry
                for column in (["id_job", "id_parent"] if members else ["id_job"])
                for entry in self.entries(cluster, numbers, column)
            }
            listed = self._nodes(found)
        return [(entry.run, _with_nodes(entry, listed[run_id])) for run_id, entry in found.items()]

    def clusters(self) -> list[str]:
        return list(self._database.execute(sa.select(runs.c.cluster).distinct()).scalars())

    def _entry(self, run: Run) -> Entry | None:
        row = self._database.execute(self._entries.where(_is(run))).first()
        return rows.read_entry(row) if row else None

    def _add(self, run: Run, node: NodeUsage) -> bool:
        entry = self._entry(run)
        before = entry.usage if entry else Usage()
        if entry and notes.LEGACY in before.reported.notes:  # they may be of this very node
            self._empty(entry.run_id)
            before = Usage()
        if entry:
            query = self._select(nodes).where(nodes.c.run_id == entry.run_id, nodes.c.node == node.node)
            old = self._database.execute(query).first()
            if _stands(old, node):
                return False
            for table in () if not old else (nodes,) if old.kind == MISSING else (nodes, devices, processes):
                self._delete(table, entry.run_id, node.node)
        usage = before.shed(Detail.TOTALS).merge(run, node)
        usage = usage._replace(
            detail=max(before.detail, _detail(node)), saw_allocation=run.last.gres is not None
        )
        if entry and usage.counted == before.counted:
            self._put_node(entry.run_id, node)
            self._put_run(entry, run, self._summed_again(entry))
        else:
            self._put_node(self._put_run(entry, run, usage), node)
        return True

    def _empty(self, run_id: int) -> None:
        for row in list(self._rows(nodes, [run_id])):
            for table in (nodes,) if row.kind == MISSING else (nodes, devices, processes):
                self._delete(table, run_id, row.node)

    def _summed_again(self, entry: Entry) -> Usage:
        """Totals that came from a comment stand until every node in them has its row."""
        reported = sa.and_(nodes.c.run_id == entry.run_id, nodes.c.kind != MISSING)
        count = self._database.execute(sa.select(sa.func.count()).where(reported)).scalar_one()
        if count < bin(entry.usage.counted).count("1"):
            return entry.usage
        found = self._database.execute(self._select(nodes).where(reported)).all()
        return entry.usage._replace(
            reported=add(map(rows.read_totals, found)), detail=Detail(max(row.detail for row in found))
        )

    def _put_run(self, entry: Entry | None, run: Run, usage: Usage) -> int:
        last = run.last
        kinds = {kind for row in run.rows for kind, count in (row.gres or {}).items() if count}
        values = {
            "cluster": last.cluster,
            "id_job": last.job_id,
            "time_submit": run.rows[0].submit,
            "id_parent": last.array_job or last.het_job,
            "job": last.label,
            "job_name": last.name,
            "user": last.user,
            "account": last.account,
            "partition": last.partition,
            "qos": last.qos,
            "state": last.state,
            "time_start": run.start,
            "time_end": run.end,
            "elapsed_ms": run.elapsed_ms,
            "node_count": len(run.nodes),
            "cpus": max(row.cpus for row in run.rows),
            "gpu_types": ",".join(sorted(kind[4:] for kind in kinds if kind.startswith("gpu:"))),
            **rows.figures(usage.totals(run)),
            "reported_milligpus": usage.reported.milligpus,
            "reported_gpu_ms": usage.reported.gpu_ms,
            "reported_nodes": f"{usage.counted:x}",
            "saw_allocation": usage.saw_allocation,
            "detail": usage.detail,
        }
        source = {"slurm_rows": rows.write_rows(run)}
        if not entry:
            run_id = int(
                self._database.execute(runs.insert(), [rows.fitted(runs, values, self._version)]).lastrowid
            )
            self._insert(sources, [{"run_id": run_id, **source}])
            return run_id
        update = runs.update().where(runs.c.run_id == entry.run_id, *_is_unchanged(entry))
        if not self._database.execute(update, [rows.fitted(runs, values, self._version)]).rowcount:
            raise StatementError("another node has changed the run in the ledger meanwhile")
        if source["slurm_rows"] != rows.write_rows(entry.run):
            self._database.execute(sources.update().where(sources.c.run_id == entry.run_id), [source])
        return entry.run_id

    def _put_node(self, run_id: int, node: NodeUsage, kind: str | None = None) -> None:
        kind = kind or (NODE_LOST if node.is_lost else FINAL)
        key = {"run_id": run_id, "node": node.node}
        facts = {"kind": kind, "epilog_ms": node.epilog_ms, "detail": _detail(node)}
        self._insert(nodes, [{**key, **facts, **rows.figures(node.totals)}])
        gpus: list[dict[str, Any]] = []
        listed: list[dict[str, Any]] = []
        for place, gpu in enumerate(node.gpus):
            gpu_key = {**key, "place": place}
            gpus.append({**gpu_key, **rows.write_gpu(gpu)})
            listed += [
                {**gpu_key, "ordinal": ordinal, **process._asdict()}
                for ordinal, process in enumerate(gpu.processes or ())
            ]
        self._insert(devices, gpus)
        self._insert(processes, listed)

    def _insert(self, table: sa.Table, values: Sequence[dict[str, Any]]) -> None:
        for first in range(0, len(values), _INSERT_ROWS):
            fitted = [rows.fitted(table, row, self._version) for row in values[first : first + _INSERT_ROWS]]
            self._database.execute(table.insert(), fitted)

    def _delete(self, table: sa.Table, run_id: int, node: str) -> None:
        self._database.execute(table.delete().where(table.c.run_id == run_id, table.c.node == node))

    def _nodes(
        self, run_ids: Iterable[int], detail: Detail = Detail.PROCESSES
    ) -> defaultdict[int, list[NodeUsage]]:
        listed = defaultdict(list)
        gpus = defaultdict(list)
        found = defaultdict(list)
        for batch in batches(run_ids):
            for row in self._rows(processes, batch) if detail <= Detail.PROCESSES else ():
                listed[row.run_id, row.node, row.place].append(Process(*row[len(processes.primary_key) :]))
            for row in self._rows(devices, batch) if detail <= Detail.GPUS else ():
                gpus[row.run_id, row.node].append(rows.read_gpu(row, listed[row.run_id, row.node, row.place]))
            for row in self._rows(nodes, batch):
                if row.kind != MISSING:
                    node = NodeUsage(
                        row.node, row.epilog_ms, rows.read_totals(row), tuple(gpus[row.run_id, row.node])
                    )
                    found[row.run_id].append(node)
        return found

    def _select(self, table: sa.Table, *more: sa.Column[Any]) -> sa.Select[Any]:
        """A ledger that has not been upgraded lacks the later columns."""
        return sa.select(*schema.columns(table, self._version), *more)

    def _rows(self, table: sa.Table, run_ids: list[int]) -> Iterable[sa.Row[Any]]:
        query = self._select(table).where(table.c.run_id.in_(run_ids))
        return self._database.execute(query.order_by(*table.primary_key))


def _is(run: Run) -> sa.ColumnElement[bool]:
    first = run.rows[0]
    return sa.and_(
        runs.c.cluster == first.cluster, runs.c.id_job == first.job_id, runs.c.time_submit == first.submit
    )


def _is_unchanged(entry: Entry) -> list[sa.ColumnElement[bool]]:
    reported = entry.usage.reported
    return [
        runs.c.reported_nodes == f"{entry.usage.counted:x}",
        runs.c.measured_ms == reported.measured_ms,
        runs.c.busy_ms.is_not_distinct_from(reported.busy_ms),
        runs.c.energy_joules.is_not_distinct_from(reported.energy_joules),
    ]


def _detail(node: NodeUsage) -> Detail:
    """A node that was copied from a comment has only what that had not shed."""
    if not node.gpus:
        return Detail.PROCESSES if node.totals == Totals() else Detail.NODES
    shed = any(gpu.process_count and gpu.processes is None for gpu in node.gpus)
    return Detail.GPUS if shed else Detail.PROCESSES


def _stands(old: sa.Row[Any] | None, new: NodeUsage) -> bool:
    """Of two copies of one record, the fuller stands."""
    if old is None or old.kind not in (FINAL, NODE_LOST):
        return False
    return (standing(old.kind == NODE_LOST, old.epilog_ms), old.detail) <= (
        standing(new.is_lost, new.epilog_ms),
        _detail(new),
    )


def _with_nodes(entry: Entry, found: list[NodeUsage]) -> Usage:
    if entry.usage.detail is Detail.TOTALS:  # those that have rows are only some of them
        return entry.usage
    places = {name: place for place, name in enumerate(entry.run.nodes)}
    return entry.usage._replace(nodes=tuple(sorted(found, key=lambda node: places.get(node.node, -1))))
