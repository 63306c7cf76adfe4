"""What a login can do in the database, found out without writing or locking a row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property

import sqlalchemy as sa

from gpu_accounting.core.config import Config
from gpu_accounting.store import jobtable, schema
from gpu_accounting.store.arrivals import Arrivals
from gpu_accounting.store.database import Database, StatementError, connect

STATEMENT_SECONDS = 5
_DENIED = (1142, 1143)
_COLUMNS = sa.text(
    "SELECT column_name AS name, privileges AS allowed FROM information_schema.columns"
    " WHERE table_schema = DATABASE() AND table_name = :name"
)
# As in sql/grant-ledger.sql. Of Slurm's tables, these columns are enough.
_LEDGER_GRANTS = {
    **{table.name: ("SELECT", "INSERT", "UPDATE") for table in (schema.runs, schema.sources)},
    **{
        table.name: ("SELECT", "INSERT", "DELETE")
        for table in (schema.nodes, schema.devices, schema.processes)
    },
    schema.versions.name: ("SELECT",),
}
_NAME_COLUMNS = {"qos_table": ("id", "name"), "{cluster}_assoc_table": ("id_assoc", "user")}


@contextlib.contextmanager
def examine(config: Config, cluster: str | None) -> Iterator[Health]:
    with connect(config) as database:
        if database.is_mysql:  # a client's timeout would leave the server at work
            mariadb = "mariadb" in database.execute("SELECT VERSION()").scalar_one().lower()
            name, unit = ("max_statement_time", 1) if mariadb else ("max_execution_time", 1000)
            database.execute(f"SET SESSION {name} = {STATEMENT_SECONDS * unit}")
        yield Health(database, cluster)


class Health:
    LEDGER_VERSION = len(schema.STEPS)
    VERSION_TABLE = schema.versions.name

    def __init__(self, database: Database, cluster: str | None) -> None:
        self._database = database
        self._known: dict[str, dict[str, set[str]]] = {}
        self.is_mysql = database.is_mysql
        seen = [cluster] if cluster else self.clusters()
        self._cluster = seen[0].lower() if len(seen) == 1 else "CLUSTER"
        self.job_table = f"{self._cluster}_job_table"
        self.step_table = f"{self._cluster}_step_table"

    def clusters(self) -> list[str]:
        return jobtable.clusters(self._database)

    @cached_property
    def _session(self) -> list[str]:
        return list(self._database.execute("SELECT CURRENT_USER(), DATABASE(), VERSION()").one())

    @property
    def account(self) -> str:
        """As GRANT names it."""
        return "@".join("'" + part.replace("'", "''") + "'" for part in self._session[0].rsplit("@", 1))

    def description(self) -> str:
        if not self.is_mysql:
            return f"a {self._database.connection.dialect.name} database"
        return f"{self.account} in {self._session[1]}, on {self._session[2]}"

    def grant(self, privileges: str, table: str) -> str:
        if not self.is_mysql:
            return f"let the login {privileges} on {table}"
        name = ".".join("`" + part.replace("`", "``") + "`" for part in (self._session[1], table))
        return f"GRANT {privileges} ON {name} TO {self.account};"

    def _columns(self, table: str) -> dict[str, set[str]]:
        """Each column that the login sees, with what it may do there, by whatever grant or role."""
        if table not in self._known:
            if self.is_mysql:
                rows = self._database.execute(_COLUMNS.bindparams(name=table))
                self._known[table] = {row.name: set(row.allowed.upper().split(",")) for row in rows}
            else:
                inspector = sa.inspect(self._database.connection)
                columns = inspector.get_columns(table) if inspector.has_table(table) else []
                self._known[table] = {column["name"]: {"SELECT"} for column in columns}
        return self._known[table]

    def can_read(self, table: str) -> bool:
        return any("SELECT" in allowed for allowed in self._columns(table).values())

    def lacking_columns(self) -> list[str] | None:
        """None if the job table is not in sight."""
        columns = self._columns(self.job_table)
        return (
            [name for name in jobtable.COLUMNS if "SELECT" not in columns.get(name, ())] if columns else None
        )

    def may_comment(self) -> bool:
        return "UPDATE" in self._columns(self.job_table).get("admin_comment", ())

    def is_read_only(self) -> bool:
        return str(self._database.execute("SELECT @@global.read_only").scalar_one()) not in ("0", "OFF")

    def connection_limit(self) -> int:
        """0 is none."""
        return int(self._database.execute("SELECT @@max_user_connections").scalar_one())

    def clock_offset(self) -> float:
        """A slow reply only adds to it."""
        return min(self._database.clock_offset() for _ in range(3))

    def has_snapshot_isolation(self) -> bool:
        return self._database.has_snapshot_isolation()

    def ledger_version(self) -> int:
        """0 if none is in sight. Raises LedgerVersionError if it is not this release's."""
        return self.LEDGER_VERSION if schema.is_there(self._database) else 0

    def sees_ledger_tables(self) -> bool:
        return not _LEDGER_GRANTS.keys().isdisjoint(self._database.tables())

    def lacking_ledger_grants(self) -> dict[str, str]:
        """For each table, the privileges to grant."""
        lacking = {}
        for pattern, names in _NAME_COLUMNS.items():
            table = pattern.format(cluster=self._cluster)
            if not all("SELECT" in self._columns(table).get(name, ()) for name in names):
                lacking[table] = f"SELECT ({', '.join(f'`{name}`' for name in names)})"
        for table, needed in _LEDGER_GRANTS.items():
            if absent := [privilege for privilege in needed if not self._may(privilege, table)]:
                lacking[table] = ", ".join(absent)
        return lacking

    def _may(self, privilege: str, table: str) -> bool:
        columns = self._columns(table)
        if privilege != "DELETE" or not columns:
            return bool(columns) and all(privilege in allowed for allowed in columns.values())
        try:  # no column has this privilege. EXPLAIN needs it, and runs nothing
            self._database.execute(f"EXPLAIN DELETE FROM {table} WHERE 0").all()
        except StatementError as error:
            return error.code not in _DENIED  # a read-only server refuses it as well
        return True

    def arrivals(self, style: str) -> Arrivals:
        return Arrivals(self._database, self._cluster, style)
