"""Whether our UPDATE of a job's row can abort slurmdbd's open transaction, and with it other jobs' rows."""

from __future__ import annotations

import contextlib
import os
import re
import time
from enum import Enum

from gpu_accounting.config import Config
from gpu_accounting.db.connection import Database
from gpu_accounting.errors import Code, SourceError
from gpu_accounting.slurm import commands
from gpu_accounting.system import files

_SEEN_ON = "snapshot-isolation-seen"  # in state_dir
_ANSWER_SECONDS = 10


class Hazard(Enum):
    GALERA = "the database is a Galera cluster"
    ISOLATION = "the database has innodb_snapshot_isolation on"
    OLD_SESSION = "slurmdbd has not been restarted since innodb_snapshot_isolation was on"


def find(database: Database, config: Config) -> Hazard | None:
    """The hazard on this server, if it has one. Looking changes nothing."""
    settings = database.settings("innodb_snapshot_isolation", "wsrep_on")
    if settings.get("wsrep_on") == "ON":
        return Hazard.GALERA
    if settings.get("innodb_snapshot_isolation") == "ON":
        return Hazard.ISOLATION
    try:
        seen_on = os.stat(os.path.join(config.state_dir, _SEEN_ON)).st_mtime
    except OSError:
        return None
    # SET GLOBAL reaches only new sessions, and slurmdbd keeps its own.
    if database.uptime_seconds() > time.time() - seen_on and _slurmdbd_started_before(seen_on, config):
        return Hazard.OLD_SESSION
    return None


def remember(hazard: Hazard | None, config: Config) -> None:
    path = os.path.join(config.state_dir, _SEEN_ON)
    with contextlib.suppress(OSError):
        if hazard is Hazard.ISOLATION:
            files.own_directory(config.state_dir)
            files.write(path, b"")
        elif hazard is None:
            files.remove(path)


def _slurmdbd_started_before(moment: float, config: Config) -> bool:
    try:
        text = commands.ask("sacctmgr", "show", "stats", config=config, seconds=_ANSWER_SECONDS)
    except SourceError as error:
        return error.code is not Code.NOT_INSTALLED  # where a command fails, it may be so
    # Its statistics begin when it starts. Not every release shows that time in its configuration.
    started = re.search(r"(?m)^Data since .*\((\d+)\)", text)
    return started is None or int(started[1]) + 1 < moment
