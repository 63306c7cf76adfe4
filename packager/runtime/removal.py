"""Run by the package before it is removed. Slurm drains a node whose Prolog or Epilog is missing."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from gpu_accounting.admin import scripts, slurm, system
from gpu_accounting.admin.scripts import HOOKS, INSTALLED
from gpu_accounting.admin.tree import Tree
from gpu_accounting.core import config as configs
from gpu_accounting.node import slurmconf

FRONT = "/usr/bin/record_gpu_usage"
_UNITS = "/etc/systemd/system"


def main() -> int:
    uses = lines_that_run_us(Tree(), os.environ)
    if uses and system.runs("slurmd"):
        _say(
            f"not removed, since the next job could drain this node: {FRONT} is run by {'; '.join(uses)}."
            " Take it out of Slurm's hooks and run `scontrol reconfigure`, or stop slurmd. Then remove again."
        )
        return os.EX_TEMPFAIL
    if uses:
        _say(
            f"{FRONT} is going, but is still run by {'; '.join(uses)}."
            " Take it out of Slurm's hooks before slurmd starts on this host, or the first job drains it."
        )
    elif os.path.exists(INSTALLED):
        _say(f"{INSTALLED} stays for as long as slurm.conf may name it. It exits 0, and records nothing.")
    elif system.runs("slurmd"):
        _say(f"if slurmd read its configuration while that named {FRONT}, run `scontrol reconfigure` now.")
    if units := sorted(path.name for path in Path(_UNITS).glob("gpu-accounting-*") if path.is_file()):
        _say(
            f"its systemd units will fail without it. Run `systemctl disable --now {' '.join(units)}`,"
            f" and delete them from {_UNITS}."
        )
    return 0


def lines_that_run_us(tree: Tree, environment: Mapping[str, str]) -> list[str]:
    """In every slurm.conf that slurmd may have read. The hook that install wrote can do without the front."""
    files = dict.fromkeys([configs.slurm_conf(environment), configs.slurm_conf({}), slurmconf.CONFIGLESS])
    sites = [slurm.read(tree, {"SLURM_CONF": file}) for file in files if tree.real(file).exists()]
    lines = (
        f"{hook}={script.pattern} in {site.path}"
        for site in sites or [slurm.read(tree, {})]
        for hook in HOOKS
        for script in scripts.scripts(site, hook)
        for call in script.calls
        if tree.real(call.path) == tree.real(FRONT) and tree.real(call.caller or "/") != tree.real(INSTALLED)
    )
    return list(dict.fromkeys(lines))


def _say(message: str) -> None:
    print(f"gpu-accounting: {message}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
