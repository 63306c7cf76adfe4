"""Readers on this node and, through srun, on others. Nothing here waits for one without a limit."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from gpu_accounting.core import hostlist
from gpu_accounting.node.reading import Decoder, Question, Reading
from gpu_accounting.report.live import slurm

PATIENCE_SECONDS = 2.0  # for one GPU
_FIRST_SECONDS, _LATER_SECONDS, _EXIT_SECONDS = 30, 10, 3
_STEP = [
    "--overlap",
    "--job-name=gpu-report",
    "--ntasks-per-node=1",
    "--cpus-per-task=1",
    "--mem=0",
    "--mpi=none",
    "--chdir=/",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--no-kill",
    "--quiet",
]


class Feed:
    """The readers of some nodes, behind one pair of pipes."""

    def __init__(self, nodes: Sequence[str], question: Question) -> None:
        self.nodes = nodes
        self.readings: dict[str, Reading] = {}
        self.awaited = set(nodes)
        self.is_open = False
        self.asked = 0
        self._question = json.dumps(question).encode() + b"\n"
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._said_before = ""
        self._decoder = Decoder()
        self._start()

    def _spawn(self, stdin: int, stdout: int) -> None:
        raise NotImplementedError

    def _reap(self) -> None:
        raise NotImplementedError

    def _prepare_retry(self) -> bool:
        return False

    def _start(self) -> None:
        (stdin, self._input), (self._output, stdout) = os.pipe(), os.pipe()
        self.is_open = True
        try:
            self._spawn(stdin, stdout)
        except OSError as error:
            self._errors.write(f"cannot run {error.filename or 'a reader'}: {error.strerror}".encode())
        os.close(stdin)
        os.close(stdout)
        os.set_blocking(self._input, False)
        self._send(self._question)

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError, BlockingIOError):
            os.write(self._input, data)

    def fileno(self) -> int:
        return self._output

    def ask(self) -> None:
        """The question itself asks for the first reading. A node that was late is not waited for again."""
        if self.asked and self.is_open:
            self.awaited = set(self.nodes) - self.awaited
            self._send(b"\n")
        self.asked += 1

    def receive(self) -> None:
        output = os.read(self._output, 2**16)
        for reading in self._decoder.feed(output):
            if reading.record.node in self.nodes:
                self.readings[reading.record.node] = reading
                self.awaited.discard(reading.record.node)
        if not output:
            self.close()
            if self._prepare_retry():
                self._errors.truncate(0)
                self._errors.seek(0)
                self._start()

    def _said(self) -> str:
        self._errors.flush()
        return os.pread(self._errors.fileno(), 2**16, 0).decode(errors="replace").strip()

    @property
    def complaint(self) -> str:
        lines = (self._said() or self._said_before).splitlines()
        return lines[0 if lines[0].startswith("srun: error") else -1] if lines else ""

    def close(self) -> None:
        """A reader leaves when its input ends, as it also does if this process is killed."""
        if self.is_open:
            self.is_open = False
            os.close(self._input)
            self._reap()
            os.close(self._output)


class Local(Feed):
    """A child, because a process that hangs in NVML may not be able to exit."""

    _pid = 0

    def _spawn(self, stdin: int, stdout: int) -> None:
        self._pid = os.fork()
        if self._pid:
            return
        try:
            os.setsid()
            for target, source in enumerate([stdin, stdout, self._errors.fileno()]):
                os.dup2(source, target)
            os.closerange(3, 1024)  # as far as select reaches
            from gpu_accounting.node import reader

            reader.serve(self.nodes[0])
        except Exception as error:
            os.write(2, repr(error).encode())
        finally:
            os._exit(1)

    def _reap(self) -> None:
        give_up = time.monotonic() + 0.2
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < give_up:
                time.sleep(0.002)


class Step(Feed):
    """A step of the job. `requests` gives ways to ask for its GPUs on so many nodes, to be tried in turn."""

    _srun: subprocess.Popen[bytes] | None = None

    def __init__(
        self,
        nodes: Sequence[str],
        question: Question,
        job: Sequence[str],
        requests: Callable[[int], list[str]],
    ) -> None:
        self._job, self._reachable, self._requests = job, set(nodes), requests
        self._refusals = 0
        super().__init__(nodes, question)

    def _spawn(self, stdin: int, stdout: int) -> None:
        count = len(self._reachable)
        request = self._requests(count)[self._refusals]
        where = [f"--nodelist={hostlist.fold(self._reachable)}", f"--nodes={count}", f"--ntasks={count}"]
        # The nodes may have the command where this host has it, or only elsewhere on PATH.
        script = 'PATH="$0:$PATH"; exec gpu-report --serve-readings'
        beside = os.path.dirname(os.path.abspath(sys.argv[0]))
        self._srun = subprocess.Popen(
            ["srun", *self._job, *_STEP, *where, request, "/bin/sh", "-c", script, beside],
            env=slurm.environment(),
            stdin=stdin,
            stdout=stdout,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C would have it kill the step
        )

    def _prepare_retry(self) -> bool:
        if self.asked > 1:
            return False
        said = self._said()
        # One node that cannot be reached fails the whole step.
        if failed := self._reachable.intersection(re.findall(r"failed on node (\S+):", said)):
            self._reachable -= failed
            self.awaited -= failed
            self._said_before = said
            return bool(self._reachable)
        self._refusals += 1
        return "gres" in said.lower() and self._refusals < len(self._requests(len(self._reachable)))

    def _reap(self) -> None:
        if self._srun is None:
            return
        for stop in (self._srun.terminate, self._srun.kill):
            try:
                self._srun.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                stop()


def collect(feeds: Sequence[Feed]) -> None:
    """Leave in each feed's `readings` what its nodes have said since the last call, and nothing older."""
    first = any(not feed.asked for feed in feeds)
    for feed in feeds:
        feed.readings = {}
    while not first and _receive([feed for feed in feeds if feed.is_open], 0):
        pass
    for feed in feeds:
        feed.ask()
    until = time.monotonic() + (_FIRST_SECONDS if first else _LATER_SECONDS)
    while (waiting := [f for f in feeds if f.is_open and f.awaited]) and time.monotonic() < until:
        _receive(waiting, until - time.monotonic())
    for feed in feeds:
        feed.awaited = set(feed.nodes) - set(feed.readings)


def _receive(feeds: Sequence[Feed], seconds: float) -> bool:
    ready = select.select(feeds, [], [], max(0, seconds))[0]
    for feed in ready:
        feed.receive()
    return bool(ready)
