"""The pipes to nodes' agents. Nothing here waits for one without a limit."""

from __future__ import annotations

import contextlib
import os
import select
import tempfile
import time
from collections.abc import Sequence

from gpu_accounting.errors import SourceError
from gpu_accounting.node import live_agent
from gpu_accounting.node.live_protocol import Decoder, NodeReading, Question, encode_question
from gpu_accounting.system import timeouts

GPU_TIMEOUT_SECONDS = 2.0  # for one GPU
_FIRST_SECONDS, _LATER_SECONDS = 30, 10


class AgentPipe:
    """The agents of some nodes, behind one pair of pipes."""

    def __init__(self, nodes: Sequence[str], question: Question) -> None:
        self.nodes = nodes
        self.readings: dict[str, NodeReading] = {}
        self.awaited = set(nodes)
        self.is_open = False
        self.asked = 0
        self._question = encode_question(question)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._said_before = ""
        self._decoder = Decoder(nodes)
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
            self._errors.write(f"cannot run {error.filename or 'an agent'}: {error.strerror}".encode())
        except SourceError as error:
            self._errors.write(str(error).encode())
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
        """Ask for the next reading. A node that was late is not waited for again."""
        if self.asked and self.is_open:
            self.awaited = set(self.nodes) - self.awaited
            self._send(b"\n")
        self.asked += 1

    def receive(self) -> None:
        output = os.read(self._output, 2**16)
        for reading in self._decoder.feed(output):
            self.readings[reading.record.node] = reading
            self.awaited.discard(reading.record.node)
        self.awaited -= self._decoder.gone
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
        """End the agents' input, at which they leave. So they also do if this process is killed."""
        if self.is_open:
            self.is_open = False
            os.close(self._input)
            self._reap()
            os.close(self._output)


class LocalPipe(AgentPipe):
    """This node's agent. It is a child, because a process that hangs in the driver may be unable to exit."""

    _pid = 0

    def _spawn(self, stdin: int, stdout: int) -> None:
        streams = [stdin, stdout, self._errors.fileno()]
        self._pid = timeouts.start_child(self._serve, own_session=True, streams=streams)

    def _serve(self) -> None:
        os.closerange(3, 1024)  # as far as select reaches
        live_agent.serve(self.nodes[0])

    def _reap(self) -> None:
        if self._pid:
            timeouts.end_child(self._pid)


def collect(pipes: Sequence[AgentPipe]) -> None:
    """Leave in each feed's `readings` what its nodes have said since the last call, and nothing older."""
    first = any(not pipe.asked for pipe in pipes)
    for pipe in pipes:
        pipe.readings = {}
    until = time.monotonic() + (_FIRST_SECONDS if first else _LATER_SECONDS)
    while not first and time.monotonic() < until and _receive([pipe for pipe in pipes if pipe.is_open], 0):
        pass
    for pipe in pipes:
        pipe.ask()
    while (waiting := [f for f in pipes if f.is_open and f.awaited]) and time.monotonic() < until:
        _receive(waiting, until - time.monotonic())
    for pipe in pipes:
        pipe.awaited = set(pipe.nodes) - set(pipe.readings)


def _receive(pipes: Sequence[AgentPipe], seconds: float) -> bool:
    ready = select.select(pipes, [], [], max(0, seconds))[0]
    for pipe in ready:
        pipe.receive()
    return bool(ready)
