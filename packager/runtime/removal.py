"""Run by the package before it is removed. Slurm drains a node whose Prolog or Epilog is missing."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import sys
from pathlib import Path

from gpu_accounting.admin.install import hook
from gpu_accounting.core import config as configs
from gpu_accounting.node import slurmconf

FRONT = "/usr/bin/record_gpu_usage"
_UNITS = "/etc/systemd/system"
_CONFIGLESS = "/run/slurm/conf/slurm.conf"
# Our path, or the bare name, outside a comment.
_CALL = re.compile(rb"(?m)^[^#\n]*(?<![\w./-])((/usr)?/bin/)?record_gpu_usage(?![\w.-])")


def main() -> int:
    files = dict.fromkeys([configs.slurm_conf(os.environ), configs.slurm_conf({}), _CONFIGLESS])
    uses = [f"{line} in {file}" for file in files for line in _lines_that_run_us(file)]
    if uses and _slurmd_runs():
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
    elif os.path.exists(hook.PATH):
        _say(f"{hook.PATH} stays for as long as slurm.conf may name it. It exits 0, and records nothing.")
    elif _slurmd_runs():
        _say(f"if slurmd read its configuration while that named {FRONT}, run `scontrol reconfigure` now.")
    if units := sorted(path.name for path in Path(_UNITS).glob("gpu-accounting-*") if path.is_file()):
        _say(
            f"its systemd units will fail without it. Run `systemctl disable --now {' '.join(units)}`,"
            f" and delete them from {_UNITS}."
        )
    return 0


def _lines_that_run_us(file: str) -> list[str]:
    return [
        f"{key.capitalize()}={pairs[key]}"
        for pairs in slurmconf.read(file)
        for key in ("prolog", "epilog")
        # Under configless Slurm a relative name is a script beside slurm.conf.
        if key in pairs and any(map(_runs_us, glob.glob(os.path.join(os.path.dirname(file), pairs[key]))))
    ]


def _runs_us(script: str) -> bool:
    """Whether it is our front, a link to it, or a script of the site's that calls it."""
    real = Path(os.path.realpath(script))
    if real.name == "record_gpu_usage":
        # Another of that name is the IU script, another installation's, or install's, which can do without.
        return str(real) == os.path.realpath(FRONT)
    try:
        return bool(_CALL.search(real.read_bytes()))
    except OSError:
        return False


def _slurmd_runs() -> bool:
    """In this root: a node's image may be changed on a host that has a slurmd of its own."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_bytes() == b"slurmd\n" and (process / "root").samefile("/"):
                return True
    return False


def _say(message: str) -> None:
    print(f"gpu-accounting: {message}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
