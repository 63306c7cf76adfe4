"""The processes that a hook leaves behind: a flush, and the watcher."""

from __future__ import annotations

import os
import sys
import time

from gpu_accounting.config import Config
from gpu_accounting.system import proc, timeouts


def flushes_due(config: Config) -> list[list[str]]:
    """The command for each spool that has records waiting, and no flush."""
    from gpu_accounting.spool import spools  # a Prolog does without it

    commands = []
    for spool in spools(config.state_dir) if config.database or config.forward_dir else ():
        # A flush that holds the claim looks at the spool once more after it lets go.
        if spool.wants_flush() and (claim := spool.claim()) is not None:
            os.close(claim)
            commands.append(
                [sys.executable, "-m", "gpu_accounting.delivery.background_flush", spool.directory]
            )
    return commands


def inside_the_job() -> bool:
    """Whether the hook runs under PrologFlags=RunInJob. A process left there keeps the job's cgroup alive."""
    return "/step_extern" in proc.read_if_there("self", "cgroup")


def detach(command: list[str], config: Config, pause_seconds: float) -> None:
    """Start a command that outlives the hook.

    slurmd kills the hook's process group, and waits for whatever holds its output open. So this returns only
    once the child has left the group and closed the output.
    """

    def become_the_command() -> None:
        os.chdir("/")  # -m would import from the working directory
        os.closerange(3, 1024)
        time.sleep(pause_seconds)
        os.execve(command[0], command, {**os.environ, "GPU_ACCOUNTING_CONFIG": config.path})

    gone, going = os.pipe()
    timeouts.start_child(become_the_command, own_session=True)
    os.close(going)
    os.read(gone, 1)
