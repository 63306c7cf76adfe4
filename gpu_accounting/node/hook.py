"""The Prolog and Epilog behind the record_gpu_usage front. It logs what goes wrong, and exits 0."""

from __future__ import annotations

import gc
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from gpu_accounting import __version__, files, spool
from gpu_accounting.core import config as configs
from gpu_accounting.core.config import Config
from gpu_accounting.core.errors import GpuAccountingError
from gpu_accounting.core.record import Record
from gpu_accounting.node import environment, helpers, recorder
from gpu_accounting.node.environment import Job
from gpu_accounting.node.probe import Probe
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.state import NodeState
from gpu_accounting.node.watch import ORDERS

# The end of the deadline is kept for writing the record: a quarter of it, and at most this.
_WRITING_SECONDS = 1.0


def main() -> NoReturn:
    if sys.argv[1:] == ["--version"]:
        print("gpu-accounting-hook", __version__)
        sys.exit()
    gc.disable()  # nothing here lives long enough to need it
    started = time.monotonic() - _seconds_in_front()
    config = configs.load(os.environ)
    problems = list(config.problems)
    if config.unreadable:
        problems.append(f"{config.why_no_database}; records wait in {config.state_dir}")
    try:
        _run(config, started, problems)
    except (GpuAccountingError, OSError) as error:
        problems.append(str(error))
    except Exception as error:
        problems.append(f"internal error: {error!r}")
    if problems:
        _log(config, problems)  # last, since syslog can block
    os._exit(0)  # every file is closed, and the interpreter's own tidying takes a tenth of the time


def _run(config: Config, started: float, problems: list[str]) -> None:
    context = os.environ.get("SLURM_SCRIPT_CONTEXT") or "epilog_slurmd"
    if context not in ("prolog_slurmd", "epilog_slurmd"):
        problems.append(f"record_gpu_usage is for Prolog= and Epilog= only, and does nothing as {context}")
        return
    job = environment.read(os.environ, config.cluster)
    state = NodeState(config.state_dir, job)
    until = started + config.deadline - min(_WRITING_SECONDS, config.deadline / 4)
    if context == "prolog_slurmd":
        job = _with_all_gpus(job, state, config, (time.monotonic() + until) / 2, problems)
        if not job.devices:
            return
    probe = Probe(job, configs.slurm_conf(os.environ), state, config.enable_accounting, started, until)
    if context == "epilog_slurmd":
        probe = probe._replace(meanwhile=lambda: __import__("gpu_accounting.node.harvest"))

    def read(devices: Sequence[str]) -> list[Snapshot]:
        snapshots = probe.read(devices)
        state.note_refusals(snapshots)
        problems.extend(dict.fromkeys(snapshot.problem for snapshot in snapshots if snapshot.problem))
        return snapshots

    watch = None
    if config.watch or os.path.isdir(os.path.join(config.state_dir, ORDERS)):
        try:
            from gpu_accounting.node.watch.hooks import Watch

            watch = Watch(config, job, problems.append)
        except (ImportError, OSError) as error:
            problems.append(f"cannot use the watcher: {error}")
    try:
        if context == "prolog_slurmd":
            recorder.prolog(job, read, state, watch)
        else:
            recorder.epilog(job, read, state, lambda record: _keep(record, config, problems), watch)
    finally:
        if context == "epilog_slurmd":
            _start_flushes(config)
        if watch and not helpers.inside_the_job():
            watch.start_watcher()


def _with_all_gpus(job: Job, state: NodeState, config: Config, until: float, problems: list[str]) -> Job:
    from gpu_accounting.node import allocation
    from gpu_accounting.node.gres import Layout

    try:
        layout = Layout.read(configs.slurm_conf(os.environ), job.node)
        return allocation.completed(job, layout, state, config, until)
    except (GpuAccountingError, OSError) as error:
        problems.append(f"cannot ask Slurm which GPUs the job has: {error}")
        return job


def _start_flushes(config: Config) -> None:
    for command in [] if helpers.inside_the_job() else helpers.flushes_due(config):
        # The pause keeps Python's start from taking the CPU from the hook, for which the node waits.
        helpers.detach(command, config, pause_seconds=0.1)


def _keep(record: Record, config: Config, problems: list[str]) -> None:
    problems.extend(
        f"use of GPU {gpu.identity.uuid or gpu.identity.index} is unknown ({', '.join(sorted(gpu.notes))})"
        for gpu in record.gpus
        if gpu.processes is None and gpu.figures is None
    )
    spool.keep(config.state_dir, record, problems.append)


def _seconds_in_front() -> float:
    """How much of the deadline went on starting Python, which is slow on a loaded or networked disk."""
    try:
        with open("/proc/uptime") as uptime:
            return max(0, float(uptime.read().split()[0]) - float(os.environ["GPU_ACCOUNTING_STARTED"]))
    except (KeyError, OSError, ValueError):
        return 0


def _log(config: Config, problems: list[str]) -> None:
    from gpu_accounting import log

    try:
        state_dir = files.own_directory(config.state_dir)
    except OSError:
        state_dir = None
    hook = "Prolog" if os.environ.get("SLURM_SCRIPT_CONTEXT", "").startswith("prolog") else "Epilog"
    for problem in problems:
        log.write(state_dir, f"job {os.environ.get('SLURM_JOB_ID', '?')} {hook}: {problem}")
