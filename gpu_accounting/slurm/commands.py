"""The one way to run a Slurm command."""

from __future__ import annotations

import os
import re
import subprocess
from typing import Any

from gpu_accounting.config import Config
from gpu_accounting.errors import Code, SourceError
from gpu_accounting.slurm import variables
from gpu_accounting.system import programs

_SECONDS = 30
# A job's requests and a user's defaults would change what a command asks for, or how it prints.
_DROPPED = ("SLURM", "SRUN_", "SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_", "SACCTMGR_")
_DROPPED_TOO = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", variables.VISIBLE_DEVICES)
# These say how to reach Slurm.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
_UNKNOWN = re.compile(r"Invalid job id|^Node \S+ not found\s*$")


def environment(*, users_cluster: bool = False) -> dict[str, str]:
    """The environment for a command. With `users_cluster`, SLURM_CLUSTERS may send it to another cluster."""
    kept = (*_KEPT, "SLURM_CLUSTERS") if users_cluster else _KEPT
    dropped = _DROPPED + _DROPPED_TOO
    found = {key: value for key, value in os.environ.items() if key in kept or not key.startswith(dropped)}
    # Local times are ambiguous in the hour that repeats each autumn.
    return {**found, "LC_ALL": "C", "SLURM_TIME_FORMAT": "%s"}


def locate(name: str, config: Config | None = None) -> str:
    """The path of a command. Hooks and flushes start with next to no PATH, and give their `config`."""
    places = [(config and config.slurm_bin) or "", *os.get_exec_path(), "/usr/local/bin"]
    for path in (os.path.join(place, name) for place in places if os.path.isabs(place)):
        if os.access(path, os.X_OK):
            return path
    remedy = "run this on a Slurm host"
    if config:
        remedy = f"name its directory as slurm_bin under [CLUSTER] in {config.path}"
    raise SourceError(f"cannot run {name}: it is not on PATH", remedy, Code.NOT_INSTALLED)


def run(
    name: str,
    *arguments: str,
    seconds: float = _SECONDS,
    config: Config | None = None,
    users_cluster: bool = False,
    **options: Any,
) -> subprocess.CompletedProcess[str]:
    """Run a command to its end. The other options are those of `programs.run`."""
    command, env = [locate(name, config), *arguments], environment(users_cluster=users_cluster)
    try:
        done = programs.run(command, seconds, check=False, env=env, **options)
    except SourceError as error:
        raise SourceError(error.cause, "check scontrol ping", error.code) from error
    if done.returncode:
        raise failure(name, done.returncode, done.stderr or done.stdout)
    return done


def ask(name: str, *arguments: str, **options: Any) -> str:
    """What a command prints. The options are those of `run`."""
    return run(name, *arguments, **options).stdout


def ask_if_known(name: str, *arguments: str, **options: Any) -> str:
    """As `ask`, but a job or a node that Slurm does not know gives no output, and no error."""
    try:
        return ask(name, *arguments, **options)
    except SourceError as error:
        if error.code is Code.UNKNOWN_TO_SLURM:
            return ""
        raise


def start(name: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Start a command whose output is read as it comes. The options are those of subprocess.Popen."""
    try:
        return subprocess.Popen([locate(name), *arguments], **{"env": environment(), **options})
    except OSError as error:
        raise SourceError(f"cannot run {name}: {error.strerror}", "run this on a Slurm host") from error


def failure(name: str, status: int, said: str) -> SourceError:
    """The error for a command that ended with this exit status and these words."""
    return SourceError(
        f"{name} failed: {programs.complaint(name, status, said)}",
        f"check that plain {name} works",
        Code.UNKNOWN_TO_SLURM if _UNKNOWN.search(said) else None,
    )


def new_delimiter() -> str:
    """A delimiter that no job's owner can have put into a name. Slurm's commands escape nothing."""
    return f"|{os.urandom(6).hex()}|"
