"""The comment of Indiana University's record_gpu_usage: a JSON array of processes for each node."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpu_accounting.errors import FormatError
from gpu_accounting.formats import storable
from gpu_accounting.model import notes
from gpu_accounting.model.metrics import WHOLE
from gpu_accounting.model.readings import DRIVER_KEEPS
from gpu_accounting.model.usage import GpuUsage, NodeUsage

_KEYS = "serial|pid|time|startTime|gpuUtilization|memoryUtilization|maxMemoryUsage"
# The script only appended, so a [] in the middle of other text is not its own.
_START = re.compile(rf'\[(?=\{{"(?:{_KEYS})":|\](?:\[| \{{"gpu_accounting"|$))')
_SEPARATOR = re.compile(r",? ?")
_DECODER = json.JSONDecoder()


class ProcessArray(NamedTuple):
    start: int
    end: int
    entries: list[dict[str, Any]]
    whole: bool  # False: the column's size cut it off


def find(comment: str) -> list[ProcessArray]:
    arrays: list[ProcessArray] = []
    position = 0
    while match := _START.search(comment, position):
        entries = []
        position = match.end()
        while comment.startswith("{", position):
            try:
                entry, position = _DECODER.raw_decode(comment, position)
            except (ValueError, RecursionError):
                break
            entries.append(entry)
            position += len(_SEPARATOR.findall(comment[position : position + 2])[0])
        whole = comment.startswith("]", position)
        position += whole
        arrays.append(ProcessArray(match.start(), position, entries, whole))
    return arrays


def entries_of(gpus: Iterable[GpuUsage]) -> list[dict[str, Any]]:
    return [
        {
            "serial": gpu.identity.serial or "N/A",
            "pid": process.pid,
            "gpuUtilization": process.utilization,
            "memoryUtilization": process.memory_utilization,
            "maxMemoryUsage": None if process.peak_memory_mib is None else float(process.peak_memory_mib),
            "time": process.milliseconds,
            "startTime": process.start_us,
        }
        for gpu in gpus
        for process in gpu.processes or ()
    ]


def _is_its_processes(gpu: GpuUsage) -> bool:
    totals = gpu.totals
    if notes.SHARED in totals.notes and totals.busy_ms is None:
        return False
    return totals.milligpus == WHOLE and totals.notes.isdisjoint({notes.SAMPLED, notes.NODE_LOST})


def _as_the_driver_keeps(gpu: GpuUsage) -> GpuUsage:
    """The column has no room for all that the watcher can copy."""
    if not gpu.activity:
        return gpu
    return gpu._replace(processes=tuple(sorted(gpu.processes or (), key=lambda p: p.end_us)[-DRIVER_KEEPS:]))


def merge(comment: str, nodes: Iterable[NodeUsage]) -> str:
    """One array with the nodes' processes, each once, after any text that is not an array."""
    gpus = [gpu for node in nodes for gpu in node.gpus]
    if any(gpu.processes is None for gpu in gpus):
        # Readers take a GPU that an array does not mention to have been idle.
        raise FormatError("format = iu cannot say that a GPU's use is unknown")
    if not all(map(_is_its_processes, gpus)):
        raise FormatError("format = iu cannot say that its processes are not the whole of a GPU's use")
    entries = json.loads(storable.dumps(entries_of(map(_as_the_driver_keeps, gpus))))
    text = comment
    for array in reversed(find(comment)):
        if not array.whole or array.end != len(text):
            break
        entries += array.entries
        text = text[: array.start]
    lines = sorted({json.dumps(entry) for entry in entries})
    return f"{text}[{', '.join(lines)}]"
