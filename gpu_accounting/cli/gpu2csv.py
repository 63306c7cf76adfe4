"""gpu2csv, with the flags and columns of Indiana University's tool of that name."""

from __future__ import annotations

import csv
import sys
import time

import click

from gpu_accounting.cli import common
from gpu_accounting.errors import FormatError
from gpu_accounting.formats import admin_comment, iu
from gpu_accounting.report.render import csv_text
from gpu_accounting.report.sources import sacct_lines
from gpu_accounting.slurm import sacct, sacct_text, times
from gpu_accounting.slurm.sacct import FIELDS
from gpu_accounting.slurm.skipped import SkippedLines

COLUMNS = ("pid", "time", "gpuUtilization", "serial", "maxMemoryUsage", "memoryUtilization")


@click.command("gpu2csv", context_settings=common.SETTINGS)
@click.option("-s", "--startdate", metavar="YYYY-MM-DD", help="The first day. [default: today]")
@click.option("-i", "--stdin", is_flag=True, help="Read the output of sacct -anXPo User,Job,AdminComment.")
@common.version_option
def command(startdate: str | None, stdin: bool) -> None:
    """Print a line of CSV for each process that ran on a GPU."""
    skipped = SkippedLines(common.warn)
    if stdin:
        found = sacct_text.read(sacct_text.standard_input(), skipped)
    else:
        now = time.time()
        found = sacct.Lines(
            list(FIELDS), sacct.ask_between(["-a"], times.parse(startdate or "today", now), now)
        )
    output = csv.writer(sys.stdout, lineterminator="\n")
    output.writerow(["user", "jobid", *COLUMNS])
    for row in sacct_lines.rows(found, skipped):
        entries = [
            entry for array in iu.find(admin_comment.foreign_text(row.comment)) for entry in array.entries
        ]
        try:
            usage = admin_comment.read(row.comment)
        except FormatError as error:
            common.warn(f"the record of job {row.label} is skipped: {error}")
            usage = None
        if usage and usage.detail:
            common.warn(
                f"job {row.label} is too large for its comment to list processes; see gpu-report --source db"
            )
        entries += iu.entries_of(gpu for node in (usage.nodes if usage else ()) for gpu in node.gpus)
        output.writerows(
            map(csv_text.inert, [row.user, row.label, *map(entry.get, COLUMNS)]) for entry in entries
        )


def main() -> None:
    common.run(command)
