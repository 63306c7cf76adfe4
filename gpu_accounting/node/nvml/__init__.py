"""The one gateway to NVML. Any call here may hang for ever."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pynvml

from gpu_accounting.core import notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.record import Identity, Process
from gpu_accounting.node import namespace
from gpu_accounting.node.gres import Card
from gpu_accounting.node.nvml.binding import (
    MIB,
    NOT_AVAILABLE,
    accounting_stats,
    available,
    describe,
    mib,
    watts,
)
from gpu_accounting.node.snapshot import Gauge, Snapshot

if TYPE_CHECKING:
    from gpu_accounting.node.nvml.gpm import Meter

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


class GpuLostError(SourceError):
    """It has fallen off the bus, or needs a reset."""


class Device:
    """A GPU or a MIG slice. What cannot be read of it is None, and `_failures` says why."""

    def __init__(self, handle: Any, index: int | None, parent: Device | None = None) -> None:
        self._handle = handle
        self._index = index
        self._parent = parent
        self._is_slice = is_slice = parent is not None
        self._failures: list[str] = []
        self._listed: list[int] = []
        self._servers: tuple[list[int], frozenset[int]] = [], frozenset()
        self.is_lost = False
        self.uuid: str | None = self._ask(pynvml.nvmlDeviceGetUUID)
        self._name: str | None = self._ask(pynvml.nvmlDeviceGetName)
        self._minor: int | None = None if is_slice else self._ask(pynvml.nvmlDeviceGetMinorNumber)
        self._mig = is_slice or bool((self._ask(pynvml.nvmlDeviceGetMigMode) or [0])[0])

    @property
    def card(self) -> Card:
        return Card(self._index or 0, self._minor, self._name, self._mig)

    @property
    def outline(self) -> Identity:
        """What is known of it without another call."""
        return Identity(self._index, self._minor, self.uuid, name=self._name)

    def _ask(self, function: Callable[..., Any], *arguments: Any, needed: bool = True) -> Any:
        try:
            value = function(self._handle, *arguments)
        except pynvml.NVMLError as error:
            self.is_lost |= error.value in _LOST
            if needed and error.value not in _ABSENT:
                self._failures.append(f"{function.__name__}: {describe(error)}")
            return None
        except UnicodeDecodeError as error:
            value = error.object
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def slices(self) -> list[Device]:
        count = self._ask(pynvml.nvmlDeviceGetMaxMigDeviceCount) if self._mig else 0
        handles = (
            self._ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, i, needed=False) for i in range(count or 0)
        )
        return [Device(handle, self._index, self) for handle in handles if handle]

    def set_accounting(self, on: bool) -> None:
        try:
            pynvml.nvmlDeviceSetAccountingMode(self._handle, int(on))
        except pynvml.NVMLError as error:
            raise SourceError(f"cannot set accounting on GPU {self._index}: {describe(error)}") from error

    def snapshot(self, *, enable_accounting: bool, last: Snapshot | None = None) -> Snapshot:
        """What cannot have changed since the `last` snapshot is not asked for again."""
        identity = last.identity if last else self._identity()
        snapshot = Snapshot(identity, time.time(), notes=frozenset({notes.MIG}))
        if not self._mig:
            snapshot = self._accounting(snapshot._replace(notes=frozenset()), enable_accounting, last)
        if not self._mig:  # in MIG mode the card's energy is no one job's
            snapshot = snapshot._replace(
                energy_millijoules=available(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)),
                power_watts=watts(self._ask(pynvml.nvmlDeviceGetPowerUsage, needed=False)),
            )
        found = set(snapshot.notes)
        if self._failures:
            found.add(notes.NVML_ERROR)
        elif not self._mig and None in (snapshot.energy_millijoules, snapshot.identity.memory_total_mib):
            found.add(notes.UNSUPPORTED)
        problem = "; ".join(filter(None, [snapshot.problem, *self._failures[:3]]))
        self._failures = []
        return snapshot._replace(notes=frozenset(found), problem=problem or None)

    def gauge(self, *, brief: bool = False) -> Gauge:
        """A `brief` one has the memory in use only if no process is seen to hold any."""
        if self._mig and not self._is_slice:
            return Gauge()
        rates = None if self._mig else self._ask(pynvml.nvmlDeviceGetUtilizationRates, needed=False)
        live = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses, needed=False)
        memory = None if brief and live else self._ask(pynvml.nvmlDeviceGetMemoryInfo, needed=False)
        if live and self._mps_servers(live) and hasattr(pynvml, "nvmlDeviceGetMPSComputeRunningProcesses"):
            live += self._ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, needed=False) or []
        return Gauge(
            rates.gpu if rates and rates.gpu <= 100 else None,
            mib(memory.used) if memory and memory.total else None,
            None if live is None else {process.pid: mib(process.usedGpuMemory) for process in live},
        )

    def meter(self) -> Meter:
        from gpu_accounting.node.nvml.gpm import Meter

        if not self._parent:
            return Meter(None if self._mig else self._handle)
        instance = self._ask(pynvml.nvmlDeviceGetGpuInstanceId, needed=False)
        # A GPU instance has one meter for all of its compute instances, which Slurm gives to different jobs.
        divided = re.search(r"\dc\.\d+g\.", self._name or "")
        return Meter(None if instance is None or divided else self._parent._handle, instance)

    def temperature_celsius(self) -> int | None:
        """CUDA 14 drops the older function, and older drivers and bindings lack the newer."""
        for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
            if hasattr(pynvml, name) and (degrees := self._ask(getattr(pynvml, name), 0, needed=False)):
                return int(degrees)
        return None

    def persistent(self) -> bool | None:
        mode = self._ask(pynvml.nvmlDeviceGetPersistenceMode, needed=False)
        return None if mode is None else bool(mode)

    def _identity(self) -> Identity:
        if self._mig and not self._is_slice:  # it stands for a slice that Slurm did not name
            return self.outline
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        total_bytes = available(memory.total) if memory else None
        limit = self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, needed=False) or self._ask(
            pynvml.nvmlDeviceGetPowerManagementLimit, needed=False
        )
        return self.outline._replace(
            serial=self._ask(pynvml.nvmlDeviceGetSerial, needed=False) or None,
            memory_total_mib=total_bytes // MIB if total_bytes else None,
            power_limit_watts=None if self._is_slice else watts(limit),
        )

    def _accounting(self, snapshot: Snapshot, enable: bool, last: Snapshot | None) -> Snapshot:
        def unknown(note: str, problem: str | None = None) -> Snapshot:
            return snapshot._replace(notes=frozenset({note}), problem=problem)

        failures = len(self._failures)
        mode = self._ask(pynvml.nvmlDeviceGetAccountingMode)
        if mode == 0 and enable:
            try:
                self.set_accounting(True)
            except SourceError as error:
                unsupported = getattr(error.__cause__, "value", None) in _ABSENT
                return unknown(notes.UNSUPPORTED if unsupported else notes.ACCOUNTING_OFF, str(error))
            return snapshot._replace(processes=(), switched_on=True, mps_servers=self._mps_servers())
        if mode == 0:
            return unknown(notes.ACCOUNTING_OFF)
        pids = None if mode is None else self._ask(pynvml.nvmlDeviceGetAccountingPids)
        if pids is None:
            return unknown(notes.NVML_ERROR if len(self._failures) > failures else notes.UNSUPPORTED)
        snapshot = self._processes(snapshot, pids, last)
        if not snapshot.finished and self._hides_finished_processes():
            return unknown(
                notes.PID_NAMESPACE, "this driver hides finished processes from a PID namespace"
            )._replace(processes=None)
        return snapshot._replace(mps_servers=self._mps_servers())

    def _processes(self, snapshot: Snapshot, pids: list[int], last: Snapshot | None) -> Snapshot:
        finished = {process.pid: process for process in last.finished} if last else {}
        processes, running = [], set()
        unchanged: dict[int, Process] = {}
        # A pid that is listed twice has a finished and a live record, and only the first can be read.
        for pid in reversed(dict.fromkeys(pids)):
            if pid in unchanged:
                processes.append(unchanged[pid])
            elif found := self._process(pid, snapshot.at):
                processes.append(found[0])
                if found[1]:
                    running.add(pid)
                # The list is in order of exit, so nothing before a record that was there last time is new.
                elif finished.get(pid) == found[0]:
                    unchanged = finished
        self._listed = pids
        return snapshot._replace(
            processes=tuple(reversed(processes)),
            running=frozenset(running),
            incomplete=len(processes) < len(pids),
        )

    def _process(self, pid: int, at: float) -> tuple[Process, bool] | None:
        """Its record, and whether it is running."""
        stats = self._ask(accounting_stats, pid)
        if stats is None:
            return None
        start_us, milliseconds, is_running = stats.startTime, stats.time, bool(stats.isRunning)
        if NOT_AVAILABLE in (start_us, milliseconds):
            return None
        if is_running:
            milliseconds = _age_ms(start_us, at)
        busy, memory_busy = (
            share if share <= 100 else None for share in (stats.gpuUtilization, stats.memoryUtilization)
        )
        return Process(pid, start_us, milliseconds, busy, memory_busy, mib(stats.maxMemoryUsage)), is_running

    def refresh(self, last: Snapshot, *, lightly: bool = False) -> Snapshot | None:
        """The `last` snapshot brought up to date in a few calls, if no process has begun or ended since.

        Done `lightly`, the list of pids is taken as proof of that, and the running processes only grow older.
        """
        processes, at = last.processes, time.time()
        if processes is None or last.incomplete or last.problem:
            return None
        if self._ask(pynvml.nvmlDeviceGetAccountingPids, needed=False) != self._listed:
            return None
        settled = len(processes) - len(last.running)
        if lightly:
            aged = (Process(p.pid, p.start_us, _age_ms(p.start_us, at), *p[3:]) for p in processes[settled:])
            return last._replace(at=at, processes=(*processes[:settled], *aged))
        # The newest finished record is read too, since a reuse of its pid leaves the list as it was.
        living = []
        for before in processes[max(0, settled - 1) :]:
            process, is_running = self._process(before.pid, at) or (None, False)
            if process is None or process.key != before.key or is_running != (before.pid in last.running):
                return None
            living += [process] * is_running
        if len(living) != len(last.running):
            return None
        energy = available(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, needed=False))
        return last._replace(at=at, processes=(*processes[:settled], *living), energy_millijoules=energy)

    def _mps_servers(self, live: list[Any] | None = None) -> frozenset[int]:
        if live is None:
            live = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses, needed=False) or []
        pids = [process.pid for process in live]
        if pids != self._servers[0]:
            self._servers = (
                pids,
                frozenset(pid for pid in pids if _command(pid).startswith(b"nvidia-cuda-mps")),
            )
        return self._servers[1]

    def _hides_finished_processes(self) -> bool:
        return namespace.own() != namespace.HOST and namespace.driver_hides(
            driver_version() or namespace.FIRST_DRIVER_TO_HIDE
        )


def start() -> int:
    """Initialise NVML, and return the number of GPUs that this process may see."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        raise SourceError(f"cannot start NVML: {describe(error)}") from error


def driver_version() -> str | None:
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def by_index(index: int) -> Device:
    """Lookup by index fails only for a lost GPU itself; by UUID it can fail when any GPU is lost."""
    try:
        return Device(pynvml.nvmlDeviceGetHandleByIndex(index), index)
    except pynvml.NVMLError as error:
        kind = GpuLostError if error.value in _LOST else SourceError
        raise kind(f"cannot open GPU {index}: {describe(error)}") from error


def _age_ms(start_us: int, at: float) -> int:
    return max(0, int(at * 1000) - start_us // 1000)


def _command(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/comm", "rb") as file:
            return file.read()
    except OSError:
        return b""
