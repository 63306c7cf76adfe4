"""Signals that end the selftest only where it looks for them, so that none can cut its clearing-up short."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator

from gpu_accounting.errors import GpuAccountingError

Pause = Callable[[float], None]
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class InterruptError(GpuAccountingError):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_status = 128 + number


@contextlib.contextmanager
def deferred() -> Iterator[Pause]:
    """Give a function that sleeps, and then raises InterruptError if a signal has come."""
    received: list[int] = []

    def pause(seconds: float) -> None:
        time.sleep(0 if received else seconds)
        if received:
            raise InterruptError(received[0])

    not_ignored = (
        number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    )  # as under nohup
    before = {
        number: signal.signal(number, lambda which, _: received.append(which)) for number in not_ignored
    }
    try:
        yield pause
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
