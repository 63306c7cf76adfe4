"""Collect results from child processes, each of which can be abandoned."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, TypeVar

from gpu_accounting.system import timeouts

T = TypeVar("T")


class Child(Generic[T]):
    """Collects what `work` yields in a process of its own."""

    def __init__(self, work: Callable[[], Iterable[T]], until: float) -> None:
        self.items: list[T] = []
        self.ended = False
        self.pipe, writer = Pipe(duplex=False)
        self._pid = timeouts.start_child(partial(_serve, work, writer, until), own_session=True)
        writer.close()

    def receive(self) -> None:
        try:
            self.items.append(self.pipe.recv())
        except (EOFError, OSError):
            self.ended = True

    def abandon(self) -> None:
        self.pipe.close()
        timeouts.end_child(self._pid)


def each_as_it_ends(children: list[Child[T]], until: float) -> Iterator[Child[T]]:
    """Yield each child when it ends, and the rest at `until` (monotonic). The list may grow meanwhile."""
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


def _serve(work: Callable[[], Iterable[T]], writer: Connection, until: float) -> None:
    # A monitor may kill the parent before that can kill this process.
    threading.Timer(until + 1 - time.monotonic(), os._exit, [1]).start()
    for item in work():
        writer.send(item)
