"""Our own tables, which keep every GPU and process, and outlive Slurm's purges."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from gpu_accounting.core.record import Identity, Process
from gpu_accounting.core.runs import Row, Run
from gpu_accounting.core.usage import Detail, GpuUsage, NodeUsage, Totals, Usage, add
from gpu_accounting.formats import ours
from gpu_accounting.store import schema
from gpu_accounting.store.database import Database
from gpu_accounting.store.jobtable import batches
from gpu_accounting.store.schema import devices, processes, runs

_ROW_FIELDS = [field.name for field in dataclasses.fields(Row) if field.name != "comment"]
_INSERT_ROWS = 2000


class Ledger:
    """Writers hold the run's turn (see `Database.turn`), so two never change one run at once."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @classmethod
    def open(cls, database: Database) -> Ledger | None:
        return cls(database) if schema.version(database) else None

    def has(self, run: Run, node: NodeUsage) -> bool:
        """Whether the node is there already, by this record or an earlier one."""
        query = sa.select(devices.c.epilog_ms).join_from(runs, devices, devices.c.run_id == runs.c.run_id)
        epilog_ms = self._database.execute(
            query.where(_is(run), devices.c.node == node.node).limit(1)
        ).scalar()
        return epilog_ms is not None and epilog_ms <= node.epilog_ms

    def add(self, run: Run, node: NodeUsage) -> None:
        with self._database.transaction():
            # No FOR UPDATE: on a run that is not there yet it locks a gap, and two new runs deadlock.
            found = self._database.execute(sa.select(runs.c.run_id, runs.c.summary).where(_is(run))).first()
            before = ours.decode(json.loads(found.summary)) if found else Usage(detail=Detail.TOTALS)
            usage = before.merge(run, node)._replace(saw_allocation=run.last.gres is not None)
            if found and usage.counted == before.counted:
                nodes = self._nodes([found.run_id])[found.run_id]
                full = _with_nodes(run, before, nodes)
                usage = full.merge(run, node)
                if usage is full:
                    return
                for table in (devices, processes):
                    self._database.execute(
                        table.delete().where(table.c.run_id == found.run_id, table.c.node == node.node)
                    )
            self._put_nodes(self._put_run(found.run_id if found else None, run, usage), [node])

    def enter(self, run: Run, usage: Usage) -> bool:
        """Enter a run with what is known of it. False if the ledger knew as much, or has nodes of it."""
        with self._database.transaction():
            found = self._database.execute(sa.select(runs.c.run_id, runs.c.summary).where(_is(run))).first()
            if found and (not usage.counted or ours.decode(json.loads(found.summary)).counted):
                return False
            self._put_nodes(self._put_run(found.run_id if found else None, run, usage), usage.nodes)
        return True

    def counted(self, cluster: str, job_ids: Iterable[int]) -> dict[tuple[int, float], int]:
        """For each run with one of these raw ids, by id and submit time, the bitmap of its nodes here."""
        query = sa.select(runs.c.id_job, runs.c.time_submit, runs.c.summary).where(runs.c.cluster == cluster)
        return {
            (row.id_job, row.time_submit): ours.decode(json.loads(row.summary)).counted
            for batch in batches(job_ids)
            for row in self._database.execute(query.where(runs.c.id_job.in_(batch)))
        }

    def usage(self, run: Run) -> Usage | None:
        found = self._database.execute(sa.select(runs.c.run_id, runs.c.summary).where(_is(run))).first()
        if not found:
            return None
        return _with_nodes(
            run, ours.decode(json.loads(found.summary)), self._nodes([found.run_id])[found.run_id]
        )

    def named(self, cluster: str, numbers: Sequence[int]) -> list[tuple[Run, Usage]]:
        """The runs with these raw ids, and the members of arrays and heterogeneous jobs with them."""
        found = {
            row.run_id: row
            for batch in batches(numbers)
            for column in (runs.c.id_job, runs.c.id_parent)
            for row in self._database.execute(
                sa.select(runs.c.run_id, runs.c.slurm_rows, runs.c.summary).where(
                    runs.c.cluster == cluster, column.in_(batch)
                )
            )
        }
        nodes = self._nodes(found)
        results = []
        for run_id, row in found.items():
            run = Run(
                tuple(
                    Row(**{key: v[key] for key in _ROW_FIELDS if key in v})
                    for v in json.loads(row.slurm_rows)
                )
            )
            results.append((run, _with_nodes(run, ours.decode(json.loads(row.summary)), nodes[run_id])))
        return results

    def clusters(self) -> list[str]:
        return list(self._database.execute(sa.select(runs.c.cluster).distinct()).scalars())

    def _put_run(self, run_id: int | None, run: Run, usage: Usage) -> int:
        last = run.last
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
            **_figures(usage._replace(detail=Detail.PROCESSES).totals(run)),
            "slurm_rows": json.dumps([{key: getattr(row, key) for key in _ROW_FIELDS} for row in run.rows]),
            "summary": json.dumps(ours.encode(usage.shed(Detail.TOTALS), run)),
        }
        if run_id is None:
            return int(self._database.execute(runs.insert(), [_fitted(runs, values)]).lastrowid)
        self._database.execute(runs.update().where(runs.c.run_id == run_id), [_fitted(runs, values)])
        return run_id

    def _put_nodes(self, run_id: int, nodes: Sequence[NodeUsage]) -> None:
        rows: dict[sa.Table, list[dict[str, Any]]] = {devices: [], processes: []}
        for node in nodes:
            for place, gpu in enumerate(node.gpus):
                key = {"run_id": run_id, "node": node.node, "place": place}
                values = {**key, **gpu.identity._asdict(), **gpu._asdict(), **_figures(gpu.totals)}
                rows[devices].append(
                    _fitted(devices, {**values, "gpu_index": gpu.identity.index, "epilog_ms": node.epilog_ms})
                )
                rows[processes] += [
                    {**key, "ordinal": ordinal, **process._asdict()}
                    for ordinal, process in enumerate(gpu.processes or ())
                ]
        for table, values_list in rows.items():
            for first in range(0, len(values_list), _INSERT_ROWS):
                self._database.execute(table.insert(), values_list[first : first + _INSERT_ROWS])

    def _nodes(self, run_ids: Iterable[int]) -> defaultdict[int, list[NodeUsage]]:
        listed = defaultdict(list)
        gpus = defaultdict(list)
        for batch in batches(run_ids):
            for row in self._database.execute(_of_runs(processes, batch)):
                listed[row.run_id, row.node, row.place].append(Process._make(row[-len(Process._fields) :]))
            for row in self._database.execute(_of_runs(devices, batch)):
                gpus[row.run_id, row.node, row.epilog_ms].append(
                    _gpu(row, listed[row.run_id, row.node, row.place])
                )
        nodes = defaultdict(list)
        for (run_id, node, epilog_ms), found in gpus.items():
            nodes[run_id].append(NodeUsage(node, epilog_ms, add(gpu.totals for gpu in found), tuple(found)))
        return nodes


def _is(run: Run) -> sa.ColumnElement[bool]:
    first = run.rows[0]
    return sa.and_(
        runs.c.cluster == first.cluster, runs.c.id_job == first.job_id, runs.c.time_submit == first.submit
    )


def _of_runs(table: sa.Table, run_ids: list[int]) -> sa.Executable:
    return table.select().where(table.c.run_id.in_(run_ids)).order_by(*table.primary_key)


def _figures(totals: Totals) -> dict[str, Any]:
    return {**totals._asdict(), "notes": ",".join(sorted(totals.notes))}


def _fitted(table: sa.Table, values: dict[str, Any]) -> dict[str, Any]:
    """The values that the table has columns for. Text too long for its column must not cost the record."""
    return {
        column.name: value[: getattr(column.type, "length", None)] if isinstance(value, str) else value
        for column in table.columns
        if (value := values.get(column.name)) is not None or column.nullable
    }


def _gpu(row: sa.Row[Any], listed: list[Process]) -> GpuUsage:
    identity = Identity(row.gpu_index, *(getattr(row, key) for key in Identity._fields[1:]))
    totals = Totals._make(getattr(row, key) for key in Totals._fields)
    return GpuUsage(
        identity,
        totals._replace(notes=frozenset(row.notes.split(",")) - {""}),
        row.process_count,
        row.first_start,
        row.last_end,
        tuple(listed) if len(listed) == row.process_count else None,
    )


def _with_nodes(run: Run, summary: Usage, nodes: list[NodeUsage]) -> Usage:
    """A run entered from a comment that had shed its detail has only that much here."""
    if len(nodes) < bin(summary.counted).count("1"):
        return summary
    places = {name: place for place, name in enumerate(run.nodes)}
    listed = all(
        gpu.processes is not None or gpu.process_count is None for node in nodes for gpu in node.gpus
    )
    return summary._replace(
        nodes=tuple(sorted(nodes, key=lambda node: places.get(node.node, len(places)))),
        detail=Detail.PROCESSES if listed else Detail.GPUS,
    )
