"""Make or upgrade the ledger, by the numbered files in migrations/.

File n takes the ledger from version n - 1 to n. A released file never changes. DDL cannot be rolled back, so
each statement must be safe to repeat.
"""

from __future__ import annotations

import re
from pathlib import Path

import sqlalchemy as sa

from gpu_accounting.db import schema
from gpu_accounting.db.connection import Database, StatementError
from gpu_accounting.errors import NewerFormatError, SourceError

_DONE_ALREADY = (1060, 1061, 1091)  # the column or index is there, or is gone
_DENIED = (1044, 1142, 1143, 1227)

FILES = sorted(Path(__file__).with_name("migrations").glob("*.sql"))


class LedgerVersionError(NewerFormatError):
    """The ledger is of another version than this release writes, and must be left as it is."""


def newest_version() -> int:
    return len(FILES)


def version(database: Database) -> int:
    """The ledger's version; 0 if there is none, or none that this login may use."""
    rows = database.optional(sa.select(sa.func.max(schema.versions.c.version)))
    found = int(rows[0][0] or 0) if rows else 0
    if found > newest_version():
        raise LedgerVersionError(f"the ledger is version {found}", "upgrade gpu-accounting to use it")
    return found


def statements(since: int = 0) -> list[str]:
    """The SQL that takes a ledger from this version to the newest."""
    found = []
    for number, path in enumerate(FILES[since:], since + 1):
        script = re.sub(r"(?m)^--.*\n", "", path.read_text(encoding="utf-8"))
        found += [statement.strip() for statement in script.split(";\n") if statement.strip()]
        found.append(f"REPLACE INTO {schema.versions.name} (version) VALUES ({number})")
    return found


def migrate(database: Database) -> tuple[int, int]:
    """Make or upgrade the ledger, and return its version before and after."""
    before = version(database)
    if not database.is_mysql:
        _fit_sqlite(database)
        return before, newest_version()
    for statement in statements(before):
        try:
            database.execute(statement)
        except StatementError as error:
            if error.number in _DENIED:
                raise SourceError(
                    f"init-db needs a login that can create tables, and {database.login} cannot",
                    "name a file with one in --config, or give a DBA the output of init-db --print",
                ) from error
            if error.number not in _DONE_ALREADY:
                raise
    return before, newest_version()


def _fit_sqlite(database: Database) -> None:
    """Give the demo's database the tables and columns that it lacks. The files are for MariaDB and MySQL."""
    schema.METADATA.create_all(database.connection)
    for table in schema.METADATA.sorted_tables:
        present = database.execute(f"SELECT * FROM {table.name} LIMIT 0").keys()
        for column in (column for column in table.columns if column.name not in present):
            database.execute(f"ALTER TABLE {table.name} ADD {column.name} {column.type}")
    database.execute(f"REPLACE INTO {schema.versions.name} (version) VALUES ({newest_version()})")
