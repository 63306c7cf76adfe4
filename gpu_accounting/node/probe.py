"""Run the survey in a child that can be abandoned: NVML can block where no signal reaches it."""

from __future__ import annotations

import contextlib
import json
import os
import select
import time
from collections.abc import Sequence
from typing import NoReturn

from gpu_accounting.core import notes
from gpu_accounting.core.record import Identity
from gpu_accounting.node import snapshot as snapshots
from gpu_accounting.node.environment import Job
from gpu_accounting.node.snapshot import Snapshot, unread
from gpu_accounting.node.state import NodeState

_SIGKILL = 9  # the signal module costs more to import than this does to explain
_EXIT_SECONDS = 0.1
# Each abandoned child holds memory until the driver recovers, so their number must not grow with jobs.
STUCK_LIMIT = 8


class Probe:
    """Reads GPUs by `until` (monotonic), whatever the driver does."""

    def __init__(
        self, job: Job, slurm_conf: str, state: NodeState, enable_accounting: bool, until: float
    ) -> None:
        self._job = job
        self._slurm_conf = slurm_conf
        self._state = state
        self._enable_accounting = enable_accounting
        self._until = until

    def __call__(self, devices: Sequence[str]) -> list[Snapshot]:
        def without_answer(note: str, problem: str) -> list[Snapshot]:
            return [
                unread(Identity(uuid=None if name.isdigit() else name), note, problem) for name in devices
            ]

        if time.monotonic() >= self._until:
            return without_answer(notes.TIMEOUT, "the deadline had passed before NVML could be asked")
        if self._state.stuck_children() >= STUCK_LIMIT:
            return without_answer(
                notes.TIMEOUT, f"NVML was not asked: {STUCK_LIMIT} earlier calls still hang"
            )
        try:
            output, finished = self._ask_child(devices)
        except OSError as error:
            return without_answer(notes.NVML_ERROR, f"cannot start a process to ask NVML: {error}")
        messages = [json.loads(line) for line in output.split(b"\n")[:-1]]
        failure = next((text for place, text in messages if place is None), None)
        if finished:
            results = without_answer(notes.NVML_ERROR, failure or "the process that asked NVML died")
        else:
            results = without_answer(notes.TIMEOUT, "NVML did not answer in time")
        crashed = finished and failure != ""
        for place, values in messages:
            if place is not None:
                answer = snapshots.decode(values)
                cut_short = crashed and notes.TIMEOUT in answer.notes
                results[place] = results[place]._replace(identity=answer.identity) if cut_short else answer
        return results

    def _ask_child(self, devices: Sequence[str]) -> tuple[bytes, bool]:
        """What the child wrote, and whether it came to an end."""
        reader, writer = os.pipe()
        child = os.fork()
        if not child:
            self._be_child(devices, writer)
        os.close(writer)
        output = b""
        finished = False
        while not finished and select.select([reader], [], [], max(0, self._until - time.monotonic()))[0]:
            chunk = os.read(reader, 2**16)
            output += chunk
            finished = not chunk
        os.close(reader)
        os.kill(child, _SIGKILL)
        give_up = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(ChildProcessError):
            while not os.waitpid(child, os.WNOHANG)[0]:
                if time.monotonic() > give_up:
                    self._state.note_stuck_child(child)
                    break
                time.sleep(0.0005)
        return output, finished

    def _be_child(self, devices: Sequence[str], writer: int) -> NoReturn:
        """Write lines of [place, snapshot], and last [null, what went wrong or ""]."""
        try:
            # slurmd waits for the hook's output to close, and this process may never end.
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(null, descriptor)
            pipe = open(writer, "wb")  # noqa: SIM115

            def send(place: int | None, value: object) -> None:
                pipe.write(json.dumps([place, value]).encode() + b"\n")
                pipe.flush()

            try:
                from gpu_accounting.node.gres import Layout
                from gpu_accounting.node.survey import survey

                layout = Layout.read(self._slurm_conf, self._job.node)
                survey(
                    devices,
                    layout,
                    self._enable_accounting,
                    self._until,
                    lambda place, snapshot: send(place, snapshots.encode(snapshot)),
                    before_23_02=self._job.start is None,
                )
                send(None, "")
            except Exception as error:
                send(None, str(error) or repr(error))
        finally:
            os._exit(0)
