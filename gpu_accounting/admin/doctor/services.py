"""The checks of our systemd units, or of cron in their place."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path

from gpu_accounting import units
from gpu_accounting.admin.doctor.host import Host
from gpu_accounting.admin.doctor.results import Results, SkipError, ok, unknown, warning
from gpu_accounting.node.watcher import checkpoint_files
from gpu_accounting.slurm.hook_scripts import scripts
from gpu_accounting.system import mounts, programs

CRON_REMEDY = "crontab -e, with the line that gpu-accounting install prints"
_TIMER = "gpu-accounting-flush.timer"
_FLUSH = "gpu-accounting-flush.service"
_SHUTDOWN = "gpu-accounting-shutdown.service"
_WATCHER = "gpu-accounting-watcher.service"


def has_systemd() -> bool:
    return bool(shutil.which("systemctl")) and programs.ask("systemctl", "is-system-running") != "offline"


def cron_flushes() -> bool:
    tables = [programs.ask("crontab", "-l") or ""]
    for path in [Path("/etc/crontab"), *Path("/etc/cron.d").glob("*")]:
        with contextlib.suppress(OSError):
            tables.append(path.read_text(errors="replace"))
    return any(re.search(r"(?m)^[^#\n]*gpu-accounting'? +flush", table) for table in tables)


def _show(unit: str) -> dict[str, str]:
    asked = "--property=LoadState,ActiveState,UnitFileState,Result"
    return dict(programs.pairs(programs.ask("systemctl", "show", asked, unit)))


def _running(unit: str, otherwise: str) -> Results:
    state = _show(unit)
    start = f"systemctl enable --now {unit}"
    if not state:
        yield unknown(f"systemd does not say whether {unit} runs", f"systemctl status {unit}")
    elif state.get("loadstate") == "not-found":
        yield warning(f"{unit} is not installed, so {otherwise}", "gpu-accounting install")
    elif state.get("loadstate") == "masked":
        yield warning(f"{unit} is masked, so {otherwise}", f"systemctl unmask {unit}; {start}")
    elif state.get("activestate") not in ("active", "activating"):  # the watcher restarts after each last job
        yield warning(f"{unit} is {state.get('activestate')}, so {otherwise}", start)
    elif state.get("unitfilestate") == "disabled":
        yield warning(f"{unit} is not enabled, so after a reboot {otherwise}", start)
    elif state.get("result", "success") != "success":
        yield warning(f"{unit} keeps failing ({state['result']}), so {otherwise}", f"journalctl -u {unit}")


def timer(host: Host) -> Results:
    config = host.need_config()
    if not host.has_spool or not (config.database or config.forward_dir):
        raise SkipError("this host sends no records on")
    alone = host.runs_in_job or host.has_gpus is False  # no Epilog starts a flush here
    if not has_systemd():
        if cron_flushes():
            yield ok("cron runs gpu-accounting flush")
        elif host.has_gpus is False:
            yield warning("neither systemd nor cron runs a flush, so nothing collects records", CRON_REMEDY)
        else:
            raise SkipError("systemd does not run here")
        return
    yield from _running(
        _TIMER, "nothing delivers records" if alone else "what an outage holds up waits for the next GPU job"
    )
    if mounts.is_in_memory(config.state_dir):
        yield from _running(_SHUTDOWN, "a shutdown loses the records that wait in memory")
    if (result := _show(_FLUSH).get("result", "success")) != "success":
        yield warning(f"the timer's last flush failed ({result})", f"journalctl -u {_FLUSH}")
    yield ok(f"{_TIMER} is active")


def watcher(host: Host) -> Results:
    host.need_gpus()
    if not host.need_config().watch:
        raise SkipError("watch = no")
    if runs := checkpoint_files.left_unwatched(host.config.state_dir):
        yield warning(
            f"no watcher runs, so nothing samples the GPUs of {units.count(runs, 'job')};"
            " it leaves when a GPU is lost, and the next job starts it again",
            f"tail {host.config.state_dir}/gpu-accounting.log; nvidia-smi",
        )
        return
    if not any(script.ours or script.is_unclear for script in scripts(host.need_slurm(), "Prolog")):
        yield warning(
            "record_gpu_usage is not a Prolog, so the watcher is told of no job", "gpu-accounting install"
        )
    otherwise = "nothing watches: under PrologFlags=RunInJob a Prolog cannot start the watcher"
    if not host.runs_in_job:
        yield ok("a Prolog starts it when it is needed")
    elif has_systemd():
        yield from _running(_WATCHER, otherwise)
        yield ok(f"{_WATCHER} is active")
    else:
        yield warning(
            f"systemd does not run here, so {otherwise}",
            "have a supervisor keep gpu-accounting-watcher --wait running, and --skip watcher",
        )
