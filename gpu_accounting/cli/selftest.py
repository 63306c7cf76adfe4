"""gpu-accounting selftest"""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from gpu_accounting.admin.selftest import checks, job, recording, trials, view
from gpu_accounting.cli import common
from gpu_accounting.config import load_config
from gpu_accounting.errors import FormatError, GpuAccountingError, UsageError
from gpu_accounting.report.render import terminal
from gpu_accounting.units import plain

KINDS = ("memory", "duty", "together", "brief", "many")
_SBATCH = ("partition", "account", "qos", "reservation", "nodelist", "gres")


@dataclass(frozen=True)
class SelftestOptions:
    gpu: str | None
    enable_accounting: bool
    seconds: float
    only: tuple[str, ...]
    save: Path | None
    replay: Path | None
    slurm: bool
    partition: str | None
    account: str | None
    qos: str | None
    reservation: str | None
    nodelist: str | None
    gres: str
    timeout: float
    config_path: str | None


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
@common.config_option
def command(**values: Any) -> int:
    """Put known loads on a free GPU, and show expected beside measured. Takes about three minutes."""
    options = SelftestOptions(**values)
    for option, value in (("--seconds", options.seconds), ("--timeout", options.timeout)):
        if math.isnan(value):
            raise click.UsageError(f"{option} takes a number")
    if options.replay:
        common.allow_only(["replay"], "--replay")
        return _replay(options.replay)
    if options.slurm:
        common.allow_only(["slurm", "seconds", "timeout", "config_path", *_SBATCH], "--slurm")
        return _follow_job(options)
    common.allow_only(["gpu", "enable_accounting", "seconds", "only", "save"], "a test of this machine's GPU")
    return _test_here(options)


def _announce(message: str) -> None:
    if sys.stderr.isatty():
        print(plain(message), file=sys.stderr)


def _test_here(options: SelftestOptions) -> int:
    save = options.save
    if save and not (save.parent.is_dir() and os.access(save if save.exists() else save.parent, os.W_OK)):
        raise UsageError(f"cannot write {save}: no permission, or no such directory", "name another")
    recorded, failure = trials.run(
        options.gpu,
        options.seconds,
        options.only or KINDS,
        options.enable_accounting,
        common.warn,
        _announce,
    )
    try:
        if save and recorded.trials:
            save.write_text(recording.encode(recorded))
    finally:
        found = checks.replay(recorded)
        if found:
            print(terminal.render(view.page(recorded, found), common.style()))
    if failure:
        raise failure
    return view.status(found)


def _replay(path: Path) -> int:
    try:
        recorded = recording.decode(path.read_bytes())
    except FormatError as error:
        raise UsageError(
            f"cannot replay {path}: {error}", "name a file that selftest --save wrote"
        ) from error
    found = checks.replay(recorded)
    print(terminal.render(view.page(recorded, found), common.style()))
    if recorded.stopped:
        raise GpuAccountingError(f"that test was cut short: {recorded.stopped}")
    return view.status(found)


def _follow_job(options: SelftestOptions) -> int:
    for_sbatch = [f"--{name}={value}" for name in _SBATCH if (value := getattr(options, name))]
    config = load_config(options.config_path)
    summary, found = job.follow(for_sbatch, options.seconds, options.timeout, config, common.warn, _announce)
    print(terminal.render(view.job_page(summary, found), common.style()))
    return view.status(found)
