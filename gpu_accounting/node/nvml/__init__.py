"""The one gateway to NVML. Any call here may hang for ever."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pynvml

from gpu_accounting.core import arithmetic, notes
from gpu_accounting.core.errors import SourceError
from gpu_accounting.core.record import Identity, Process
from gpu_accounting.node import namespace
from gpu_accounting.node.gres import Card
from gpu_accounting.node.nvml import binding
from gpu_accounting.node.nvml.binding import ABSENT, MIB, NOT_AVAILABLE, available, describe, mib, watts
from gpu_accounting.node.snapshot import Gauge, Snapshot

if TYPE_CHECKING:
    from gpu_accounting.node.nvml.gpm import Meter
    from gpu_accounting.node.nvml.history import History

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
        self._limit_watts = (
            None
            if is_slice
            else watts(
                self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, needed=False)
                or self._ask(pynvml.nvmlDeviceGetPowerManagementLimit, needed=False)
            )
        )

    @property
    def card(self) -> Card:
        return Card(self._index or 0, self._minor, self._name, self._mig, self._limit_watts)

    @property
    def outline(self) -> Identity:
        """What is known of it without another call."""
        return Identity(self._index, self._minor, self.uuid, name=self._name)

    def _ask(self, function: Callable[..., Any], *arguments: Any, needed: bool = True) -> Any:
        try:
            value = function(self._handle, *arguments)
        except pynvml.NVMLError as error:
            self.is_lost |= error.value in _LOST
            if needed and error.value not in ABSENT:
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
        snapshot = Snapshot(identity, time.time(), uptime=_uptime())
        if self._mig:  # the card's energy is no one job's
            snapshot = snapshot._replace(notes=frozenset({notes.MIG}))
        else:
            snapshot = snapshot._replace(
                energy_millijoules=available(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)),
                power_watts=watts(self._ask(pynvml.nvmlDeviceGetPowerUsage, needed=False)),
            )
            snapshot = self._accounting(snapshot, enable_accounting, last)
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
        live = self._live()
        memory = None if brief and live else self._ask(binding.memory, needed=False)
        if live and self._mps_servers(live):
            live.update(self._live("nvmlDeviceGetMPSComputeRunningProcesses") or {})
        return Gauge(
            rates.gpu if rates and rates.gpu <= 100 else None,
            mib(memory.used) if memory and memory.total else None,
            live,
        )

    def _live(self, function: str = "nvmlDeviceGetComputeRunningProcesses") -> dict[int, int | None] | None:
        """The MiB that each living process holds."""
        found = self._ask(binding.running_processes, function, driver_version(), needed=False)
        return None if found is None else dict(found)

    def history(self) -> History:
        from gpu_accounting.node.nvml.history import History

        return History(None if self._mig else self._handle)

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
        return self.outline._replace(
            serial=self._ask(pynvml.nvmlDeviceGetSerial, needed=False) or None,
            memory_total_mib=total_bytes // MIB if total_bytes else None,
            power_limit_watts=self._limit_watts,
            driver_version=driver_version(),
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
                unsupported = getattr(error.__cause__, "value", None) in ABSENT
                note = notes.UNSUPPORTED if unsupported else notes.ACCOUNTING_OFF
                return unknown(note, str(error))._replace(mode_refused=True)
            # The records are listed all the same, since those of finished processes outlive the mode.
            snapshot = snapshot._replace(switched_on=True)
        elif mode == 0:
            return unknown(notes.ACCOUNTING_OFF)
        # Asked first, so that a process that starts meanwhile does not seem to lack a record.
        live = self._live() or {}
        pids = None if mode is None else self._ask(pynvml.nvmlDeviceGetAccountingPids)
        if pids is None:
            return unknown(notes.NVML_ERROR if len(self._failures) > failures else notes.UNSUPPORTED)
        snapshot = self._processes(snapshot, pids, last)
        if not snapshot.finished and self._hides_finished_processes():
            return unknown(
                notes.PID_NAMESPACE, "this driver hides finished processes from a PID namespace"
            )._replace(processes=None)
        servers = self._mps_servers(live)
        unaccounted = (
            frozenset() if servers else frozenset(live) - set(pids)
        )  # a server has its clients' work
        return snapshot._replace(mps_servers=servers, unaccounted=unaccounted)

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
        stats = self._ask(binding.accounting_stats, pid, driver_version())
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
        process = Process(
            pid,
            start_us,
            milliseconds,
            busy,
            memory_busy,
            mib(stats.maxMemoryUsage),
            exact_utilization=binding.exact_utilization(stats),
        )
        return arithmetic.without_false_peak(process), is_running

    def refresh(self, last: Snapshot, *, lightly: bool = False) -> Snapshot | None:
        """The `last` snapshot brought up to date in a few calls, if no process has begun or ended since.

        Done `lightly`, the list of pids is taken as proof of that, and the running processes only grow older.
        """
        processes, at, uptime = last.processes, time.time(), _uptime()
        if processes is None or last.incomplete or last.problem:
            return None
        energy = available(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, needed=False))
        if self._ask(pynvml.nvmlDeviceGetAccountingPids, needed=False) != self._listed:
            return None
        now = last._replace(at=at, uptime=uptime, energy_millijoules=energy)
        settled = len(processes) - len(last.running)
        if lightly:
            aged = (Process(p.pid, p.start_us, _age_ms(p.start_us, at), *p[3:]) for p in processes[settled:])
            return now._replace(processes=(*processes[:settled], *aged))
        # The newest finished record is read too, since a reuse of its pid leaves the list as it was.
        living = []
        for before in processes[max(0, settled - 1) :]:
            process, is_running = self._process(before.pid, at) or (None, False)
            if process is None or process.key != before.key or is_running != (before.pid in last.running):
                return None
            if is_running:
                living.append(process)
        if len(living) != len(last.running):
            return None
        return now._replace(processes=(*processes[:settled], *living))

    def _mps_servers(self, live: dict[int, int | None]) -> frozenset[int]:
        pids = list(live)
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
    driver_version.cache_clear()
    # With this variable NVML lists MPS domains in place of GPUs. A command that we run may still need it.
    enumeration = os.environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError as error:
        raise SourceError(f"cannot start NVML: {describe(error)}") from error
    finally:
        if enumeration is not None:
            os.environ["NVML_MPS_DEVICE_ENUMERATION"] = enumeration


@functools.cache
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
        # Opening a GPU that has fallen off the bus often gives only "Unknown Error".
        kind = GpuLostError if error.value in (*_LOST, pynvml.NVML_ERROR_UNKNOWN) else SourceError
        raise kind(f"cannot open GPU {index}: {describe(error)}") from error


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _age_ms(start_us: int, at: float) -> int:
    return max(0, int(at * 1000) - start_us // 1000)


def _command(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/comm", "rb") as file:
            return file.read()
    except OSError:
        return b""
