"""Running commands and waiting, with errors that say what happened."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Callable


class HarnessError(Exception):
    """Something that the harness could not do."""


class CommandFailed(subprocess.CalledProcessError, HarnessError):
    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.stdout}{self.stderr}".rstrip()


def run(
    command: Sequence[str | Path],
    *,
    input: str | None = None,
    check: bool = True,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        [str(word) for word in command],
        input=input or "",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        umask=0o022,
    )
    if check and result.returncode:
        raise CommandFailed(result.returncode, result.args, result.stdout, result.stderr)
    return result


def wait_until(condition: Callable[[], object], what: str, timeout: float = 60, pause: float = 0.05) -> None:
    """Ask less often as the wait goes on, since asking takes the CPU from what is awaited."""
    began = time.monotonic()
    while not condition():
        waited = time.monotonic() - began
        if waited > timeout:
            raise HarnessError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(max(pause, min(0.5, waited / 4)))
