"""What a run's figures say that its owner should change. None is drawn from a figure that is in doubt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpu_accounting import units
from gpu_accounting.model import notes, trust
from gpu_accounting.model.metrics import add
from gpu_accounting.model.usage import GpuUsage
from gpu_accounting.report import explain
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site, Thresholds
from gpu_accounting.slurm.runs import Run

# Slurm does not store that a job was interactive. These are the names that such jobs get by default.
_INTERACTIVE = re.compile(
    r"interactive|salloc|-?(ba|z|t?c|k|fi|da)?sh|.*(jupyter|notebook|rstudio|vscode|ondemand|sys/dashboard).*",
    re.I,
)


class Finding(NamedTuple):
    code: str
    evidence: str
    advice: str
    help: str | None = None  # the site's own words


def can_judge(summary: Summary, limits: Thresholds) -> bool:
    run = summary.run
    return bool(run.end and run.last.timed and run.elapsed_ms >= limits.min_minutes * 60_000)


def of(summary: Summary, site: Site) -> list[Finding]:
    limits = site.thresholds
    if not can_judge(summary, limits):
        return []
    sure = [(node, gpu) for node, gpu in summary.gpus if _is_sure(gpu)]
    used = [gpu for _, gpu in sure if gpu.process_count != 0]
    found = [*_unused(summary, sure), *_uneven(used, limits), *_low_power(summary, used, limits)]
    found += _barely_filled(used, limits)
    # The rest speak of the whole job, so every GPU has to be known.
    if (
        summary.trust.is_whole
        and notes.TRUNCATED not in summary.totals.notes
        and summary.totals.measured_ms == summary.totals.gpu_ms
        and (used or not summary.gpus)
    ):
        found += [
            *_low_utilization(summary, used, limits),
            *_waits(summary, used, limits),
            *_memory(used, site),
        ]
    found += _idle_stretch(summary, used, found, limits)
    return [finding._replace(help=site.help.get(finding.code)) for finding in found]


def _is_sure(gpu: GpuUsage) -> bool:
    return trust.of(gpu.totals).is_whole and gpu.totals.notes.isdisjoint({notes.TRUNCATED, notes.SHARED})


def _part_of_run(seconds: float, run: Run) -> str:
    return f"{units.spoken_duration(seconds * 1000)} of the {units.spoken_duration(run.elapsed_ms)} run"


def _ranks(gpu: GpuUsage) -> int:
    """How many processes lived for over half of the run, and so were all alive at its middle."""
    return sum(2 * process.milliseconds > (gpu.totals.gpu_ms or 0) for process in gpu.processes or ())


def _unused(summary: Summary, sure: list[tuple[str, GpuUsage]]) -> Iterator[Finding]:
    unused = [(node, gpu) for node, gpu in sure if gpu.process_count == 0]
    if not unused:
        return
    held = (summary.totals.milligpus or 0) // 1000
    evidence = (
        f"No process ran on {explain.which([(node, gpu.identity.index) for node, gpu in unused], summary)}."
    )
    ranks = 0
    for name in {node for node, _ in unused}:
        beside = [gpu for node, gpu in sure if node == name]
        counts = [_ranks(gpu) for gpu in beside if gpu.process_count]
        # Ranks that all take the default device leave the rest unused, or with one small context each.
        ranks = max([ranks, *(count for count in counts if len(counts) == 1 or count >= len(beside))])
    asked = summary.run.rows[0].requested_gpus
    if ranks > 1:
        yield Finding(
            "crowded_gpu",
            f"{evidence} {ranks} processes shared one GPU beside them.",
            "Have each rank pick its own device, by its local rank or with srun --gpus-per-task=1.",
        )
    elif asked is not None and asked <= held - len(unused):
        yield Finding(
            "exclusive_gpus",
            f"{evidence} The job asked for {asked}, and got {held} by taking whole nodes.",
            "Leave out --exclusive if the job can share a node, or put the other GPUs to work.",
        )
    elif len(unused) == held:
        advice = "Check that the program was built for CUDA and finds the GPU, or ask for none."
        yield Finding("unused_gpus", evidence, advice)
    else:
        yield Finding(
            "unused_gpus", evidence, f"Ask for {units.count(held - len(unused), 'GPU')}, not {held}."
        )


def _uneven(used: list[GpuUsage], limits: Thresholds) -> Iterator[Finding]:
    shares = [gpu.totals.utilization or 0 for gpu in used]
    if (
        len(shares) > 1
        and max(shares) - min(trust.of(gpu.totals).highest for gpu in used) >= limits.uneven_points
    ):
        yield Finding(
            "uneven_gpus",
            f"The GPUs in use were {units.percent(min(shares))} to {units.percent(max(shares))} busy.",
            "Divide the work evenly between them, or use fewer.",
        )


def _low_power(summary: Summary, used: list[GpuUsage], limits: Thresholds) -> Iterator[Finding]:
    draws = []
    for gpu in used:
        totals, limit_watts = gpu.totals, gpu.identity.power_limit_watts
        if totals.energy_joules and limit_watts and (totals.utilization or 0) >= limits.low_power_utilization:
            draws.append(
                (totals.energy_joules / (totals.measured_ms / 1000), limit_watts, totals.utilization)
            )
    low = [
        (watts, most, busy) for watts, most, busy in draws if 100 * watts / most < limits.low_power_percent
    ]
    # A Prolog that ran at a late first step counted only some of the energy.
    late = any((gpu.first_start or 0) - summary.run.start > summary.run.elapsed_ms / 10_000 for gpu in used)
    if low and not (late and summary.run.last.dated):
        watts, limit_watts, utilization = min(low)
        yield Finding(
            "low_power",
            f"{units.count(len(low), 'GPU')} looked {units.percent(utilization)} busy at as little as"
            f" {watts:.0f} W of {limit_watts} W.",
            "A job that hangs in NCCL looks like that. Check its progress, and set a timeout there.",
        )


def _barely_filled(used: list[GpuUsage], limits: Thresholds) -> Iterator[Finding]:
    thin = [
        (gpu.activity.sm_activity, gpu.totals.utilization)
        for gpu in used
        if gpu.activity
        and gpu.activity.sm_activity is not None
        and gpu.activity.sm_activity < limits.barely_filled_sm_percent
        and (gpu.totals.utilization or 0) >= limits.barely_filled_utilization
    ]
    if thin:
        sm_activity, utilization = min(thin)
        yield Finding(
            "barely_filled",
            f"{units.count(len(thin), 'GPU')} had work {units.percent(utilization)} of the time,"
            f" but as little as {units.percent(sm_activity)} SM activity.",
            "Its kernels are too small to fill it. Use larger batches, or a smaller GPU or a share of one.",
        )


def _idle_stretch(
    summary: Summary, used: list[GpuUsage], found: list[Finding], limits: Thresholds
) -> list[Finding]:
    run = summary.run
    if any(row.suspended_seconds for row in run.rows):
        return []
    seconds = max((gpu.activity.longest_idle_seconds for gpu in used if gpu.activity), default=0)
    if not seconds or seconds < max(
        limits.idle_minutes * 60, limits.idle_percent / 100 * run.elapsed_ms / 1000
    ):
        return []
    said = {
        "late_start": min(gpu.first_start or 0 for gpu in used) - run.start,
        "late_end": run.end - max(gpu.last_end or 0 for gpu in used),
    }
    if any(said.get(finding.code, 0) >= 0.9 * seconds for finding in found):
        return []
    return [
        Finding(
            "idle_stretch",
            f"A GPU was idle for {_part_of_run(seconds, run)}, without a break.",
            "Find that time in the timeline, and move what the job does then into a job without GPUs.",
        )
    ]


def _low_utilization(summary: Summary, used: list[GpuUsage], limits: Thresholds) -> Iterator[Finding]:
    totals = add(gpu.totals for gpu in used) if used else summary.totals
    if not trust.of(totals).is_below(limits.low_utilization):
        return
    share = totals.utilization
    row = summary.run.rows[0]
    evidence = f"The {'GPUs in use were' if len(used) > 1 else 'GPU was' if used else 'GPUs were'} busy"
    evidence += f" {units.percent(share)} of the time"
    if _INTERACTIVE.fullmatch(row.name):
        advice = "Close it when you leave, edit without a GPU, and send long work to sbatch."
        yield Finding("idle_session", f"{evidence}, in what looks like an interactive session.", advice)
        return
    if row.cpus and row.count("gpu"):
        evidence += f", with {units.count(round(row.cpus / row.count('gpu'), 1), 'CPU')} for each GPU"
    advice = "If it waits for input, use more CPUs and loader workers. If not, try larger batches."
    yield Finding("low_utilization", f"{evidence}.", advice)


def _waits(summary: Summary, used: list[GpuUsage], limits: Thresholds) -> Iterator[Finding]:
    run = summary.run
    starts, ends = [gpu.first_start or 0 for gpu in used], [gpu.last_end or 0 for gpu in used]
    if not used or not all(starts) or not run.last.dated or any(row.suspended_seconds for row in run.rows):
        return
    if summary.may_be_in_another_zone:
        return
    long_seconds = max(limits.wait_minutes * 60, limits.wait_percent / 100 * run.elapsed_ms / 1000)
    if (seconds := min(starts) - run.start) >= long_seconds:
        yield Finding(
            "late_start",
            f"{_part_of_run(seconds, run)} passed before the first GPU process.",
            "Download, build and preprocess in a job without GPUs, and chain the two with --dependency.",
        )
    if (seconds := run.end - max(ends)) >= long_seconds:
        yield Finding(
            "late_end",
            f"{_part_of_run(seconds, run)} passed after the last GPU process.",
            "Let the job end with its GPU work, and do what follows in a job without GPUs.",
        )


def _memory(used: list[GpuUsage], site: Site) -> Iterator[Finding]:
    limits = site.thresholds
    sizes = [(gpu.totals.peak_memory_mib, gpu.identity.memory_total_mib) for gpu in used]
    known = [(peak / total, peak, total) for peak, total in sizes if peak and total]
    if not known or len(known) < len(used):
        return
    _, peak_mib, total_mib = max(known)
    if 100 * peak_mib / total_mib >= limits.memory_full_percent:
        yield Finding(
            "memory_full",
            f"Memory peaked at {units.memory(peak_mib, None, total_mib)}.",
            "JAX and TensorFlow reserve most of it whatever they need. Otherwise a larger input will run out:"
            " use smaller batches or a larger GPU.",
        )
        return
    if any(notes.SAMPLED in gpu.totals.notes for gpu in used):
        return  # a peak between two samples would not fit the smaller GPU
    upper_mib = max(gpu.totals.peak_memory_upper_mib or 0 for gpu in used)
    needed_gib = upper_mib / 1024 * (1 + limits.memory_margin_percent / 100)
    # A model that is sold as 80 GB reports a little less, and is not smaller than itself.
    smaller = [
        (gib, name) for name, gib in site.sizes_gib.items() if needed_gib <= gib < 0.85 * total_mib / 1024
    ]
    if smaller:
        gib, name = min(smaller)
        yield Finding(
            "smaller_gpu",
            f"Memory peaked at no more than {units.memory(upper_mib, None, total_mib)}.",
            f"That fits a {name} ({gib:g} GiB). Try --gres=gpu:{name}:N, and compare the run time.",
        )
