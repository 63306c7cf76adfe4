"""gpu-report's views of the present."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from gpu_accounting.cli import shell
from gpu_accounting.core.jobids import JobId
from gpu_accounting.core.selection import Selection
from gpu_accounting.core.site import Site
from gpu_accounting.report.live.frames import Screen

_INTERVAL_SECONDS = 2


def nodes(given: dict[str, Any], chosen: Selection) -> int:
    from gpu_accounting.report.live import free

    screen = Screen(given["form"], shell.style())
    return 0 if screen.show([free.frame(chosen, given["free"])]) else 1


def live(given: dict[str, Any], ids: Sequence[JobId], site: Site) -> int:
    from gpu_accounting.report.live import job_view, jobs, node_view

    interval = given["interval"] or _INTERVAL_SECONDS
    redraws = given["form"] == "table" and sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    screen = Screen(given["form"], shell.style(), given["once"], redraws)
    if not ids and (own := jobs.own_job_id()):
        ids = [JobId(own)]
    frames = job_view.frames(ids, site, interval, shell.warn) if ids else node_view.frames(interval)
    with contextlib.closing(frames):
        return 0 if screen.show(frames) else 1
