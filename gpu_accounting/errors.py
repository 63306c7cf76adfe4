"""The failures that we expect. Each has a code for programs, and a cause and a remedy for people."""

from __future__ import annotations

from enum import Enum


class Code(Enum):
    """What went wrong. Decide by this, never by an error's words. The spool and the log store it."""

    FAILED = "failed"
    USAGE = "usage"
    SOURCE_FAILED = "source_failed"
    DAMAGED = "damaged"
    NEWER_FORMAT = "newer_format"
    OLDER_LEDGER = "older_ledger"
    TIMEOUT = "timeout"
    NOT_INSTALLED = "not_installed"  # a program
    UNKNOWN_TO_SLURM = "unknown_to_slurm"  # a job or a node
    TOO_WIDE = "too_wide"  # a window of time, for slurmdbd
    NO_DRIVER = "no_driver"
    GPU_LOST = "gpu_lost"  # it has fallen off the bus, or needs a reset
    UNSUPPORTED = "unsupported"  # by this GPU or its driver
    SLOW_QUERY = "slow_query"  # the database server ended it
    NOT_YET = "not_yet"  # a record must wait
    NO_ROW = "no_row"  # in Slurm's job table
    JOB_RUNS = "job_runs"
    JOB_HELD = "job_held"  # by slurmctld, which may still write its row
    HOOK_FAILED = "hook_failed"  # slurm/record_gpu_usage logs this one too


class GpuAccountingError(Exception):
    """A failure that can be shown as it is. The cause names the thing, and the remedy says what to do."""

    code = Code.FAILED
    exit_status = 3

    def __init__(self, cause: str, remedy: str | None = None, code: Code | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.code = code or self.code

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause

    def or_else(self, remedy: str) -> GpuAccountingError:
        """The same error, with one more remedy."""
        return type(self)(self.cause, f"{self.remedy}, or {remedy}" if self.remedy else remedy, self.code)


class UsageError(GpuAccountingError):
    """The command was given something that it cannot use."""

    code = Code.USAGE
    exit_status = 2


class SourceError(GpuAccountingError):
    """Slurm, the database, the configuration or the driver failed."""

    code = Code.SOURCE_FAILED


class FormatError(GpuAccountingError, ValueError):
    """Stored data is not what its format promises."""

    code = Code.DAMAGED


class NewerFormatError(FormatError):
    """Stored data comes from a later release, and must be left as it is."""

    code = Code.NEWER_FORMAT
