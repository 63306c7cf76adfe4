"""The pipes to nodes' readers. Nothing here waits for one without a limit."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import tempfile
import time
from collections.abc import Sequence

from gpu_accounting.core.errors import SourceError
from gpu_accounting.node.reading import Decoder, Question, Reading

PATIENCE_SECONDS = 2.0  # for one GPU
_FIRST_SECONDS, _LATER_SECONDS = 30, 10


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
            self._errors.write(f"cannot run {error.filename or 'a reader'}: {error.strerror}".encode())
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
        """The question itself asks for the first reading. A node that was late is not waited for again."""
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


def collect(feeds: Sequence[Feed]) -> None:
    """Leave in each feed's `readings` what its nodes have said since the last call, and nothing older."""
    first = any(not feed.asked for feed in feeds)
    for feed in feeds:
        feed.readings = {}
    until = time.monotonic() + (_FIRST_SECONDS if first else _LATER_SECONDS)
    while not first and time.monotonic() < until and _receive([feed for feed in feeds if feed.is_open], 0):
        pass
    for feed in feeds:
        feed.ask()
    while (waiting := [f for f in feeds if f.is_open and f.awaited]) and time.monotonic() < until:
        _receive(waiting, until - time.monotonic())
    for feed in feeds:
        feed.awaited = set(feed.nodes) - set(feed.readings)


def _receive(feeds: Sequence[Feed], seconds: float) -> bool:
    ready = select.select(feeds, [], [], max(0, seconds))[0]
    for feed in ready:
        feed.receive()
    return bool(ready)
