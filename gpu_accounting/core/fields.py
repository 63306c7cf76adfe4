"""Checked access to decoded JSON, so that a damaged file or comment fails where it is read."""

from __future__ import annotations

from typing import Any

from gpu_accounting.core.errors import FormatError, NewerFormatError

_LARGEST = 2**64


def _is_encodable(text: str) -> bool:
    """JSON can hold half of a surrogate pair, which no database takes."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


class Fields:
    """A JSON object whose values are numbers of at least zero, text, or lists."""

    def __init__(self, values: object) -> None:
        if not isinstance(values, dict):
            raise FormatError("an object is expected")
        self._values: dict[str, Any] = values

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def _get(self, key: str, *kinds: type) -> Any:
        value = self._values.get(key)
        if type(value) not in kinds or (type(value) in (int, float) and not 0 <= value < _LARGEST):  # type: ignore[operator]
            raise FormatError(f"{key} is {'missing' if value is None else 'not valid'}")
        return value

    def require_version(self, known: int) -> None:
        version = self.integer("v")
        if version > known:
            raise NewerFormatError(f"its format is version {version}; upgrade gpu-accounting to read it")

    def integer(self, key: str) -> int:
        return int(self._get(key, int))

    def number(self, key: str) -> float:
        return float(self._get(key, int, float))

    def text(self, key: str) -> str:
        text = str(self._get(key, str))
        if not _is_encodable(text):
            raise FormatError(f"{key} is not valid text")
        return text

    def flag(self, key: str) -> bool:
        return key in self and bool(self._get(key, bool))

    def items(self, key: str) -> list[Any]:
        return list(self._get(key, list))

    def child(self, key: str) -> Fields:
        return Fields(self._get(key, dict))

    def words(self, key: str) -> frozenset[str]:
        words = self.items(key) if key in self else []
        if not all(isinstance(word, str) and _is_encodable(word) for word in words):
            raise FormatError(f"{key} is not valid")
        return frozenset(words)

    def series(self, key: str) -> tuple[int | None, ...]:
        return tuple(Fields({key: value}).maybe_integer(key) for value in self.items(key))

    def maybe_integer(self, key: str) -> int | None:
        return self.integer(key) if key in self else None

    def maybe_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def maybe_text(self, key: str) -> str | None:
        return self.text(key) if key in self else None
