"""A standing thread for calls that may never return, since starting one for each sample is dear."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Mapping

# A healthy driver answers well within this, so a second thread starts only when one is slow.
_PATIENCE_SECONDS = 0.1


class Crew:
    def __init__(self, failed: Callable[[str, Exception], None]) -> None:
        self._failed = failed
        self._tasks: queue.SimpleQueue[tuple[str, Callable[[], None]]] = queue.SimpleQueue()
        self._idle = threading.Event()
        self._awaited: set[str] = set()
        self.busy: set[str] = set()
        self._hire()

    def run(self, tasks: Mapping[str, Callable[[], None]], seconds: float) -> set[str]:
        """Return the names of those that did not end in time. Each is left out until it has."""
        until = time.monotonic() + seconds
        names = self._awaited = tasks.keys() - self.busy
        self.busy |= names
        for name in list(names):
            self._tasks.put((name, tasks[name]))
        while names and (left := until - time.monotonic()) > 0:
            if self._idle.wait(min(_PATIENCE_SECONDS, left)):
                self._idle.clear()
            elif not self._tasks.empty():
                self._hire()
        return set(names)

    def _hire(self) -> None:
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def _work(self) -> None:
        while self._worker is threading.current_thread():  # one that was left behind ends with its task
            name, task = self._tasks.get()
            try:
                task()
            except Exception as error:
                self._failed(name, error)
            self.busy.discard(name)
            self._awaited.discard(name)
            if not self._awaited:
                self._idle.set()
