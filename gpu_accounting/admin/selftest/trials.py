"""Run the trials on one GPU, and keep what the driver says. Nothing is judged here."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from gpu_accounting import __version__
from gpu_accounting.admin import local
from gpu_accounting.admin.selftest import allocation, checks, choice, interrupts, workers
from gpu_accounting.admin.selftest.recording import Order, Recording, Sample, Trial
from gpu_accounting.core.errors import GpuAccountingError
from gpu_accounting.node import namespace, nvml
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.survey import Inventory

SHORT_PROCESSES = 200
ALLOCATION_MIB = 1024
_ONLY_ACCOUNTING = ("together", "brief", "many")
_POLL_SECONDS = 0.01
_SETTLE_SECONDS = 5
_Answer = TypeVar("_Answer")


def plan(seconds: float, total_mib: int | None) -> list[Order]:
    """Memory comes first, while no earlier load can still be letting go of any."""
    mib = min(ALLOCATION_MIB, (total_mib or 4 * ALLOCATION_MIB) // 8 * 2)
    return [
        *(Order("memory", 0, min(seconds, 2), size) for size in (0, mib)),
        *(Order("duty", percent, seconds) for percent in (0, 25, 50, 100)),
        *(Order("together", 100, seconds, together=count) for count in (2, 4)),
        *(Order("brief", 100, seconds * part / 60) for part in (1, 2, 4, 8, 16)),
        Order("many", 5, 0.001, repeat=SHORT_PROCESSES),
    ]


def run(
    wanted: str | None,
    seconds: float,
    kinds: Collection[str],
    enable_accounting: bool,
    warn: Callable[[str], None],
    announce: Callable[[str], None],
) -> tuple[Recording, GpuAccountingError | None]:
    """All that was recorded, and what cut the trials short, if anything did."""
    with interrupts.deferred() as pause:
        bench = _Bench(None if wanted is None else choice.gpu_name(wanted), pause)
        trials, failure = [], None
        with local.accounting([bench.device], enable_accounting, warn) as [first]:
            facts = _facts(bench.device)
            orders = [one for one in plan(seconds, first.identity.memory_total_mib) if one.kind in kinds]
            try:
                for number, order in enumerate(orders, 1):
                    announce(f"Trial {number} of {len(orders)}: {checks.title(order)}")
                    trials.append(bench.trial(order))
            except GpuAccountingError as error:
                failure = error
    facts["longest_seconds"] = bench.longest_seconds
    return Recording(facts, first, tuple(trials), str(failure) if failure else None), failure


def _facts(device: nvml.Device) -> dict[str, Any]:
    return {
        "version": __version__,
        "driver": local.ask(nvml.driver_version),
        "persistence": local.ask(device.persistent),
        "root": os.geteuid() == 0,
        "pid_namespace": namespace.own(),
        "pid": os.getpid(),
        "kernel": f"{os.uname().release} {os.uname().machine}",
        "uptime_seconds": float(Path("/proc/uptime").read_text().split()[0]),
    }


class _Bench:
    def __init__(self, wanted: str | None, pause: interrupts.Pause) -> None:
        self._pause = pause
        self.longest_seconds: dict[str, float] = {}
        self._inventory: Inventory = self._timed("init", local.open_inventory)
        self.device = choice.choose(self._inventory, wanted, pause)

    def _timed(self, name: str, call: Callable[[], _Answer]) -> _Answer:
        start = time.monotonic()
        answer = call()
        self.longest_seconds[name] = max(self.longest_seconds.get(name, 0), time.monotonic() - start)
        return answer

    def _snapshot(self) -> Snapshot:
        return self._timed(
            "snapshot", lambda: local.ask(lambda: self.device.snapshot(enable_accounting=False))
        )

    def _sample(self, own: int) -> Sample:
        """`own` is how many processes may be ours. They are counted, since a container numbers them anew."""
        power_watts = self._snapshot().power_watts
        gauge = self._timed("gauge", lambda: local.ask(self.device.gauge))
        count = None if gauge.processes is None else len(gauge.processes)
        if (count or 0) > own:
            raise choice.InUseError({self.device: "another process has come"})
        return Sample(time.time(), gauge.utilization, gauge.memory_used_mib, power_watts, count)

    def trial(self, order: Order) -> Trial:
        self._pause(0)
        if reason := allocation.why_taken(self.device, self._inventory.cards):
            raise choice.InUseError({self.device: reason})
        before = self._snapshot()
        if before.processes is None and order.kind in _ONLY_ACCOUNTING:
            return Trial(order, before, before)
        # In a series, the driver may still list one process when the next has begun.
        own = order.together + (order.repeat > 1)
        interval = 1 if order.repeat > 1 else min(0.5, order.seconds / 10)
        try:
            with workers.started(order, str(self.device.uuid)) as crew:
                samples, due = [], 0.0
                while (loads := crew.loads()) is None:
                    if time.monotonic() >= due:
                        samples.append(self._sample(own))
                        due = time.monotonic() + interval
                    self._pause(_POLL_SECONDS)
                samples.append(self._sample(own))
                while not crew.dismiss():
                    self._pause(_POLL_SECONDS)
        except workers.DeclinedError as reason:
            return Trial(order, before, before, skipped=str(reason))
        after, settle_seconds = self._settled(before)
        return Trial(order, before, after, tuple(loads), tuple(samples), settle_seconds)

    def _settled(self, before: Snapshot) -> tuple[Snapshot, float | None]:
        """The snapshot in which the trial's processes have ended, and how long that took; None if never."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            after = self._snapshot()
            running = after.running - before.running
            listed = local.ask(self.device.gauge).processes
            if not listed and not any(p.pid in running for p in checks.with_context(after.processes or ())):
                return after, waited
            if waited > _SETTLE_SECONDS:
                return after, None
            self._pause(_POLL_SECONDS)
