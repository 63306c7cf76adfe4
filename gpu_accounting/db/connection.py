"""One short-lived connection, with every wait bounded and every failure put into plain words."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from gpu_accounting.config import Config, DatabaseConfig
from gpu_accounting.errors import Code, SourceError

CONNECT_SECONDS = 5
LOCK_SECONDS = 2
REPLY_SECONDS = 10

# Sites set lock waits of 900 s for slurmdbd's sake. wait_timeout frees the locks of a node that froze.
_SESSION = (
    f"SET SESSION innodb_lock_wait_timeout = {LOCK_SECONDS}, lock_wait_timeout = {LOCK_SECONDS},"
    " time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES'"
)

_ACCESS_DENIED = (1045, 1698)
_HIDDEN_TABLE = (1142, 1143, 1146)
_NO_NAMED_LOCKS = (1105, 1235)  # Percona XtraDB Cluster in strict mode, and some releases of Galera
_OUT_OF_TIME = (1317, 1969, 3024)
_TLS_FAILED = 2026
_NO_PLUGIN = 2059
_SERVER_GONE = 2006
_UNREACHABLE = (2002, 2003, 2005, _SERVER_GONE, 2013, 2055, 3024)
_REMEDIES = {
    _ACCESS_DENIED: "check user and password in {path}",
    (1044, 1049): "check database in {path}, and the login's grant",
    (1040, 1203, 1226): "it has no connection free; try again shortly",
    (1130,): "give this host a login: gpu-accounting install --print grant",
    (1129,): "run FLUSH HOSTS on the server",
    (1142, 1143): "give the login its grant from sql/",
    (1146,): "check the cluster's name, and database in {path}",
    (1020, 1205, 1213): "another writer holds the row; try again shortly",
    (1021, 1114): "free some space on the server's disk",
    (1047,): "this Galera server has not joined its cluster; name another in {path}",
    (1054,): "upgrade gpu-accounting for this Slurm, or run gpu-accounting init-db",
    (1153,): "raise max_allowed_packet on the server",
    (1290, 1836): "the server is read-only; name the primary in {path}",
    (_NO_PLUGIN,): "give the login a plain password: ALTER USER ... IDENTIFIED BY",
    _UNREACHABLE: "check that the server is up, and [DATABASE] in {path}",
    (_TLS_FAILED,): "check ssl_ca in {path}, and that the server has TLS and a certificate for this name",
}


class StatementError(SourceError):
    """One statement was refused. The connection is still good."""

    @property
    def number(self) -> int:
        """The server's number for the error, or 0."""
        return _number_of(self.__cause__)


class Database:
    def __init__(self, connection: sa.Connection, config: Config) -> None:
        self.connection = connection
        self.is_mysql = connection.dialect.name in ("mysql", "mariadb")
        self._config = config

    @property
    def login(self) -> str:
        """Words for the login, for messages."""
        return f"the one in {self._config.path}"

    def execute(
        self, statement: sa.Executable | str, values: Sequence[dict[str, Any]] | None = None
    ) -> sa.CursorResult[Any]:
        try:
            return self.connection.execute(
                sa.text(statement) if isinstance(statement, str) else statement, values
            )
        except _driver_errors() as error:
            number = _number_of(error)
            usable = not self.connection.invalidated and (1000 <= number < 2000 or not self.is_mysql)
            raise _explained(StatementError if usable else SourceError, error, self._config) from error

    def optional(self, statement: sa.Select[Any]) -> Sequence[sa.Row[Any]] | None:
        """The rows, or None if the table is absent or outside this login's grant."""
        try:
            return self.execute(statement).all()
        except StatementError as error:
            if error.number in _HIDDEN_TABLE or (not self.is_mysql and self._lacks_a_table(statement)):
                return None
            raise

    def _lacks_a_table(self, query: sa.Select[Any]) -> bool:
        """For SQLite, whose errors have no numbers."""
        return any(table.description not in self.tables() for table in query.get_final_froms())

    def tables(self) -> list[str]:
        if self.is_mysql:
            return list(self.execute("SHOW TABLES").scalars())
        return sa.inspect(self.connection).get_table_names()

    def clock_offset(self) -> float:
        """How far this host's clock is ahead of the server's."""
        if not self.is_mysql:
            return 0
        now = self.execute("SELECT UNIX_TIMESTAMP(NOW(6))").scalar_one()
        return time.time() - float(now)

    def settings(self, *names: str) -> dict[str, str]:
        """Those of these global variables that the server has."""
        if not self.is_mysql:
            return {}
        listed = ", ".join(f"'{name}'" for name in names)
        return {
            row.Variable_name: row.Value
            for row in self.execute(f"SHOW GLOBAL VARIABLES WHERE Variable_name IN ({listed})")
        }

    def uptime_seconds(self) -> int:
        return int(self.execute("SHOW GLOBAL STATUS LIKE 'Uptime'").one().Value) if self.is_mysql else 0

    @contextlib.contextmanager
    def named_lock(self, name: str) -> Iterator[None]:
        """Queue behind our other writers on a named lock, which slurmdbd never waits for.

        It only saves retries, since every write compares and sets. So a server may refuse it.
        """
        if not self.is_mysql or not self._lock(name):
            yield
            return
        try:
            yield
        finally:
            with contextlib.suppress(SourceError):  # a lost connection has released it
                self.execute(sa.select(sa.func.release_lock(name)))

    def _lock(self, name: str) -> bool:
        try:
            granted = self.execute(sa.select(sa.func.get_lock(name, LOCK_SECONDS))).scalar()
        except StatementError as error:
            if error.number in _NO_NAMED_LOCKS:
                return False
            raise
        if not granted:
            raise StatementError("other nodes are writing to the job's row")
        return True

    def snapshot(self) -> contextlib.AbstractContextManager[None]:
        """Read as of one moment."""
        return self.transaction("START TRANSACTION READ ONLY" if self.is_mysql else "BEGIN")

    @contextlib.contextmanager
    def transaction(self, opening: str = "BEGIN") -> Iterator[None]:
        """Write our own tables in one transaction. On Slurm's, every write commits at once."""
        self.execute(opening)
        try:
            yield
        except BaseException:
            with contextlib.suppress(SourceError):
                self.execute("ROLLBACK")
            raise
        self.execute("COMMIT")


@contextlib.contextmanager
def connect(config: Config, reply_seconds: int = REPLY_SECONDS) -> Iterator[Database]:
    if config.database is None:
        raise SourceError(f"{config.why_no_database}", "see docs/admins/configuration.md")
    try:
        connection = _open(config.database, reply_seconds)
    except (ArgumentError, ImportError) as error:
        cause = (
            f"its driver {error.name} is not installed"
            if isinstance(error, ImportError)
            else "it is not valid"
        )
        raise SourceError(
            f"cannot use url in {config.path}: {cause}", "write it as SQLAlchemy documents"
        ) from None
    except _driver_errors() as error:
        raise _explained(SourceError, error, config) from error
    try:
        database = Database(connection, config)
        if database.is_mysql:
            database.execute(f"{_SESSION}, wait_timeout = {max(30, reply_seconds)}")
        yield database
    finally:
        with contextlib.suppress(*_driver_errors()):
            connection.close()


def _open(settings: DatabaseConfig, reply_seconds: int) -> sa.Connection:
    try:
        return _engine(settings, reply_seconds).connect()
    except DBAPIError as error:
        # The IU script read its file with interpolation, so a file made for it has each % doubled.
        if _number_of(error) not in _ACCESS_DENIED or "%%" not in (settings.password or ""):
            raise
        return _engine(
            settings._replace(password=str(settings.password).replace("%%", "%")), reply_seconds
        ).connect()


def _url(settings: DatabaseConfig) -> sa.URL:
    if not settings.url:
        return sa.URL.create(
            "mysql+mysqlconnector",
            settings.user,
            settings.password,
            settings.host,
            settings.port,
            settings.database,
        )
    try:
        url = sa.make_url(settings.url)
    except ValueError:
        raise ArgumentError("bad URL") from None
    if url.drivername.startswith("sqlite") and not os.path.exists(url.database or ""):
        raise FileNotFoundError(2, "no such file")  # SQLite would make an empty one
    return url.set(drivername="mysql+mysqlconnector") if url.drivername in ("mysql", "mariadb") else url


@lru_cache(maxsize=4)
def _engine(settings: DatabaseConfig, reply_seconds: int) -> sa.Engine:
    url = _url(settings)
    options: dict[str, Any] = {}
    if url.get_backend_name() in ("mysql", "mariadb"):
        options = {
            "read_timeout": reply_seconds,
            "write_timeout": reply_seconds,
            "connect_timeout": CONNECT_SECONDS,
        }
        if settings.unix_socket:
            options["unix_socket"] = settings.unix_socket
        if settings.ssl_ca:
            options.update(ssl_ca=settings.ssl_ca, ssl_verify_cert=True, ssl_verify_identity=True)
    if url.get_driver_name() == "mysqlconnector":
        # The connector's default collation is one that MariaDB lacks.
        options.update(charset="utf8mb4", collation="utf8mb4_general_ci", use_pure=True, autocommit=True)
    return sa.create_engine(
        url, connect_args=options, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT", hide_parameters=True
    )


def _driver_errors() -> tuple[type[Exception], ...]:
    from mysql.connector import Error  # SQLAlchemy lets some of the connector's own errors through

    return SQLAlchemyError, Error, OSError


def _number_of(error: BaseException | None) -> int:
    original = getattr(error, "orig", error)
    number = getattr(original, "errno", None) or next(iter(getattr(original, "args", ())), None)
    return number if isinstance(number, int) else 0


def _explained(kind: type[SourceError], error: BaseException, config: Config) -> SourceError:
    settings = config.database or DatabaseConfig()
    original = getattr(error, "orig", error)
    cause = " ".join(str(getattr(original, "msg", None) or original).split())
    # The connector reports a failed handshake as a lost connection.
    number = (
        _TLS_FAILED if "CERTIFICATE_VERIFY_FAILED" in cause or "Invalid CA" in cause else _number_of(error)
    )
    if number < 0 and type(original).__name__ == "OperationalError":
        number = _SERVER_GONE  # the connector pings before each statement, and gives no number if that fails
    if re.search(r"(?i)authentication plugin|mysql\.connector\.plugins", cause):
        number = _NO_PLUGIN
    # The server numbers its own errors from 1000 to 1999, and again from 3000. So it is up.
    is_the_servers = 1000 <= number < 2000 or number >= 3000
    otherwise = (
        f"look up error {number} in the server's manual" if is_the_servers else "check [DATABASE] in {path}"
    )
    remedy = next((words for numbers, words in _REMEDIES.items() if number in numbers), otherwise)
    where = "" if settings.url else f" at {settings.unix_socket or settings.host}"
    return kind(
        f"the database{where} failed: {cause[:300]}",
        remedy.format(path=config.path),
        Code.SLOW_QUERY if number in _OUT_OF_TIME else None,
    )
