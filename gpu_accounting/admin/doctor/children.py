"""Run work in children that can be abandoned: the driver or a dead mount can block beyond any signal."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, NoReturn, TypeVar

T = TypeVar("T")
_EXIT_SECONDS = 0.1


class Child(Generic[T]):
    """Collects what `work` yields in a process of its own."""

    def __init__(self, work: Callable[[], Iterable[T]], until: float) -> None:
        self.items: list[T] = []
        self.ended = False
        self.pipe, writer = Pipe(duplex=False)
        self._pid = os.fork()
        if not self._pid:
            _serve(work, writer, until)
        writer.close()

    def receive(self) -> None:
        try:
            self.items.append(self.pipe.recv())
        except (EOFError, OSError):
            self.ended = True

    def abandon(self) -> None:
        self.pipe.close()
        give_up = time.monotonic() + _EXIT_SECONDS
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
            while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < give_up:
                time.sleep(0.001)


def each_as_it_ends(children: list[Child[T]], until: float) -> Iterator[Child[T]]:
    """At `until` (monotonic) the rest follow, abandoned. The list may grow meanwhile."""
    try:
        while running := [child for child in children if not child.ended]:
            ready = wait([child.pipe for child in running], max(0, until - time.monotonic()))
            if not ready:
                yield from running
                return
            for child in running:
                if child.pipe in ready:
                    child.receive()
                    if child.ended:
                        yield child
    finally:
        for child in children:
            child.abandon()


def _serve(work: Callable[[], Iterable[T]], writer: Connection, until: float) -> NoReturn:
    try:
        os.setsid()
        # A monitor waits for our output to close, and may kill the parent before that can kill us.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null, descriptor)
        threading.Timer(until + 1 - time.monotonic(), os._exit, [1]).start()
        for item in work():
            writer.send(item)
    finally:
        os._exit(0)
