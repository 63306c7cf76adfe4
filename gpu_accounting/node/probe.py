"""Run the survey in a child that can be abandoned: NVML can block where no signal reaches it."""

from __future__ import annotations

import contextlib
import json
import os
import select
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from gpu_accounting.core import notes
from gpu_accounting.core.record import Identity
from gpu_accounting.node import snapshot as snapshots
from gpu_accounting.node.environment import Job
from gpu_accounting.node.snapshot import Snapshot, unread
from gpu_accounting.node.state import NodeState

_SIGKILL = 9  # importing the signal module for it would cost every job a millisecond
_EXIT_SECONDS = 0.1
# Each abandoned child holds memory until the driver recovers, so their number must not grow with jobs.
STUCK_LIMIT = 8


class Probe(NamedTuple):
    """Reads a job's GPUs in time, whatever the driver does."""

    job: Job
    slurm_conf: str
    state: NodeState
    enable_accounting: bool
    started: float  # when Slurm ran the hook; monotonic, like until
    until: float
    meanwhile: Callable[[], object] = lambda: None  # work for the time in which the child starts NVML

    def read(self, devices: Sequence[str]) -> list[Snapshot]:
        # A Prolog that is late runs beside the job. What it failed to see dates from before the job began.
        began = time.time() - (time.monotonic() - self.started)
        return [
            found._replace(at=began) if found.processes is None else found for found in self._read(devices)
        ]

    def _read(self, devices: Sequence[str]) -> list[Snapshot]:
        if time.monotonic() >= self.until:
            return _unanswered(devices, notes.TIMEOUT, "the deadline had passed before NVML could be asked")
        stuck = self.state.stuck_children()
        if len(stuck) >= STUCK_LIMIT:
            return _unanswered(
                devices, notes.TIMEOUT, f"NVML was not asked: {len(stuck)} earlier calls still hang"
            )
        try:
            reader, writer = os.pipe()
            child = os.fork()
        except OSError as error:
            return _unanswered(devices, notes.NVML_ERROR, f"cannot start a process to ask NVML: {error}")
        if not child:
            self._be_child(devices, set().union(*stuck), writer)
        os.close(writer)
        self.meanwhile()
        said, finished = self._listen(reader)
        results = _results(devices, said, finished)
        if not _ended(child):
            hung = {found.identity.index for found in results if notes.TIMEOUT in found.notes}
            self.state.note_stuck_child(child, [*said.get("silent", ()), *(i for i in hung if i is not None)])
        return results

    def _listen(self, reader: int) -> tuple[dict[int | str, Any], bool]:
        """The child's last word on each subject, and whether it came to an end."""
        output = b""
        finished = False
        while not finished and select.select([reader], [], [], max(0, self.until - time.monotonic()))[0]:
            chunk = os.read(reader, 2**16)
            output += chunk
            finished = not chunk
        os.close(reader)
        return dict(map(json.loads, output.split(b"\n")[:-1])), finished

    def _be_child(self, devices: Sequence[str], avoid: set[int], writer: int) -> NoReturn:
        """Write lines of [subject, value]: the "silent" GPUs, each device's snapshot, and any "failure"."""
        try:
            # slurmd waits for the hook's output to close, and this process may never end.
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(null, descriptor)
            pipe = open(writer, "wb")  # noqa: SIM115

            def send(subject: int | str, value: object) -> None:
                pipe.write(json.dumps([subject, value]).encode() + b"\n")
                pipe.flush()

            try:
                _defer_ctypes_util()
                from gpu_accounting.node.gres import Layout
                from gpu_accounting.node.survey import Inventory, survey

                inventory = Inventory(self.until, avoid)
                send("silent", inventory.silent)
                survey(
                    inventory,
                    devices,
                    Layout.read(self.slurm_conf, self.job.node),
                    self.enable_accounting,
                    self.until,
                    lambda place, snapshot: send(place, snapshots.encode(snapshot)),
                    before_23_02=self.job.start is None,
                )
                send("failure", None)
            except Exception as error:
                send("failure", str(error) or repr(error))
        finally:
            os._exit(0)


def _defer_ctypes_util() -> None:
    """pynvml imports find_library and never calls it. What that pulls in takes as long as pynvml itself."""

    def find_library(name: str) -> str | None:
        del sys.modules["ctypes.util"]
        from ctypes import util

        return util.find_library(name)

    deferred = type(sys)("ctypes.util")
    vars(deferred)["find_library"] = find_library
    sys.modules.setdefault("ctypes.util", deferred)


def _unanswered(devices: Sequence[str], note: str, problem: str) -> list[Snapshot]:
    return [unread(Identity(uuid=None if name.isdigit() else name), note, problem) for name in devices]


def _results(devices: Sequence[str], said: dict[int | str, Any], finished: bool) -> list[Snapshot]:
    failure = said.get("failure", "the process that asked NVML died") if finished else None
    results = _unanswered(
        devices, notes.NVML_ERROR if failure else notes.TIMEOUT, failure or "NVML did not answer in time"
    )
    for place, blank in enumerate(results):
        if place in said:
            answer = snapshots.decode(said[place])
            cut_short = failure and notes.TIMEOUT in answer.notes
            results[place] = blank._replace(identity=answer.identity) if cut_short else answer
    return results


def _ended(child: int) -> bool:
    """Kill the child and reap it. False if the driver will not let it go."""
    give_up = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.kill(child, _SIGKILL)
        while not os.waitpid(child, os.WNOHANG)[0]:
            if time.monotonic() > give_up:
                return False
            time.sleep(0.0005)
    return True
