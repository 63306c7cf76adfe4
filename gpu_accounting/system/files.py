"""Files that root can trust: in directories that no job's owner can write, whole or not there at all."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat

SIZE_LIMIT_BYTES = 16 * 2**20
TEMPORARY = ".tmp-"


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", lambda match: f"%{ord(match[0]):02x}", text)


def own_directory(path: str) -> str:
    """Make the directory if need be, and refuse one into which another user could plant files."""
    os.makedirs(path, 0o700, exist_ok=True)
    for status in (os.lstat(path), os.stat(path)):
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(errno.EPERM, "it belongs to another user", path)
    if status.st_mode & 0o022:
        raise PermissionError(errno.EPERM, "other users can write to it; chmod go-w it", path)
    return path


def read(path: str) -> bytes:
    """A plain file's content. Follows no link, and does not wait on a pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > SIZE_LIMIT_BYTES:
            raise OSError(errno.EINVAL, "it is not a plain file of at most 16 MiB", path)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read()
    finally:
        os.close(descriptor)


def write(
    path: str, data: bytes, *, durable: bool = False, mode: int | None = None, reader: int | None = None
) -> None:
    """Replace a file at once. A durable one also outlives a power cut. `reader` is a uid that may read it."""
    directory = os.path.dirname(path)
    temporary = os.path.join(directory, TEMPORARY + os.urandom(8).hex())
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            if reader is not None:
                _let_read(file.fileno(), reader)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError:
        remove(temporary)
        raise
    if durable:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _let_read(descriptor: int, uid: int) -> None:
    """By an access control list, since an owner could also write. With no such lists, only root reads."""
    import struct

    nobody = 2**32 - 1
    # The kernel's tag, permissions and id for: the owner, one user, the group, the mask, and others.
    entries = [(1, 6, nobody), (2, 4, uid), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    with contextlib.suppress(OSError):
        os.setxattr(descriptor, "system.posix_acl_access", value)


def claim(directory: str) -> int | None:
    """Lock a directory until the descriptor is closed. None if another process has."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if not isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def names(directory: str) -> list[str]:
    """What a directory holds, less the files that are still being written."""
    try:
        return sorted(name for name in os.listdir(directory) if not name.startswith(TEMPORARY))
    except (FileNotFoundError, NotADirectoryError):
        return []
