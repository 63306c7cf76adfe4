"""What is unknown, and why, in plain words."""

from __future__ import annotations

from gpu_accounting.core import hostlist, notes, trust
from gpu_accounting.core.selection import FOREVER, Selection
from gpu_accounting.core.usage import DERIVED_NOTES, WHOLE, Totals
from gpu_accounting.report import units
from gpu_accounting.report.summary import Summary
from gpu_accounting.report.units import HOUR_MS

_JUST_ENDED_SECONDS = 900
SHARE_OF_MEASURED = "Util is the share of the measured allocation in which the GPUs were busy."
PARTIAL = "A utilisation with ~ covers less than 95 % of the allocation. The rest was not measured."
GPM_APART = "SM and Tensor are how much of the GPU's cores was active, and are no part of its utilisation."

_MEANINGS = {
    notes.ACCOUNTING_OFF: "use is unknown, because the driver's accounting was off during the run",
    notes.CLEARED: "use is unknown, because something cleared the driver's records or reset the GPU",
    notes.CLOCK_STEP: "use is unknown, because the clock by which the driver times processes was set",
    notes.MANY_PROCESSES: "use is unknown, because many processes ran at once, and each is rounded down",
    notes.NO_EVIDENCE: "use is unknown: no process is on record, but the records may have been cleared",
    notes.REBOOTED: "use is unknown, because the node restarted during the run",
    notes.UNRECORDED_WORK: "use is unknown, because the GPU did work of which the driver has no record",
    notes.LEGACY: "the figures come from a comment in an older format, which holds less",
    notes.MIG: "use is unknown, because the driver keeps no accounting for MIG slices",
    notes.NO_PROLOG: "energy is unknown, because no Prolog read the counter at the start",
    notes.NODE_LOST: "the node failed, so the figures stop at its last checkpoint",
    notes.NVML_ERROR: "what is unknown could not be read, because the driver failed or the GPU was not found",
    notes.PID_NAMESPACE: "use is unknown, because the driver hides it from a slurmd in a container",
    notes.SAMPLED: "the figures come from samples, which can miss short processes and brief peaks",
    notes.SHARED: "the GPU was shared, so what cannot be told apart from others' use is unknown",
    notes.TIMEOUT: "what is unknown could not be read, because the driver did not answer in time",
    notes.TRUNCATED: "the records of some processes were lost, so the peak of memory is a lower bound",
    notes.UNSUPPORTED: "what is unknown is something that this GPU or its driver does not measure",
}
# Where samples stood in, these say why they had to.
_SAMPLED_MEANINGS = {
    notes.ACCOUNTING_OFF: "the driver's accounting was off during the run",
    notes.CLEARED: "something cleared the driver's records or reset the GPU",
    notes.CLOCK_STEP: "the node's clock was set, and the driver times processes by it",
    notes.MANY_PROCESSES: "the driver rounds down each of many processes that ran at once",
    notes.NO_EVIDENCE: "the driver's records may have been cleared",
    notes.UNRECORDED_WORK: "the GPU did work of which the driver has no record",
    notes.MIG: "utilisation is unknown, because the driver gives none for MIG slices",
    notes.PID_NAMESPACE: "the driver hides its accounting from a slurmd in a container",
}
_NAMED_GPUS = 4


def why_no_figures(summary: Summary, now: float) -> str | None:
    run = summary.run
    job = f"Job {run.last.label}"
    if not run.end and (run.last.state == "PENDING" or not run.start):
        return f"{job} is pending. Its GPU use is recorded once it has run."
    if not run.start:
        return f"{job} never started ({run.last.state}), so it used no GPUs."
    if summary.age_seconds is not None:
        return None
    if not run.end:
        doing = "suspended" if run.last.state == "SUSPENDED" else "still running"
        hint = " To see it now, add --live." * (run.last.state == "RUNNING")
        return f"{job} is {doing}. Its GPU use is recorded when it ends.{hint}"
    if summary.has_record:
        return None
    if summary.unreadable:
        return f"{job} has a record that cannot be read: {summary.unreadable}."
    if not summary.held_gpus and run.last.gres is not None:
        return f"{job} had no GPUs: Slurm lists none in its allocation."
    doubt = "" if summary.held_gpus else ", if it had GPUs"
    if run.last.dated and now - run.end < _JUST_ENDED_SECONDS:
        return (
            f"{job} has just ended, and its record is still on its way{doubt}. Try again in a minute."
            " On some database servers it must wait until Slurm's controller has forgotten the job,"
            " which takes about six minutes."
        )
    nodes = hostlist.fold(run.nodes) or "its nodes"
    return (
        f"{job} has no record, so its GPU use is unknown{doubt}: {nodes} never reported."
        " An admin can look for the cause with gpu-accounting flush --status there."
    )


def window(selection: Selection) -> str:
    parts = [f"from {units.moment(selection.start)}"] * bool(selection.start)
    return " ".join(parts + [f"to {units.moment(selection.end)}"] * (selection.end < FOREVER))


def nothing_matches(selection: Selection) -> str:
    users = selection.users
    whose = f" of {', '.join(sorted(users))}" * bool(users)
    if selection.idle_seconds is not None:
        span = units.duration(selection.idle_seconds * 1000)
        return f"No running job{whose} is known to have left all its GPUs idle for {span}."
    hint = " Widen the search with -S for an earlier start" + ", or -a for all users" * bool(users) + "."
    when = window(selection)
    return f"No GPU job{whose} matches{f' {when}' * bool(when)}." + hint * bool(when)


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'s' * (number > 1 or not number)}"


def gpu_time(totals: Totals) -> str:
    """Idle is the rest of the measured time. What was not measured is neither."""
    if totals.gpu_ms is None:
        return "The GPU time that was allocated is unknown."
    unit, unit_ms = ("GPU-hours", HOUR_MS) if totals.gpu_ms >= HOUR_MS else ("GPU-seconds", 1000)

    def amount(milliseconds: int) -> str:
        return units.amount(milliseconds / unit_ms).removesuffix(".0")

    parts = []
    if totals.busy_ms is not None:
        parts += [f"{amount(totals.busy_ms)} busy", f"{amount(totals.measured_ms - totals.busy_ms)} idle"]
    if totals.gpu_ms > totals.measured_ms:
        parts.append(f"{amount(totals.gpu_ms - totals.measured_ms)} not measured")
    return f"{amount(totals.gpu_ms)} {unit} allocated" + (f": {', '.join(parts)}." if parts else ".")


def explanations(summary: Summary, *, unused: bool = True) -> list[str]:
    """A sentence for each thing that the run's table cannot show."""
    totals = summary.totals
    sentences = []
    idle = [(node, gpu.identity.index) for node, gpu in summary.gpus if gpu.process_count == 0]
    if idle and unused:
        sentences.append(f"Unused: no process ran on {which(idle, summary)}.")
    if notes.MISSING_NODES in totals.notes:
        silent = hostlist.fold(summary.missing_nodes)
        sentences.append(
            f"{silent} has not reported, so the use of its GPUs is unknown and not in the figures."
        )
    if notes.MISSING_GPUS in totals.notes:
        known = (summary.usage.reported.milligpus or 0) // WHOLE
        sentences.append(
            f"Only {known} of the {summary.run.gpu_count} GPUs are on record, so the others' use is unknown."
        )
    for code in sorted(totals.notes - DERIVED_NOTES):
        gpus = [(node, gpu.identity.index) for node, gpu in summary.gpus if code in gpu.totals.notes]
        meaning = _MEANINGS.get(code, f"a later release noted {code}")
        if notes.SAMPLED in totals.notes and all(
            notes.SAMPLED in gpu.totals.notes for _, gpu in summary.gpus if code in gpu.totals.notes
        ):
            meaning = _SAMPLED_MEANINGS.get(code, meaning)
        if 0 < len(gpus) < len(summary.gpus):
            sentences.append(f"For {which(gpus, summary)}, {meaning}.")
        else:
            sentences.append(f"{meaning[0].upper()}{meaning[1:]}.")
    if any(gpu.totals.measured_ms and not trust.of(gpu.totals).is_whole for _, gpu in summary.gpus) or (
        totals.measured_ms and not trust.covers(totals.measured_ms, totals.gpu_ms or 0)
    ):
        sentences.append(PARTIAL)
    if any(gpu.unconstrained and not gpu.activity for _, gpu in summary.gpus):
        sentences.append(
            "Slurm does not keep jobs to their own GPUs here, so the figures count anyone's work on them."
        )
    if notes.DETAIL_DROPPED in totals.notes:
        lost = ("processes", "GPUs", "nodes")[summary.usage.detail - 1]
        sentences.append(f"The job is too large for its comment to list {lost}. The totals are whole.")
    if not summary.run.last.timed:
        sentences.append("Utilisation needs the job's length: give sacct's Start, End and AllocTRES as well.")
    elif not summary.run.elapsed_ms:
        sentences.append("The job took no time, so utilisation does not apply.")
    ranged = [
        gpu for _, gpu in summary.gpus if gpu.totals.peak_memory_mib != gpu.totals.peak_memory_upper_mib
    ]
    if ranged:
        low = "most that was seen at once" if all(gpu.activity for gpu in ranged) else "largest process"
        sentences.append(f"A range of memory runs from the {low} to all that were alive together.")
    return sentences + _of_the_watcher(summary)


def _of_the_watcher(summary: Summary) -> list[str]:
    gpus = [gpu for _, gpu in summary.gpus]
    sentences = []
    if any((gpu.totals.milligpus or WHOLE) < WHOLE and gpu.totals.utilization is not None for gpu in gpus):
        sentences.append(
            "On a shared GPU, the run's utilisation is of the job's share. That of a process or of a moment"
            " is of the whole GPU."
        )
    if summary.age_seconds is not None:
        sentences.append(
            f"The job has not ended. Its figures so far are {units.duration(summary.age_seconds * 1000)} old."
        )
    return sentences


def unlisted(summary: Summary) -> list[str]:
    left = sum(
        (gpu.process_count or 0) - len(gpu.processes) for _, gpu in summary.gpus if gpu.processes is not None
    )
    return [f"The figures also count processes that are not listed: {left:,} of them."] * (left > 0)


def which(gpus: list[tuple[str, int | None]], summary: Summary) -> str:
    if len(gpus) > _NAMED_GPUS or any(index is None for _, index in gpus):
        return f"{len(gpus)} of {len(summary.gpus)} GPUs"
    by_node: dict[str, list[str]] = {}
    for node, index in gpus:
        by_node.setdefault(node, []).append(str(index))
    return " and ".join(
        f"GPU{'s' * (len(found) > 1)} {', '.join(found)} of {node}" for node, found in by_node.items()
    )
