"""This host's files or an image's, by the paths that the booted node has for them."""

from __future__ import annotations

import errno
import fnmatch
import os
import re
from pathlib import Path

from gpu_accounting.system import files

GLOB = re.compile(r"[*?]|\[[^/]+?\]")
_LINK_LIMIT = 40
_SCRIPT_LIMIT_BYTES = 2**20


class RootFs:
    def __init__(self, root: str = "/") -> None:
        self.root = Path(root).resolve()
        self.is_image = self.root != Path("/")

    def real(self, path: str) -> Path:
        """Where a path leads. As under chroot, neither a link nor .. leaves the root."""
        reached, ahead, links = self.root, path.split("/"), 0
        while ahead:
            name = ahead.pop(0)
            if name == "..":
                reached = reached if reached == self.root else reached.parent
            elif os.path.islink(reached / name):
                if (links := links + 1) > _LINK_LIMIT:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = os.readlink(reached / name)
                ahead = target.split("/") + ahead
                reached = self.root if target.startswith("/") else reached
            else:
                reached /= name
        return reached

    def entry(self, path: str) -> Path:
        """The name itself, even if it is a link."""
        return self.real(os.path.dirname(path)) / os.path.basename(path)

    def text(self, path: str) -> str | None:
        """None unless it is a readable file of a script's size."""
        try:
            real = self.real(path)
            if real.stat().st_size > _SCRIPT_LIMIT_BYTES:
                return None
            return files.read(str(real)).decode(errors="surrogateescape")
        except (OSError, ValueError):
            return None

    def glob(self, pattern: str) -> list[str]:
        """As glob(3) in the C locale. A plain path stands for itself, whether or not it is there."""
        if not GLOB.search(pattern):
            return [pattern]
        directory, name = os.path.split(pattern)
        return sorted(
            os.path.join(parent, found)
            for parent in self.glob(directory)
            if os.access(self.real(parent), os.R_OK)
            for found in fnmatch.filter(files.names(str(self.real(parent))), name)
            if name.startswith(".") or not found.startswith(".")
        )

    def make_directory(self, path: str, mode: int = 0o755) -> None:
        _make_directory(self.real(path), mode)

    def write(self, path: str, text: str, mode: int) -> None:
        """The file is never there in part, nor with another mode: slurmd may run it at any moment."""
        real = self.real(path)
        _make_directory(real.parent, 0o755)
        files.write(str(real), text.encode(errors="surrogateescape"), durable=True, mode=mode)

    def link(self, path: str, target: str) -> None:
        self.make_directory(os.path.dirname(path))
        self.entry(path).symlink_to(target)


def _make_directory(real: Path, mode: int) -> None:
    if not real.is_dir():
        _make_directory(real.parent, 0o755)
        real.mkdir(0o700)
        real.chmod(mode)  # whatever the umask
