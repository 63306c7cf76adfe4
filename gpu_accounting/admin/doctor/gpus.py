"""The checks of the driver and the GPUs. They share one look at NVML, which only reads."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpu_accounting import units
from gpu_accounting.admin.doctor.host import Host, once
from gpu_accounting.admin.doctor.results import Results, SkipError, critical, ok, unknown, warning
from gpu_accounting.errors import Code, SourceError
from gpu_accounting.gpu.inventory import open_inventory
from gpu_accounting.gpu.nvidia.pid_namespace import (
    FIRST_DRIVER_TO_HIDE,
    HOST_NAMESPACE,
    driver_hides,
    own_namespace,
)
from gpu_accounting.model import notes
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.node import state
from gpu_accounting.node.read_gpus import STUCK_LIMIT
from gpu_accounting.slurm.gpu_order import Card, Layout, Placement
from gpu_accounting.system import proc
from gpu_accounting.system.timeouts import Caller

_SHARE_OF_TIME = 0.6  # of the time left, what the driver gets
_RESET = "nvidia-smi; then drain the node, and reset the GPU or reboot"


@dataclass
class _DriverState:
    failure: SourceError | None = None
    version: str | None = None
    cards: list[Card] = field(default_factory=list)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    persistent: dict[int, bool | None] = field(default_factory=dict)


@once
def _driver(host: Host) -> _DriverState:
    host.need_gpus()
    if (stuck := proc.stuck_processes()) >= STUCK_LIMIT:  # each run would leave one more
        return _DriverState(SourceError(f"NVML was not asked, since {stuck} earlier calls still hang"))
    now = time.monotonic()
    try:
        return _read_driver(now + (host.until - now) * _SHARE_OF_TIME)
    except SourceError as error:
        if error.code is Code.NO_DRIVER and (host.has_gpus is None or "SLURM_JOB_ID" in os.environ):
            raise SkipError(f"no GPU is in sight: {error}") from error
        return _DriverState(error)


def _read_driver(until: float) -> _DriverState:
    inventory = open_inventory(until)
    if not inventory.count:
        raise SourceError("NVML lists no GPU", code=Code.NO_DRIVER)
    found = _DriverState(None, Caller().call("NVML", inventory.driver.version, until), inventory.cards)
    devices = [inventory.at(index) for index in range(inventory.count)]
    answers = inventory.read_each(devices, lambda _, device: (device.persistent(), device.snapshot()), until)
    for index, (persistent, snapshot) in enumerate(answers):
        found.persistent[index], found.snapshots[index] = persistent, snapshot
    return found


@once
def _placements(host: Host) -> dict[int, Placement]:
    layout = Layout.read(host.slurm.path, host.name)
    cards = _driver(host).cards
    old = any(card.mig for card in cards) and host.slurm.is_before(23, 2)
    numbers = layout.whole_gpus
    return dict(zip(numbers, layout.place(numbers, cards, before_23_02=old)))


def _managed(host: Host) -> list[Card]:
    """The cards, less those that Slurm is known not to hand out, such as a display card."""
    placed = {placement.index for placement in _placements(host).values()} or {None}
    return [card for card in _driver(host).cards if None in placed or card.index in placed or card.mig]


def _answered(host: Host) -> dict[int, Snapshot]:
    snapshots = _driver(host).snapshots
    found = {
        card.index: snapshots[card.index]
        for card in _managed(host)
        if card.name and notes.TIMEOUT not in snapshots[card.index].notes
    }
    if not found:
        raise SkipError("no GPU answered")
    return found


def _named(indexes: Iterable[int]) -> tuple[str, str]:
    """Name GPUs for a sentence, and for nvidia-smi -i."""
    numbers = [str(index) for index in indexes]
    return f"{units.noun(len(numbers), 'GPU')} {', '.join(numbers)}", ",".join(numbers)


def driver(host: Host) -> Results:
    found = _driver(host)
    if found.failure:
        yield critical(
            f"{found.failure}, so jobs' use is unknown", "nvidia-smi; then mend the driver, or reboot"
        )
        return
    for card in _managed(host):
        snapshot = found.snapshots[card.index]
        if notes.TIMEOUT in snapshot.notes:
            yield critical(f"GPU {card.index} does not answer, so its jobs' use is unknown", _RESET)
        elif notes.NVML_ERROR in snapshot.notes:
            level = critical if snapshot.processes is None and not card.mig else warning
            yield level(f"GPU {card.index} fails: {snapshot.problem}", _RESET)
    yield ok(f"version {found.version or 'unknown'}, with {units.count(len(found.cards), 'GPU')}")


def accounting(host: Host) -> Results:
    whole = {index: one for index, one in _answered(host).items() if notes.MIG not in one.notes}
    off = [index for index, one in whole.items() if notes.ACCOUNTING_OFF in one.notes]
    on = [i for i, one in whole.items() if one.processes is not None or notes.PID_NAMESPACE in one.notes]
    for index in sorted(whole.keys() - {*on, *off}):
        if notes.UNSUPPORTED in whole[index].notes:
            yield warning(
                f"GPU {index} ({whole[index].identity.name}) has no accounting, so its jobs' use is unknown",
                f"nvidia-smi -i {index} -q -d ACCOUNTING  # a newer driver may have it",
            )
        else:
            yield unknown(
                f"the mode of GPU {index} cannot be read", f"nvidia-smi -i {index} -q -d ACCOUNTING"
            )
    if not whole:
        raise SkipError("every GPU is in MIG mode")
    names, numbers = _named(off)
    if off and not host.need_config().enable_accounting:
        yield critical(
            f"it is off on {names}, and enable_accounting = no leaves it so: jobs' use is lost",
            f"nvidia-smi -i {numbers} -am 1  # at every boot",
        )
    for index in off:
        if refusal := state.refusal(host.need_config().state_dir, whole[index].identity.uuid or ""):
            yield critical(
                f"accounting cannot be switched on, so jobs' use is unknown ({refusal})",
                f"nvidia-smi -i {index} -am 1  # if that fails too, set watch = yes, which samples the GPU",
            )
    yield ok(f"off on {names} until a hook switches it on" if off else f"on for {_named(on)[0]}")


def persistence(host: Host) -> Results:
    modes = {index: _driver(host).persistent[index] for index in _answered(host)}
    if off := [index for index, mode in modes.items() if mode is False]:
        yield warning(
            f"it is off on {_named(off)[0]}, so the driver can forget accounting after the Prolog",
            f"nvidia-smi -i {_named(off)[1]} -pm 1; systemctl enable --now nvidia-persistenced",
        )
    if unread := [index for index, mode in modes.items() if mode is None]:
        names, numbers = _named(unread)
        yield unknown(f"the driver does not give the mode of {names}", f"nvidia-smi -i {numbers} -q")
    yield ok(f"on for {_named(modes)[0]}")


def mig(host: Host) -> Results:
    sliced = [index for index, one in _answered(host).items() if notes.MIG in one.notes]
    found = f"MIG is on for {_named(sliced)[0]}, where the driver keeps no accounting"
    if sliced and not host.need_config().watch:
        yield warning(
            f"{found}: the use of slices is unknown",
            f"set watch = yes under [NODE] in {host.config.path}, which records their memory and processes",
        )
    yield ok(f"{found}; the watcher samples the slices" if sliced else "no GPU is in MIG mode")


def pid_namespace(host: Host) -> Results:
    _answered(host)
    version = _driver(host).version
    depths = proc.depths("slurmd")
    whose = "slurmd" if depths else "this process, which stands for slurmd,"
    if own_namespace() == HOST_NAMESPACE and not min(depths, default=0):
        yield ok(f"{whose} is in the host's PID namespace")
        return
    found = f"{whose} is in a PID namespace of its own"
    remedy = "start slurmd's container in the host's namespace: --pid=host, or hostPID: true"
    if version is None:
        yield unknown(f"{found}, and the driver does not give its version", remedy)
    elif driver_hides(version):
        yield critical(f"{found}, from which driver {version} hides finished processes: use is lost", remedy)
    else:
        first = FIRST_DRIVER_TO_HIDE
        yield ok(f"{found}, which driver {version} allows; from {first} on, use would be lost")


def gres(host: Host) -> Results:
    _answered(host)
    cards = _driver(host).cards
    placements = _placements(host)
    if "SLURM_JOB_ID" in os.environ and len(cards) < len(placements):
        raise SkipError("inside a job, not every GPU is in sight")
    # Slurm names a slice by its UUID, so an index that may be one needs no place.
    if any(card.mig for card in cards):
        placed = {n: one for n, one in placements.items() if one.index is not None}
        if {card.index for card in _managed(host) if not card.mig} <= {one.index for one in placed.values()}:
            placements = placed
    directory = os.path.dirname(host.slurm.path)
    for reason in dict.fromkeys(one.reason for one in placements.values() if one.index is None):
        numbers = ", ".join(str(n) for n, one in placements.items() if one == (None, reason))
        yield critical(
            f"the GPU of GRES index {numbers} cannot be told, so its jobs' use is unknown: {reason}",
            f"slurmd -G; make Gres= and {directory}/gres.conf agree with nvidia-smi -L",
        )
    layout = Layout.read(host.slurm.path, host.name)
    placed_alone = {number: layout.place([number], cards)[0] for number in placements}
    if layout.is_unconstrained and (
        doubtful := [
            str(n) for n, one in placed_alone.items() if one.index is None and placements[n].index is not None
        ]
    ):
        yield critical(
            f"jobs with GRES index {', '.join(doubtful)} may get another model than Slurm gave them,"
            " so their use is unknown",
            f"set ConstrainDevices=yes in {directory}/cgroup.conf, or list the fastest type first in Gres=",
        )
    if not placements:
        raise SkipError("Slurm's files list no whole GPU for this node")
    matches = [
        f"index {number} is GPU {one.index} (/dev/nvidia{cards[one.index].minor})"
        for number, one in placements.items()
        if one.index is not None
    ]
    reasons = {one.reason for one in placements.values()}
    # A reason that all share is a rule that sets gres.conf's files aside.
    yield ok("; ".join(matches) + (f": {reasons.pop()}" if len(reasons) == 1 < len(matches) else ""))
