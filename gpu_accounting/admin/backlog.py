"""This host's spools, as an admin flushes and inspects them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from tabulate import tabulate

from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError
from gpu_accounting.report import units
from gpu_accounting.spool import ASIDE, WAITING, Spool, spools

if TYPE_CHECKING:
    from gpu_accounting.store.flush import Outcome


def require_readable(config: Config, *, named: bool) -> None:
    """Hooks spool without a configuration too. But one that is there says where the spool is."""
    if isinstance(config.unreadable, PermissionError):
        raise SourceError(f"{config.why_no_database}; run as root")
    if config.unreadable and (named or not os.path.isdir(config.state_dir)):
        raise SourceError(f"{config.why_no_database}; create it, or name another with --config")


def _in_use(config: Config) -> list[Spool]:
    spool, overflow = spools(config.state_dir)
    return [spool, overflow] if os.path.isdir(overflow.directory) else [spool]


def flush(config: Config, retry: bool, warn: Callable[[str], None]) -> list[Outcome]:
    from gpu_accounting.store.flush import Flush

    outcomes = []
    failure = None
    for spool in _in_use(config):
        attempt = Flush(config, spool)
        try:
            attempt.prepare()
        except SourceError as error:
            failure = error  # the hooks refuse that spool too, and use the other
            continue
        for entry in spool.entries(ASIDE) if retry else ():
            spool.move(entry, WAITING)
        outcomes += attempt.everything()
        for warning in attempt.warnings:
            warn(warning)
        if attempt.dropped:
            warn(f"{attempt.dropped} set-aside records are dropped for want of room; the log names them")
    if failure:
        raise failure
    return outcomes


def any_waits(config: Config) -> bool:
    return any(spool.entries(WAITING) for spool in _in_use(config))


def describe(config: Config) -> str:
    rows = []
    for spool in _in_use(config):
        for entry in spool.entries(WAITING) + spool.entries(ASIDE):
            with contextlib.suppress(FileNotFoundError):  # a flush has just moved it
                age = units.duration(max(0, round(spool.age_seconds(entry) * 1000)))
                state = "waiting" if entry.shelf == WAITING else "set aside"
                rows.append([state, age, entry.name, spool.reason(entry) or "no flush has tried it yet"])
    if not rows:
        return f"Nothing waits in {config.state_dir}, and nothing is set aside."
    cells = [list(map(units.plain, row)) for row in rows]
    return tabulate(cells, ["State", "Age", "Record", "Reason"], tablefmt="plain", disable_numparse=True)
