"""Markdown, as far as our pages use it, as a man page."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

_BLOCK = re.compile(r"```.*?\n```|(?:[^\n]+\n?)+", re.DOTALL)
_INLINE = re.compile(r"`([^`]+)`|\*\*(.+?)\*\*")
_ESCAPES = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti", "^": r"\(ha", '"': r"\(dq"}


def page(name: str, section: int, version: str, summary: str, markdown: str) -> str:
    head = [
        f'.TH "{_escape(name.upper())}" {section} "" "gpu\\-accounting {version}"',
        ".nh",
        ".ad l",
        ".SH NAME",
        f"{_escape(name)} \\- {_escape(summary)}",
    ]
    return "\n".join([*head, *(line for block in _BLOCK.findall(markdown) for line in _block(block))]) + "\n"


def _block(block: str) -> Iterator[str]:
    lines = block.strip("\n").split("\n")
    if block.startswith("```"):
        yield from (".PP", ".RS 4", ".nf", *(rf"\&{_escape(line)}" for line in lines[1:-1]), ".fi", ".RE")
    elif heading := re.match(r"(#+) (.*)", block):
        yield f".SH {_escape(heading[2].upper())}" if len(heading[1]) < 3 else f".SS {_escape(heading[2])}"
    elif block.startswith("|"):
        yield from _table(lines)
    elif block.startswith("- "):
        for item in re.split(r"(?m)^- ", block)[1:]:
            yield from (r".IP \(bu 2", _inline(item))
    else:
        yield from (".PP", _inline(block))


def _table(lines: list[str]) -> Iterator[str]:
    """A paragraph for each row, since columns of prose do not fit a terminal."""
    header, _, *rows = (
        [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines
    )
    for term, *middle, meaning in rows:
        details = "".join(f" ({title}: {cell})" for title, cell in zip(header[1:], middle) if cell)
        yield from (".TP", _inline(term + details), _inline(meaning))


def _inline(text: str) -> str:
    text = re.sub(r"\[([^][]+)\]\(([^)#]*)[^)]*\)", _link, " ".join(text.split()))
    words = _INLINE.sub(lambda match: f"\0{match[1] or match[2]}\1", text)
    return r"\&" + _escape(words).replace("\0", r"\fB").replace("\1", r"\fR")


def _link(match: re.Match[str]) -> str:
    """Name the installed file, where there is one."""
    words, target = match.groups()
    path = posixpath.normpath(f"docs/admins/{target}")  # only the page on configuration has links
    if path.startswith(("etc/", "sql/", "slurm/")):
        return f"`/usr/share/gpu-accounting/{path}`"
    return f"{words} (/usr/share/doc/gpu-accounting/{path})" if target else words


def _escape(text: str) -> str:
    return "".join(_ESCAPES.get(c, c if c.isascii() else rf"\[u{ord(c):04X}]") for c in text)
