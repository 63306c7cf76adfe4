"""A list that moves to a temporary file as it grows."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Generic, TypeVar

T = TypeVar("T")


class Spill(Generic[T]):
    """Append to it first, and then read it as often as needed."""

    def __init__(self, batch: int = 1000) -> None:
        self._batch = batch  # so many are in memory at once
        self._file: IO[bytes] | None = None
        self._offsets: list[int] = []
        self._last: list[T] = []

    def append(self, item: T) -> None:
        self._last.append(item)
        if len(self._last) == self._batch:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._offsets.append(self._file.tell())
            pickle.dump(self._last, self._file)
            self._last = []

    def __len__(self) -> int:
        return len(self._offsets) * self._batch + len(self._last)

    def __iter__(self) -> Iterator[T]:
        for offset in self._offsets:
            assert self._file
            self._file.seek(offset)
            yield from pickle.load(self._file)
        yield from self._last
