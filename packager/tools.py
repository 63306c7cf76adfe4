"""Running the programs that a build needs."""

from __future__ import annotations

import subprocess
from pathlib import Path


class BuildError(Exception):
    """Why no package was made."""


def run(*command: str | Path, remedy: str = "install it") -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", umask=0o022)
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is not on PATH; {remedy}") from None
    if done.returncode:
        raise BuildError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}".rstrip())


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755 if text.startswith("#!") else 0o644)
