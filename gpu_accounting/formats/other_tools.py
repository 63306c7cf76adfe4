"""Figures from the comments of other tools, for the GPUs that we have no record of."""

from __future__ import annotations

import re
from typing import Any

from gpu_accounting.formats import admin_comment, iu, jobstats
from gpu_accounting.formats.comment_object import KEY
from gpu_accounting.model import arithmetic, evidence, notes
from gpu_accounting.model.measure import measure_gpu
from gpu_accounting.model.metrics import WHOLE, Totals, add
from gpu_accounting.model.process_totals import totals_of
from gpu_accounting.model.readings import DRIVER_KEEPS, Identity, Process
from gpu_accounting.model.record import GpuRecord, ProcessFigures
from gpu_accounting.model.usage import GpuUsage, NodeUsage, Usage
from gpu_accounting.slurm.runs import Run

_LEGACY = frozenset({notes.LEGACY})
_SKEW_SECONDS = 2
_MIB = 2**20


def supplemented(usage: Usage, run: Run) -> Usage:
    """Our figures, with what the IU script or jobstats left in the run's comment where ours have gaps."""
    silent = usage.silent_nodes(run) if run.nodes or usage.counted else [""]
    text = run.last.comment
    if not text or not silent or run.shared_units:
        return usage
    nodes = _from_jobstats(text, run, silent, usage) or _from_iu(
        admin_comment.foreign_text(text), run, silent, usage
    )
    if not nodes:
        return usage
    return usage._replace(
        reported=add([usage.reported, *(node.totals for node in nodes)]), nodes=(*usage.nodes, *nodes)
    )


def _number(value: object, largest: float = 2**63) -> float | None:
    return value if isinstance(value, (int, float)) and 0 <= value <= largest else None


def _whole(value: object, largest: float = 2**63, unit: int = 1) -> int | None:
    number = _number(value, largest)
    return None if number is None else round(number / unit)


def _node(name: str, gpus: list[GpuUsage]) -> NodeUsage:
    return NodeUsage(name, 0, add(gpu.totals for gpu in gpus), tuple(gpus))


def _from_jobstats(text: str, run: Run, silent: list[str], usage: Usage) -> list[NodeUsage]:
    blob = jobstats.find(text)
    hosts = blob.content.get("nodes") if blob else None
    hosts = hosts if isinstance(hosts, dict) else {}
    if not set(run.nodes).isdisjoint(hosts):  # a requeued job's blob still has its earlier runs' nodes
        hosts = {host: figures for host, figures in hosts.items() if host in run.nodes}
    nodes = []
    for host, figures in hosts.items():
        # A host name need not be Slurm's name for the node, and then it may be one that we have counted.
        if not isinstance(figures, dict) or (usage.counted and host not in silent):
            continue
        if gpus := _jobstats_gpus(figures, run.held_ms(host) or run.elapsed_ms):
            nodes.append(_node(host, gpus))
    owed = run.gpu_count - (usage.reported.milligpus or 0) // WHOLE
    if run.gpu_count and sum(len(node.gpus) for node in nodes) > owed:  # which are this run's is not known
        return [_node("", [_unknown_gpu(run.elapsed_ms, _LEGACY)] * owed)] if owed > 0 else []
    return nodes


def _jobstats_gpus(figures: dict[str, Any], held_ms: int) -> list[GpuUsage]:
    total, used, busy = (
        found if isinstance(found := figures.get(key), dict) else {}
        for key in ("gpu_total_memory", "gpu_used_memory", "gpu_utilization")
    )
    gpus = []
    for minor in {**total, **used, **busy}:
        percent, peak_mib = _number(busy.get(minor), 100), _whole(used.get(minor), unit=_MIB)
        busy_ms = None if percent is None else round(held_ms * percent / 100)
        measured_ms = 0 if percent is None else held_ms
        totals = Totals(
            WHOLE, held_ms, measured_ms, busy_ms, peak_mib, peak_mib, notes=_LEGACY, busy_upper_ms=busy_ms
        )
        identity = Identity(
            minor=int(minor) if minor.isascii() and minor.isdigit() and len(minor) < 5 else None,
            memory_total_mib=_whole(total.get(minor), unit=_MIB) or None,
        )
        gpus.append(GpuUsage(identity, totals))
    return gpus


def totals_of_one_node_blob(comment: str, held_ms: int) -> Totals | None:
    """The totals of a comment that is only jobstats' blob of one node, without a run to set them against."""
    blob = jobstats.find(comment) if comment.startswith("JS1:") else None
    hosts = blob.content.get("nodes") if blob and (blob.start, blob.end) == (0, len(comment)) else None
    if not blob or KEY in blob.content or not isinstance(hosts, dict) or len(hosts) != 1:
        return None
    [figures] = hosts.values()
    return add(gpu.totals for gpu in _jobstats_gpus(figures, held_ms)) if isinstance(figures, dict) else None


def _unknown_gpu(held_ms: int, marks: frozenset[str]) -> GpuUsage:
    return GpuUsage(Identity(), Totals(WHOLE, held_ms, notes=marks))


def serial_of(entry: dict[str, Any]) -> str | None:
    """The script stored Python's repr of bytes on some versions, and the driver's error on others."""
    match = re.fullmatch(r"(?:b')?([0-9A-Za-z-]*[0-9][0-9A-Za-z-]*)'?", str(entry.get("serial")))
    return match[1] if match else None


def _process(entry: dict[str, Any], run: Run) -> Process | None:
    """None if it is not this run's: the script wrote to every row of a job id, and kept others' leftovers."""
    start_us = _whole(entry.get("startTime")) or 0
    if (
        start_us
        and run.last.dated
        and not run.start - _SKEW_SECONDS <= start_us / 1e6 <= run.end + _SKEW_SECONDS
    ):
        return None
    milliseconds = _whole(entry.get("time")) or 0
    if start_us and run.last.dated and not milliseconds:  # it still read as running
        milliseconds = max(0, round(run.end * 1000 - start_us / 1000))
    return Process(
        _whole(entry.get("pid")) or 0,
        start_us,
        milliseconds,
        _whole(entry.get("gpuUtilization"), 100) if milliseconds else None,
        _whole(entry.get("memoryUtilization"), 100),
        _whole(entry.get("maxMemoryUsage")),
    )


def has_only_others_processes(run: Run) -> bool:
    """Whether the IU script left processes in the run's comment, of which none began during the run."""
    entries = [
        entry for array in iu.find(admin_comment.foreign_text(run.last.comment)) for entry in array.entries
    ]
    return bool(entries) and not any(_process(entry, run) for entry in entries)


def _from_iu(text: str, run: Run, silent: list[str], usage: Usage) -> list[NodeUsage]:
    ours = {gpu.identity.serial for node in usage.nodes for gpu in node.gpus} - {None}
    by_serial: dict[str | None, dict[Process, None]] = {}
    whole_arrays = empty_arrays = 0
    cut_off = False
    for array in iu.find(text):
        found = [(serial_of(entry), _process(entry, run)) for entry in array.entries]
        kept = [(serial, process) for serial, process in found if process and serial not in ours]
        for serial, process in kept:
            by_serial.setdefault(serial, {})[process] = None
        whole_arrays += array.whole and bool(kept or not found)
        empty_arrays += array.whole and not found
        cut_off |= not array.whole
    # The arrays name no unused GPU, so the others count as unused only if every node left its array.
    owed = run.gpu_count - (usage.reported.milligpus or 0) // WHOLE
    others = max(0, owed - len(by_serial)) if run.nodes and whole_arrays >= len(silent) and not cut_off else 0
    marks = _LEGACY | {notes.TRUNCATED} if cut_off else _LEGACY
    gpus = []
    for serial, processes in by_serial.items():
        # Without serial numbers, the processes may have been on any of the GPUs that are not named.
        count = 1 if serial else max(1, owed - len(by_serial) + 1)
        if count == 1 or others:
            gpus.append(_iu_gpu(serial, tuple(processes), marks, run, count))
        else:
            gpus.append(_unknown_gpu(run.elapsed_ms, marks))
    if None not in by_serial:
        # The script also wrote an empty array when accounting was off, or the records had been cleared.
        unproven = min(others, -(-owed * empty_arrays // len(silent))) if by_serial else others
        if others > unproven:
            gpus += [_iu_gpu(None, (), marks, run, 1)] * (others - unproven)
        gpus += [_unknown_gpu(run.elapsed_ms, marks | {notes.NO_EVIDENCE})] * unproven
    return [_node(silent[0] if len(silent) == 1 else "", gpus)] if gpus else []


def _iu_gpu(
    serial: str | None, processes: tuple[Process, ...], marks: frozenset[str], run: Run, count: int
) -> GpuUsage:
    held_ms = run.elapsed_ms
    dated = all(process.start_us for process in processes)
    # An array that was cut off lacks the last processes, and a full one may lack the first.
    is_cut_off, is_full = notes.TRUNCATED in marks, len(processes) >= DRIVER_KEEPS
    record = GpuRecord(
        Identity(serial=serial), processes, notes=marks | {notes.TRUNCATED} if is_full else marks
    )
    if is_cut_off or (is_full and not (dated and run.last.dated)):
        record = record._replace(missing_before_us=evidence.END_OF_TIME_US)
    gpu = measure_gpu(record, held_ms, run.start)
    if count > 1 or not dated:  # which of them overlapped is not known
        busy_ms = arithmetic.known_sum(arithmetic.busy_ms([process], held_ms) for process in processes)
        figures = ProcessFigures(
            busy_ms=busy_ms,
            doubt_ms=count * held_ms if is_cut_off or is_full else 0,
            rounding_ms=round(arithmetic.rounding_ms(processes)),
        )
        use = evidence.of_figures(figures, count * held_ms)
        totals = gpu.totals._replace(
            milligpus=count * WHOLE,
            gpu_ms=count * held_ms,
            measured_ms=use.measured_ms,
            busy_ms=use.busy_ms,
            busy_upper_ms=use.busy_upper_ms,
            notes=record.notes | totals_of(processes).gaps(),
        )
        gpu = gpu._replace(totals=totals)
    return gpu if dated else gpu._replace(first_start=None, last_end=None)


def with_empty_arrays_as_idle(usage: Usage) -> Usage:
    """Count the IU script's empty arrays as idle time, for a site that knows that accounting was on."""

    def idle(gpu: GpuUsage) -> GpuUsage:
        if not gpu.totals.notes >= notes.EMPTY_IU_ARRAY:
            return gpu
        record = GpuRecord(gpu.identity, (), notes=gpu.totals.notes - {notes.NO_EVIDENCE})
        return measure_gpu(record, gpu.totals.gpu_ms or 0)

    return usage.with_each_gpu(idle) if usage.reported.notes >= notes.EMPTY_IU_ARRAY else usage
