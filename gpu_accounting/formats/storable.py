"""JSON that Slurm can carry."""

from __future__ import annotations

import json
import re

# `sacctmgr archive load` puts a comment into SQL as it is, and `sacct -P` does not escape its delimiter.
_UNSAFE = re.compile(r"\\u[0-9a-f]{4}|\\.|['|]")


def dumps(value: object, separators: tuple[str, str] | None = None) -> str:
    """With a question mark for each apostrophe, bar, and letter that would need a backslash."""
    return _UNSAFE.sub("?", json.dumps(value, separators=separators))
