"""Slurm's key=value files, and what they say about one node."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpu_accounting.config import slurm_conf_path
from gpu_accounting.slurm import hostlist
from gpu_accounting.slurm.gres import read_count

CONFIGLESS = "/run/slurm/conf/slurm.conf"  # a link into slurmd's cache

# From a path of the booted node to the file here, which differ in an image.
Resolver = Callable[[str], "str | os.PathLike[str]"]

_PAIR = re.compile(r'(?<!\S)([\w.]+)\s*=\s*(?:"([^"]*)"|(\S+))')
_INCLUDE = re.compile(r"include\s+(\S+)", re.IGNORECASE)
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]|\\.?)*")
_ESCAPE = re.compile(r"\\(.)")


class Resource(NamedTuple):
    """One Name= line of gres.conf."""

    name: str
    type: str  # lower case; "" for none
    files: list[str]  # an item for each device; one that has several files has them joined by commas
    total: int  # Count=
    link: int | None  # the position that Links= gives it


def locate(environment: Mapping[str, str], real: Resolver = str) -> str:
    """Under configless Slurm only hooks and jobs are told where slurmd keeps its copy of slurm.conf."""
    path = os.path.abspath(slurm_conf_path(environment))
    if environment.get("SLURM_CONF") or os.path.exists(real(path)) or not os.path.exists(real(CONFIGLESS)):
        return path
    return CONFIGLESS


def read(path: str, real: Resolver = str) -> Iterator[dict[str, str]]:
    """The pairs of each line, with keys in lower case and includes followed. An unreadable file is empty."""
    cluster = ""

    def follow(file: str, parents: tuple[str, ...]) -> Iterator[dict[str, str]]:
        nonlocal cluster
        for line in _lines(real(file)):
            if include := _INCLUDE.match(line):
                # Slurm looks beside slurm.conf however deep the include is, and skips a glob.
                target = os.path.join(os.path.dirname(path), include[1].replace("%c", cluster.lower()))
                if "*" not in include[1] and (found := os.path.realpath(real(target))) not in parents:
                    yield from follow(target, (*parents, found))
            elif pairs := {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(line)}:
                cluster = pairs.get("clustername", cluster)
                yield pairs

    return follow(path, (os.path.realpath(real(path)),))


def settings(path: str, node: str = "") -> dict[str, str]:
    """A file's general settings, and under "gres" the Gres= of this node if the file has one for it."""
    found: dict[str, str] = {}
    default = ""
    for pairs in read(path):
        if "nodename" not in pairs:
            found.update(pairs)
        elif pairs["nodename"].upper() == "DEFAULT":
            default = pairs.get("gres", default)
        elif "gres" not in found and _names(pairs["nodename"], node):
            found["gres"] = pairs.get("gres", default)
    return found


def resources(path: str, node: str) -> tuple[str, list[Resource]]:
    """This node's AutoDetect ("" if off) and lines of gres.conf. Raises ValueError for a malformed File=."""
    general = local = ""
    lines = []
    for pairs in read(path):
        if next(iter(pairs)) == "autodetect":
            general = pairs.pop("autodetect")
        if "nodename" in pairs:
            if not _names(pairs["nodename"], node):
                continue
            local = pairs.get("autodetect", local)
        if "name" in pairs:
            lines.append(pairs)
    # Slurm takes the lines that are for every node first, wherever they stand.
    lines.sort(key=lambda pairs: "nodename" in pairs)
    autodetect = (local or general).lower()
    return "" if autodetect == "off" else autodetect, [_resource(pairs) for pairs in lines]


def _resource(pairs: dict[str, str]) -> Resource:
    if "multiplefiles" in pairs:
        files = [",".join(hostlist.expand(pairs["multiplefiles"]))]
    else:
        files = hostlist.expand(pairs.get("file", pairs.get("files", "")))
    links = pairs.get("links", pairs.get("link", "")).split(",")
    return Resource(
        name=pairs["name"].lower(),
        type=pairs.get("type", "").lower(),
        files=files,
        total=(read_count(pairs["count"]) or 0) if "count" in pairs else len(files) or 1,
        link=links.index("-1") if links.count("-1") == 1 else None,
    )


def _names(nodes: str, node: str) -> bool:
    try:
        return hostlist.contains(nodes, node)
    except ValueError:
        return False


def _lines(path: str | os.PathLike[str]) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            text = file.read().replace("\0", "")
    except (OSError, ValueError):
        return
    held = ""
    for line in (text + "\n").split("\n"):
        if not held and "\\" not in line:
            yield line.partition("#")[0].strip()
            continue
        line = _BEFORE_COMMENT.findall(line)[0].rstrip()
        if (len(line) - len(line.rstrip("\\"))) % 2:
            held += line[:-1]
        else:
            yield _ESCAPE.sub(r"\1", held + line).strip()
            held = ""
