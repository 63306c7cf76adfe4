"""The processes that carry one trial's load. None outlives the trial."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_accounting.admin.selftest import load
from gpu_accounting.admin.selftest.recording import LOAD, Load, TrialLoad
from gpu_accounting.errors import SourceError

_KILL_SECONDS = 10


class DeclinedError(Exception):
    """The GPU's settings do not allow this load."""


class Workers:
    def __init__(self, order: TrialLoad) -> None:
        self._order = order
        self._said: dict[subprocess.Popen[bytes], bytes] = {}
        self._heard_at = time.monotonic()

    def start(self, uuid: str) -> None:
        order = self._order
        asked = {"percent": order.percent, "seconds": order.seconds, "mib": order.mib, "uuid": uuid}
        asked.update(company=order.together > 1, repeat=order.repeat)
        for _ in range(order.together):
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", load.__file__, json.dumps(asked)],
                # CUDA then starts no other GPU, and its order of them does not matter.
                env={**os.environ, "CUDA_VISIBLE_DEVICES": uuid},
                stdin=subprocess.PIPE if order.repeat == 1 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self._said[child] = b""
            assert child.stdout
            os.set_blocking(child.stdout.fileno(), False)

    def loads(self) -> list[Load] | None:
        """What each process did, once all have said so. They stay on the GPU until they are dismissed."""
        said = [report for child in self._said for report in self._listen(child)]
        if len(said) < self._order.processes:
            self._require_progress()
            return None
        busy = fair_shares([report["spans"] for report in said]) if self._order.together > 1 else None
        loads = list(map(LOAD.read, said))
        return [one._replace(busy_seconds=busy[i]) for i, one in enumerate(loads)] if busy else loads

    def dismiss(self) -> bool:
        """Let them exit. Whether all have."""
        for child in self._said:
            if child.stdin:
                child.stdin.close()
        self._require_progress()
        return all(child.poll() is not None for child in self._said)

    def kill(self) -> None:
        for child in self._said:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
        until = time.monotonic() + _KILL_SECONDS
        for child in self._said:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0, until - time.monotonic()))
            for pipe in filter(None, (child.stdin, child.stdout)):
                pipe.close()
        if stuck := [str(child.pid) for child in self._said if child.poll() is None]:
            raise SourceError(f"the driver does not let killed process {', '.join(stuck)} go", "see dmesg")

    def _listen(self, child: subprocess.Popen[bytes]) -> list[dict[str, Any]]:
        assert child.stdout
        status = child.poll()  # before reading, so that its last words are not missed
        if chunk := child.stdout.read():
            self._said[child] += chunk
            self._heard_at = time.monotonic()
        lines = self._said[child].decode(errors="replace").split("\n")[:-1]
        reports = [json.loads(line) for line in lines if line.startswith('{"')]
        for report in reports:
            if "declined" in report:
                raise DeclinedError(report["declined"])
            if "error" in report:
                raise SourceError(f"cannot load the GPU: {report['error']}")
        if status is not None and len(reports) < self._order.repeat:
            if status == -signal.SIGALRM:
                raise _hung()
            words = [line for line in lines if not line.startswith('{"')] or [f"exit status {status}"]
            raise SourceError(f"a load on the GPU died ({words[-1]})", "see dmesg")
        return reports

    def _require_progress(self) -> None:
        if time.monotonic() > self._heard_at + self._order.seconds + load.GRACE_SECONDS:
            raise _hung()


def _hung() -> SourceError:
    return SourceError("CUDA does not answer", "see dmesg, and check that nvidia-smi works")


@contextlib.contextmanager
def started(order: TrialLoad, uuid: str) -> Iterator[Workers]:
    workers = Workers(order)
    try:
        workers.start(uuid)
        yield workers
    finally:
        workers.kill()


def fair_shares(spans: Sequence[Sequence[Sequence[int]]]) -> list[float]:
    """Each process's busy seconds, from its kernels' spans in ns.

    A span includes the turns that others had meanwhile, so each moment is divided among those that cover it.
    """
    edges = sorted(
        (at, owner, step)
        for owner, own in enumerate(spans)
        for span in own
        for at, step in zip(span, (1, -1))
    )
    shares, active, last = [0.0] * len(spans), [0] * len(spans), 0
    for at, owner, step in edges:
        for place, count in enumerate(active):
            if count and at > last:
                shares[place] += (at - last) / sum(active) / 1e9
        active[owner] += step
        last = at
    return shares
