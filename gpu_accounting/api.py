"""The public Python surface. Every other module may change from one release to the next."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterable
from typing import Any

from gpu_accounting.core import config as configs
from gpu_accounting.core import jobids, selection, times
from gpu_accounting.core import site as sites
from gpu_accounting.core.errors import (
    FormatError,
    GpuAccountingError,
    NewerFormatError,
    SourceError,
    UsageError,
)
from gpu_accounting.formats import comment as comments
from gpu_accounting.formats import ours
from gpu_accounting.report import document, sources

__all__ = [
    "FormatError",
    "GpuAccountingError",
    "NewerFormatError",
    "SourceError",
    "UsageError",
    "query_runs",
    "read_comment",
]

_SOURCES = [name for name in sources.NAMES if name != "-"]


def read_comment(comment: str | None) -> dict[str, Any] | None:
    """The figures and `gpus` in a job's admin_comment, as in JSON reports. None if it has none of ours."""
    stored = comments.find_object(comment or "")
    if stored is None:
        return None
    usage = ours.decode(stored)
    return {
        **{key: stored.get(key) for key in usage.reported.public()},
        "gpus": [document.gpu(node.node, gpu) for node in usage.nodes for gpu in node.gpus],
    }


def query_runs(
    jobs: str | int | Iterable[str | int] | None = None,
    *,
    users: str | Iterable[str] = (),
    accounts: str | Iterable[str] = (),
    partitions: str | Iterable[str] = (),
    clusters: str | Iterable[str] = (),
    states: str | Iterable[str] = (),
    start: str | float | None = None,
    end: str | float | None = None,
    source: str = "auto",
    config: str | os.PathLike[str] | None = None,
) -> list[dict[str, Any]]:
    """The runs that held GPUs, oldest first, each as an entry of `jobs` in JSON reports.

    Without `jobs`, they are those of all users that the source shows, in the seven days up to `end`.
    """
    if source not in _SOURCES:
        raise UsageError(f"there is no source {source!r}; choose from {', '.join(_SOURCES)}")
    settings = configs.load(
        {**os.environ, "GPU_ACCOUNTING_CONFIG": os.fspath(config)} if config else os.environ
    )
    now = time.time()
    first, last = (times.parse(one, now) if isinstance(one, str) else one for one in (start, end))
    chosen = selection.Selection(
        *selection.window(first, last, now, bounded=jobs is None),
        users=frozenset(_words(users)),
        accounts=frozenset(word.lower() for word in _words(accounts)),
        partitions=frozenset(_words(partitions)),
        clusters=frozenset(word.lower() for word in _words(clusters)),
        states=selection.states(_words(states)),
        window_given=(start, end) != (None, None),
    )
    site = sites.load(settings.path, configs.slurm_conf(os.environ))
    name = sources.choose(source, settings, named=bool(config))
    reader = sources.Source(name, settings, warnings.warn, empty_means_idle=site.empty_means_idle)
    if jobs is None:
        found = sources.oldest_first(reader.selected(chosen))
    else:
        found = reader.named(jobids.parse(words), chosen)[0] if (words := _words(jobs)) else []
    return [document.run(one, site) for one in found if one.run.start and one.held_gpus]


def _words(given: str | int | Iterable[str | int]) -> list[str]:
    return [str(given)] if isinstance(given, (str, int)) else list(map(str, given))
