"""This machine's GPUs, for the commands that measure them without Slurm. No call here waits for ever."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from gpu_accounting.errors import SourceError
from gpu_accounting.gpu import backend
from gpu_accounting.gpu.backend import Device
from gpu_accounting.gpu.inventory import Inventory, open_inventory
from gpu_accounting.model import notes
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.slurm import variables
from gpu_accounting.system.timeouts import Caller

_SECONDS = 20
T = TypeVar("T")


def ask(question: Callable[[], T]) -> T:
    """Call the driver in a thread that can be left behind."""
    return Caller().call(backend.driver().name, question, time.monotonic() + _SECONDS)


def inventory() -> Inventory:
    try:
        return open_inventory(time.monotonic() + _SECONDS)
    except SourceError as error:
        remedy = "check that nvidia-smi works, or try gpu-accounting demo"
        raise SourceError(error.cause, remedy, error.code) from error


def visible_devices(gpus: Inventory) -> list[Device]:
    """The GPUs that a program started from here may use. Inside a job's cgroup all are numbered from 0."""
    everything = tuple(map(str, range(gpus.count)))
    names = variables.visible_devices(os.environ) if variables.VISIBLE_DEVICES in os.environ else everything
    is_one_model = len({card.name for card in gpus.cards} - {None}) <= 1
    is_in_pci_order = is_one_model or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not is_in_pci_order and any(map(str.isdigit, names)):
        names = everything  # CUDA puts the fastest first, and does not say which that is
    if not names:
        raise SourceError("no GPU is visible", f"check {variables.VISIBLE_DEVICES} and nvidia-smi")
    return [find(gpus, name) for name in names]


def find(gpus: Inventory, name: str) -> Device:
    return gpus.at(int(name)) if name.isdigit() else gpus.named(name)


def snapshots(gpus: Inventory, devices: Sequence[Device], enable_accounting: bool = False) -> list[Snapshot]:
    until = time.monotonic() + _SECONDS
    return gpus.read_each(devices, lambda _, one: one.snapshot(enable_accounting=enable_accounting), until)


@contextlib.contextmanager
def accounting(
    gpus: Inventory, devices: Sequence[Device], enable: bool, warn: Callable[[str], None]
) -> Iterator[list[Snapshot]]:
    """Give the first snapshots. With `enable`, the mode is on inside the block and as it was after it.

    NVML stays open throughout: without persistence mode, closing it would switch accounting off.
    """
    first = snapshots(gpus, devices)
    # Noted beforehand, since the driver may obey and then never answer.
    off = {place for place, found in enumerate(first) if enable and notes.ACCOUNTING_OFF in found.notes}
    try:
        for place in sorted(off):
            [first[place]] = snapshots(gpus, [devices[place]], enable_accounting=True)
            if not first[place].switched_on and notes.TIMEOUT not in first[place].notes:
                off.remove(place)
        for problem in dict.fromkeys(snapshot.problem for snapshot in first if snapshot.problem):
            warn(problem)
        if any(snapshot.mode_refused and notes.UNSUPPORTED in snapshot.notes for snapshot in first):
            warn("this GPU or driver does not let accounting be switched on, so use will be unknown")
        if any(notes.ACCOUNTING_OFF in snapshot.notes for snapshot in first):
            warn("accounting is off, so use will be unknown; as root, add --enable-accounting")
        yield first
    finally:
        failures = []
        for device in (devices[place] for place in sorted(off)):
            try:
                ask(partial(device.set_accounting, False))
            except SourceError as error:
                failures.append(error)
        for failure in failures:  # only now, since the terminal may be gone
            warn(f"{failure}; accounting stays on")
