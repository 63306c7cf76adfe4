"""What is to be changed, in words and as functions, and what the admin should know beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Change(NamedTuple):
    words: str
    make: Callable[[], object]


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, words: str, make: Callable[[], object]) -> None:
        self.changes.append(Change(words, make))
