"""The values of [COMMENT] format: how nodes' figures go into a comment."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import NodeUsage, Usage
from gpu_accounting.formats import comment as comments
from gpu_accounting.formats import iu, jobstats


def merge(comment: str, run: Run, nodes: Sequence[NodeUsage], style: str) -> str:
    """The comment with the nodes counted in it; the same text if they already were."""
    if style == "none":
        return comment
    before = comments.read(comment)
    # An array after an object or a blob would break their readers, so there our key goes inside.
    if style == "iu" and before is None and not comments.is_object(comment) and not jobstats.find(comment):
        merged = iu.merge(comment, nodes)
        if len(merged.encode()) > comments.COLUMN_BYTES:
            raise comments.CommentFullError(
                "it has no room for these processes, and format = iu has no totals"
            )
        return merged
    usage = before or Usage(saw_allocation=run.last.gres is not None)
    for node in nodes:
        usage = usage.merge(run, node)
    return comment if usage is before else comments.write(comment, run, usage, style)
