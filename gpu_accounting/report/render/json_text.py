"""A JSON object whose lists are written as they come, and never held whole."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator


def pieces(members: Iterable[tuple[str, object]]) -> Iterator[str]:
    """As json.dumps with an indent of 2. A member that is an iterator is written as a list."""
    opening = "{"
    for key, value in members:
        yield f"{opening}\n  {json.dumps(key)}: "
        opening = ","
        if not isinstance(value, Iterator):
            yield json.dumps(value, indent=2).replace("\n", "\n  ")
            continue
        gap = "["
        for item in value:
            yield f"{gap}\n    " + json.dumps(item, indent=2).replace("\n", "\n    ")
            gap = ","
        yield "[]" if gap == "[" else "\n  ]"
    yield "\n}"
