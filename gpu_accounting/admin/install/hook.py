"""The file that slurm.conf names. It has one path however the package was installed, and outlasts it."""

from __future__ import annotations

import os
import shlex

from gpu_accounting.admin.install.plan import Plan
from gpu_accounting.errors import SourceError
from gpu_accounting.slurm.hook_scripts import INSTALLED, MARK, SHELL_HOOK
from gpu_accounting.system.rootfs import RootFs

_HEAD = f"#!/bin/sh\n{MARK}. Slurm drains a node whose hook is missing or fails, so this\n"
_ACTIVE = _HEAD + (
    "# one stays, and exits 0, while the package is upgraded and after it is removed.\n"
    "trap 'exit 0' HUP INT TERM\n"
    '{front} "$@"\n'
    "exit 0\n"
)
_IDLE = (
    _HEAD
    + "# one stays after --uninstall. Delete it once slurmd runs with a slurm.conf that does not lead here.\n"
)


def set_up(root_fs: RootFs, commands: str, plan: Plan) -> None:
    text = _ACTIVE.format(front=shlex.quote(f"{commands}/{SHELL_HOOK}"))
    if root_fs.real(INSTALLED).exists() and not _is_ours(root_fs):
        raise SourceError(f"{INSTALLED} is there already and was not written by install", "move it away")
    if root_fs.text(INSTALLED) != text or root_fs.real(INSTALLED).stat().st_mode & 0o777 != 0o755:
        plan.add(f"write the hook, {INSTALLED}", lambda: root_fs.write(INSTALLED, text, 0o755))


def take_down(root_fs: RootFs, plan: Plan) -> None:
    """It is never deleted: slurmd may still run an earlier slurm.conf, and a site's script may call it."""
    if _is_ours(root_fs):
        idle = f"{_IDLE}exit 0\n"
        if root_fs.text(INSTALLED) != idle:
            plan.add(f"make {INSTALLED} do nothing", lambda: root_fs.write(INSTALLED, idle, 0o755))
        plan.notes.append(
            f"{INSTALLED} stays, since Slurm drains a node whose hook is missing. Once nothing leads Slurm"
            f" there and it has been reconfigured:\n    rm -r {os.path.dirname(INSTALLED)}"
        )


def _is_ours(root_fs: RootFs) -> bool:
    return MARK in (root_fs.text(INSTALLED) or "")
