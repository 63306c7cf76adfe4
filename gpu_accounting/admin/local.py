"""This machine's GPUs, for the commands that measure them without Slurm. No call here waits for ever."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from gpu_accounting.core import notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.node.environment import device_list
from gpu_accounting.node.nvml import Device
from gpu_accounting.node.snapshot import Snapshot, unread
from gpu_accounting.node.survey import Inventory, in_turn

_NVML_SECONDS = 20
_Answer = TypeVar("_Answer")


def ask(question: Callable[[], _Answer]) -> _Answer:
    """Call NVML in a thread that can be left behind."""
    answers: list[_Answer | SourceError] = []

    def task() -> None:
        try:
            answers.append(question())
        except SourceError as error:
            answers.append(error)

    in_turn([task], time.monotonic() + _NVML_SECONDS)
    answer = answers[0] if answers else SourceError("NVML does not answer")
    if isinstance(answer, SourceError):
        raise answer
    return answer


def open_inventory() -> Inventory:
    try:
        return ask(partial(Inventory, time.monotonic() + _NVML_SECONDS))
    except SourceError as error:
        raise SourceError(f"{error}; check that nvidia-smi works, or try gpu-accounting demo") from error


def visible_devices(inventory: Inventory) -> list[Device | Snapshot]:
    """Here the numbers are CUDA's own. Inside a job's cgroup NVML is renumbered just as CUDA is."""
    everything = tuple(map(str, range(inventory.count)))
    names = device_list(os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(everything)))
    in_pci_order = len({card.name for card in inventory.cards} - {None}) <= 1
    if (
        not in_pci_order
        and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        and any(map(str.isdigit, names))
    ):
        names = everything  # CUDA puts the fastest first, and does not say which that is
    if not names:
        raise SourceError("no GPU is visible; check CUDA_VISIBLE_DEVICES and nvidia-smi")
    return [find(inventory, name) for name in names]


def find(inventory: Inventory, name: str) -> Device | Snapshot:
    return inventory.at(int(name)) if name.isdigit() else inventory.named(name)


def snapshots(devices: Sequence[Device | Snapshot], enable_accounting: bool = False) -> list[Snapshot]:
    results = [d if isinstance(d, Snapshot) else unread(d.outline, notes.TIMEOUT) for d in devices]

    def read(place: int, device: Device) -> None:
        results[place] = device.snapshot(enable_accounting=enable_accounting)

    tasks = (
        partial(read, place, device) for place, device in enumerate(devices) if isinstance(device, Device)
    )
    in_turn(tasks, time.monotonic() + _NVML_SECONDS)
    return list(results)


@contextlib.contextmanager
def accounting(
    devices: Sequence[Device | Snapshot], enable: bool, warn: Callable[[str], None]
) -> Iterator[list[Snapshot]]:
    """Give the first snapshots. With `enable`, the mode is on inside the block and as it was after it.

    NVML stays open throughout: without persistence mode, closing it would switch accounting off.
    """
    first = snapshots(devices)
    # Noted beforehand, since the driver may obey and then never answer.
    off = {place for place, found in enumerate(first) if enable and notes.ACCOUNTING_OFF in found.notes}
    try:
        for place in sorted(off):
            [first[place]] = snapshots([devices[place]], enable_accounting=True)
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
                if isinstance(device, Device):
                    ask(partial(device.set_accounting, False))
            except SourceError as error:
                failures.append(error)
        for failure in failures:  # only now, since the terminal may be gone
            warn(f"{failure}; accounting stays on")
