"""From the value of --source to a source."""

from __future__ import annotations

from gpu_accounting.config import Config
from gpu_accounting.report.sources.from_sacct import SacctSource
from gpu_accounting.report.sources.source import Source, SourceOptions

SOURCE_NAMES = ("auto", "sacct", "db", "ledger", "-")


def open_source(
    name: str, config: Config, options: SourceOptions, *, config_was_named: bool = False
) -> Source:
    if name == "-":
        from gpu_accounting.report.sources.from_text import TextSource  # a job's report does without these
        from gpu_accounting.slurm import sacct_text

        return TextSource(options, sacct_text.standard_input())
    # A file that was asked for by name must not be passed over in silence.
    has_login = config.database or (config_was_named and config.unreadable)
    if name == "sacct" or (name == "auto" and not has_login):
        return SacctSource(options)
    # This takes longer to import than sacct takes to answer.
    from gpu_accounting.report.sources.from_database import DatabaseSource

    return DatabaseSource(options, config, ledger_only=name == "ledger")
