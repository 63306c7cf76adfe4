"""Measure one command on this machine's GPUs, by the same path as a job but without Slurm."""

from __future__ import annotations

import contextlib
import getpass
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence

from gpu_accounting.errors import GpuAccountingError
from gpu_accounting.gpu import local
from gpu_accounting.model import notes
from gpu_accounting.model.measure import measure_node
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.model.record import GpuRecord, Record
from gpu_accounting.model.usage import Usage
from gpu_accounting.node.attribute import HookSnapshots, harvest_all
from gpu_accounting.report.summary import Summary
from gpu_accounting.slurm.runs import Row, Run
from gpu_accounting.system import proc

_POLL_SECONDS = 0.2
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP)  # the terminal sends the command Ctrl-C itself


class NotRunError(GpuAccountingError):
    exit_status = 127  # as a shell gives


def measure(
    words: Sequence[str], enable_accounting: bool, warn: Callable[[str], None]
) -> tuple[Summary, int]:
    """The command's figures and its exit status."""
    inventory = local.inventory()
    devices = local.visible_devices(inventory)
    with local.accounting(inventory, devices, enable_accounting, warn) as before:
        start = time.time()
        status, strangers = _execute(words)
        end = time.time()
        # Where the mode cannot be set, that is why use is unknown, and not that it was off.
        after = [
            now._replace(notes=then.notes) if then.mode_refused else now
            for then, now in zip(before, local.snapshots(inventory, devices))
        ]
    node = os.uname().nodename.partition(".")[0]
    records = harvest_all([HookSnapshots(now, then) for now, then in zip(after, before)], None)
    gpus = tuple(_own(gpu, then, strangers) for gpu, then in zip(records, before))
    state = f"FAILED (exit status {status})" if status else "COMPLETED"
    run = Run((Row("", 0, state, start, start, end, nodelist=node, name=shlex.join(words), user=_user()),))
    return Summary(run, Usage().merge(run, measure_node(Record("", 0, node, end, gpus), run))), status


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _execute(words: Sequence[str]) -> tuple[int, set[int]]:
    """Run the command. Return its status, and the pids seen meanwhile that do not descend from it."""
    with _signals_held() as received:
        try:
            child = subprocess.Popen(words)
        except OSError as error:
            raise NotRunError(
                f"cannot run {words[0]}: {error.strerror}", "check its name and PATH"
            ) from error
        is_own = {child.pid: True}
        while child.poll() is None:
            while received:
                if (number := received.pop(0)) in _PASSED_ON:
                    child.send_signal(number)
            _classify(is_own)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
    status = child.returncode
    return status if status >= 0 else 128 - status, {pid for pid, own in is_own.items() if not own}


@contextlib.contextmanager
def _signals_held() -> Iterator[list[int]]:
    """Collect signals in place of dying of them, to report and to restore the mode after the command."""
    received: list[int] = []
    not_ignored = (
        n for n in (*_PASSED_ON, signal.SIGINT, signal.SIGQUIT) if signal.getsignal(n) != signal.SIG_IGN
    )
    before = {
        number: signal.signal(number, lambda which, _: received.append(which)) for number in not_ignored
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _classify(is_own: dict[int, bool]) -> None:
    """Judge each process by its parent at first sight, since an orphan is later given another."""
    statuses = {pid: proc.status(pid) for pid in proc.pids() if pid not in is_own}
    parents = {pid: int(status["PPid"]) for pid, status in statuses.items() if status}
    for pid in parents:
        ancestor = pid
        while ancestor in parents and ancestor not in is_own:
            ancestor = parents[ancestor]
        is_own[pid] = is_own.get(ancestor, False)


def _own(gpu: GpuRecord, before: Snapshot, strangers: set[int]) -> GpuRecord:
    """Leave out others' processes, and then the energy too. Without Slurm nothing keeps them off the GPU."""
    own = tuple(process for process in gpu.processes or () if process.pid not in strangers)
    if gpu.processes is None or (own == gpu.processes and not before.running):
        return gpu
    # If only strangers ran, they may have been the command's, started for it by a daemon such as Docker.
    return gpu._replace(
        processes=own if own or not gpu.processes else None,
        energy_millijoules=None,
        notes=gpu.notes | {notes.SHARED},
    )
