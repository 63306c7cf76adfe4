"""Align the cells of a table, through tabulate."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Sequence

# tabulate counts wide characters right only with wcwidth, whose import every report would then pay for. So it
# is given a cell that has any as a run of this character. Cells cannot hold it, since it is not printable.
_FILLER = "\ue000"
_COLOUR = re.compile(r"\x1b\[\d+m")


def width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    return len(text) if text.isascii() else sum(map(_letter_width, text))


def _letter_width(letter: str) -> int:
    if unicodedata.category(letter) in ("Mn", "Me"):  # a mark on the letter before
        return 0
    return 2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1


def shortened(text: str, room: int) -> str:
    """Cut out the middle. A MIG slice's profile, or a run's number, stands at the end of its name."""
    if width(text) <= room:
        return text

    def fitting(letters: str, most: int) -> str:
        widths = itertools.accumulate(map(_letter_width, letters))
        return letters[: sum(so_far <= most for so_far in widths)]

    return f"{fitting(text, (room - 2) // 2)}..{fitting(text[::-1], (room - 1) // 2)[::-1]}"


def aligned(rows: Sequence[Sequence[str]], to_the_left: Sequence[bool]) -> str:
    """Columns with two spaces between them. The heading is just the first row."""
    from tabulate import tabulate  # the other formats do without it

    replaced = []

    def measurable(text: str) -> str:
        if width(text) == len(text):
            return text
        replaced.append(text)
        return _FILLER * max(1, width(_COLOUR.sub("", text)))

    table = tabulate(
        [list(map(measurable, row)) for row in rows],
        tablefmt="plain",
        colalign=["left" if left else "right" for left in to_the_left],
        disable_numparse=True,
    )
    texts = iter(replaced)
    return re.sub(f"{_FILLER}+", lambda _: next(texts), table)
