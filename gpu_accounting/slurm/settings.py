"""What slurm.conf and Slurm's commands say about the site. They are only ever read."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gpu_accounting.errors import SourceError
from gpu_accounting.slurm import commands, conf
from gpu_accounting.slurm.gres import KINDS, read_gres
from gpu_accounting.system import programs
from gpu_accounting.system.rootfs import RootFs

Release = tuple[int, int]

_ANSWER_SECONDS = 5
# DeferBatch implies it only from 26.05, and to add Alloc there does no harm.
_IMPLY_ALLOC = {"alloc", "contain", "forcerequeueonfail", "nohold", "runinjob", "x11"}


@dataclass(eq=False)
class SlurmSettings:
    root_fs: RootFs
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
        if self.named_release or self.root_fs.is_image:
            return self.named_release
        # The daemons come first: under configless Slurm, a client asks the controller even for this.
        program = next(filter(shutil.which, ("slurmd", "slurmctld")), "sinfo")
        return parse_release(_ask(program, "-V"))

    def is_before(self, year: int, month: int) -> bool:
        """A release that cannot be told is taken for a recent one."""
        return self.release is not None and self.release < (year, month)

    def flags_with_alloc(self) -> str | None:
        """The value for PrologFlags. None if the Prolog runs at allocation as it is."""
        if any(self.lists("PrologFlags", flag) for flag in _IMPLY_ALLOC):
            return None
        return ",".join([*self.items("PrologFlags"), "Alloc"])

    def unstored_types(self) -> list[str]:
        """The types of GPU on the site's nodes that AccountingStorageTRES lacks. Rates go by them."""
        types = {
            item.type
            for pairs in self.lines
            if "nodename" in pairs
            for item in read_gres(pairs.get("gres", ""))
            if item.kind == "gpu"
        }
        names = [f"gres/gpu:{name}" for name in sorted(types - {""})]
        return [name for name in names if not self.lists("AccountingStorageTRES", name)]

    def unstored_tres(self) -> list[str]:
        """The kinds of GPU that the site hands out, and that AccountingStorageTRES lacks."""
        used = (f"gres/{kind}" for kind in KINDS if self.lists("GresTypes", kind))
        return [kind for kind in used if not self.lists("AccountingStorageTRES", kind)]


def read(root_fs: RootFs, environment: Mapping[str, str], release: Release | None = None) -> SlurmSettings:
    path, shown = conf.locate(environment, root_fs.real), []
    lines = list(conf.read(path, root_fs.real))
    if not lines and not root_fs.is_image:
        shown = programs.pairs(_ask("scontrol", "show", "config"))
        # A Slurm that was built with another prefix finds its file without the variable.
        if not environment.get("SLURM_CONF") and os.path.exists(own := dict(shown).get("slurm_conf", "")):
            path, lines = own, list(conf.read(own))
    general = [pair for pairs in lines if "nodename" not in pairs for pair in pairs.items()]
    return SlurmSettings(root_fs, path, lines, general or shown, release)


def parse_release(text: str) -> Release | None:
    match = re.search(r"\b(\d\d)\.(\d\d?)\b", text)
    return (int(match[1]), int(match[2])) if match else None


def _ask(*command: str) -> str:
    try:
        return commands.ask(*command, seconds=_ANSWER_SECONDS)
    except SourceError:
        return ""
