"""What the commands share: the one place where errors become messages, and the terminal's abilities."""

from __future__ import annotations

import io
import os
import signal
import sys
from typing import NoReturn

import click

from gpu_accounting import __version__
from gpu_accounting.core import config as configs
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import GpuAccountingError
from gpu_accounting.report.units import plain

SETTINGS = {"help_option_names": ["-h", "--help"]}

version_option = click.version_option(__version__, message="%(prog)s %(version)s")
config_option = click.option(
    "--config",
    "config_path",
    metavar="FILE",
    help="The configuration. [default: $GPU_ACCOUNTING_CONFIG, else record_gpu_usage.conf beside slurm.conf]",
)


def load_config(path: str | None) -> Config:
    return configs.load({**os.environ, "GPU_ACCOUNTING_CONFIG": path} if path else os.environ)


def warn(message: str) -> None:
    print(f"{os.path.basename(sys.argv[0])}: {plain(message)}", file=sys.stderr)


def takes_unicode() -> bool:
    """Python prints UTF-8 even in the C locale, so ask the locale that the user chose."""
    names = [os.environ.get(key, "") for key in ("LC_ALL", "LC_CTYPE", "LANG")]
    if sys.flags.utf8_mode and names[1] == "C.UTF-8":
        del names[1]  # Python set it itself
    return "utf" in next(filter(None, names), "").lower() and "utf" in sys.stdout.encoding.lower()


def run(command: click.Command) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with command.make_context(os.path.basename(sys.argv[0]), sys.argv[1:]) as context:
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
    sys.exit(status or 0)
