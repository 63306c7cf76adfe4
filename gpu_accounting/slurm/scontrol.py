"""What `scontrol -d show` says of nodes, and of where a job's GPUs are."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from gpu_accounting.slurm import commands, hostlist
from gpu_accounting.slurm.gres import Gres, indexes_of, read_gres

_PLACES = re.compile(r"(?:^ {5}Nodes=.*\n)+", re.MULTILINE)
_PLACE = re.compile(r"Nodes=(\S+) .* GRES=(\S*)")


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


def nodes(*names: str, cluster: str | None = None) -> list[Node]:
    """Ask for these nodes, or for all."""
    where = [f"--clusters={cluster}"] if cluster else []
    return read_nodes(commands.ask_if_known("scontrol", *where, "--all", "-d", "show", "node", *names))
