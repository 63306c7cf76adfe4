"""The ledger's tables and view, and the steps that bring a database to their current version."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from gpu_accounting.core.errors import NewerFormatError, SourceError
from gpu_accounting.store.database import Database, StatementError

_METADATA = sa.MetaData()
_NAME = sa.String(128)
_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb")

# slurmdbd complains of any column in its database whose collation does not end in _ci.
_OPTIONS = "ENGINE=InnoDB ROW_FORMAT=DYNAMIC DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_general_ci"
_DONE_ALREADY = (1060, 1061, 1091)  # the column or index is there, or is gone
_DENIED = (1044, 1142, 1143, 1227)

# What a row of gpu_node stands for. A final record replaces a row of any other kind.
FINAL = "final"
NODE_LOST = "node_lost"
MISSING = "missing"
LEGACY = "legacy"


class LedgerVersionError(NewerFormatError):
    """The ledger comes from a later release, and must be left as it is."""


def _table(name: str, *parts: Any) -> sa.Table:
    return sa.Table(name, _METADATA, *parts)


def _added(name: str, kind: Any, version: int) -> sa.Column[Any]:
    return sa.Column(name, kind, info={"since": version})


def columns(table: sa.Table, version: int) -> list[sa.Column[Any]]:
    """Those that the table has in a ledger of this version."""
    return [column for column in table.columns if column.info.get("since", 1) <= version]


def _figures() -> list[sa.Column[Any]]:
    """NULL is unknown. Counts and times are in thousandths, so that sums are exact."""
    return [
        sa.Column("milligpus", sa.BigInteger),
        sa.Column("gpu_ms", sa.BigInteger),
        sa.Column("measured_ms", sa.BigInteger, nullable=False),
        sa.Column("busy_ms", sa.BigInteger),
        sa.Column("peak_memory_mib", sa.BigInteger),
        sa.Column("peak_memory_upper_mib", sa.BigInteger),
        sa.Column("energy_joules", sa.BigInteger),
        sa.Column("notes", sa.String(1024), nullable=False),
    ]


def _busy_upper() -> sa.Column[Any]:
    return _added("busy_upper_ms", sa.BigInteger, 3)


def _node_key() -> list[sa.Column[Any]]:
    return [
        sa.Column("run_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("node", _NAME, primary_key=True),
    ]


def _gpu_key() -> list[sa.Column[Any]]:
    return [*_node_key(), sa.Column("place", sa.Integer, primary_key=True, autoincrement=False)]


versions = _table(
    "gpu_ledger_version", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False)
)

runs = _table(
    "gpu_run",
    sa.Column("run_id", _ID, primary_key=True),
    sa.Column("cluster", _NAME, nullable=False),
    sa.Column("id_job", sa.BigInteger, nullable=False),
    sa.Column("time_submit", sa.BigInteger, nullable=False),
    sa.Column("id_parent", sa.BigInteger),  # the array or heterogeneous job
    sa.Column("job", _NAME, nullable=False),
    *(
        sa.Column(name, sa.String(255), nullable=False)
        for name in ("job_name", "user", "account", "partition", "qos")
    ),
    sa.Column("state", sa.String(32), nullable=False),
    sa.Column("time_start", sa.BigInteger, nullable=False),
    sa.Column("time_end", sa.BigInteger, nullable=False),
    sa.Column("elapsed_ms", sa.BigInteger, nullable=False),  # less suspension
    sa.Column("node_count", sa.Integer, nullable=False),
    sa.Column("cpus", sa.Integer, nullable=False),
    sa.Column("gpu_types", sa.String(255), nullable=False),  # by Slurm, so known even with no record
    *_figures(),
    # What the next node's record is merged into.
    sa.Column("reported_milligpus", sa.BigInteger),
    sa.Column("reported_gpu_ms", sa.BigInteger),
    sa.Column("reported_nodes", _LONG_TEXT, nullable=False),  # the comment's bitmap, in hexadecimal
    sa.Column("saw_allocation", sa.SmallInteger, nullable=False),
    sa.Column("detail", sa.SmallInteger, nullable=False),
    _busy_upper(),
    sa.UniqueConstraint("cluster", "id_job", "time_submit", name="gpu_run_identity"),
    sa.Index("gpu_run_parent", "cluster", "id_parent"),
    sa.Index("gpu_run_end", "time_end"),
    sa.Index("gpu_run_user", "user", "time_end"),
    sa.Index("gpu_run_account", "account", "time_end"),
    sa.Index("gpu_run_partition", "partition", "time_end"),
)

# Slurm's rows as JSON, which outlive its purge. Kept apart, so that sums over gpu_run read less.
sources = _table(
    "gpu_run_source",
    sa.Column("run_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("slurm_rows", _LONG_TEXT, nullable=False),
)

nodes = _table(
    "gpu_node",
    *_node_key(),
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("epilog_ms", sa.BigInteger),
    sa.Column("detail", sa.SmallInteger, nullable=False),
    *_figures(),
    _busy_upper(),
    sa.Index("gpu_node_name", "node"),
)

devices = _table(
    "gpu_device",
    *_gpu_key(),
    sa.Column("gpu_index", sa.Integer),
    sa.Column("minor", sa.Integer),
    sa.Column("uuid", _NAME),
    sa.Column("serial", _NAME),
    sa.Column("name", _NAME),
    sa.Column("memory_total_mib", sa.BigInteger),
    sa.Column("power_limit_watts", sa.Integer),
    *_figures(),
    sa.Column("process_count", sa.Integer),
    sa.Column("first_start", sa.BigInteger),
    sa.Column("last_end", sa.BigInteger),
    # The watcher's. The first three repeat parts of the last, for SQL.
    _added("sm_activity", sa.Double, 2),
    _added("tensor_activity", sa.Double, 2),
    _added("longest_idle_seconds", sa.BigInteger, 2),
    _added("activity", sa.Text, 2),
    _busy_upper(),
    _added("driver_version", sa.String(32), 3),
    _added("unconstrained", sa.SmallInteger, 3),
)

processes = _table(
    "gpu_process",
    *_gpu_key(),
    sa.Column("ordinal", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("pid", sa.BigInteger, nullable=False),
    sa.Column("start_us", sa.BigInteger, nullable=False),
    sa.Column("milliseconds", sa.BigInteger, nullable=False),
    sa.Column("utilization", sa.SmallInteger),
    sa.Column("memory_utilization", sa.SmallInteger),
    sa.Column("peak_memory_mib", sa.BigInteger),
    _added("step", sa.String(32), 2),
)

# Each node's last word on a run that goes on. Kept apart, so that no sum of ended runs meets it.
interim = _table(
    "gpu_interim",
    sa.Column("cluster", _NAME, primary_key=True),
    sa.Column("id_job", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("time_submit", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("node", _NAME, primary_key=True),
    sa.Column("time_taken", sa.BigInteger, nullable=False),  # by the database's clock
    sa.Column("idle_seconds", sa.BigInteger),
    *_figures(),
    sa.Column("record", _LONG_TEXT, nullable=False),
)

_VIEW = """gpu_job_usage AS
SELECT run_id, cluster, id_job, job, job_name, `user`, account, `partition`, qos, state,
    time_submit, time_start, time_end, node_count,
    elapsed_ms / 1000.0 AS elapsed_seconds,
    milligpus / 1000.0 AS gpu_count,
    gpu_ms / 1000.0 AS gpu_seconds,
    {measured} / 1000.0 AS measured_gpu_seconds,
    {busy} / 1000.0 AS busy_seconds,
    100.0 * {busy} / NULLIF(measured_ms, 0) AS utilization,
    peak_memory_mib, peak_memory_upper_mib, energy_joules, notes
FROM gpu_run"""

# A run that was stored with idle time for which there is no evidence: see core/history.py.
_UNPROVEN = """busy_upper_ms IS NULL AND (
        INSTR(notes, 'truncated') AND busy_ms < 0.96 * measured_ms
        OR (INSTR(notes, 'no_prolog') OR INSTR(notes, 'legacy')) AND busy_ms = 0 AND peak_memory_mib = 0
    )"""


def _tables(dialect: sa.Dialect, *tables: sa.Table) -> list[str]:
    """As they were first made."""
    statements = []
    for table in tables:
        create = sa.schema.CreateTable(table, if_not_exists=True)
        create.columns = [column for column in create.columns if not column.element.info]
        text = str(create.compile(dialect=dialect)).strip()
        indexes = sorted(table.indexes, key=lambda index: str(index.name))
        if dialect.name == "sqlite":
            made = (
                sa.schema.CreateIndex(index, if_not_exists=True).compile(dialect=dialect) for index in indexes
            )
            statements += [text, *map(str, made)]
        else:  # MySQL has no CREATE INDEX IF NOT EXISTS, so the indexes go inside the table
            keys = "".join(
                f", \n\tKEY {index.name} ({', '.join(f'`{column.name}`' for column in index.columns)})"
                for index in indexes
            )
            statements.append(text.replace("\n)", f"{keys}\n) {_OPTIONS}"))
    return [statement.replace(" \n", "\n").replace("\t", "    ") for statement in statements]


def _create(dialect: sa.Dialect) -> list[str]:
    tables = _tables(dialect, versions, runs, sources, nodes, devices, processes)
    return [*tables, *_view(dialect, _VIEW.format(measured="measured_ms", busy="busy_ms"))]


def _view(dialect: sa.Dialect, definition: str) -> list[str]:
    if dialect.name == "sqlite":
        return ["DROP VIEW IF EXISTS gpu_job_usage", f"CREATE VIEW {definition}"]
    return [f"CREATE OR REPLACE SQL SECURITY INVOKER VIEW {definition}"]


def _add_watcher(dialect: sa.Dialect) -> list[str]:
    return [*_widen(dialect, devices, 2), *_widen(dialect, processes, 2), *_tables(dialect, interim)]


def _add_evidence(dialect: sa.Dialect) -> list[str]:
    view = _VIEW.format(
        measured=f"CASE WHEN {_UNPROVEN} THEN 0 ELSE measured_ms END",
        busy=f"CASE WHEN {_UNPROVEN} THEN NULL ELSE busy_ms END",
    )
    widened = [statement for table in (runs, nodes, devices) for statement in _widen(dialect, table, 3)]
    return [*widened, *_view(dialect, view)]


def _widen(dialect: sa.Dialect, table: sa.Table, version: int) -> list[str]:
    added = [column for column in table.columns if column.info.get("since") == version]
    clauses = [f"ADD {sa.schema.CreateColumn(column).compile(dialect=dialect)}" for column in added]
    if dialect.name == "sqlite":
        return [f"ALTER TABLE {table.name} {clause}" for clause in clauses]
    # MySQL's ALTER TABLE has no IF NOT EXISTS.
    there = (
        "SELECT 1 FROM information_schema.columns\n    WHERE table_schema = DATABASE()"
        f" AND table_name = '{table.name}' AND column_name = '{added[0].name}'"
    )
    alter = f"ALTER TABLE {table.name} {', '.join(clauses)}"
    return [
        f"SET @widen = IF(EXISTS ({there}),\n    'DO 0',\n    '{alter}')",
        "PREPARE widen FROM @widen",
        "EXECUTE widen",
    ]


# Step n takes the ledger from version n - 1 to n. DDL cannot be rolled back, so each must be safe to repeat.
# A released step never changes, so a new column is `_added` by a new step.
STEPS: list[Callable[[sa.Dialect], list[str]]] = [_create, _add_watcher, _add_evidence]


def statements(dialect: sa.Dialect | None = None, since: int = 0) -> list[str]:
    dialect = dialect or mysql.dialect()
    return [
        statement
        for number, step in enumerate(STEPS[since:], since + 1)
        for statement in [*step(dialect), f"REPLACE INTO {versions.name} (version) VALUES ({number})"]
    ]


def version(database: Database) -> int:
    """0 if there is no ledger, or none that this login may use."""
    rows = database.optional(sa.select(sa.func.max(versions.c.version)))
    found = int(rows[0][0] or 0) if rows else 0
    if found > len(STEPS):
        raise LedgerVersionError(f"the ledger is version {found}; upgrade gpu-accounting to use it")
    return found


def migrate(database: Database) -> tuple[int, int]:
    """Make or upgrade the ledger, and return its version before and after."""
    before = version(database)
    for statement in statements(database.connection.dialect, before):
        try:
            database.execute(statement)
        except StatementError as error:
            if error.code in _DENIED:
                raise SourceError(
                    f"init-db needs a login that can create tables, and {database.login} cannot;"
                    " name a file with one in --config, or give a DBA the output of init-db --print"
                ) from error
            if error.code not in _DONE_ALREADY and "duplicate column name" not in str(error):
                raise
    return before, len(STEPS)
