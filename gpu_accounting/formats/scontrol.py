"""What `scontrol -d show` says of nodes, and of where a job's GPUs are."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from gpu_accounting.core import hostlist, mig

KINDS = ("gpu", "shard", "mps")

_ITEM = re.compile(r"([^,()\s]+)(?:\(([^()]*)\))?")
_COUNT = re.compile(r"([0-9]{1,18})([KMG]?)")
_PLACES = re.compile(r"(?:^ {5}Nodes=.*\n)+", re.MULTILINE)
_PLACE = re.compile(r"Nodes=(\S+) .* GRES=(\S*)")


class Gres(NamedTuple):
    """One item of a list such as `gpu:a100:2(IDX:0-1),shard:3(0/4,3/4)`."""

    kind: str
    type: str  # "" for none
    number: int
    indexes: tuple[int, ...] | None = None  # the GRES indexes of the devices in use, where they are given

    @property
    def is_slice(self) -> bool:
        return mig.is_profile(self.type)


class Node(NamedTuple):
    name: str
    states: tuple[str, ...]
    partitions: tuple[str, ...]
    features: tuple[str, ...]
    gres: tuple[Gres, ...]
    used: tuple[Gres, ...]
    free_cpus: int
    free_memory_mib: int
    owner_uid: int | None  # under ExclusiveUser, the only one whose jobs it takes now
    reason: str | None


def read_gres(text: str) -> tuple[Gres, ...]:
    """Only GPUs and their shares."""
    items = []
    listed: dict[str, int] = {}
    for name, detail in _ITEM.findall(text):
        kind, *fields = (field for field in name.split(":") if field != "no_consume")
        if kind not in KINDS:
            continue
        count = _COUNT.fullmatch(fields[-1]) if fields else None
        number = int(count[1]) << 10 * " KMG".index(count[2] or " ") if count else 1
        indexes = None
        if detail.startswith("IDX:"):
            spans = re.findall(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", detail)
            indexes = tuple(i for low, high in spans for i in range(int(low), int(high or low) + 1))
        elif shares := re.findall(r"([0-9]+)/[0-9]+", detail):  # a node lists them type after type
            indexes = tuple(i for i, held in enumerate(shares, listed.get(kind, 0)) if int(held))
            listed[kind] = listed.get(kind, 0) + len(shares)
        items.append(Gres(kind, fields[0] if len(fields) > bool(count) else "", number, indexes))
    return tuple(items)


def read_nodes(text: str) -> list[Node]:
    # An untyped GRES is printed with the type "(null)". A Comment can have lines that start as a record does.
    records = re.split(r"(?<![^\n]\n)^NodeName=", text.replace(":(null)", ""), flags=re.MULTILINE)[1:]
    return list(map(_node, records))


def _node(record: str) -> Node:
    # Free text stands last, and must not pass for a field.
    head, *rest = re.split(r"\n +(?=(?:Reason|Comment|Extra)=)", record)
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", head)))

    def number(key: str) -> int:
        return int(fields[key]) if fields.get(key, "").isdecimal() else 0

    def listed(key: str) -> tuple[str, ...]:
        return tuple(word for word in fields.get(key, "").split(",") if word not in ("", "(null)"))

    owner = re.search(r"\(([0-9]+)\)", fields.get("Owner", ""))
    reason = next((part.removeprefix("Reason=") for part in rest if part.startswith("Reason=")), "")
    return Node(
        name=head.split()[0],
        states=tuple(fields.get("State", "UNKNOWN").split("+")),
        partitions=listed("Partitions"),
        features=listed("ActiveFeatures"),
        gres=read_gres(fields.get("Gres", "")),
        used=read_gres(fields.get("GresUsed", "")),
        free_cpus=max(0, number("CPUEfctv" if "CPUEfctv" in fields else "CPUTot") - number("CPUAlloc")),
        free_memory_mib=max(0, number("RealMemory") - number("MemSpecLimit") - number("AllocMem")),
        owner_uid=int(owner[1]) if owner else None,
        reason=reason.partition("\n")[0].strip() or None,
    )


def read_places(text: str, job_id: int, name: str) -> dict[str, tuple[Gres, ...]]:
    """What a job holds on each node where it has GPUs.

    Its name, wckey, comment and paths are its owner's, and may look like an allocation. Where one still does
    once the name is gone, there is no telling which is Slurm's.
    """
    record = text.replace(f" JobName={name}\n", " \n").partition(f"JobId={job_id} ")[2]
    blocks = _PLACES.findall(record)
    places = {}
    for nodes, gres in _PLACE.findall(blocks[0] if len(blocks) == 1 else ""):
        if held := tuple(item for item in read_gres(gres) if item.indexes):
            places.update(dict.fromkeys(hostlist.expand(nodes), held))
    return places


def indexes_of(held: tuple[Gres, ...]) -> list[int]:
    return sorted({index for item in held for index in item.indexes or ()})


def held_on(text: str, node: str) -> list[list[int]]:
    """The GRES indexes of each line that gives an allocation on the node.

    The owner's text can add such lines, but cannot remove Slurm's. So a line that stands alone is Slurm's.
    """
    lines = (_PLACE.search(line) for block in _PLACES.findall(text) for line in block.splitlines())
    found = []
    for line in filter(None, lines):
        with contextlib.suppress(ValueError):
            if hostlist.contains(line[1], node):
                found.append(indexes_of(read_gres(line[2])))
    return found
