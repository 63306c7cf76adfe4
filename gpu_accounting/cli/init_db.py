"""gpu-accounting init-db"""

from __future__ import annotations

import click

from gpu_accounting.cli import common
from gpu_accounting.config import load_config
from gpu_accounting.db import migrate


@click.command("init-db")
@click.option(
    "--print", "print_only", is_flag=True, help="Print the statements for a DBA, and connect to nothing."
)
@common.config_option
def command(print_only: bool, config_path: str | None) -> None:
    """Make or upgrade the ledger's tables. Safe to repeat."""
    from gpu_accounting.db import connection

    if print_only:
        print("\n\n".join(f"{statement};" for statement in migrate.statements()))
        return
    with connection.connect(load_config(config_path), reply_seconds=3600) as connected:
        before, after = migrate.migrate(connected)
    print(f"The ledger is {'already' if before == after else 'now'} at version {after}.")
