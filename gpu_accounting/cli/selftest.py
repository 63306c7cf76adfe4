"""gpu-accounting selftest"""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path
from typing import Any

import click

from gpu_accounting.cli import shell
from gpu_accounting.core.errors import FormatError, GpuAccountingError, UsageError
from gpu_accounting.report import text
from gpu_accounting.report.units import plain

KINDS = ("memory", "duty", "together", "brief", "many")
_SBATCH = ("partition", "account", "qos", "reservation", "nodelist", "gres")
_OPTIONS_OF = {
    "--replay": {"replay"},
    "--slurm": {"slurm", "seconds", "timeout", "config_path", *_SBATCH},
    "a test of this machine's GPU": {"gpu", "enable_accounting", "seconds", "only", "save"},
}


@click.command(
    "selftest",
    epilog="Exit status: 0 the figures are right, 1 one is wrong, 2 usage, 3 the test could not run,"
    " 4 none is wrong but accounting stays unchecked, 75 the GPU is in use.",
)
@click.option("--gpu", metavar="INDEX|UUID", help="As nvidia-smi -L lists it. [default: the first free one]")
@click.option(
    "--enable-accounting", is_flag=True, help="Switch accounting on for the test, as root, and restore it."
)
@click.option(
    "--seconds",
    type=click.FloatRange(0.1, 300),
    metavar="SECONDS",
    default=15,
    show_default=True,
    help="The length of a trial. Under 10, the driver's figures are rough.",
)
@click.option(
    "--only",
    type=click.Choice(KINDS, case_sensitive=False),
    multiple=True,
    help="Run only this kind of trial. Can be repeated.",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the driver's readings here, as JSON.",
)
@click.option(
    "--replay",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Judge a file of --save again. Needs no GPU.",
)
@click.option("--slurm", is_flag=True, help="Instead submit one small job, and follow it to gpu-report.")
@click.option("-p", "--partition", metavar="NAME", help="With --slurm, for sbatch.")
@click.option("-A", "--account", metavar="NAME", help="With --slurm, for sbatch.")
@click.option("-q", "--qos", metavar="NAME", help="With --slurm, for sbatch.")
@click.option("--reservation", metavar="NAME", help="With --slurm, for sbatch.")
@click.option("-w", "--nodelist", metavar="NODE", help="With --slurm, for sbatch.")
@click.option("--gres", metavar="GRES", default="gpu:1", show_default=True, help="With --slurm, for sbatch.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    default=600,
    show_default=True,
    help="With --slurm, cancel the job if it has not ended by then.",
)
@shell.config_option
@click.pass_context
def command(context: click.Context, /, **given: Any) -> int:
    """Put known loads on a free GPU, and show expected beside measured. Takes about three minutes."""
    mode = "--replay" if given["replay"] else "--slurm" if given["slurm"] else list(_OPTIONS_OF)[-1]
    for option in context.command.params:
        name = str(option.name)
        typed = context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE
        if typed and name not in _OPTIONS_OF[mode]:
            raise click.UsageError(f"{option.opts[-1]} does not go with {mode}")
        if isinstance(given.get(name), float) and math.isnan(given[name]):
            raise click.UsageError(f"{option.opts[-1]} takes a number")
    if given["replay"]:
        return _replay(given["replay"])
    return _follow_job(given) if given["slurm"] else _test_here(given)


def _announce(message: str) -> None:
    if sys.stderr.isatty():
        print(plain(message), file=sys.stderr)


def _test_here(given: dict[str, Any]) -> int:
    from gpu_accounting.admin.selftest import checks, recording, trials, view

    save = given["save"]
    if save and not (save.parent.is_dir() and os.access(save if save.exists() else save.parent, os.W_OK)):
        raise UsageError(f"cannot write {save}: no permission, or no such directory; name another")
    recorded, failure = trials.run(
        given["gpu"],
        given["seconds"],
        given["only"] or KINDS,
        given["enable_accounting"],
        shell.warn,
        _announce,
    )
    try:
        if save and recorded.trials:
            save.write_text(recording.encode(recorded))
    finally:
        found = checks.replay(recorded)
        if found:
            print(text.terminal(view.page(recorded, found), shell.style()))
    if failure:
        raise failure
    return view.status(found)


def _replay(path: Path) -> int:
    from gpu_accounting.admin.selftest import checks, recording, view

    try:
        recorded = recording.decode(path.read_bytes())
    except FormatError as error:
        raise UsageError(f"cannot replay {path}: {error}; name a file that selftest --save wrote") from error
    found = checks.replay(recorded)
    print(text.terminal(view.page(recorded, found), shell.style()))
    if recorded.stopped:
        raise GpuAccountingError(f"that test was cut short: {recorded.stopped}")
    return view.status(found)


def _follow_job(given: dict[str, Any]) -> int:
    from gpu_accounting.admin.selftest import job, view

    options = [f"--{name}={given[name]}" for name in _SBATCH if given[name]]
    config = shell.load_config(given["config_path"])
    summary, found = job.follow(options, given["seconds"], given["timeout"], config, shell.warn, _announce)
    print(text.terminal(view.job_page(summary, found), shell.style()))
    return view.status(found)
