"""The faults of a configuration, in words that are safe to show."""

from __future__ import annotations

import difflib
import re

from gpu_accounting.core.config import Config, DatabaseConfig


def problems(config: Config) -> list[str]:
    return list(map(_without_secrets, config.problems))


def _without_secrets(problem: str) -> str:
    """A password can stray into a value, or onto a line of its own, where its start reads as a key."""
    key = re.search(r"\[DATABASE\] (\S+) is not a known key$", problem)
    if key and not difflib.get_close_matches(key[1], DatabaseConfig._fields, cutoff=0.75):
        return problem.replace(key[0], "[DATABASE] has a key that is not known")
    return re.sub(r"(\[DATABASE\] \w+) = .* is not ", r"\1 is not ", problem)
