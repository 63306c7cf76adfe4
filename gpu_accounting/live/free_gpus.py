"""How many GPUs each node has to give, by Slurm's own account."""

from __future__ import annotations

import contextlib
import grp
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpu_accounting import units
from gpu_accounting.errors import UsageError
from gpu_accounting.live.screen import Frame
from gpu_accounting.model.arithmetic import known_sum
from gpu_accounting.model.selection import Selection
from gpu_accounting.report import columns
from gpu_accounting.report.render.blocks import Block, Heading, Table, text_if_any
from gpu_accounting.site_config import Site
from gpu_accounting.slurm import commands, hostlist, scontrol
from gpu_accounting.slurm.gres import Gres, indexes_of
from gpu_accounting.slurm.scontrol import Node

# The states in which a node takes no job, the most telling first. One that is powered down is woken for it.
_OUT_OF_SERVICE = {
    "DOWN": "down",
    "NOT_RESPONDING": "no response",
    "INVALID_REG": "invalid",
    "FAIL": "failing",
    "DRAIN": "drained",
    "MAINTENANCE": "maintenance",
    "RESERVED": "reserved",
    "REBOOT_ISSUED": "rebooting",
    "POWERING_DOWN": "powering down",
    "BLOCKED": "blocked",
    "FUTURE": "future",
    "ERROR": "error",
    "UNKNOWN": "unknown",
}
_COUNTS = ["total", "allocated", "shared", "free", "unavailable"]
_KEYS = ["cluster", "node", "model", "mig", *_COUNTS, "free_cpus", "free_memory_mib"]
_KEYS += ["state", "takes_jobs", "partitions", "reason", "gpu_memory_gib"]


_MODEL = columns.text("model", "Model", "gpu")
_FIGURES = [
    columns.figure("total", "GPUs"),
    columns.figure("allocated", "Alloc"),
    columns.figure("free", "Free"),
    columns.figure("unavailable", "Unavail"),
]
_COLUMNS = [
    columns.NODE,
    _MODEL,
    *_FIGURES,
    columns.figure("free_cpus", "CPUs"),
    columns.figure("free_memory_mib", "Host GiB", lambda mib: f"{mib * 10 // 1024 / 10:.1f}"),
    columns.text("state", "State"),
]


def read_size_gib(text: str) -> float:
    """A size such as 40G, 40GB or 40960M. A bare number is GiB, since no GPU has under 1,000 MiB."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *(?:([MGT])(?:I?B)?)?", text.strip().upper())
    if not match:
        raise UsageError(f"{text!r} is not a size of memory", "write one like 40G")
    unit = match[2] or ("M" if float(match[1]) >= 1000 else "G")
    return float(match[1]) * {"M": 1 / 1024, "G": 1, "T": 1024}[unit]


def _memory_gib(model: str | None, features: Sequence[str], site: Site) -> float | None:
    """Slurm does not know a GPU's memory. The site's list gives it, or else a name such as 1g.10gb."""
    for name in [model.lower()] if model else map(str.lower, features):
        if name in site.sizes_gib:
            return site.sizes_gib[name]
    named = re.findall(r"([0-9]{1,4})gb(?![a-z0-9])", (model or "").lower())
    return float(named[-1]) if named else None


def _large_enough(entries: list[dict[str, Any]], least_gib: float) -> tuple[list[dict[str, Any]], list[str]]:
    """The nodes with only their GPUs of that size, and a remark on any whose size is unknown."""
    unknown = sorted(
        {gpu["model"] or "gpu" for one in entries for gpu in one["gpus"] if not gpu["gpu_memory_gib"]}
    )
    kept = [
        {**one, "gpus": [gpu for gpu in one["gpus"] if (gpu["gpu_memory_gib"] or 0) >= least_gib]}
        for one in entries
    ]
    remark = f"Left out, since [GPUS] in gpu-report.conf does not give their memory: {', '.join(unknown)}."
    return [one for one in kept if one["gpus"]], [remark] if unknown else []


def frame(selection: Selection, only_free: bool, site: Site, least_gib: float | None = None) -> Frame:
    partitions = _partitions(selection)
    if unknown := selection.partitions.difference(*partitions.values()):
        known = ", ".join(sorted(set().union(*partitions.values())))
        raise UsageError(f"there is no partition {min(unknown)!r}", f"choose from {known}")
    entries, names = [], set()
    for cluster, states in partitions.items():
        nodes = scontrol.nodes(cluster=cluster)
        names |= {node.name for node in nodes}
        entries += [
            {"cluster": cluster, **one} for node in nodes if (one := _entry(node, states, selection, site))
        ]
    if selection.nodes and selection.nodes.isdisjoint(names):
        raise UsageError(f"there is no node {hostlist.fold(selection.nodes)}", "sinfo -N lists them")
    entries, remarks = _large_enough(entries, least_gib) if least_gib else (entries, [])
    found = _frame(entries, only_free, several=len(partitions) > 1)
    return found._replace(remarks=[*found.remarks, *remarks])


def _partitions(selection: Selection) -> dict[str | None, dict[str, bool]]:
    """For each cluster, whether each partition is up and open to this user.

    This host's own cluster is None unless it was named."""
    clusters = ",".join(sorted(selection.clusters)) or os.environ.get("SLURM_CLUSTERS")
    where = [f"--clusters={clusters}"] if clusters else []
    found: dict[str | None, dict[str, bool]] = {} if clusters else {None: {}}
    for line in commands.ask_if_known(
        "sinfo", "--noheader", "--all", *where, "--format=%V|%a|%R|%g"
    ).splitlines():
        if line.count("|") >= 2:
            cluster, state, name, *groups = line.split("|")
            found.setdefault(cluster if clusters else None, {})[name] = state == "up" and all(
                map(_admits_me, groups)
            )
    return found


def _admits_me(allowed_groups: str) -> bool:
    if allowed_groups.strip().lower() == "all" or os.getuid() == 0:
        return True
    for name in allowed_groups.strip().split(","):
        with contextlib.suppress(KeyError):
            if grp.getgrnam(name).gr_gid in (os.getgid(), *os.getgroups()):
                return True
    return False


def _entry(
    node: Node, partitions: Mapping[str, bool], selection: Selection, site: Site
) -> dict[str, Any] | None:
    """A node as a row. None if it has no GPU that the selection admits."""
    within = [name for name in node.partitions if name in (selection.partitions or node.partitions)]
    if (selection.partitions and not within) or node.name not in (selection.nodes or [node.name]):
        return None
    closed = next((word for state, word in _OUT_OF_SERVICE.items() if state in node.states), None)
    if closed == "drained" and "IDLE" not in node.states:
        closed = "draining"
    if not closed and not any(partitions.get(name, True) for name in within):
        closed = "partition down" if within else "no partition"
    if not closed and node.owner_uid not in (None, os.getuid()):
        closed = "exclusive"
    gpus = [
        {**one, "gpu_memory_gib": _memory_gib(one["model"], node.features, site)}
        for one in _models(node, bool(closed))
        if not selection.models or _is_wanted(one["model"], node, selection)
    ]
    if not gpus:
        return None
    lacks = "no CPUs" if not node.free_cpus else "no memory" if not node.free_memory_mib else None
    state = next((s for s in ("POWERED_DOWN", "PLANNED") if s in node.states), node.states[0])
    return {
        "node": node.name,
        "state": closed or (any(one["free"] for one in gpus) and lacks) or state.lower().replace("_", " "),
        "slurm_states": list(node.states),
        "reason": node.reason,
        "partitions": list(node.partitions),
        "takes_jobs": not closed and not lacks,
        "free_cpus": 0 if closed else node.free_cpus,
        "free_memory_mib": 0 if closed else node.free_memory_mib,
        "gpus": gpus,
    }


def _is_wanted(model: str | None, node: Node, selection: Selection) -> bool:
    """Whether --gpu-model admits it. Sites that give their GPUs no type name the model as a feature."""
    names = [model] if model else node.features
    return any(word.lower() in name.lower() for word in selection.models for name in names)


def _models(node: Node, closed: bool) -> Iterator[dict[str, Any]]:
    totals: dict[str, int] = {}
    for item in node.gres:
        if item.kind == "gpu" and item.number:
            totals[item.type] = totals.get(item.type, 0) + item.number
    in_use = [item for item in node.used if item.number]
    # Without a device's type, or for shares its place, there is no telling how many of each are left.
    vague = any(
        (len(totals) > 1 and item.type not in totals) or (item.kind != "gpu" and item.indexes is None)
        for item in in_use
    )
    for model, total in totals.items():
        own = tuple(item for item in in_use if item.type == model or len(totals) == 1)
        shared = len(indexes_of(tuple(item for item in own if item.kind != "gpu")))
        allocated = min(total, shared + sum(item.number for item in own if item.kind == "gpu"))
        rest = None if vague else total - allocated
        yield {
            "model": model or None,
            "mig": Gres("gpu", model, total).is_slice,
            "total": total,
            "allocated": None if vague else allocated,
            "shared": None if vague else shared,
            "free": 0 if closed else rest,
            "unavailable": rest if closed else 0,
        }


def _sums(gpus: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: known_sum(one[key] for one in gpus) if gpus else 0 for key in _COUNTS}


def _frame(every: list[dict[str, Any]], only_free: bool, several: bool) -> Frame:
    entries = every
    if only_free:
        entries = [{**one, "gpus": [gpu for gpu in one["gpus"] if gpu["free"]]} for one in every]
        entries = [one for one in entries if one["takes_jobs"] and one["gpus"]]
    gpus = [gpu for one in entries for gpu in one["gpus"]]
    models = [
        {"model": model, **_sums([gpu for gpu in gpus if gpu["model"] == model])}
        for model in sorted({gpu["model"] for gpu in gpus}, key=lambda model: model or "")
    ]
    total = {**_sums(gpus), **{key: sum(e[key] for e in entries) for key in ("free_cpus", "free_memory_mib")}}
    # A node's own figures stand on its first line alone, so that the columns add up.
    lines = [
        {**one, **gpu} if place == 0 else {"cluster": one["cluster"], "node": one["node"], **gpu}
        for one in entries
        for place, gpu in enumerate(one["gpus"])
    ]
    at = int(time.time())
    blocks: list[Block] = []
    if entries:
        chosen = [columns.text("cluster", "Cluster"), *_COLUMNS] if several else list(_COLUMNS)
        if all(gpu["gpu_memory_gib"] for gpu in gpus):
            chosen.insert(
                chosen.index(_MODEL) + 1, columns.figure("gpu_memory_gib", "GPU GiB", "{:g}".format)
            )
        blocks = [
            Heading(
                "Free GPUs" if only_free else "GPU nodes",
                f"at {units.moment(at)}, with each node's free CPUs and host memory",
            ),
            Table(chosen, lines, {**total, chosen[0].key: "Total"}, keys=chosen.index(_MODEL) + 1),
        ]
        if 1 < len(models) < len(lines):
            blocks.append(Table([_MODEL, *_FIGURES], models))
        blocks += text_if_any(_sentences(entries, total))
    vague = [one["node"] for one in every if any(gpu["allocated"] is None for gpu in one["gpus"])]
    remarks = [f"Slurm does not say which GPUs of {hostlist.fold(vague)} are in use."] if vague else []
    if not entries:
        nothing = "No other node" if vague else "No node"
        remarks.append(f"{nothing} could take a GPU job now." if every else "No node that matches has GPUs.")
    return Frame(
        blocks,
        {"at": at, "nodes": entries, "models": models, "total": total},
        _KEYS,
        [{**one, **gpu} for one in entries for gpu in one["gpus"]],
        remarks,
    )


def _sentences(entries: list[dict[str, Any]], total: dict[str, Any]) -> list[str]:
    slices = sum(gpu["total"] for one in entries for gpu in one["gpus"] if gpu["mig"])
    stranded = sum(gpu["free"] or 0 for one in entries for gpu in one["gpus"] if not one["takes_jobs"])
    found = {
        f"Allocated includes {units.count(total['shared'] or 0, 'GPU')} held by shards or MPS,"
        " perhaps only in part.": total["shared"],
        f"Free includes {units.count(stranded, 'GPU')} with no CPU or memory left beside them.": stranded,
        f"The totals count {units.count(slices, 'MIG slice')} as GPUs, as Slurm does.": slices,
    }
    return [sentence for sentence, applies in found.items() if applies]
