"""What hooks and detached flushes say goes to syslog, and to a bounded file in the state directory."""

from __future__ import annotations

import contextlib
import os
import syslog
import time

FILE_NAME = "gpu-accounting.log"
LIMIT_BYTES = 2**20  # the file before it is kept too, as .1


def write(state_dir: str | None, message: str) -> None:
    """Never fails: there is nowhere left to say so."""
    line = ascii(message[:2000])[1:-1].replace("\\'", "'")
    if state_dir is not None:
        with contextlib.suppress(OSError):
            _append(os.path.join(state_dir, FILE_NAME), f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {line}\n")
    syslog.openlog("gpu-accounting", syslog.LOG_PID, syslog.LOG_DAEMON)
    syslog.syslog(syslog.LOG_WARNING, line)


def _append(path: str, line: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        os.write(descriptor, line.encode())
        if os.fstat(descriptor).st_size > LIMIT_BYTES:
            os.replace(path, path + ".1")
    finally:
        os.close(descriptor)
