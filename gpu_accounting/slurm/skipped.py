"""The lines of sacct's output that cannot be read."""

from __future__ import annotations

from collections.abc import Callable

from gpu_accounting.errors import UsageError

_MOST_WARNINGS = 5


class SkippedLines:
    """Warns of the first lines that cannot be read, and refuses an input that has no others."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._first = ""
        self.count = 0
        self.has_steps = False

    def add(self, what: str, why: object) -> None:
        self.count += 1
        self._first = self._first or str(why)
        if self.count <= _MOST_WARNINGS:
            self._warn(f"{what} is skipped: {why}")

    def finish(self, *, any_read: bool) -> None:
        if self.count and not any_read:
            raise UsageError(f"no row of the input can be read: {self._first}")
        if self.has_steps and not any_read:
            raise UsageError("every row of the input is a step, by the dot in its JobID", "run sacct with -X")
        if self.count > _MOST_WARNINGS:
            self._warn(f"{self.count - _MOST_WARNINGS:,} more lines are skipped")
