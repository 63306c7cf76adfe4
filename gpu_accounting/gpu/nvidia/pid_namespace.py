"""A driver can hide finished processes from a caller outside the host's PID namespace, and say nothing."""

from __future__ import annotations

import os
import re

HOST_NAMESPACE = "pid:[4026531836]"
FIRST_DRIVER_TO_HIDE = "570.86.15"


def own_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def driver_hides(version: str) -> bool:
    found, first = (
        [int(part) for part in re.findall(r"\d+", text)] for text in (version, FIRST_DRIVER_TO_HIDE)
    )
    return found >= first
