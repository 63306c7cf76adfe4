"""What hooks and detached flushes say goes to syslog, and to a bounded file in the state directory."""

from __future__ import annotations

import contextlib
import os
import syslog
import time

from gpu_accounting.errors import Code
from gpu_accounting.system import files

FILE_NAME = "gpu-accounting.log"
LIMIT_BYTES = 2**20  # the file before it is kept too, as .1
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"


def write(state_dir: str | None, message: str, code: Code | None = None) -> None:
    """Log a message, with its code in brackets last. It never fails: there is nowhere left to say so."""
    line = ascii(message[:2000])[1:-1].replace("\\'", "'")
    if code:
        line += f" [{code.value}]"
    if state_dir is not None:
        with contextlib.suppress(OSError):
            _append(os.path.join(state_dir, FILE_NAME), f"{time.strftime(_TIME_FORMAT)} {line}\n")
    syslog.openlog("gpu-accounting", syslog.LOG_PID, syslog.LOG_DAEMON)
    syslog.syslog(syslog.LOG_WARNING, line)


def messages(state_dir: str, code: Code, since: float) -> list[str]:
    """The messages in the file that have this code, from a moment on."""
    from datetime import datetime

    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for line in files.read(os.path.join(state_dir, FILE_NAME)).decode(errors="replace").splitlines():
            stamp, _, rest = line.partition(" ")
            message, _, mark = rest.rpartition(" ")
            with contextlib.suppress(ValueError):
                if mark == f"[{code.value}]" and datetime.strptime(stamp, _TIME_FORMAT).timestamp() > since:
                    found.append(message)
    return found


def _append(path: str, line: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        os.write(descriptor, line.encode())
        if os.fstat(descriptor).st_size > LIMIT_BYTES:
            os.replace(path, path + ".1")
    finally:
        os.close(descriptor)
