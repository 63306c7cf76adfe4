"""gpu-accounting repair"""

from __future__ import annotations

import contextlib
import os

import click

from gpu_accounting.cli import common
from gpu_accounting.config import load_config


@click.command("repair")
@click.option(
    "--days",
    type=click.FloatRange(0, 36500, min_open=True),
    default=7,
    show_default=True,
    help="How far back to look.",
)
@common.clusters_option
@common.config_option
def command(days: float, clusters: list[str], config_path: str | None) -> int:
    """Rebuild overwritten comments from the ledger, and enter the jobs that never reported."""
    from gpu_accounting.delivery.repair import repair as repair_all

    with contextlib.closing(common.Progress()) as progress:
        done = repair_all(load_config(config_path), days, clusters, progress.add)
    for problem in done.problems:
        common.warn(problem)
    for reason, count in done.held.items():
        common.warn(f"{count} not rebuilt yet: {reason}")
    counts = [
        f"{done.rebuilt} comments rebuilt",
        f"{done.copied} runs copied from their comments",
        f"{done.unreported} entered as never reported",
    ]
    if done.lost:
        counts.append(f"{done.lost} lost nodes counted by their last interim records")
    print(", ".join(counts))
    return os.EX_TEMPFAIL if done.problems else 0
