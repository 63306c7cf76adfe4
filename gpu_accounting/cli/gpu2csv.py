"""gpu2csv, with the flags and columns of Indiana University's tool of that name."""

from __future__ import annotations

import csv
import sys
import time

import click

from gpu_accounting.cli import shell
from gpu_accounting.core import times
from gpu_accounting.core.errors import FormatError
from gpu_accounting.formats import comment, iu, saved
from gpu_accounting.formats.sacct import FIELDS
from gpu_accounting.report import lines, sacct, text

COLUMNS = ("pid", "time", "gpuUtilization", "serial", "maxMemoryUsage", "memoryUtilization")


@click.command("gpu2csv", context_settings=shell.SETTINGS)
@click.option("-s", "--startdate", metavar="YYYY-MM-DD", help="The first day. [default: today]")
@click.option("-i", "--stdin", is_flag=True, help="Read the output of sacct -anXPo User,Job,AdminComment.")
@shell.version_option
def command(startdate: str | None, stdin: bool) -> None:
    """Print a line of CSV for each process that ran on a GPU."""
    if stdin:
        found = saved.read(shell.standard_input(), shell.warn)
    else:
        start = max(10**6, times.parse(startdate or "today", time.time()))
        found = saved.Lines(list(FIELDS), sacct.ask(["-a", f"--starttime=uts{start}"]))
    output = csv.writer(sys.stdout, lineterminator="\n")
    output.writerow(["user", "jobid", *COLUMNS])
    for row in lines.rows(found, shell.warn):
        entries = [entry for array in iu.find(comment.foreign_text(row.comment)) for entry in array.entries]
        try:
            usage = comment.read(row.comment)
        except FormatError as error:
            shell.warn(f"the record of job {row.label} is skipped: {error}")
            usage = None
        if usage and usage.detail:
            shell.warn(
                f"job {row.label} is too large for its comment to list processes; see gpu-report --source db"
            )
        entries += iu.entries_of(gpu for node in (usage.nodes if usage else ()) for gpu in node.gpus)
        output.writerows(
            map(text.inert, [row.user, row.label, *map(entry.get, COLUMNS)]) for entry in entries
        )


def main() -> None:
    shell.run(command)
