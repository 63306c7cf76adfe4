"""The processes that a hook leaves behind: a flush, and the watcher."""

from __future__ import annotations

import os
import sys
import time

from gpu_accounting import files
from gpu_accounting.core.config import Config
from gpu_accounting.spool import spools


def flushes_due(config: Config) -> list[list[str]]:
    """The command for each spool that has records waiting, and no flush."""
    commands = []
    for spool in spools(config.state_dir) if config.database or config.forward_dir else ():
        # A flush that holds the claim looks at the spool once more after it lets go.
        if spool.wants_flush() and (claim := spool.claim()) is not None:
            os.close(claim)
            commands.append([sys.executable, "-m", "gpu_accounting.store.courier", spool.directory])
    return commands


def inside_the_job() -> bool:
    """Under PrologFlags=RunInJob a process that lingers would keep Slurm from removing the job's cgroup."""
    try:
        return b"/step_extern" in files.read("/proc/self/cgroup")
    except OSError:
        return False


def detach(command: list[str], config: Config, pause_seconds: float) -> None:
    """slurmd kills the hook's process group, and waits for whatever holds its output open.

    So this returns only once the child has left the one and closed the other.
    """
    gone, going = os.pipe()
    if not os.fork():
        try:
            os.setsid()
            os.chdir("/")  # -m would import from the working directory
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(null, descriptor)
            os.closerange(3, 1024)
            time.sleep(pause_seconds)
            os.execve(command[0], command, {**os.environ, "GPU_ACCOUNTING_CONFIG": config.path})
        finally:
            os._exit(1)
    os.close(going)
    os.read(gone, 1)
