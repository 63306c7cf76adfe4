"""The checks of slurm.conf."""

from __future__ import annotations

import os
import re
import shutil
from shlex import quote

from gpu_accounting.admin.doctor import services
from gpu_accounting.admin.doctor.host import Host
from gpu_accounting.admin.doctor.results import (
    Result,
    Results,
    SkipError,
    Status,
    critical,
    ok,
    unknown,
    warning,
)
from gpu_accounting.slurm import conf
from gpu_accounting.slurm.hook_scripts import (
    HOOKS,
    PROGRAM,
    SEVERAL_LINES,
    SHELL_HOOK,
    Kind,
    Script,
    calls,
    interpreter,
    place_in_glob,
    scripts,
)
from gpu_accounting.slurm.settings import SlurmSettings
from gpu_accounting.system.rootfs import RootFs

_PLACES = (
    "/opt/gpu-accounting/bin:/usr/local/bin:/usr/bin"  # where the shell hook looks, after its own directory
)
_INSTALL = "gpu-accounting install"


def program_of(shell_hook: str) -> str | None:
    """The Python program that this shell hook would start."""
    places = [os.path.dirname(shell_hook), os.path.dirname(os.path.realpath(shell_hook)), _PLACES]
    return shutil.which(PROGRAM, path=":".join(places))


def interpreter_of(program: str) -> str | None:
    return interpreter(RootFs().text(program) or "")


def _edit(slurm: SlurmSettings, change: str) -> str:
    """A remedy. Under configless Slurm the file to change is not the one that we read."""
    local = slurm.lines and slurm.path != conf.CONFIGLESS and "/conf-cache/" not in slurm.path
    return f"in {slurm.path if local else 'slurm.conf on the controller'}, {change}; scontrol reconfigure"


def slurm_conf(host: Host) -> Results:
    if not host.slurm.settings:
        yield unknown(
            f"{host.slurm.path} cannot be read, and scontrol show config does not answer",
            "SLURM_CONF=/path/to/slurm.conf gpu-accounting doctor",
        )
    else:
        source = host.slurm.path if host.slurm.lines else "scontrol show config"
        yield ok(f"cluster {host.slurm.value('ClusterName') or 'without a name'}, by {source}")


def hooks(host: Host) -> Results:
    slurm = host.need_slurm()
    for hook in HOOKS if host.is_node else ():
        for script in scripts(slurm, hook):
            yield from _runnable(host, slurm, hook, script)
    yield from _old_script(slurm)
    lacking = [hook for hook in HOOKS if not any(script.has(Kind.OURS) for script in scripts(slurm, hook))]
    for hook in lacking:
        yield from _lacking(host, slurm, hook)
    shell_hooks = dict.fromkeys(call.path for call in calls(slurm, *HOOKS) if call.kind is Kind.OURS)
    for shell_hook in shell_hooks if host.has_gpus is not False else ():
        program = program_of(shell_hook)
        python = program and interpreter_of(program)
        if not program or (python and not os.path.exists(python)):
            cause = (
                f"{program} needs {python}, which is gone" if program else f"{shell_hook} finds no {PROGRAM}"
            )
            yield critical(f"{cause}, so nothing is recorded", "install the gpu-accounting package again")
    if lacking:
        raise SkipError("what slurm.conf names may differ on the GPU nodes, so run doctor on one")
    yield ok(f"Prolog and Epilog run {', '.join(shell_hooks)}")


def _runnable(host: Host, slurm: SlurmSettings, hook: str, script: Script) -> Results:
    if not script.pattern.startswith("/") and slurm.is_before(23, 11):
        yield critical(
            f"{hook}={script.pattern} is not an absolute path, which this Slurm needs",
            _edit(slurm, f"set {hook}={script.path}"),
        )
    for kind, path, _ in script.calls:
        if kind not in (Kind.MISSING, Kind.NOT_EXECUTABLE, Kind.NO_INTERPRETER):
            continue
        if kind is Kind.NOT_EXECUTABLE:
            remedy = f"chmod 755 {quote(path)}" if os.path.isfile(path) else f"move {quote(path)} elsewhere"
        elif kind is Kind.NO_INTERPRETER:
            remedy = f"mend its first line, or if it has CRLF line ends: sed -i 's/\\r$//' {quote(path)}"
        elif os.path.basename(path) == SHELL_HOOK:
            remedy = f"install the package here; {_INSTALL}"
            if host.has_gpus is False:
                remedy += " --hook-only"
        else:
            remedy = f"put it back, or {_edit(slurm, f'remove {hook}={script.pattern}')}"
        if path == script.path:
            yield critical(
                f"the {hook} {path} {kind.value}, so Slurm drains this node at its next job", remedy
            )
        else:  # whether that fails the site's script is up to the script
            yield warning(f"the {hook} {script.path} calls {path}, which {kind.value}", remedy)


def _old_script(slurm: SlurmSettings) -> Results:
    run = calls(slurm, "Epilog")
    ours = next((place for place, call in enumerate(run) if call.kind is Kind.OURS), None)
    for place, call in enumerate(run):
        if call.kind is Kind.IU:
            found = f"the Epilog still runs Indiana University's script, {call.path}"
            remedy = f"take it out of the Epilog; {_INSTALL} says how"
            if ours is not None and place < ours:
                yield critical(
                    f"{found}, which clears the driver's records before gpu-accounting reads them", remedy
                )
            else:
                yield warning(f"{found}, which drains the node when it fails", remedy)


def _lacking(host: Host, slurm: SlurmSettings, hook: str) -> Results:
    named = scripts(slurm, hook)
    if host.has_gpus is False and not all(script.has(Kind.IU) for script in named):
        return
    hidden = [call.path for call in calls(slurm, hook) if call.kind is Kind.UNREADABLE]
    if hidden:
        yield unknown(f"cannot read the {hook} {hidden[0]}", "sudo gpu-accounting doctor")
        return
    if host.is_node and any(
        (Kind.MISSING, s.path, None) in s.calls and s.path.endswith(SHELL_HOOK) for s in named
    ):
        return  # that has been said
    if unclear := [call.path for call in calls(slurm, hook) if call.kind is Kind.UNCLEAR]:
        yield unknown(
            f"the {hook} {unclear[0]} {Kind.UNCLEAR.value}", "have it name record_gpu_usage by its whole path"
        )
        return
    remedy = f"{_INSTALL} prints the {hook}= line for slurm.conf"
    cause = f"no {hook} runs gpu-accounting's {SHELL_HOOK}"
    if len(slurm.values(hook)) > 1 and slurm.is_before(*SEVERAL_LINES):
        cause += f" (before 24.05, Slurm uses only the last {hook}= line)"
    if hook == "Epilog":
        yield critical(f"{cause}, so no job is recorded", remedy)
    else:
        yield warning(f"{cause}, so energy is unknown, and so is each GPU's first job after a boot", remedy)


def hook_order(host: Host) -> Results:
    slurm = host.need_slurm()
    if not any(call.kind is Kind.OURS for call in calls(slurm, *HOOKS)):
        raise SkipError("no hook of gpu-accounting was found here")
    for hook, place in zip(HOOKS, ("last", "first")):
        # What runs between our two visits: the Prologs from the end, and the Epilogs from the start.
        step = -1 if hook == "Prolog" else 1
        listed = scripts(slurm, hook)[::step]
        ours = next((script for script in listed if script.has(Kind.OURS)), None)
        if ours is None:
            continue
        between = listed[: listed.index(ours)]
        remedy = _edit(slurm, f"make {hook}={ours.pattern} the {place} {hook}= line")
        if any(script.pattern == ours.pattern for script in between):
            renamed = place_in_glob(slurm, hook, ours.pattern) if ours.ours == ours.path else None
            remedy = f"{_INSTALL} says how"
            if renamed:
                remedy = f"mv {quote(ours.path)} {quote(renamed)}  # a glob runs in reverse order"
        elif not between:
            remedy = f"in {ours.path}, call {SHELL_HOOK} {place}"
        run = calls(slurm, hook)[::step]
        kinds = [call.kind for call in run]
        clearing = next((call for call in run[: kinds.index(Kind.OURS)] if call.kind is Kind.CLEARS), None)
        side = "after" if hook == "Prolog" else "before"
        if clearing:
            cause = f"{clearing.path} clears the records or resets the GPU {side} gpu-accounting's {hook}"
            # A script that serves as both hooks may do that in the other's branch.
            if all(clearing in calls(slurm, either) for either in HOOKS):
                yield warning(f"{cause}, unless a condition in it prevents that", remedy)
            else:
                yield critical(f"{cause}, so jobs' use is lost", remedy)
        elif between:
            others = ", ".join(script.path for script in between[::step])
            yield warning(
                f"{others} runs {side} gpu-accounting's {hook}, so what it does to a GPU counts as the job's",
                remedy,
            )
    yield ok("record_gpu_usage is the last Prolog and the first Epilog")


def hook_timeout(host: Host) -> Results:
    slurm = host.need_slurm()
    host.need_gpus()
    deadline = host.need_config().deadline
    keys = [f"{hook}Timeout" if slurm.value(f"{hook}Timeout") else "PrologEpilogTimeout" for hook in HOOKS]
    for key in dict.fromkeys(keys):
        seconds = re.match(r"\d+", slurm.value(key))
        if seconds and 0 < int(seconds[0]) <= deadline:
            yield critical(
                f"{key}={seconds[0]} is within the hooks' deadline of {deadline:g} s,"
                " so a slow driver would drain the node",
                f"lower deadline in {host.config.path}, or {_edit(slurm, f'set {key}={int(deadline) + 25}')}",
            )
    yield ok(f"Slurm waits for longer than the hooks' deadline of {deadline:g} s")


def prolog_flags(host: Host) -> Results:
    slurm = host.need_slurm()
    sends = host.has_gpus is not False and (host.config.database or host.config.forward_dir)
    if sends and host.runs_in_job and not services.has_systemd() and not services.cron_flushes():
        yield warning(
            "under PrologFlags=RunInJob an Epilog starts no flush, and neither systemd nor cron runs one",
            services.CRON_REMEDY,
        )
    if not (flags := slurm.flags_with_alloc()):
        yield ok(f"PrologFlags={slurm.value('PrologFlags')} runs the Prolog at allocation")
    else:  # no fault, and to add it under running jobs would keep them from starting steps
        change = _edit(slurm, f"set PrologFlags={flags}")
        found = "without Alloc, energy counts only from a node's first step"
        yield Result(Status.OK, found, f"while no job runs: {change}")


def storage(host: Host) -> Results:
    slurm = host.need_slurm()
    if "slurmdbd" not in slurm.value("AccountingStorageType").lower():
        yield critical(
            "Slurm does not store jobs with slurmdbd, so records have no row to go to",
            _edit(slurm, "set AccountingStorageType=accounting_storage/slurmdbd"),
        )
    if slurm.lists("AccountingStorageEnforce", "nojobs"):
        yield critical(
            "AccountingStorageEnforce=nojobs keeps jobs out of the database, so records have no row to go to",
            _edit(slurm, "take nojobs out of AccountingStorageEnforce"),
        )
    tracked = slurm.items("AccountingStorageTRES")
    if lacking := slurm.unstored_tres():
        yield warning(
            f"AccountingStorageTRES lacks {', '.join(lacking)}, so Slurm does not store all that a job"
            " was given, and one without a record can go unnoticed",
            _edit(
                slurm, f"set AccountingStorageTRES={','.join([*tracked, *lacking, *slurm.unstored_types()])}"
            ),
        )
    tip = ""
    if types := slurm.unstored_types():
        tip = f"; to bill jobs without a record by type, add {','.join(types)} to AccountingStorageTRES"
    yield ok(f"slurmdbd stores jobs, and how many GPUs each held{tip}")
