"""Our object in the comment, as docs/comment-format.md describes it."""

from __future__ import annotations

from typing import Any

from gpu_accounting.core.arithmetic import from_thousandths
from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.fields import Fields
from gpu_accounting.core.record import (
    known_fields,
    read_activity,
    read_identity,
    read_processes,
    write_activity,
    write_processes,
)
from gpu_accounting.core.runs import Run
from gpu_accounting.core.usage import DERIVED_NOTES, WHOLE, Detail, GpuUsage, NodeUsage, Totals, Usage, add

VERSION = 1


def encode(usage: Usage, run: Run) -> dict[str, Any]:
    return {
        "v": VERSION,
        **usage.totals(run).public(),
        "reported": known_fields(
            {
                "gpu_count": from_thousandths(usage.reported.milligpus),
                "gpu_seconds": from_thousandths(usage.reported.gpu_ms),
                "nodes": f"{usage.counted:x}",
                "saw_allocation": usage.saw_allocation,
            }
        ),
        "detail": usage.detail.name.lower(),
        **known_fields({"busy_upper_seconds": from_thousandths(usage.reported.busy_upper_ms)}),
        "nodes": [_encode_node(node) for node in usage.nodes],
    }


def _encode_node(node: NodeUsage) -> dict[str, Any]:
    figures = {"gpus": list(map(_encode_gpu, node.gpus))} if node.gpus else _encode_totals(node.totals)
    return {"node": node.node, "epilog_ms": node.epilog_ms, **figures}


def _encode_gpu(gpu: GpuUsage) -> dict[str, Any]:
    figures = {**gpu.identity._asdict(), **_encode_totals(gpu.totals), **gpu._asdict()}
    figures.update(write_processes(gpu.processes), activity=write_activity(gpu.activity))
    return known_fields({**figures, "identity": None, "totals": None})


def _encode_totals(totals: Totals) -> dict[str, Any]:
    """Leave out what `_decode_totals` takes for granted."""
    values = {**totals.public(), "busy_upper_seconds": from_thousandths(totals.busy_upper_ms)}
    if totals.milligpus == WHOLE:
        del values["gpu_count"]
    if totals.measured_ms == (0 if totals.busy_ms is None else totals.gpu_ms):
        del values["measured_gpu_seconds"]
    if totals.peak_memory_upper_mib == totals.peak_memory_mib:
        del values["peak_memory_upper_mib"]
    return known_fields({**values, "notes": values["notes"] or None})


def decode(values: object) -> Usage:
    fields = Fields(values)
    fields.require_version(VERSION)
    reported = fields.child("reported")
    try:
        counted = abs(int(reported.text("nodes"), 16))
        detail = Detail[fields.text("detail").upper()]
    except (KeyError, ValueError) as error:
        raise FormatError("its set of nodes or its level of detail is not valid") from error
    totals = _decode_totals(fields)._replace(
        milligpus=_thousandths(reported, "gpu_count"),
        gpu_ms=_thousandths(reported, "gpu_seconds"),
        notes=fields.words("notes") - DERIVED_NOTES,
    )
    nodes = tuple(_decode_node(Fields(node)) for node in fields.items("nodes"))
    return Usage(totals, counted, nodes, detail, reported.flag("saw_allocation"))


def _decode_node(fields: Fields) -> NodeUsage:
    gpus = tuple(_decode_gpu(Fields(gpu)) for gpu in fields.items("gpus")) if "gpus" in fields else ()
    totals = add(gpu.totals for gpu in gpus) if gpus else _decode_totals(fields)
    return NodeUsage(fields.text("node"), fields.integer("epilog_ms"), totals, gpus)


def _decode_gpu(fields: Fields) -> GpuUsage:
    return GpuUsage(
        read_identity(fields),
        _decode_totals(fields),
        fields.maybe_integer("process_count"),
        fields.maybe_integer("first_start"),
        fields.maybe_integer("last_end"),
        read_processes(fields),
        read_activity(fields),
        fields.flag("unconstrained"),
    )


def _decode_totals(fields: Fields) -> Totals:
    gpu_ms = _thousandths(fields, "gpu_seconds")
    busy_ms = _thousandths(fields, "busy_seconds")
    peak_mib = fields.maybe_integer("peak_memory_mib")
    milligpus = _thousandths(fields, "gpu_count")
    if milligpus is None and gpu_ms is not None:
        milligpus = WHOLE
    measured_ms = _thousandths(fields, "measured_gpu_seconds")
    if measured_ms is None:
        measured_ms = 0 if busy_ms is None else gpu_ms or 0
    if (busy_ms or 0) > measured_ms or measured_ms > (gpu_ms or 0):
        raise FormatError("it is damaged, and has more busy or measured time than was allocated")
    return Totals(
        milligpus,
        gpu_ms,
        measured_ms,
        busy_ms,
        peak_mib,
        fields.maybe_integer("peak_memory_upper_mib") or peak_mib,
        fields.maybe_integer("energy_joules"),
        fields.words("notes"),
        _thousandths(fields, "busy_upper_seconds"),
    )


def _thousandths(fields: Fields, key: str) -> int | None:
    return round(fields.number(key) * 1000) if key in fields else None
