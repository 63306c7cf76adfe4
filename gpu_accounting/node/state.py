"""What a node remembers between hooks. Losing it costs precision, never the hook."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpu_accounting import files
from gpu_accounting.core.fields import Fields
from gpu_accounting.node import snapshot as snapshots
from gpu_accounting.node.environment import Job
from gpu_accounting.node.snapshot import Snapshot

_VERSION = 1
_PROLOGS = "prologs"  # the shell front looks here too
_HARVESTS = "harvests"
_STUCK = "stuck"
_REFUSALS = "refusals"
_ASKED = "asked"
_PROLOG_LIMIT = 1000


class Visit(NamedTuple):
    """A hook's look at some GPUs on behalf of one run."""

    job_id: int
    run: int | None
    devices: tuple[str, ...]
    snapshots: tuple[Snapshot, ...]


class NodeState:
    def __init__(self, state_dir: str, job: Job) -> None:
        self._state_dir = state_dir
        self._directories: dict[str, str] = {}
        self._prefix = f"{files.safe_name(job.cluster)}.{files.safe_name(job.node)}."
        # A reboot ends every run and empties the driver, so nothing from before it is believed.
        self._boot = boot_id()
        self._turn = ""

    def prolog(self, job: Job) -> Visit | None:
        visit = self._read(_PROLOGS, str(job.job_id))
        return visit if visit and (visit.run == job.run or None in (visit.run, job.run)) else None

    def prolog_before_reboot(self, job: Job) -> Visit | None:
        """The run's Prolog, if the node has restarted since. Its snapshots no longer compare with any."""
        visit = self._read(_PROLOGS, str(job.job_id), this_boot=False)
        return visit if visit and (visit.run == job.run or None in (visit.run, job.run)) else None

    def open_prologs(self) -> list[Visit]:
        return self._read_all(_PROLOGS)

    def save_prolog(self, visit: Visit) -> None:
        self._write(_PROLOGS, str(visit.job_id), visit)
        # A run whose Epilog never came leaves its file behind.
        keys = sorted(self._keys(_PROLOGS), key=lambda key: (len(key), key))
        for place, key in enumerate(keys):
            if place < len(keys) - _PROLOG_LIMIT or self._read(_PROLOGS, key) is None:
                files.remove(self._path(_PROLOGS, key))

    def close_prolog(self, job: Job) -> None:
        files.remove(self._path(_PROLOGS, str(job.job_id)))

    def last_harvests(self) -> list[Visit]:
        """For each GPU, what the last Epilog there saw."""
        return self._read_all(_HARVESTS)

    def save_harvest(self, visit: Visit) -> None:
        for snapshot in visit.snapshots:
            if snapshot.identity.uuid and snapshot.processes is not None:
                key = files.safe_name(snapshot.identity.uuid)
                self._write(_HARVESTS, key, visit._replace(snapshots=(snapshot,)))

    def note_refusals(self, found: Iterable[Snapshot]) -> None:
        """For the doctor, which changes nothing and so cannot try the mode itself."""
        for snapshot in found:
            if snapshot.mode_refused and snapshot.identity.uuid:
                with contextlib.suppress(OSError):
                    path = os.path.join(self._directory(_REFUSALS), files.safe_name(snapshot.identity.uuid))
                    files.write(path, f"{self._boot} {snapshot.problem}".encode())

    def take_turn_to_ask(self, turns_a_minute: int) -> bool:
        """Each turn is a file, and is free again a minute after it was last written."""
        for turn in range(turns_a_minute):
            path = self._path(_ASKED, str(turn))
            with contextlib.suppress(FileNotFoundError):
                if 0 <= time.time() - os.stat(path).st_mtime < 60:
                    continue
            files.write(path, b"")
            self._turn = path
            return True
        return False

    def give_back_turn_to_ask(self) -> None:
        files.remove(self._turn)

    def note_stuck_child(self, pid: int, gpus: Iterable[int]) -> None:
        """`gpus` are the NVML indexes of those that it was waiting for."""
        with contextlib.suppress(OSError):
            files.write(self._path(_STUCK, "-".join(map(str, [pid, _birth(str(pid)), *gpus]))), b"")

    def stuck_children(self) -> list[set[int]]:
        """For each abandoned child that the driver still holds, the GPUs that it waits for."""
        children = []
        with contextlib.suppress(OSError, ValueError):
            for key in self._keys(_STUCK):
                pid, birth, *gpus = key.split("-")
                if birth and _birth(pid) == birth:
                    children.append(set(map(int, gpus)))
                else:
                    files.remove(self._path(_STUCK, key))
        return children

    def _directory(self, kind: str) -> str:
        if kind not in self._directories:
            parent = files.own_directory(self._state_dir)
            self._directories[kind] = files.own_directory(os.path.join(parent, kind))
        return self._directories[kind]

    def _path(self, kind: str, key: str) -> str:
        return os.path.join(self._directory(kind), self._prefix + key)

    def _keys(self, kind: str) -> list[str]:
        names = files.names(self._directory(kind))
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def _write(self, kind: str, key: str, visit: Visit) -> None:
        values: dict[str, Any] = {"v": _VERSION, "boot": self._boot, **visit._asdict()}
        values["snapshots"] = list(map(snapshots.encode, visit.snapshots))
        files.remove(self._path(kind, key))  # a rename over a file makes ext4 write to disk at once
        files.write(self._path(kind, key), json.dumps(values).encode())

    def _read_all(self, kind: str) -> list[Visit]:
        try:
            return [visit for key in self._keys(kind) if (visit := self._read(kind, key))]
        except OSError:
            return []

    def _read(self, kind: str, key: str, *, this_boot: bool = True) -> Visit | None:
        try:
            fields = Fields(json.loads(files.read(self._path(kind, key))))
            fields.require_version(_VERSION)
            if (fields.text("boot") == self._boot) != this_boot:
                return None
            return Visit(
                fields.integer("job_id"),
                fields.maybe_integer("run"),
                tuple(map(str, fields.items("devices"))),
                tuple(map(snapshots.decode, fields.items("snapshots"))),
            )
        except (OSError, ValueError):
            return None


def refusal(state_dir: str, uuid: str) -> str | None:
    """Why a hook could not switch a GPU's accounting on, since the node started."""
    try:
        text = files.read(os.path.join(state_dir, _REFUSALS, files.safe_name(uuid))).decode(errors="replace")
    except OSError:
        return None
    boot, _, problem = text.partition(" ")
    return problem if boot == boot_id() else None


def boot_id() -> str:
    return _read_proc("/proc/sys/kernel/random/boot_id").strip()


def _read_proc(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _birth(pid: str) -> str:
    """When the process started, which tells it from a later one with its pid; empty if it is gone."""
    fields = _read_proc(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if not fields or (fields[0], fields[17]) == ("Z", "1"):  # a zombie with no thread left in the driver
        return ""
    return fields[19]
