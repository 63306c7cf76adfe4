"""Slurm's commands, for the hooks and flushes. Those start with next to no PATH, and must never hang."""

from __future__ import annotations

import os

from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import SourceError

# Each of these would change what a command asks for, or how it prints.
_OPTIONS = ("SQUEUE_", "SCONTROL_", "SACCTMGR_", "SLURM_CLUSTERS", "SLURM_TIME_FORMAT")


class NotInstalledError(SourceError):
    """This host does not have the command."""


def ask(config: Config, command: list[str], seconds: float) -> str:
    """What the command prints."""
    import subprocess

    places = [config.slurm_bin or "", *os.get_exec_path(), "/usr/local/bin"]
    paths = (os.path.join(place, command[0]) for place in places if os.path.isabs(place))
    program = next((path for path in paths if os.access(path, os.X_OK)), None)
    if program is None:
        raise NotInstalledError(
            f"{command[0]} is not found; name its directory as slurm_bin under [CLUSTER] in {config.path}"
        )
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_OPTIONS)}
    try:
        done = subprocess.run(
            [program, *command[1:]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**environment, "LC_ALL": "C"},
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        raise SourceError(f"{command[0]} did not answer within {seconds:.2g} s") from error
    except OSError as error:
        raise SourceError(f"cannot run {program}: {error.strerror}") from error
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise SourceError(f"{command[0]} failed: {said[-300:] or f'exit status {done.returncode}'}")
    return done.stdout.decode(errors="replace")
