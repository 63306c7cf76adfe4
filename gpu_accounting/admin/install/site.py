"""What Slurm's files and commands say about the site. They are only ever read."""

from __future__ import annotations

import os
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from gpu_accounting.admin.install.tree import Tree
from gpu_accounting.core import config as configs
from gpu_accounting.core.errors import UsageError
from gpu_accounting.node import slurmconf

_CONFIGLESS = "/run/slurm/conf/slurm.conf"

Version = tuple[int, int]


class Site(NamedTuple):
    path: str  # of slurm.conf
    lines: list[dict[str, str]]  # none if it cannot be read

    def values(self, key: str) -> list[str]:
        return [pairs[key.lower()] for pairs in self.lines if pairs.get(key.lower())]

    def value(self, key: str) -> str:
        return "".join(self.values(key)[-1:])


def read(tree: Tree, environment: Mapping[str, str]) -> Site:
    path = os.path.abspath(configs.slurm_conf(environment))
    if not environment.get("SLURM_CONF") and tree.text(path) is None and tree.text(_CONFIGLESS):
        path = _CONFIGLESS
    # In an image, such a line would be followed to the file of the host that builds it.
    if tree.is_image and re.search(r"(?im)^\s*include\s+/", tree.text(path) or ""):
        return Site(path, [])
    return Site(path, list(slurmconf.read(str(tree.real(path)) if tree.is_image else path)))


def storage(tree: Tree, site: Site) -> dict[str, str]:
    """The host, port and name of slurmdbd's database, if this is slurmdbd's host."""
    if tree.is_image:
        return {}
    found = slurmconf.settings(os.path.join(os.path.dirname(site.path), "slurmdbd.conf"))
    here = socket.gethostname()
    if found.get("dbdhost", "").split(".")[0].lower() not in ("localhost", here.split(".")[0].lower()):
        return {}
    # Nodes need a name for it that is not localhost. They have one for slurmdbd.
    names = [found.get("storagehost"), site.value("AccountingStorageHost"), here]
    return {
        "host": next(name for name in names if name and name not in ("localhost", "127.0.0.1", "::1")),
        "port": found.get("storageport", ""),
        "database": found.get("storageloc", ""),
    }


def version(tree: Tree, named: str | None) -> Version | None:
    if named:
        if not (found := _version(named)):
            raise UsageError(f"--slurm-version {named} is not a release of Slurm; write it like 24.11")
        return found
    # The daemons come first: under configless Slurm, a client asks the controller even for this.
    program = next(filter(None, map(shutil.which, ("slurmd", "slurmctld", "sinfo"))), None)
    if tree.is_image or not program:
        return None
    try:
        return _version(subprocess.run([program, "-V"], capture_output=True, text=True, timeout=5).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return None


def _version(text: str) -> Version | None:
    match = re.search(r"\b(\d\d)\.(\d\d?)\b", text)
    return (int(match[1]), int(match[2])) if match else None
