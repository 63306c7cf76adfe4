"""Which kind of file system holds a path."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpu_accounting.system import proc

EXPORTS = Path("/var/lib/nfs/etab")
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs")
_IN_MEMORY = ("tmpfs", "ramfs", "rootfs")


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
    for line in proc.read("self", "mounts").splitlines():
        _, point, kind, options, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
        if Path(path).is_relative_to(point) and len(point) >= longest:  # a later mount covers an earlier
            found, longest = (kind, options), len(point)
    return found
