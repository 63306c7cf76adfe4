"""What slurm.conf and Slurm's commands say about the site. They are only ever read."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gpu_accounting.admin import system
from gpu_accounting.admin.tree import Tree
from gpu_accounting.formats import scontrol
from gpu_accounting.node import slurmconf

Release = tuple[int, int]

# DeferBatch implies it only from 26.05, and to add Alloc there does no harm.
_IMPLY_ALLOC = {"alloc", "contain", "forcerequeueonfail", "nohold", "runinjob", "x11"}


@dataclass(eq=False)
class Slurm:
    tree: Tree
    path: str  # of slurm.conf, which need not exist
    lines: list[dict[str, str]]  # none if it cannot be read
    settings: list[tuple[str, str]]  # the general ones in order, by the file or else by scontrol
    named_release: Release | None = None

    def values(self, key: str) -> list[str]:
        return [value for name, value in self.settings if name == key.lower() and value]

    def value(self, key: str) -> str:
        return "".join(self.values(key)[-1:])

    def items(self, key: str) -> list[str]:
        return [item.strip() for item in self.value(key).split(",") if item.strip()]

    def lists(self, key: str, item: str) -> bool:
        return item.lower() in map(str.lower, self.items(key))

    @cached_property
    def release(self) -> Release | None:
        if self.named_release or self.tree.is_image:
            return self.named_release
        # The daemons come first: under configless Slurm, a client asks the controller even for this.
        program = next(filter(shutil.which, ("slurmd", "slurmctld")), "sinfo")
        return parse_release(system.ask(program, "-V") or "")

    def is_before(self, year: int, month: int) -> bool:
        """A release that cannot be told is taken for a recent one."""
        return self.release is not None and self.release < (year, month)

    def flags_with_alloc(self) -> str | None:
        """The value for PrologFlags. None if the Prolog runs at allocation as it is."""
        if any(self.lists("PrologFlags", flag) for flag in _IMPLY_ALLOC):
            return None
        return ",".join([*self.items("PrologFlags"), "Alloc"])

    def unstored_tres(self) -> list[str]:
        """The kinds of GPU that the site hands out, and that AccountingStorageTRES lacks."""
        used = (f"gres/{kind}" for kind in scontrol.KINDS if self.lists("GresTypes", kind))
        return [kind for kind in used if not self.lists("AccountingStorageTRES", kind)]


def read(tree: Tree, environment: Mapping[str, str], release: Release | None = None) -> Slurm:
    path, shown = slurmconf.locate(environment, tree.real), []
    lines = list(slurmconf.read(path, tree.real))
    if not lines and not tree.is_image:
        shown = system.pairs(system.ask("scontrol", "show", "config"))
        # A Slurm that was built with another prefix finds its file without the variable.
        if not environment.get("SLURM_CONF") and os.path.exists(own := dict(shown).get("slurm_conf", "")):
            path, lines = own, list(slurmconf.read(own))
    general = [pair for pairs in lines if "nodename" not in pairs for pair in pairs.items()]
    return Slurm(tree, path, lines, general or shown, release)


def parse_release(text: str) -> Release | None:
    match = re.search(r"\b(\d\d)\.(\d\d?)\b", text)
    return (int(match[1]), int(match[2])) if match else None
