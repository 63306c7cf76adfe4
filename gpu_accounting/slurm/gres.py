"""Slurm's lists of generic resources (GRES), such as `gpu:a100:2(IDX:0-1),shard:3(0/4,3/4)`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

KINDS = ("gpu", "shard", "mps")

_ITEM = re.compile(r"([^,()\s]+)(?:\(([^()]*)\))?")
_COUNT = re.compile(r"([0-9]{1,18})([kmgtp]?)")


class Gres(NamedTuple):
    """One item of a list."""

    kind: str
    type: str  # "" for none
    number: int
    indexes: tuple[int, ...] | None = None  # the GRES indexes of the devices in use, where they are given

    @property
    def is_slice(self) -> bool:
        return is_mig_profile(self.type)


def is_mig_profile(gres_type: str) -> bool:
    """Whether a type names a kind of MIG slice, such as 1g.5gb, perhaps after the GPU's model."""
    return re.search(r"\dg\.\d+gb", gres_type) is not None


def read_count(text: str) -> int | None:
    """A number such as 4 or 2K. None if the text is something else."""
    match = _COUNT.fullmatch(text.lower())
    return int(match[1]) << 10 * " kmgtp".index(match[2] or " ") if match else None


def read_gres(text: str) -> tuple[Gres, ...]:
    """The GPUs, and the shares of GPUs, in a list from slurm.conf or scontrol."""
    items = []
    listed: dict[str, int] = {}
    for name, detail in _ITEM.findall(text):
        kind, *fields = (field for field in name.split(":") if field != "no_consume")
        if kind not in KINDS:
            continue
        number = read_count(fields[-1]) if fields else None
        if number is None:
            number = 1
        else:
            fields.pop()
        indexes = None
        if detail.startswith("IDX:"):
            spans = re.findall(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", detail)
            indexes = tuple(i for low, high in spans for i in range(int(low), int(high or low) + 1))
        elif shares := re.findall(r"([0-9]+)/[0-9]+", detail):  # a node lists them type after type
            indexes = tuple(i for i, held in enumerate(shares, listed.get(kind, 0)) if int(held))
            listed[kind] = listed.get(kind, 0) + len(shares)
        items.append(Gres(kind, fields[0] if fields else "", number, indexes))
    return tuple(items)


def counts_by_type(text: str, kind: str) -> dict[str, int]:
    """The count of each type of one kind in a list, in order. Types are in lower case, and "" is none."""
    counts: dict[str, int] = {}
    for item in read_gres(text.lower()):
        if item.kind == kind:
            counts[item.type] = counts.get(item.type, 0) + item.number
    return counts


def indexes_of(held: Iterable[Gres]) -> list[int]:
    return sorted({index for item in held for index in item.indexes or ()})


def count_of(gres: Mapping[str, int] | None, kind: str) -> int:
    """How many of a GRES there are. Slurm lists the untyped total, each type, or both."""
    gres = gres or {}
    return gres.get(kind) or sum(count for name, count in gres.items() if name.startswith(kind + ":"))
