"""gpu-accounting flush"""

from __future__ import annotations

import contextlib
import os
from collections import Counter

import click

from gpu_accounting import units
from gpu_accounting.cli import common
from gpu_accounting.config import Config, load_config
from gpu_accounting.errors import SourceError
from gpu_accounting.node.watcher import WATCHED
from gpu_accounting.node.watcher.checkpoint_files import CheckpointFiles
from gpu_accounting.report.render import tables
from gpu_accounting.spool import ASIDE, DELIVERED, WAITING, Spool, spools


@click.command("flush", epilog="Exit status: 0 if no record waits, 75 if one does.")
@click.option("--status", is_flag=True, help="Only show what waits and what is set aside.")
@click.option("--retry", is_flag=True, help="Also offer the set-aside records again.")
@common.config_option
def command(status: bool, retry: bool, config_path: str | None) -> int:
    """Try once to deliver each record in this host's spool."""
    if status and retry:
        raise click.UsageError("--status changes nothing, so it does not go with --retry")
    config = load_config(config_path)
    # Hooks spool without a configuration too. But one that is there says where the spool is.
    if isinstance(config.unreadable, PermissionError):
        raise SourceError(config.why_no_database, "run as root")
    if config.unreadable and (config_path or not os.path.isdir(config.state_dir)):
        raise SourceError(config.why_no_database, "create it, or name another with --config")
    for problem in config.problems:
        common.warn(problem)
    if status:
        print(_backlog(config))
    else:
        _recover_watched_runs(config)
        _flush(config, retry)
    return os.EX_TEMPFAIL if any(spool.entries(WAITING) for spool in _spools_in_use(config)) else 0


def _spools_in_use(config: Config) -> list[Spool]:
    spool, overflow = spools(config.state_dir)
    return [spool, overflow] if os.path.isdir(overflow.directory) else [spool]


def _recover_watched_runs(config: Config) -> None:
    if os.path.isdir(os.path.join(config.state_dir, WATCHED)):
        try:
            CheckpointFiles(config.state_dir).recover()
        except OSError as error:
            common.warn(f"cannot look for runs that a crash cut short: {error.strerror}")


def _flush(config: Config, retry: bool) -> None:
    from gpu_accounting.delivery.flush import Flush  # --status and --help do without the database's libraries

    outcomes = []
    failure = None
    for spool in _spools_in_use(config):
        progress = common.Progress("records tried")
        attempt = Flush(config, spool, progress.add)
        try:
            attempt.prepare()
        except SourceError as error:
            failure = error  # the hooks refuse that spool too, and use the other
            continue
        for entry in spool.entries(ASIDE) if retry else ():
            spool.move(entry, WAITING)
        with contextlib.closing(progress):
            outcomes += attempt.everything()
        for warning in attempt.warnings:
            common.warn(warning)
        if attempt.dropped:
            common.warn(
                f"{attempt.dropped} set-aside records are dropped for want of room; the log names them"
            )
    if failure:
        raise failure
    for (folder, reason), count in Counter(
        (one.folder, one.reason) for one in outcomes if one.reason
    ).items():
        verb = {WAITING: "waiting", ASIDE: "set aside", DELIVERED: "not checked again"}[folder]
        common.warn(f"{count} {verb}: {reason}")
    counts = Counter(one.folder for one in outcomes if one.folder != DELIVERED or not one.reason)
    sent = "forwarded" if config.forward_dir and not config.database else "delivered"
    print(f"{counts[DELIVERED]} {sent}, {counts[WAITING]} waiting, {counts[ASIDE]} set aside")


def _backlog(config: Config) -> str:
    rows = []
    for spool in _spools_in_use(config):
        for entry in spool.entries(WAITING) + spool.entries(ASIDE):
            with contextlib.suppress(FileNotFoundError):  # a flush has just moved it
                age = units.duration(max(0, round(spool.age_seconds(entry) * 1000)))
                state = "waiting" if entry.folder == WAITING else "set aside"
                reason = str(spool.reason(entry) or "no flush has tried it yet")
                rows.append([state, age, units.plain(entry.name), units.plain(reason)])
    if not rows:
        return f"Nothing waits in {config.state_dir}, and nothing is set aside."
    return tables.aligned([["State", "Age", "Record", "Reason"], *rows], to_the_left=[True] * 4)
