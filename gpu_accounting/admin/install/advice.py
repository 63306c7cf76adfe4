"""What the admin has to change so that Slurm runs our hook last among Prologs and first among Epilogs."""

from __future__ import annotations

import fnmatch
import os
import re
import shlex
import string
from dataclasses import dataclass, field

from gpu_accounting.admin.install import chain, hook, package
from gpu_accounting.admin.install.chain import IU, OURS, Script
from gpu_accounting.admin.install.site import Site, Version
from gpu_accounting.admin.install.tree import GLOB, Tree

KEYS = ("Prolog", "Epilog")
_IMPLY_ALLOC = {"alloc", "contain", "x11", "runinjob", "nohold", "forcerequeueonfail"}
# A glob runs in reverse order, so the last Prolog has the lowest name and the first Epilog the highest.
_PREFIXES = {"Prolog": ("00-", "0-", "+"), "Epilog": ("zz-", "zzzz-")}


@dataclass
class Advice:
    take_out: list[str] = field(default_factory=list)  # lines of slurm.conf
    put_in: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)  # in the site's own scripts and directories
    afterwards: list[str] = field(default_factory=list)  # what must wait until Slurm runs ours
    flags: str = ""  # PrologFlags with Alloc, if it lacks that
    new_hook: bool = False  # whether Slurm is to run a file that nodes may lack so far
    iu: list[Script] = field(default_factory=list)

    def replace(self, key: str, old: list[str], new: list[str]) -> None:
        if old != new:
            self.take_out += [_line(key, value) for value in old]
            self.put_in += [_line(key, value) for value in new]


def general() -> str:
    """The lines for a site whose slurm.conf cannot be read."""
    return re.sub(package.COMMAND, hook.PATH, package.shipped("slurm/hooks.conf"))


def for_site(tree: Tree, site: Site, version: Version | None) -> Advice:
    advice = Advice()
    for key in KEYS:
        _place(tree, site, key, version, advice)
    flags = _items(site.value("PrologFlags"))
    if not _IMPLY_ALLOC & {flag.lower() for flag in flags}:
        advice.flags = _line("PrologFlags", ",".join([*flags, "Alloc"]))
    stored = _items(site.value("AccountingStorageTRES"))
    kinds = [
        f"gres/{kind}" for kind in _items(site.value("GresTypes").lower()) if kind in ("gpu", "shard", "mps")
    ]
    if lacking := [kind for kind in kinds if kind not in map(str.lower, stored)]:
        advice.replace(
            "AccountingStorageTRES", site.values("AccountingStorageTRES"), [",".join(stored + lacking)]
        )
    return advice


def _place(tree: Tree, site: Site, key: str, version: Version | None, advice: Advice) -> None:
    scripts = chain.scripts(tree, site, key, version)
    old = chain.lines(site, key, version)
    several = version >= chain.SEVERAL_LINES if version else len(old) > 1
    kept = _without_iu(scripts, old, advice)
    scripts = [script for script in scripts if script.kind != IU]
    end = -1 if key == "Prolog" else 0
    ours = [script for script in scripts if script.runs(OURS)]
    direct = [script.line for script in ours if script.kind == OURS and not GLOB.search(script.line)]
    if ours and ours[end] is scripts[end]:
        new = kept
    elif several or not kept:
        advice.afterwards += [_removal(script) for script in ours if script.line not in direct]
        others, line = [value for value in kept if value not in direct], (direct or [hook.PATH])[0]
        # Slurm takes a glob that matches nothing for a failure, as it may be once the IU script has left.
        gone = {script.line for script in advice.iu + ours if not script.calls}
        others = [value for value in others if value not in gone or _has_others(scripts, value)]
        new = [*others, line] if key == "Prolog" else [line, *others]
    else:
        new = kept
        advice.afterwards += map(_removal, ours)
        pattern = chain.absolute(site, kept[0])
        if link := _link_name(pattern, key, tree.glob(pattern)):
            advice.steps.append(
                f"On every node, link the hook into the {key}s' glob, which runs in reverse order:\n"
                f"    ln -s {hook.PATH} {shlex.quote(link)}"
            )
        else:
            advice.steps.append(_call(key, scripts[end].path if scripts else pattern))
    advice.new_hook |= not ours or ours[end] is not scripts[end]
    if new != old:
        advice.replace(key, site.values(key), new)


def _has_others(scripts: list[Script], line: str) -> bool:
    return any(script.line == line and script.kind != OURS for script in scripts)


def _without_iu(scripts: list[Script], lines: list[str], advice: Advice) -> list[str]:
    """It clears the driver's records, which our Epilog of this job or of the next has yet to read."""
    found = [script for script in scripts if script.runs(IU)]
    advice.iu += found
    for script in found:
        if script.kind != IU:
            advice.afterwards.append(f"On every node, stop {script.path} from running {script.calls[IU]}.")
        elif GLOB.search(script.line):
            advice.afterwards.append(
                "On every node, move the IU script out of the glob:\n"
                f"    mv {shlex.quote(script.path)} /root/"
            )
    advice.afterwards += [
        f"{script.path} mentions a {package.FRONT} that cannot be found from here. If that is the IU script,"
        " stop running it: it clears the driver's records."
        for script in scripts
        if script.runs(chain.UNCLEAR)
    ]
    named = {script.line for script in found if script.kind == IU and not GLOB.search(script.line)}
    return [line for line in lines if line not in named]


def _removal(script: Script) -> str:
    if script.kind == OURS:
        path = shlex.quote(script.path)
        return f"On every node, remove the hook from where it runs out of turn:\n    rm {path}"
    return f"On every node, stop {script.path} from running {script.calls[OURS]}, which is out of turn there."


def _call(key: str, path: str) -> str:
    where = (
        "after all else, and before its exit. Keep the status that the script would have had"
        if key == "Prolog"
        else "before all else"
    )
    return (
        f"Before 24.05, Slurm takes one {key} line. On every node, have {path} run this {where}:\n"
        f"    [ ! -x {hook.PATH} ] || {hook.PATH}"
    )


def _link_name(pattern: str, key: str, others: list[str]) -> str | None:
    """A name that the glob matches, and that puts the hook at the right end."""
    directory, name = os.path.split(pattern)
    if GLOB.search(directory) or "*" not in name:
        return None
    pick = min if key == "Prolog" else max

    def character(match: re.Match[str]) -> str:
        fitting = fnmatch.filter(string.digits + string.ascii_letters, match[0])
        return pick(fitting, default="-")

    head, _, tail = re.sub(r"\?|\[.+?\]", character, name).partition("*")
    for prefix in _PREFIXES[key]:
        path = f"{directory}/{head}{prefix}gpu-accounting{tail.replace('*', '')}"
        if fnmatch.fnmatchcase(os.path.basename(path), name) and pick([path, *others]) == path not in others:
            return path
    return None


def _items(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def _line(key: str, value: str) -> str:
    value = value.replace("#", r"\#")
    return f'{key}="{value}"' if re.search(r"\s", value) else f"{key}={value}"
