"""What the admin has to change so that Slurm runs our hook last among Prologs and first among Epilogs."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field

from gpu_accounting.admin.install import package
from gpu_accounting.slurm import hook_scripts
from gpu_accounting.slurm.hook_scripts import HOOKS, INSTALLED, SHELL_HOOK, Script
from gpu_accounting.slurm.settings import SlurmSettings
from gpu_accounting.system.rootfs import GLOB


@dataclass
class Advice:
    take_out: list[str] = field(default_factory=list)  # lines of slurm.conf
    put_in: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)  # in the site's own scripts and directories
    afterwards: list[str] = field(default_factory=list)  # what must wait until Slurm runs ours
    new_hook: bool = False  # whether Slurm is to run a file that nodes may lack so far
    iu: list[Script] = field(default_factory=list)

    def replace(self, key: str, old: list[str], new: list[str]) -> None:
        if old != new:
            self.take_out += [line(key, value) for value in old]
            self.put_in += [line(key, value) for value in new]


def general() -> str:
    """The lines for a site whose slurm.conf cannot be read."""
    return package.shipped("slurm/hooks.conf")


def for_site(slurm: SlurmSettings) -> Advice:
    advice = Advice()
    for hook in HOOKS:
        _place(slurm, hook, advice)
    if lacking := slurm.unstored_tres() + slurm.unstored_types():
        key = "AccountingStorageTRES"
        advice.replace(key, slurm.values(key), [",".join(slurm.items(key) + lacking)])
    return advice


def _place(slurm: SlurmSettings, hook: str, advice: Advice) -> None:
    listed, old = hook_scripts.scripts(slurm, hook), hook_scripts.patterns(slurm, hook)
    several = slurm.release >= hook_scripts.SEVERAL_LINES if slurm.release else len(old) > 1
    new = kept = _without_iu(listed, old, advice)
    listed = [script for script in listed if script.iu != script.path]
    end = -1 if hook == "Prolog" else 0
    ours = [script for script in listed if script.ours]
    in_place = bool(ours) and ours[end] is listed[end]
    if not in_place and (several or not kept):
        direct = [one.pattern for one in ours if one.ours == one.path and not GLOB.search(one.pattern)]
        advice.afterwards += [_removal(script) for script in ours if script.pattern not in direct]
        # Slurm takes a glob that matches nothing for a failure, as it may be once IU's or ours has left.
        staying = {script.pattern for script in listed if script.ours != script.path}
        others, ours_alone = [value for value in kept if value in staying], direct[:1] or [INSTALLED]
        new = others + ours_alone if hook == "Prolog" else ours_alone + others
    elif not in_place:
        advice.afterwards += map(_removal, ours)
        if link := hook_scripts.place_in_glob(slurm, hook, kept[0]):
            advice.steps.append(
                f"On every node, link the hook into the {hook}s' glob, which runs in reverse order:\n"
                f"    ln -s {INSTALLED} {shlex.quote(link)}"
            )
        else:
            advice.steps.append(
                _call(hook, listed[end].path if listed else hook_scripts.absolute(slurm, kept[0]))
            )
    else:  # the IU script may be alone in a glob
        new = [value for value in kept if any(script.pattern == value for script in listed)]
    advice.new_hook |= not in_place
    if new != old:
        advice.replace(hook, slurm.values(hook), new)


def _without_iu(listed: list[Script], patterns: list[str], advice: Advice) -> list[str]:
    """It clears the driver's records, which our Epilog of this job or of the next has yet to read."""
    named = set()
    for script in listed:
        advice.iu += [script] if script.iu else []
        if script.iu == script.path and not GLOB.search(script.pattern):
            named.add(script.pattern)
        elif script.iu == script.path:
            path = shlex.quote(script.path)
            advice.afterwards.append(
                f"On every node, move the IU script out of the glob:\n    mv {path} /root/"
            )
        elif script.iu:
            advice.afterwards.append(f"On every node, stop {script.path} from running {script.iu}.")
        elif script.is_unclear:
            advice.afterwards.append(
                f"{script.path} mentions a {SHELL_HOOK} that cannot be found from here."
                " If that is the IU script, stop running it: it clears the driver's records."
            )
    return [pattern for pattern in patterns if pattern not in named]


def _removal(script: Script) -> str:
    if script.ours == script.path:
        path = shlex.quote(script.path)
        return f"On every node, remove the hook from where it runs out of turn:\n    rm {path}"
    return f"On every node, stop {script.path} from running {script.ours}, which is out of turn there."


def _call(hook: str, path: str) -> str:
    where = (
        "after all else, and before its exit. Keep the status that the script would have had"
        if hook == "Prolog"
        else "before all else"
    )
    return (
        f"Before 24.05, Slurm takes one {hook} line. On every node, have {path} run this {where}:\n"
        f"    [ ! -x {INSTALLED} ] || {INSTALLED}"
    )


def line(key: str, value: str) -> str:
    value = value.replace("#", r"\#")
    return f'{key}="{value}"' if re.search(r"\s", value) else f"{key}={value}"
