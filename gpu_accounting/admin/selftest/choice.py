"""Which GPU to test: never one that somebody else uses."""

from __future__ import annotations

import os
import time

from gpu_accounting.admin.selftest import allocation
from gpu_accounting.admin.selftest.interrupts import Pause
from gpu_accounting.errors import GpuAccountingError, SourceError, UsageError
from gpu_accounting.gpu import local
from gpu_accounting.gpu.backend import Device, Unreadable
from gpu_accounting.gpu.inventory import Inventory
from gpu_accounting.slurm.variables import device_list

_IDLE_PERCENT = 5
_LINGER_SECONDS = 2  # the driver's sample of utilisation can be a second old


class InUseError(GpuAccountingError):
    exit_status = os.EX_TEMPFAIL

    def __init__(self, reasons: dict[Device, str], *others: str) -> None:
        alike: dict[str, list[str]] = {}
        for device, reason in reasons.items():
            alike.setdefault(reason, []).append(label(device))
        said = (
            f"{', '.join(names)} {'are each' if names[1:] else 'is'} in use: {why}"
            for why, names in alike.items()
        )
        remedy = "try later, name another with --gpu, or run this inside a job that has a whole GPU"
        super().__init__("; ".join([*said, *others]), remedy)


def choose(inventory: Inventory, wanted: str | None, pause: Pause) -> Device:
    """The GPU or MIG slice that was named, or else the first visible one that is free."""
    unreadable, in_use = [], {}
    for found in local.visible_devices(inventory) if wanted is None else [local.find(inventory, wanted)]:
        if isinstance(found, Unreadable) or not found.outline.uuid:
            problem = found.problem if isinstance(found, Unreadable) else None
            unreadable.append(problem or "NVML cannot identify the GPU")
            continue
        whole = found.outline.uuid.startswith("GPU-")
        devices = local.ask(found.slices) if whole and found.card.mig else [found]
        if not devices:
            unreadable.append(f"{label(found)} is in MIG mode and has no slice")
        for device in devices:
            reason = allocation.why_taken(device, inventory.cards) or _why_busy(device, pause)
            if not reason:
                return device
            in_use[device] = reason
    if in_use:
        raise InUseError(in_use, *unreadable)
    raise SourceError("; ".join(unreadable), "check nvidia-smi -L")


def gpu_name(typed: str) -> str:
    name = typed.strip()
    name = name[:4].upper() + name[4:]
    if device_list(name) != (name,):
        raise UsageError(f"--gpu takes one index or UUID, as nvidia-smi -L lists them, not {typed!r}")
    return name


def label(device: Device) -> str:
    return str(device.outline.uuid) if device.card.mig else f"GPU {device.card.index}"


def _why_busy(device: Device, pause: Pause) -> str | None:
    until = time.monotonic() + _LINGER_SECONDS
    while True:
        gauge = local.ask(device.gauge)
        if gauge.processes:
            return f"it has process {', '.join(map(str, gauge.processes))}"
        if gauge.processes is None and gauge.utilization is None:
            return "or it may be, since the driver does not say what runs on it"
        # Graphics, and processes in other containers, are not listed.
        if (gauge.utilization or 0) <= _IDLE_PERCENT:
            return None
        if time.monotonic() > until:
            return f"it is {gauge.utilization} % busy"
        pause(0.1)
