"""gpu-accounting run"""

from __future__ import annotations

import click

from gpu_accounting.admin.run import measure
from gpu_accounting.cli import common
from gpu_accounting.report.pages import job_page
from gpu_accounting.report.render import terminal


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--enable-accounting", is_flag=True, help="Switch accounting on for the command, as root, and restore it."
)
@click.option("--processes", is_flag=True, help="Also list each GPU's processes.")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(enable_accounting: bool, processes: bool, words: tuple[str, ...]) -> int:
    """Measure one command on this machine's GPUs, and exit as it did."""
    summary, status = measure(words, enable_accounting, common.warn)
    print("\n" + terminal.render(job_page.run("Command", summary, [], processes=processes), common.style()))
    return status
