"""Run another program, with a limit on its time. slurm/commands.py builds on this for Slurm's."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from typing import Any

from gpu_accounting.errors import Code, SourceError

_ANSWER_SECONDS = 5


def run(
    command: Sequence[str], seconds: float, *, check: bool = True, input: str = "", **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, and keep its output. The options are those of subprocess.run."""
    name = os.path.basename(command[0])
    try:
        done = subprocess.run(command, input=input.encode(), capture_output=True, timeout=seconds, **options)
    except OSError as error:
        raise SourceError(f"cannot run {name}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SourceError(f"{name} did not answer within {seconds:.3g} s", code=Code.TIMEOUT) from error
    # Not by text=True, which would turn a CR in a job's name into a new line.
    output, errors = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
    if check and done.returncode:
        raise SourceError(complaint(name, done.returncode, errors or output))
    return subprocess.CompletedProcess(command, done.returncode, output, errors)


def complaint(name: str, status: int, said: str) -> str:
    """The last words of a program that failed."""
    lines = [line.removeprefix(f"{name}: ").removeprefix("error: ").strip(" .") for line in said.splitlines()]
    return "; ".join(list(filter(None, lines))[-2:])[-300:] or f"exit status {status}"


def ask(*command: str) -> str | None:
    """What a program prints. None if it is absent, says nothing, or takes too long."""
    try:
        done = run(command, _ANSWER_SECONDS, check=False, env={**os.environ, "LC_ALL": "C"})
    except SourceError:
        return None
    return done.stdout.strip() or None


def pairs(text: str | None) -> list[tuple[str, str]]:
    """The `Key = value` lines of scontrol, sacctmgr or systemctl, with keys in lower case and no [0]."""
    lines = re.findall(r"(?m)^(\w+)(?:\[\d+\])? *= *(.*)$", text or "")
    return [(key.lower(), value.strip()) for key, value in lines if value.strip() != "(null)"]
