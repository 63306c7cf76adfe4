"""Slurm's host lists, such as `login,gpu[08-11,20]`. Slurm writes device files the same way."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import product

# Far above any cluster, and low enough that a typing error cannot eat a node's memory.
MAX_NAMES = 1_000_000

_ITEM = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+|[\[\]]")
_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")


def expand(text: str) -> list[str]:
    """Every name of the list, in the order written. Raises ValueError if it is malformed or too large."""
    names: list[str] = []
    for literals, brackets in _parse(text):
        size = 1
        for ranges in brackets:
            size *= sum(len(numbers) for numbers, _ in ranges)
        if len(names) + size > MAX_NAMES:
            raise ValueError(f"host list {text!r} has more than {MAX_NAMES:,} names")
        choices = [
            [f"{number:0{width}}{literal}" for numbers, width in ranges for number in numbers]
            for ranges, literal in zip(brackets, literals[1:])
        ]
        names.extend(literals[0] + "".join(parts) for parts in product(*choices))
    return names


def contains(text: str, name: str) -> bool:
    """Whether the list has this name, found without expanding it. Raises ValueError if it is malformed."""
    return any(_matches(name, literals, brackets) for literals, brackets in _parse(text))


def fold(names: Iterable[str]) -> str:
    """A short list of these names, sorted and without repeats. Only a number that ends a name is folded."""
    groups: dict[tuple[str, bool], list[str]] = {}
    for name in set(names):
        match = _NUMBERED.fullmatch(name)
        if match:
            groups.setdefault((match[1], True), []).append(match[2])
        else:
            groups[name, False] = [""]
    return ",".join(prefix + _fold_numbers(numbers) for (prefix, _), numbers in sorted(groups.items()))


def _fold_numbers(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return "[" + ",".join(low if low == high else f"{low}-{high}" for low, high in runs) + "]"


def _parse(text: str) -> list[tuple[list[str], list[list[tuple[range, int]]]]]:
    """For each item, the text around its brackets, and each bracket's ranges with their padded widths."""
    items = []
    for item in _ITEM.findall(text):
        if item in ("[", "]"):
            raise ValueError(f"host list {text!r} has an unmatched {item!r}")
        parts = _BRACKET.split(item)
        items.append((parts[::2], [[_range(one, text) for one in part.split(",")] for part in parts[1::2]]))
    return items


def _range(part: str, text: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(part.strip())
    if match and (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        return numbers, len(match[1])
    raise ValueError(f"host list {text!r} has {part!r} where a number or a rising range belongs")


def _matches(name: str, literals: list[str], brackets: list[list[tuple[range, int]]]) -> bool:
    if not brackets:
        return name == literals[0]
    if not name.startswith(literals[0]):
        return False
    rest = name[len(literals[0]) :]
    # Digits may follow a bracket, so the number can end at any of them.
    for end in range(1, len(rest) - len(rest.lstrip("0123456789")) + 1):
        number = int(rest[:end])
        listed = any(
            number in numbers and f"{number:0{width}}" == rest[:end] for numbers, width in brackets[0]
        )
        if listed and _matches(rest[end:], literals[1:], brackets[1:]):
            return True
    return False
