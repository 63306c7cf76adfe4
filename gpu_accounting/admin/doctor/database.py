"""The checks of the database. They share one connection, which only reads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpu_accounting.admin.doctor.host import Host, once
from gpu_accounting.admin.doctor.results import Figure, Results, SkipError, critical, ok, warning
from gpu_accounting.admin.install import guide, package, units
from gpu_accounting.admin.tree import Tree
from gpu_accounting.core.errors import NewerFormatError, SourceError
from gpu_accounting.slurm_commands import NotInstalledError

if TYPE_CHECKING:
    from gpu_accounting.store.health import Health

_CLOCK_SECONDS = 2  # on Slurm 22.05 a record finds its run by time, within 5 s between any two hosts
# Our own login may not create tables.
_MAKE_LEDGER = (
    "as the database's administrator, run what these print: gpu-accounting init-db --print;"
    " gpu-accounting install --print ledger-grant"
)
_WITHOUT = {
    "tres_table": "comments count only the GPUs that nodes report, and jobs without a record cannot be found",
    "step_table": "delivery cannot see when slurmdbd has finished with a row",
}


@once
def _connected(host: Host) -> Health:
    config = host.need_config()
    if not config.database:
        raise SkipError("this host has no [DATABASE]")
    from gpu_accounting.store import health

    cluster = host.slurm.value("ClusterName") or config.cluster
    return host.opened.enter_context(health.examine(config, cluster))


def connected(host: Host) -> Health:
    try:
        return _connected(host)
    except SourceError:
        raise SkipError("the login failed") from None


def _server(host: Host) -> Health:
    health = connected(host)
    if not health.is_mysql:
        raise SkipError("the database is not MariaDB or MySQL")
    return health


def login(host: Host) -> Results:
    try:
        yield ok(_connected(host).description())
    except SourceError as error:
        cause, _, remedy = str(error).rpartition("; ")
        if host.config.database and (host.config.database.url or "").count("@") > 1:
            # The server's name in the error would be the rest of the password.
            cause, remedy = "the login failed, and url has more than one @", "write a password's @ as %40"
        yield warning(f"records wait, because {cause}", remedy)


def schema(host: Host) -> Results:
    health = connected(host)
    lacking = health.lacking_columns()
    if lacking is None:
        seen = ", ".join(health.clusters())
        yield warning(
            f"this login sees no table {health.job_table}, so records wait; "
            + (f"it sees those of {seen}" if seen else "it sees no cluster's"),
            f"check name and database in {host.config.path}; gpu-accounting install --print grant",
        )
    elif lacking:
        yield warning(
            f"{health.job_table} has no {', '.join(lacking)} that this login can read, so records wait",
            f"{health.grant('SELECT', health.job_table)}  -- or upgrade gpu-accounting for this Slurm",
        )
    yield ok(f"{health.job_table} has the columns that we use")


def _only_reports(host: Host, health: Health) -> bool:
    """Whether the login is sql/grant-reader.sql's, on a host that needs no more."""
    return not host.has_spool and not health.may_comment() and not health.can_read(health.step_table)


def grants(host: Host) -> Results:
    health = _server(host)
    if health.lacking_columns() is None:
        raise SkipError("this login sees no job table")
    if _only_reports(host, health):
        yield ok("this login can read jobs and not deliver records, which this host need not")
        return
    if host.config.format != "none" and not health.may_comment():
        yield warning(
            "this login cannot write comments, so records wait",
            health.grant("UPDATE (admin_comment)", health.job_table),
        )
    if health.is_read_only():
        yield warning("the server is read-only, so records wait", f"name the primary in {host.config.path}")
    for table, loss in zip(("tres_table", health.step_table), _WITHOUT.values()):
        if not health.can_read(table):
            yield warning(f"this login cannot read {table}, so {loss}", health.grant("SELECT", table))
    if host.has_gpus is not False and not health.connection_limit():
        remedy = f"ALTER USER {health.account} WITH MAX_USER_CONNECTIONS 20;"
        if health.may_add_jobs():  # a cap on slurmdbd's own login would make it refuse sacct
            remedy = f"this may be slurmdbd's login: put a new one in {host.config.path}, and run install"
        yield warning(
            "this login has no cap on connections, so nodes that end together can crowd slurmdbd out", remedy
        )
    yield ok("this login can deliver records")


def ledger(host: Host) -> Results:
    health = connected(host)
    try:
        version, ours = health.ledger_versions()
    except NewerFormatError as error:
        cause, _, remedy = str(error).rpartition("; ")
        yield warning(f"{cause}, from a later release, so records wait", remedy)
        return
    if 0 < version < ours:
        yield warning(
            f"the ledger is version {version}, and has no room for all that version {ours} keeps",
            _MAKE_LEDGER,
        )
        return
    if not version and not health.sees_ledger():
        if host.config.format == "none":
            yield warning(
                "format = none needs the ledger, and this login sees none, so records wait", _MAKE_LEDGER
            )
        elif units.has_repair(Tree()):
            yield warning("the repair timer needs the ledger, and this login sees none", _MAKE_LEDGER)
        else:
            raise SkipError("this login sees none, and none is needed")
        return
    if health.is_mysql and not _only_reports(host, health):
        for table, privileges in health.lacking_grants(package.shipped("sql/grant-ledger.sql")).items():
            yield warning(
                f"this login lacks {privileges} on {table}, so the ledger is not kept up in full",
                health.grant(privileges, table),
            )
    if version:
        yield ok(f"version {version}")
    elif health.can_read(health.VERSION_TABLE):
        yield warning("the ledger was not made to the end, and is not used", _MAKE_LEDGER)
    else:
        raise SkipError(f"this login cannot read {health.VERSION_TABLE}")


def clock(host: Host) -> Results:
    offset = _server(host).clock_offset()
    yield Figure(
        "clock_offset_seconds", "How far this host's clock is ahead of the database's.", round(offset, 3)
    )
    found = (
        f"this host's clock is {abs(offset):.1f} s {'ahead of' if offset > 0 else 'behind'} the database's"
    )
    if abs(offset) > _CLOCK_SECONDS:
        yield warning(
            f"{found}, so a record can miss its run", "on both hosts: chronyc tracking; chronyc makestep"
        )
    yield ok(f"within {_CLOCK_SECONDS} s of the database's")


def isolation(host: Host) -> Results:
    """Whether a comment can be written at once, and if not, whether its wait can end."""
    from gpu_accounting.store.hazards import Hazard

    health = _server(host)
    hazard = health.hazard(host.config)
    if hazard is None:
        yield ok("innodb_snapshot_isolation is off and there is no Galera: comments are written at once")
        return
    if host.config.format == "none" and hazard is Hazard.GALERA:
        yield ok(f"{hazard.value}, and with format = none we write to no table of Slurm's")
        return
    remedy = {
        Hazard.ISOLATION: guide.ISOLATION_REMEDY,
        Hazard.OLD_SESSION: "systemctl restart slurmdbd",
        Hazard.GALERA: "make the ledger, which has the figures at once: gpu-accounting init-db --print",
    }[hazard]
    if host.config.format == "none":
        yield warning(f"{hazard.value}, and Slurm's manual requires it off", remedy)
        return
    found = f"{hazard.value}, so each comment waits until slurmctld has forgotten its job"
    endless, wait = _wait(host, health.cluster)
    if endless:
        yield critical(f"{found}, and that wait cannot end: {wait}", f"mend that, or else: {remedy}")
    elif hazard is Hazard.GALERA:  # nothing is amiss, and nothing would mend it
        yield ok(f"{found}: {wait}")
    else:
        yield warning(f"{found}: {wait}", remedy)


def _wait(host: Host, cluster: str) -> tuple[bool, str]:
    """Whether it has no end, and words for how long it is or why."""
    from gpu_accounting.store import controller

    age = host.slurm.value("MinJobAge") or "300"
    try:
        controller.held_jobs(host.config, cluster, {1})
    except NotInstalledError:
        return False, "this host has no squeue, and so waits for an hour"
    except SourceError as error:
        return True, str(error)
    if age == "0":
        return True, "MinJobAge=0 in slurm.conf"
    return False, f"up to a minute more than MinJobAge, which is {age} s"
