"""What a check finds."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple


class Status(IntEnum):
    """From the least to the most urgent, so that what could not be checked hides no fault."""

    SKIPPED = 0  # it does not apply to this host, or another check says what is in its way
    OK = 1
    UNKNOWN = 2
    WARNING = 3
    CRITICAL = 4  # records are being lost, or a node is at risk

    @property
    def exit_status(self) -> int:
        """Nagios' number for it."""
        return {Status.OK: 0, Status.WARNING: 1, Status.CRITICAL: 2}.get(self, 3)


class Result(NamedTuple):
    status: Status
    message: str
    remedy: str | None = None


class Figure(NamedTuple):
    """A measurement for monitoring to plot."""

    name: str
    meaning: str
    value: float


Results = Iterable["Result | Figure"]


class Check(NamedTuple):
    name: str
    results: tuple[Result, ...]  # the most urgent first
    figures: tuple[Figure, ...] = ()

    @property
    def status(self) -> Status:
        return self.results[0].status


class SkipError(Exception):
    """Ends a check that cannot go on, with the reason."""


def ok(message: str) -> Result:
    """The check's result unless it finds anything else."""
    return Result(Status.OK, message)


def warning(message: str, remedy: str | None) -> Result:
    return Result(Status.WARNING, message, remedy)


def critical(message: str, remedy: str | None) -> Result:
    return Result(Status.CRITICAL, message, remedy)


def unknown(message: str, remedy: str) -> Result:
    return Result(Status.UNKNOWN, message, remedy)
