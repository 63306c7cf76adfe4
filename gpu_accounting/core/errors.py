"""The failures that the product expects. Each message names the thing, the cause and the remedy."""


class GpuAccountingError(Exception):
    """A failure whose message is fit to show as it is."""

    exit_status = 3


class UsageError(GpuAccountingError):
    """The command was given something that it cannot use."""

    exit_status = 2


class SourceError(GpuAccountingError):
    """sacct, the database, the configuration or the driver failed."""


class FormatError(GpuAccountingError, ValueError):
    """Stored data is not what its format promises."""


class NewerFormatError(FormatError):
    """Stored data comes from a later release, and must be left as it is."""
