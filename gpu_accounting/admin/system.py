"""What this host's programs, processes and mounts say."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_accounting.core.errors import SourceError

PROC = Path("/proc")
EXPORTS = Path("/var/lib/nfs/etab")
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs")
_ANSWER_SECONDS = 5
_IN_MEMORY = ("tmpfs", "ramfs", "rootfs")


def run(*command: str, seconds: float, check: bool = True, input: str = "", **options: Any) -> str:
    """What a program prints. The options are those of subprocess.run."""
    try:
        done = subprocess.run(
            command, input=input, capture_output=True, errors="replace", timeout=seconds, **options
        )
    except OSError as error:
        raise SourceError(f"cannot run {command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise SourceError(f"{command[0]} does not answer") from error
    if check and done.returncode:
        said = [line.rstrip(".") for line in (done.stderr or done.stdout).splitlines() if line]
        raise SourceError("; ".join(said[-2:]) or f"{command[0]} failed with status {done.returncode}")
    return str(done.stdout)


def ask(*command: str) -> str | None:
    """None if the program is absent, says nothing, or takes too long."""
    with contextlib.suppress(SourceError):
        said = run(*command, seconds=_ANSWER_SECONDS, check=False, env={**os.environ, "LC_ALL": "C"})
        return said.strip() or None
    return None


def pairs(text: str | None) -> list[tuple[str, str]]:
    """The `Key = value` lines of scontrol, sacctmgr or systemctl, with keys in lower case and no [0]."""
    lines = re.findall(r"(?m)^(\w+)(?:\[\d+\])? *= *(.*)$", text or "")
    return [(key.lower(), value.strip()) for key, value in lines if value.strip() != "(null)"]


def _processes(program: str) -> Iterator[tuple[Path, dict[str, str]]]:
    """A name may go on after a hyphen: Debian's slurmd comes back from a reconfigure as slurmd-wlm."""
    for path in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            text = (path / "status").read_text(errors="replace")
            if re.match(rf"Name:\t{program}[-\n]", text):
                yield path, dict(re.findall(r"(\w+):\t(.*)", text))


def runs(daemon: str) -> bool:
    """In this root: a node's image may be changed on a host that has a slurmd of its own."""
    for path, _ in _processes(daemon):
        with contextlib.suppress(OSError):
            if (path / "root").samefile("/"):
                return True
    return False


def depths(daemon: str) -> set[int]:
    """For each of root's processes of that name, how many PID namespaces it is below ours."""
    return {
        len(status.get("NSpid", "0").split()) - 1
        for _, status in _processes(daemon)
        if status["Uid"].startswith("0\t")  # any user can give a process that name
    }


def stuck_processes() -> int:
    """How many of ours were killed, and are still held by the kernel."""
    return sum(
        bool(int(status.get("ShdPnd", "0"), 16) >> (signal.SIGKILL - 1) & 1)
        for _, status in _processes("gpu-accounting")
        if (status["State"][0], status["Threads"]) != ("Z", "1")
    )


def file_system(path: str) -> str:
    """The type of the one that holds a path, or would. For an overlay, that of its upper layer if known."""
    kind, options = _mount(os.path.realpath(path))
    upper = re.search(r"upperdir=([^,]+)", options)
    return _mount(upper[1])[0] if kind == "overlay" and upper else kind


def is_in_memory(path: str) -> bool:
    return file_system(path) in _IN_MEMORY


def may_be_squashed(path: str) -> bool:
    """Whether root on another host may read this file as nobody."""
    real = Path(os.path.realpath(path))
    exports = EXPORTS.read_text(errors="replace") if EXPORTS.exists() else ""
    squashing = re.findall(r"(?m)^(\S+)\s.*[(,](?:root|all)_squash", exports)
    return file_system(path) in NETWORK_FILE_SYSTEMS or any(map(real.is_relative_to, squashing))


def _mount(path: str) -> tuple[str, str]:
    found = "", ""
    longest = 0
    for line in (PROC / "self/mounts").read_text(errors="surrogateescape").splitlines():
        _, point, kind, options, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
        if Path(path).is_relative_to(point) and len(point) >= longest:  # a later mount covers an earlier
            found, longest = (kind, options), len(point)
    return found
