"""What the commands share: the one place where errors become messages, and the terminal's abilities."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import shutil
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from gpu_accounting import __version__
from gpu_accounting.errors import GpuAccountingError
from gpu_accounting.report.render.terminal import Style
from gpu_accounting.units import plain

_PROGRESS_SECONDS = 0.5
SETTINGS = {"help_option_names": ["-h", "--help"]}

version_option = click.version_option(__version__, message="%(prog)s %(version)s")
config_option = click.option(
    "--config",
    "config_path",
    metavar="FILE",
    type=click.Path(readable=False),  # for completion only: each command has its own words for a bad file
    help="The configuration. [default: $GPU_ACCOUNTING_CONFIG, else record_gpu_usage.conf beside slurm.conf]",
)


def warn(message: object) -> None:
    print(f"{os.path.basename(sys.argv[0])}: {plain(str(message))}", file=sys.stderr)


def typed_options() -> dict[str, str]:
    """The long spelling of each option that is on the command line, by the name of its parameter."""
    context = click.get_current_context()
    return {
        option.name: max(option.opts, key=lambda spelling: spelling.startswith("--"))
        if isinstance(option, click.Option)
        else "a job id"
        for option in context.command.params
        if option.name
        and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
        and context.params.get(option.name) != ()  # an argument counts as typed even where there is none
    }


def allow_only(allowed: Collection[str], chosen: str) -> None:
    """Refuse any typed option but those that go with what was `chosen`."""
    for name, option in typed_options().items():
        if name not in allowed:
            raise click.UsageError(f"{option} does not go with {chosen}")


def _cluster_names(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


clusters_option = click.option(
    "-M",
    "--clusters",
    metavar="NAMES",
    default="",
    callback=_cluster_names,
    help="Only these clusters. [default: all]",
)


def style() -> Style:
    """What the terminal can show. Python prints UTF-8 even in the C locale, so go by the user's."""
    names = {key: os.environ.get(key, "") for key in ("LC_ALL", "LC_CTYPE", "LANG")}
    if sys.flags.utf8_mode and names["LC_CTYPE"] == "C.UTF-8":
        del names["LC_CTYPE"]  # Python set it itself
    return Style(
        unicode="utf" in next(filter(None, names.values()), "").lower()
        and "utf" in sys.stdout.encoding.lower(),
        width=shutil.get_terminal_size().columns if sys.stdout.isatty() else None,
        colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb",
    )


class Progress:
    """On a terminal, a count that appears once the work has lasted a while."""

    def __init__(self, what: str = "jobs read") -> None:
        self._what = what
        self._count = 0
        self._due = time.monotonic() + _PROGRESS_SECONDS if sys.stderr.isatty() else float("inf")
        self._shown = ""

    def add(self, count: int) -> None:
        self._count += count
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS / 2
            self._shown = f"{self._count:,} {self._what}"
            print(f"\r{self._shown}", end="\r", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown:
            print(" " * len(self._shown), end="\r", file=sys.stderr, flush=True)


def counted(items: Iterable[Any]) -> Iterable[Any]:
    def passing() -> Iterator[Any]:
        with contextlib.closing(Progress()) as progress:
            for item in items:
                progress.add(1)
                yield item

    return passing() if sys.stderr.isatty() else items


def completion_variable(program: str) -> str:
    """The variable in which a shell's completion script asks the program for words, by click's convention."""
    return f"_{program}_COMPLETE".replace("-", "_").upper()


def run(command: click.Command) -> NoReturn:
    program = os.path.basename(sys.argv[0])
    variable = completion_variable(program)
    if instruction := os.environ.get(variable):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(command, {}, program, variable, instruction))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with command.make_context(program, sys.argv[1:]) as context:
            status = command.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        status = done.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else command.name
        warn(f"{' '.join(error.format_message().split()).rstrip('.')}; see {path} --help")
        status = 2
    except GpuAccountingError as error:
        warn(str(error))
        status = error.exit_status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        status = 128 + signal.SIGPIPE
    except OSError as error:
        warn(f"{error.filename or 'failed'}: {error.strerror or error}")
        status = 3
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    gc.freeze()  # or Python looks through every object as it exits, which is a tenth of a report's time
    sys.exit(status or 0)
