"""The scripts that Slurm runs as Prolog or Epilog, in its order, and which are ours or the IU script."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from gpu_accounting.admin.install import hook, package
from gpu_accounting.admin.install.site import Site, Version
from gpu_accounting.admin.install.tree import MARK, Tree

OURS, IU, UNCLEAR, OTHER = "ours", "iu", "unclear", "other"
SEVERAL_LINES = (24, 5)

_PATH = re.compile(r"(?<![\w.})])/[\w./+-]+")
_DEPTH_LIMIT = 3


class Script(NamedTuple):
    line: str  # the value in slurm.conf that leads to it
    path: str
    kind: str
    calls: dict[str, str]  # by kind, the path by which a site's script runs it

    def runs(self, kind: str) -> bool:
        return self.kind == kind or kind in self.calls


def lines(site: Site, key: str, version: Version | None) -> list[str]:
    """Until Slurm took several lines, the last one won."""
    return site.values(key)[-1:] if version and version < SEVERAL_LINES else site.values(key)


def absolute(site: Site, line: str) -> str:
    return os.path.join(os.path.dirname(site.path), line)


def scripts(tree: Tree, site: Site, key: str, version: Version | None) -> list[Script]:
    return [
        Script(line, path, kind := _kind(tree, path), _calls(tree, path) if kind == OTHER else {})
        for line in lines(site, key, version)
        for path in reversed(tree.glob(absolute(site, line)))
    ]


def _kind(tree: Tree, path: str) -> str:
    text = tree.text(path)
    if text is None:
        # A controller need not have the nodes' scripts, and the IU script has the same name as ours.
        known = [hook.PATH, *(f"{place}/{package.FRONT}" for place in package.USUAL_BINS)]
        if path in known or tree.real(path) in map(tree.real, known):
            return OURS
        return IU if os.path.basename(path) == package.FRONT else OTHER
    if text.startswith("#!/bin/sh") and (MARK in text or "GPU_ACCOUNTING_STARTED" in text):
        return OURS
    return IU if "nvmlDeviceClearAccountingPids" in text and "admin_comment" in text else OTHER


def _calls(tree: Tree, path: str, depth: int = 1) -> dict[str, str]:
    text = tree.text(path) or ""
    if "\0" in text:
        return {}
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    unclear = re.search(rf"\b{package.FRONT}(?![\w.])", _PATH.sub("", text))  # as in $DIR/record_gpu_usage
    found = {UNCLEAR: package.FRONT} if unclear else {}
    for called in dict.fromkeys(_PATH.findall(text)):
        if called.startswith(("/dev/", "/proc/", "/sys/")):  # reading some of those has effects
            continue
        if (kind := _kind(tree, called)) != OTHER:
            found.setdefault(UNCLEAR if kind == IU and tree.text(called) is None else kind, called)
        elif depth < _DEPTH_LIMIT and (tree.text(called) or "").startswith("#!"):
            found = {**_calls(tree, called, depth + 1), **found}
    return found
