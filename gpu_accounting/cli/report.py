"""gpu-report"""

from __future__ import annotations

import sys

import click

from gpu_accounting.cli import shell
from gpu_accounting.core import jobids
from gpu_accounting.report import document, jobs, table


@click.command(
    "gpu-report",
    context_settings=shell.SETTINGS,
    epilog="Exit status: 0 reported, 1 nothing to report, 2 usage, 3 the source failed.",
)
@click.option(
    "-j",
    "--job",
    "--jobs",
    "job_lists",
    metavar="IDS",
    multiple=True,
    required=True,
    help="Jobs such as 1234, 1234_7, 123+1 or 1234.batch, separated by commas.",
)
@click.option("-M", "--clusters", metavar="NAMES", default="", help="Look in these clusters, or in all.")
@click.option("--processes", is_flag=True, help="Also list each GPU's processes.")
@click.option("--format", "form", type=click.Choice(["table", "json"]), default="table", show_default=True)
@click.option(
    "--source",
    type=click.Choice(["auto", "sacct", "db"]),
    default="auto",
    show_default=True,
    help="auto takes the database if you can read its login from the configuration, else sacct.",
)
@shell.config_option
@shell.version_option
def command(
    job_lists: tuple[str, ...],
    clusters: str,
    processes: bool,
    form: str,
    source: str,
    config_path: str | None,
) -> int:
    """Show what a Slurm job's GPUs did."""
    ids = jobids.parse(job_lists)
    config = shell.load_config(config_path)
    if config_path and config.unreadable and source == "auto":
        source = "db"  # a file that was asked for by name must not be passed over in silence
    report = jobs.collect(ids, source, clusters.replace(",", " ").split(), config, shell.warn)
    remarks = "\n".join(map(table.paragraph, report.remarks))
    if form == "json":
        print(document.render(report.runs))
        if remarks:
            print(remarks, file=sys.stderr)
    else:
        figures = table.render(report.runs, table.Style(shell.takes_unicode(), processes))
        print("\n\n".join(filter(None, [figures, remarks])))
    return 0 if report.has_figures else 1


def main() -> None:
    shell.run(command)
