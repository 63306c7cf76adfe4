"""`sacct -P` or `-p` text as people save it, cut into columns."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from gpu_accounting.errors import UsageError
from gpu_accounting.slurm.sacct import FIELDS, Lines

HEADERLESS = ["User", "JobID", "AdminComment"]

_NAMES = {name.lower(): name for name in (*FIELDS, "Elapsed")} | {"job": "JobID"}
_FREE_TEXT = ("JobName", "AdminComment")
_COMMENT_STARTS = ("{", "[", "JS1:")
_TITLE_LINES = 20


def read(text: Iterable[str], warn: Callable[[str], None]) -> Lines:
    numbered = enumerate(text, 1)
    opening = []
    for number, line in itertools.islice(((n, line) for n, line in numbered if line.strip()), _TITLE_LINES):
        opening.append((number, line))
        if re.match(r"[^|]*\|[0-9][\w+.\[\]%,:-]*\|", line):
            break
        words = re.findall(r"\w+", line)
        if {"jobid", "jobidraw"}.isdisjoint(map(str.lower, words)) and not re.search(
            r"(?i)\bjob\b.*admincomment", line
        ):
            continue
        if len(words) > 1 and re.fullmatch(r"[\w +]+", line.strip()) and words[0].lower() in _NAMES:
            raise UsageError(
                "this is sacct's fixed-width output, which cuts comments short", "run sacct with -P"
            )
        gaps = {gap.strip(' "') for gap in re.findall(r"\W+", line.strip(' "\r\n'))}
        if len(gaps) == 1 and (delimiter := gaps.pop()):
            return _after_header(line, delimiter, numbered, warn)
    if opening and not any("|" in line for _, line in opening):
        raise UsageError("standard input has no header line and no | between columns", "run sacct with -P")
    return Lines(HEADERLESS, _cut(itertools.chain(opening, numbered), "|", HEADERLESS, warn))


def _after_header(
    header: str, delimiter: str, numbered: Iterator[tuple[int, str]], warn: Callable[[str], None]
) -> Lines:
    words = (word.strip(' "\r\n') for word in header.split(delimiter))
    columns = [_NAMES.get(word.lower(), word) for word in words]
    if "AdminComment" not in columns:
        raise UsageError("standard input has no AdminComment column", "add it to sacct's --format")
    return Lines(columns, _cut((pair for pair in numbered if pair[1] != header), delimiter, columns, warn))


def _cut(
    numbered: Iterable[tuple[int, str]], delimiter: str, columns: list[str], warn: Callable[[str], None]
) -> Iterator[list[str]]:
    """sacct escapes neither its delimiter nor newlines, so names and comments can spill over."""
    count = len(columns)
    job = columns.index("JobID" if "JobID" in columns else "JobIDRaw")
    held, held_number = "", 0
    for number, line in numbered:
        values = line.rstrip("\r\n").split(delimiter)
        if (
            len(delimiter) == 1 and '""' in line and len(line) < csv.field_size_limit()
        ):  # a spreadsheet's quotes
            unquoted = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True))
            values = unquoted if len(unquoted) == count else values
        elif line[:1] == '"' and len(values) == count:
            values = [value.strip('"') for value in values]
        goes_on = held and not (len(values) >= count and values[job].lstrip()[:1].isdigit())
        if goes_on or (len(values) < count and line.strip()):
            held, held_number = held + line, held_number if held else number
            if held.count(delimiter) < count - 1:
                continue
            values, number, held = held.rstrip("\r\n").split(delimiter), held_number, ""
        elif held:
            if held_number > 1 or delimiter in held:  # else it is a title
                warn(f"line {held_number} is skipped: it has fewer than {count} columns")
            held = ""
        if len(values) == count:
            yield values
        elif len(values) > count:
            yield _rejoined(values, delimiter, columns)
    if held:
        warn(f"line {held_number} is skipped: it has fewer than {count} columns")


def _rejoined(values: list[str], delimiter: str, columns: list[str]) -> list[str]:
    """Give the surplus delimiters back to the columns that they came from."""
    if columns is HEADERLESS and not values[-1]:  # sacct -p
        values = values[:-1]
    joined = []
    for place, name in enumerate(columns):
        surplus = len(values) - (len(columns) - place)
        later = [other for other in columns[place + 1 :] if other in (*_FREE_TEXT, "AllocTRES", "ReqTRES")]
        take = 0
        if name in ("AllocTRES", "ReqTRES", "NodeList") and delimiter == ",":
            take = _continued(values, name, surplus)
        elif name == "JobName" and delimiter == "," and {"AllocTRES", "ReqTRES"} & set(later):
            take = 0  # the surplus is far more likely theirs
        elif name in _FREE_TEXT:
            take = _free(values, name, surplus, columns[place + 1 :]) if later else surplus
        joined.append(delimiter.join(values[: take + 1]))
        values = values[take + 1 :]
    return joined


def _continued(values: list[str], name: str, surplus: int) -> int:
    """How many more comma-separated pieces belong to a list of TRES or of nodes."""
    take = 0
    while take < surplus:
        so_far = ",".join(values[: take + 1])
        if name == "NodeList":
            goes_on = so_far.count("[") > so_far.count("]")
        else:  # a list names each TRES once
            key = re.match(r"[\w/:.-]+=", values[take + 1])
            goes_on = bool(so_far and key and f",{key[0]}" not in f",{so_far}")
        if not goes_on:
            break
        take += 1
    return take


def _free(values: list[str], name: str, surplus: int, later: list[str]) -> int:
    """How many more pieces belong to a name or a comment, where a later column could have them too."""
    if name == "AdminComment":
        closers = [take for take in range(surplus + 1) if values[take].endswith(("}", "]"))]
        return closers[-1] if closers and values[0].startswith(("{", "[")) else 0
    if "AdminComment" not in later:
        return surplus
    gap = later.index("AdminComment") + 1
    fits = (take for take in range(surplus + 1) if values[take + gap].startswith(_COMMENT_STARTS))
    return next(fits, 0 if values[surplus + gap] else surplus)


def standard_input() -> TextIO:
    return open(0, encoding="utf-8-sig", errors="replace", closefd=False)
