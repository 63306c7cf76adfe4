"""gpu-accounting import"""

from __future__ import annotations

import contextlib

import click

from gpu_accounting.cli import common
from gpu_accounting.config import load_config


@click.command("import")
@common.clusters_option
@common.config_option
def command(clusters: list[str], config_path: str | None) -> int:
    """Copy every job's comment into the ledger: gpu-accounting's, the IU script's and jobstats'.

    It changes no comment, and can be stopped and run again.
    """
    from gpu_accounting.delivery.repair import import_history

    with contextlib.closing(common.Progress()) as progress:
        done = import_history(load_config(config_path), clusters, progress.add)
    for problem in done.problems:
        common.warn(problem)
    print(
        f"{done.copied} runs copied from gpu-accounting's comments, {done.legacy} from older ones,"
        f" {done.unreported} entered as never reported"
    )
    return 0
