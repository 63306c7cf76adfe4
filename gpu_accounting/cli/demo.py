"""gpu-accounting demo"""

from __future__ import annotations

from pathlib import Path

import click

from gpu_accounting.cli import common


@click.command("demo")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where its files go; it must be new or empty. [default: a new temporary directory]",
)
def command(directory: Path | None) -> None:
    """Record simulated jobs, and show one. Needs no Slurm, GPU or root."""
    from gpu_accounting.admin.demo import tour

    print(tour.tour(directory, common.style()))
