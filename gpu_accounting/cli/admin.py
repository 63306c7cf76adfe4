"""gpu-accounting. Each subcommand imports what it needs, so that none pays for another's libraries."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from pathlib import Path

import click

from gpu_accounting.cli import doctor, install, selftest, shell
from gpu_accounting.report import text, views


@click.group("gpu-accounting", context_settings=shell.SETTINGS, invoke_without_command=True)
@shell.version_option
@click.pass_context
def command(context: click.Context) -> None:
    """Try out, set up and look after the recording of Slurm jobs' GPU use."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@command.command()
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where its files go; it must be new or empty. [default: a new temporary directory]",
)
def demo(directory: Path | None) -> None:
    """Record simulated jobs, and show one. Needs no Slurm, GPU or root."""
    from gpu_accounting.admin import demo as demos

    print(demos.tour(directory, shell.style()))


@command.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--enable-accounting", is_flag=True, help="Switch accounting on for the command, as root, and restore it."
)
@click.option("--processes", is_flag=True, help="Also list each GPU's processes.")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def run(enable_accounting: bool, processes: bool, words: tuple[str, ...]) -> int:
    """Measure one command on this machine's GPUs, and exit as it did."""
    from gpu_accounting.admin import run as runs

    summary, status = runs.measure(words, enable_accounting, shell.warn)
    print("\n" + text.terminal(views.run("Command", summary, [], processes=processes), shell.style()))
    return status


@command.command(epilog="Exit status: 0 if no record waits, 75 if one does.")
@click.option("--status", is_flag=True, help="Only show what waits and what is set aside.")
@click.option("--retry", is_flag=True, help="Also offer the set-aside records again.")
@shell.config_option
def flush(status: bool, retry: bool, config_path: str | None) -> int:
    """Try once to deliver each record in this host's spool."""
    from gpu_accounting.admin import backlog
    from gpu_accounting.node.watch import ORDERS
    from gpu_accounting.node.watch.checkpoints import Checkpoints
    from gpu_accounting.spool import ASIDE, DELIVERED, WAITING

    if status and retry:
        raise click.UsageError("--status changes nothing, so it does not go with --retry")
    config = shell.load_config(config_path)
    backlog.require_readable(config, named=bool(config_path))
    for problem in config.problems:
        shell.warn(problem)
    if status:
        print(backlog.describe(config))
    else:
        if os.path.isdir(os.path.join(config.state_dir, ORDERS)):
            try:
                Checkpoints(config.state_dir).recover()
            except OSError as error:
                shell.warn(f"cannot look for runs that a crash cut short: {error.strerror}")
        outcomes = backlog.flush(config, retry, shell.warn)
        for (shelf, reason), count in Counter((o.shelf, o.reason) for o in outcomes if o.reason).items():
            verb = {WAITING: "waiting", ASIDE: "set aside", DELIVERED: "not checked again"}[shelf]
            shell.warn(f"{count} {verb}: {reason}")
        counts = Counter(o.shelf for o in outcomes if o.shelf != DELIVERED or not o.reason)
        sent = "forwarded" if config.forward_dir and not config.database else "delivered"
        print(f"{counts[DELIVERED]} {sent}, {counts[WAITING]} waiting, {counts[ASIDE]} set aside")
    return os.EX_TEMPFAIL if backlog.any_waits(config) else 0


@command.command("init-db")
@click.option(
    "--print", "print_only", is_flag=True, help="Print the statements for a DBA, and connect to nothing."
)
@shell.config_option
def init_db(print_only: bool, config_path: str | None) -> None:
    """Make or upgrade the ledger's tables. Safe to repeat."""
    from gpu_accounting.store import database, schema

    if print_only:
        print("\n\n".join(f"{statement};" for statement in schema.statements()))
        return
    with database.connect(shell.load_config(config_path), reply_seconds=3600) as connected:
        before, after = schema.migrate(connected)
    print(f"The ledger is {'already' if before == after else 'now'} at version {after}.")


@command.command()
@click.option(
    "--days",
    type=click.FloatRange(0, 36500, min_open=True),
    default=7,
    show_default=True,
    help="How far back to look.",
)
@click.option("-M", "--clusters", metavar="NAMES", default="", help="Only these clusters. [default: all]")
@shell.config_option
def repair(days: float, clusters: str, config_path: str | None) -> int:
    """Rebuild overwritten comments from the ledger, and enter the jobs that never reported."""
    from gpu_accounting.store.repair import repair as repair_all

    done = repair_all(shell.load_config(config_path), days, clusters.lower().replace(",", " ").split())
    for problem in done.problems:
        shell.warn(problem)
    for reason, count in done.held.items():
        shell.warn(f"{count} not rebuilt yet: {reason}")
    print(
        f"{done.rebuilt} comments rebuilt, {done.copied} runs copied from their comments,"
        f" {done.unreported} entered as never reported"
        + f", {done.lost} lost nodes counted by their last interim records"
        * bool(done.lost)
    )
    return os.EX_TEMPFAIL if done.problems else 0


@command.command("import")
@click.option("-M", "--clusters", metavar="NAMES", default="", help="Only these clusters. [default: all]")
@shell.config_option
def import_(clusters: str, config_path: str | None) -> int:
    """Copy every job's comment into the ledger: ours, the IU script's and jobstats'.

    It changes no comment, and can be stopped and run again.
    """
    from gpu_accounting.store.repair import import_history

    with contextlib.closing(shell.Progress()) as progress:
        done = import_history(
            shell.load_config(config_path), clusters.lower().replace(",", " ").split(), progress.add
        )
    for problem in done.problems:
        shell.warn(problem)
    print(
        f"{done.copied} runs copied from our comments, {done.legacy} from older ones,"
        f" {done.unreported} entered as never reported"
    )
    return 0


for module in (install, doctor, selftest):
    command.add_command(module.command)


def main() -> None:
    shell.run(command)
