"""Run the trials on one GPU, and keep what the driver says. Nothing is judged here."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from gpu_accounting import __version__
from gpu_accounting.admin.selftest import allocation, checks, choice, interrupts, workers
from gpu_accounting.admin.selftest.recording import GpuSample, Recording, Trial, TrialLoad
from gpu_accounting.errors import GpuAccountingError
from gpu_accounting.gpu import local
from gpu_accounting.gpu.backend import Device
from gpu_accounting.gpu.inventory import Inventory
from gpu_accounting.gpu.nvidia import pid_namespace
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.system import proc

SHORT_PROCESSES = 200
ALLOCATION_MIB = 1024
_ONLY_ACCOUNTING = ("together", "brief", "many")
_POLL_SECONDS = 0.01
_SETTLE_SECONDS = 5
_Answer = TypeVar("_Answer")


def plan(seconds: float, total_mib: int | None) -> list[TrialLoad]:
    """Memory comes first, while no earlier load can still be letting go of any."""
    mib = min(ALLOCATION_MIB, (total_mib or 4 * ALLOCATION_MIB) // 8 * 2)
    return [
        *(TrialLoad("memory", 0, min(seconds, 2), size) for size in (0, mib)),
        *(TrialLoad("duty", percent, seconds) for percent in (0, 25, 50, 100)),
        *(TrialLoad("together", 100, seconds, together=count) for count in (2, 4)),
        *(TrialLoad("brief", 100, seconds * part / 60) for part in (1, 2, 4, 8, 16)),
        TrialLoad("many", 5, 0.001, repeat=SHORT_PROCESSES),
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
        with local.accounting(bench.inventory, [bench.device], enable_accounting, warn) as [first]:
            facts = _facts(bench.inventory, bench.device)
            orders = [one for one in plan(seconds, first.identity.memory_total_mib) if one.kind in kinds]
            try:
                for number, order in enumerate(orders, 1):
                    announce(f"Trial {number} of {len(orders)}: {checks.title(order)}")
                    trials.append(bench.trial(order))
            except GpuAccountingError as error:
                failure = error
    facts["longest_seconds"] = bench.longest_seconds
    return Recording(facts, first, tuple(trials), str(failure) if failure else None), failure


def _facts(inventory: Inventory, device: Device) -> dict[str, Any]:
    return {
        "version": __version__,
        "driver": local.ask(inventory.driver.version),
        "persistence": local.ask(device.persistent),
        "root": os.geteuid() == 0,
        "pid_namespace": pid_namespace.own_namespace(),
        "pid": os.getpid(),
        "kernel": f"{os.uname().release} {os.uname().machine}",
        "uptime_seconds": float(proc.read("uptime").split()[0]),
    }


class _Bench:
    def __init__(self, wanted: str | None, pause: interrupts.Pause) -> None:
        self._pause = pause
        self.longest_seconds: dict[str, float] = {}
        self.inventory: Inventory = self._timed("init", local.inventory)
        self.device = choice.choose(self.inventory, wanted, pause)

    def _timed(self, name: str, call: Callable[[], _Answer]) -> _Answer:
        start = time.monotonic()
        answer = call()
        self.longest_seconds[name] = max(self.longest_seconds.get(name, 0), time.monotonic() - start)
        return answer

    def _snapshot(self) -> Snapshot:
        return self._timed("snapshot", lambda: local.ask(self.device.snapshot))

    def _sample(self, own: int) -> GpuSample:
        """`own` is how many processes may be ours. They are counted, since a container numbers them anew."""
        power_watts = self._snapshot().power_watts
        gauge = self._timed("gauge", lambda: local.ask(self.device.gauge))
        count = None if gauge.processes is None else len(gauge.processes)
        if (count or 0) > own:
            raise choice.InUseError({self.device: "another process has come"})
        return GpuSample(time.time(), gauge.utilization, gauge.memory_used_mib, power_watts, count)

    def trial(self, order: TrialLoad) -> Trial:
        self._pause(0)
        if reason := allocation.why_taken(self.device, self.inventory.cards):
            raise choice.InUseError({self.device: reason})
        before = self._snapshot()
        if before.processes is None and order.kind in _ONLY_ACCOUNTING:
            return Trial(order, before, before)
        # In a series, the driver may still list one process when the next has begun.
        own = order.together + 1 if order.repeat > 1 else order.together
        interval = 1 if order.repeat > 1 else min(0.5, order.seconds / 10)
        try:
            with workers.started(order, str(self.device.outline.uuid)) as running:
                samples, due = [], 0.0
                while (loads := running.loads()) is None:
                    if time.monotonic() >= due:
                        samples.append(self._sample(own))
                        due = time.monotonic() + interval
                    self._pause(_POLL_SECONDS)
                samples.append(self._sample(own))
                while not running.dismiss():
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
