"""A report as JSON. Its keys are a contract: add to them, and change none."""

from __future__ import annotations

import json
from collections.abc import Sequence

from gpu_accounting.core.arithmetic import from_thousandths
from gpu_accounting.core.record import Process
from gpu_accounting.core.usage import GpuUsage
from gpu_accounting.report.summary import Summary


def render(summaries: Sequence[Summary]) -> str:
    return json.dumps({"jobs": list(map(_run, summaries))}, indent=2)


def _run(summary: Summary) -> dict[str, object]:
    run, row = summary.run, summary.run.last
    return {
        "job": row.label,
        "job_id_raw": row.job_id,
        "cluster": row.cluster,
        "name": row.name,
        "user": row.user,
        "account": row.account or None,
        "partition": row.partition or None,
        "state": row.state,
        "start": run.start,
        "end": run.end,
        "elapsed_seconds": from_thousandths(run.elapsed_ms),
        **summary.totals.public(),
        "missing_nodes": summary.missing_nodes,
        "gpus": [_gpu(node, gpu) for node, gpu in summary.gpus],
    }


def _gpu(node: str, gpu: GpuUsage) -> dict[str, object]:
    return {
        "node": node or None,
        **gpu.identity._asdict(),
        **gpu.totals.public(),
        "process_count": gpu.process_count,
        "processes": None if gpu.processes is None else list(map(_process, gpu.processes)),
    }


def _process(process: Process) -> dict[str, object]:
    return {
        "pid": process.pid,
        "start": process.start_us / 1_000_000 or None,
        "seconds": process.milliseconds / 1000,
        "utilization": process.utilization,
        "memory_utilization": process.memory_utilization,
        "peak_memory_mib": process.peak_memory_mib,
    }
