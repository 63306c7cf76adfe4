"""Find the GPUs that a job's devices name, and take a snapshot of each.

GPUs are asked in threads, so that one that hangs or is lost costs only itself.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from gpu_accounting.core import notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.record import Identity
from gpu_accounting.node import nvml
from gpu_accounting.node.gres import Card, Layout
from gpu_accounting.node.snapshot import Snapshot, unread

# A healthy GPU answers well within this, so calls overlap only when one is slow.
_PATIENCE_SECONDS = 0.1


def in_turn(tasks: Iterable[Callable[[], None]], until: float) -> None:
    """Run the tasks one after another, leaving behind any that is slow; return by `until` (monotonic)."""
    queue = list(tasks)[::-1]
    count = len(queue)

    def work() -> None:
        while True:
            try:
                task = queue.pop()
            except IndexError:
                return
            task()

    threads: list[threading.Thread] = []
    while queue and len(threads) < count:
        threads.append(threading.Thread(target=work, daemon=True))
        threads[-1].start()
        threads[-1].join(min(_PATIENCE_SECONDS, max(0, until - time.monotonic()) / count))
    for thread in threads:
        thread.join(max(0, until - time.monotonic()))


class Inventory:
    """The GPUs that this process can see, as far as they answer in time."""

    def __init__(self, until: float, avoid: Collection[int] = ()) -> None:
        self.count = nvml.start()
        self._devices: dict[int, nvml.Device] = {}
        self._slices: dict[int, list[nvml.Device]] = {}
        self._failures: dict[int, str] = {}
        self._lost = False
        halfway = (time.monotonic() + until) / 2
        in_turn((partial(self._open, index) for index in range(self.count) if index not in avoid), halfway)

    def _open(self, index: int) -> None:
        try:
            self._devices[index] = device = nvml.by_index(index)
            self._slices[index] = device.slices()
        except SourceError as error:
            self._failures[index] = str(error)
            self._lost |= isinstance(error, nvml.GpuLostError)

    def ping(self) -> None:
        """Ask each GPU something, so that `any_lost` knows."""
        for device in list(self._devices.values()):
            device.persistent()

    @property
    def any_lost(self) -> bool:
        return self._lost or any(device.is_lost for device in list(self._devices.values()))

    @property
    def silent(self) -> list[int]:
        return [index for index in range(self.count) if index not in {*self._devices, *self._failures}]

    @property
    def cards(self) -> list[Card]:
        devices = dict(self._devices)
        return [devices[i].card if i in devices else Card(i, None, None, False) for i in range(self.count)]

    def at(self, index: int) -> nvml.Device | Snapshot:
        """The GPU, or a snapshot that says why it cannot be read."""
        if index in self._devices:
            return self._devices[index]
        if index in self._failures or index >= self.count:
            problem = self._failures.get(index, f"NVML lists no GPU {index}")
            return unread(Identity(index), notes.NVML_ERROR, problem)
        return unread(Identity(index), notes.TIMEOUT, f"GPU {index} did not answer in time")

    def named(self, uuid: str) -> nvml.Device | Snapshot:
        """CUDA accepts any prefix of a UUID that names one device, and NVML does not."""
        devices = [
            *self._devices.values(),
            *(part for parts in list(self._slices.values()) for part in parts),
        ]
        matches = [device for device in devices if (device.uuid or "").lower().startswith(uuid.lower())]
        if len(matches) == 1:
            return matches[0]
        if uuid.startswith("MIG-"):
            # Old drivers name a slice MIG-<its GPU's UUID>/<instance>/<instance>.
            parents = [device.outline for device in devices if device.uuid == uuid[4:].partition("/")[0]]
            return unread(Identity(parents[0].index if parents else None, uuid=uuid), notes.MIG)
        problem = f"{len(matches)} of the GPUs that answered have the UUID {uuid}"
        return unread(Identity(uuid=uuid), notes.TIMEOUT if self.silent else notes.NVML_ERROR, problem)


def survey(
    inventory: Inventory,
    devices: Sequence[str],
    layout: Layout,
    enable_accounting: bool,
    until: float,
    report: Callable[[int, Snapshot], None],
    *,
    before_23_02: bool,
) -> None:
    """Call `report` with each device's place in `devices` and what is known of it, again as more is."""
    cards = inventory.cards
    numbers = [int(device) for device in devices if device.isdigit()]
    placements = dict(zip(numbers, layout.place(numbers, cards, before_23_02=before_23_02)))

    def find(device: str) -> nvml.Device | Snapshot:
        if not device.isdigit():
            return inventory.named(device)
        index, reason = placements[int(device)]
        if index is None:
            return unread(
                Identity(), notes.NVML_ERROR, f"cannot tell which GPU has GRES index {device}: {reason}"
            )
        return inventory.at(index)

    def read(place: int, device: nvml.Device) -> None:
        divisions = next(iter(layout.shares(device.card, cards).values()), None)
        snapshot = device.snapshot(enable_accounting=enable_accounting)
        report(place, snapshot._replace(divisions=divisions, unconstrained=layout.is_unconstrained))

    tasks = []
    for place, found in enumerate(map(find, devices)):
        if isinstance(found, Snapshot):
            report(place, found)
        else:
            report(place, unread(found.outline, notes.TIMEOUT, "NVML did not answer in time"))
            tasks.append(partial(read, place, found))
    in_turn(tasks, until)
