"""Leave behind a call that hangs. A GPU's driver or a dead mount can block where no signal reaches it.

A `Caller` makes calls in threads, so that one that hangs costs only itself. A process with such a thread may
be unable to exit, so a process that must exit on time does that work in a child.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gpu_accounting.errors import Code, SourceError

T = TypeVar("T")

# A healthy GPU answers well within this, so calls overlap only when one is slow.
_SLOW_SECONDS = 0.1
_EXIT_SECONDS = 0.1
_SIGKILL = 9  # importing the signal module for it would cost every job a millisecond


class Caller:
    """Makes named calls one after another. A name is passed over until its last call has returned."""

    def __init__(self, hanging: Iterable[Hashable] = ()) -> None:
        self.hanging = set(hanging)

    def run(self, calls: Mapping[Any, Callable[[], T]], until: float) -> dict[Any, T | Exception]:
        """Return by `until` (monotonic), with the result or the exception of each call that has ended."""
        import threading  # a hook needs it only in its child

        queue = [(name, call) for name, call in calls.items() if name not in self.hanging][::-1]
        count = len(queue)
        self.hanging.update(calls)
        outcomes: dict[Any, T | Exception] = {}

        def work() -> None:
            with contextlib.suppress(IndexError):  # the queue is empty
                while True:
                    name, call = queue.pop()
                    try:
                        outcomes[name] = call()
                    except Exception as error:
                        outcomes[name] = error
                    self.hanging.discard(name)

        threads: list[threading.Thread] = []
        while queue and len(threads) < count:
            threads.append(threading.Thread(target=work, daemon=True))
            threads[-1].start()
            threads[-1].join(min(_SLOW_SECONDS, _seconds_until(until) / count))
        for thread in threads:
            thread.join(_seconds_until(until))
        return dict(outcomes)

    def call(self, name: str, call: Callable[[], T], until: float) -> T:
        """Return one call's result, or raise its exception. `name` says what is asked."""
        outcomes = self.run({name: call}, until)
        if name not in outcomes:
            raise SourceError(f"{name} does not answer", code=Code.TIMEOUT)
        outcome = outcomes[name]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _seconds_until(until: float) -> float:
    return max(0, until - time.monotonic())


def start_child(
    work: Callable[[], object], *, own_session: bool, streams: Sequence[int] | None = None
) -> int:
    """Do the work in a child process, and return its pid.

    The child gets `streams` as its standard input, output and error, or else none. It must not keep ours:
    slurmd and monitors wait for those to close, and the child may never end.
    """
    if pid := os.fork():
        return pid
    try:
        if own_session:
            os.setsid()
        for target, source in enumerate(streams or [os.open(os.devnull, os.O_RDWR)] * 3):
            os.dup2(source, target)
        work()
    finally:
        os._exit(0)


def end_child(pid: int) -> bool:
    """Kill a child, with its session if it has one, and reap it. False if the kernel will not let it go."""
    give_up = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, _SIGKILL)
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.kill(pid, _SIGKILL)
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() > give_up:
                return False
            time.sleep(0.0005)
    return True
