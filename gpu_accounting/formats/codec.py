"""Codecs between values and JSON. Each names its stored keys or places, so none depends on a field's name.

Reading checks what it reads, so that a damaged file or comment fails there and not later.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import Any, Generic, TypeVar

from gpu_accounting.errors import FormatError, NewerFormatError

T = TypeVar("T")

_LARGEST = 2**64
_REQUIRED = object()


class NotValid(Exception):
    """A value is not of its kind. The object that holds it knows its key, and raises FormatError."""


def _as_is(value: Any) -> Any:
    return value


class Codec(Generic[T]):
    def __init__(self, read: Callable[[Any], T], write: Callable[[T], Any] = _as_is) -> None:
        self.read = read
        self.write = write


def _checked(is_valid: Callable[[Any], bool]) -> Codec[Any]:
    def read(value: Any) -> Any:
        if not is_valid(value):
            raise NotValid
        return value

    return Codec(read)


def _is_text(value: object) -> bool:
    """JSON can hold half of a surrogate pair, which no database takes."""
    return isinstance(value, str) and (value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value))


ANYTHING: Codec[Any] = Codec(_as_is)
INTEGER: Codec[int] = _checked(lambda value: type(value) is int and 0 <= value < _LARGEST)
NUMBER: Codec[float] = _checked(lambda value: type(value) in (int, float) and 0 <= value < _LARGEST)
TEXT: Codec[str] = _checked(_is_text)
BOOLEAN: Codec[bool] = _checked(lambda value: type(value) is bool)
LIST: Codec[list[Any]] = _checked(lambda value: type(value) is list)
DICT: Codec[dict[str, Any]] = _checked(lambda value: type(value) is dict)


def text_where(is_valid: Callable[[str], bool]) -> Codec[str]:
    return _checked(lambda value: _is_text(value) and is_valid(value))


def or_null(codec: Codec[T]) -> Codec[T | None]:
    return Codec(
        lambda value: None if value is None else codec.read(value),
        _as_is if codec.write is _as_is else lambda value: None if value is None else codec.write(value),
    )


def tuple_of(codec: Codec[T]) -> Codec[tuple[T, ...]]:
    return Codec(
        lambda values: tuple(map(codec.read, LIST.read(values))),
        list if codec.write is _as_is else lambda values: list(map(codec.write, values)),
    )


def set_of(codec: Codec[Any]) -> Codec[frozenset[Any]]:
    return Codec(lambda values: frozenset(map(codec.read, LIST.read(values))), sorted)


class Key:
    """A key of a JSON object, and the field that it holds."""

    def __init__(self, name: str, codec: Codec[Any], field: str, absent: object = _REQUIRED) -> None:
        """`absent` is the field's value where the key is absent or null."""
        self.name, self.codec, self.field, self.absent = name, codec, field, absent

    def read(self, values: dict[str, Any]) -> Any:
        value = values.get(self.name)
        if value is None and self.absent is _REQUIRED:
            raise FormatError(f"{self.name} is missing")
        try:
            return self.absent if value is None else self.codec.read(value)
        except NotValid:
            raise FormatError(f"{self.name} is not valid") from None


def required(name: str, codec: Codec[Any], *, field: str = "") -> Key:
    """A key that must be there. Give `field` where that has another name than the key."""
    return Key(name, codec, field or name)


def optional(name: str, codec: Codec[Any], absent: object = None, *, field: str = "") -> Key:
    return Key(name, codec, field or name, absent)


def flag(name: str, *, field: str = "") -> Key:
    return optional(name, BOOLEAN, False, field=field)


class Inline:
    """A field that is stored as several keys of the object that holds it."""

    def __init__(self, field: str, codec: Codec[Any], names: Collection[str]) -> None:
        self.field, self.codec, self.names = field, codec, names

    def read(self, values: dict[str, Any]) -> Any:
        return self.codec.read(values)


def without_unknown(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out what is unknown or false, to stay small."""
    return {key: value for key, value in values.items() if value is not None and value is not False}


def _require_every_field(kind: Any, fields: Iterable[str]) -> None:
    """Fail at import if a field was added or renamed, and its codec not told."""
    if odd := set(fields) ^ set(getattr(kind, "_fields", None) or kind.__dataclass_fields__):
        raise TypeError(f"the codec of {kind.__name__} and its fields differ in {sorted(odd)}")


class JsonObject(Codec[T]):
    """A named tuple or a dataclass, stored as a JSON object."""

    def __init__(
        self,
        kind: Callable[..., T],
        *members: Key | Inline,
        whole: bool = False,
        unstored: Iterable[str] = (),
    ) -> None:
        """With `whole`, nulls and false are written too."""
        _require_every_field(kind, [*(member.field for member in members), *unstored])
        super().__init__(self._read, self._write)
        self._kind, self._members, self._whole = kind, members, whole
        self._writers = [(getattr(one, "name", None), one.field, one.codec.write) for one in members]
        self.names = [name for one in members for name in ([one.name] if isinstance(one, Key) else one.names)]

    def inline(self, field: str) -> Inline:
        return Inline(field, self, self.names)

    def _read(self, values: object) -> T:
        found = as_object(values)
        return self._kind(**{member.field: member.read(found) for member in self._members})

    def _write(self, whole: T) -> dict[str, Any]:
        """The watcher does this for every run after every sample, so it makes no call that it can spare."""
        values: dict[str, Any] = {}
        for name, field, write in self._writers:
            value = getattr(whole, field)
            if name is None:
                values.update(write(value) if self._whole else without_unknown(write(value)))
                continue
            if write is not _as_is and value is not None:
                value = write(value)
            if self._whole or (value is not None and value is not False):
                values[name] = value
        return values


class JsonArray(Codec[T]):
    """A named tuple, stored as a JSON array of the fields in the order given here.

    A new field goes last, and needs a default. Only the fields that are given a codec are checked.
    """

    def __init__(self, kind: Callable[..., T], fields: str, **codecs: Codec[Any]) -> None:
        self._kind, self._fields = kind, fields.split()
        _require_every_field(kind, self._fields)
        super().__init__(self._read, self._write)
        self._values_of = attrgetter(*self._fields)
        self._codecs = [(self._fields.index(field), codec) for field, codec in codecs.items()]

    def _read(self, values: object) -> T:
        items = list(LIST.read(values))
        for place, codec in self._codecs:
            if place < len(items):
                items[place] = codec.read(items[place])
        try:
            return self._kind(**dict(zip(self._fields, items)))
        except TypeError:  # too few
            raise NotValid from None

    def _write(self, whole: T) -> list[Any]:
        items = list(self._values_of(whole))
        for place, codec in self._codecs:
            items[place] = codec.write(items[place])
        return items


def as_object(values: object) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise FormatError("an object is expected")
    return values


def version_of(values: dict[str, Any], newest: int) -> int:
    """The version under "v". Raises NewerFormatError if it is later than the newest that we know."""
    version: int = required("v", INTEGER).read(values)
    if version > newest:
        raise NewerFormatError(f"its format is version {version}", "upgrade gpu-accounting to read it")
    return version


def load_json(data: bytes | str, newest: int) -> dict[str, Any]:
    """The JSON object of a stored file, if we know its version."""
    try:
        values = as_object(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise FormatError("it is not a JSON object") from error
    version_of(values, newest)
    return values


def compact_json(values: object) -> str:
    return json.dumps(values, separators=(",", ":"), check_circular=False)
