"""forward_dir: nodes without a password leave records in a shared directory, for one host to deliver."""

from __future__ import annotations

import errno
import os
import re
import stat
import tempfile

from gpu_accounting.spool import NAME, WAITING_LIMIT, Spool, SpoolFile
from gpu_accounting.system import files


class ForwardDirectory:
    def __init__(self, path: str) -> None:
        # It is never made here: on a node that lacks the mount, records would vanish into a local one.
        link, directory = os.lstat(path), os.stat(path)
        if directory.st_mode & 0o022:
            raise PermissionError(errno.EPERM, "other users can write to it; chmod go-w it", path)
        owners = {link.st_uid, directory.st_uid} - {0, os.geteuid()}
        if owners and (stat.S_ISLNK(link.st_mode) or owners != {_our_owner(path)}):
            raise PermissionError(errno.EPERM, "it belongs to another user; chown it to root", path)
        self._path = path
        self._names = [name for name in files.names(path) if re.fullmatch(NAME, name)]

    def send(self, spool: Spool, entry: SpoolFile) -> None:
        if len(self._names) >= WAITING_LIMIT:
            raise OSError(
                errno.EDQUOT, f"{WAITING_LIMIT} records wait there for the collecting host", self._path
            )
        files.write(os.path.join(self._path, entry.name), files.read(spool.path(entry)), durable=True)
        self._names.append(entry.name)

    def collect(self, spool: Spool) -> list[str]:
        """Move its records into the spool, and return what could not be moved, with why."""
        problems = []
        for name in self._names:
            path = os.path.join(self._path, name)
            try:
                spool.add_file(name, files.read(path))
                files.remove(path)
            except FileNotFoundError:
                pass  # another flush took it
            except OSError as error:
                problems.append(f"cannot collect {path}: {error.strerror}")
        return problems


def _our_owner(directory: str) -> int:
    """Whom the files that we make there belong to: an NFS server may map root to another user."""
    with tempfile.TemporaryFile(prefix=files.TEMPORARY, dir=directory) as file:
        return os.fstat(file.fileno()).st_uid
