"""forward_dir: nodes without a password leave records in a shared directory, for one host to deliver."""

from __future__ import annotations

import errno
import os

from gpu_accounting import files
from gpu_accounting.spool import WAITING_LIMIT, Entry, Spool


class ForwardDirectory:
    def __init__(self, path: str) -> None:
        # It is never made here: on a node that lacks the mount, records would vanish into a local one.
        # Its owner is not checked, since an NFS server may map root to another.
        if os.stat(path).st_mode & 0o022:
            raise PermissionError(errno.EPERM, "other users can write to it; chmod go-w it", path)
        self._path = path
        self._names = files.names(path)

    def send(self, spool: Spool, entry: Entry) -> None:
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
