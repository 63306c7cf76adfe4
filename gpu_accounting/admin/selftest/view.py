"""The checks as a page, and as an exit status."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpu_accounting.admin.selftest import checks
from gpu_accounting.admin.selftest.checks import FAILED, NOTED, OK, UNCHECKED, Comparison
from gpu_accounting.admin.selftest.recording import Recording
from gpu_accounting.gpu.nvidia import pid_namespace
from gpu_accounting.model import notes
from gpu_accounting.report import explain
from gpu_accounting.report.columns import Column
from gpu_accounting.report.render.blocks import Block, Heading, Table, Text
from gpu_accounting.report.summary import Summary
from gpu_accounting.units import UNKNOWN

WRONG, ACCOUNTING_UNCHECKED = 1, 4
STEADY_SECONDS = 10  # the driver's samples come a second at a time
_HEADS = ("Trial", "Figure", "Expected", "Measured", "Allowed", "Verdict")


def status(found: Sequence[Comparison]) -> int:
    if any(check.verdict == FAILED for check in found):
        return WRONG
    accounted = [check.verdict for check in found if check.of_accounting]
    return ACCOUNTING_UNCHECKED if UNCHECKED in accounted or OK not in accounted else 0


def table(found: Sequence[Comparison]) -> Table:
    columns = [
        Column(head, head, lambda value, _: value, is_text=head in ("Trial", "Figure", "Verdict"))
        for head in _HEADS
    ]
    rows = [
        (
            check.trial,
            check.figure,
            "" if check.expected is None else _shown(check.unit, check.expected),
            UNKNOWN if check.measured is None else _shown(check.unit, check.measured),
            _shown(check.unit, *check.allowed) if check.allowed else "",
            check.verdict,
        )
        for check in found
    ]
    return Table(columns, [dict(zip(_HEADS, row)) for row in rows], keys=2)


def _shown(unit: str, *values: float) -> str:
    if unit == "flag":
        return "yes" if values[0] else "no"
    texts = (f"{value:.2f}" if unit == "s" else f"{value:.0f}" for value in values)
    return f"{'-'.join(dict.fromkeys(texts))} {unit}".strip()


def conclusion(found: Sequence[Comparison], *, whole: bool = True) -> Text:
    verdicts = [check.verdict for check in found]
    counts = ", ".join(f"{verdicts.count(word)} {word.lower()}" for word in (OK, FAILED, UNCHECKED))
    sentences = []
    for excuse in dict.fromkeys(str(check.excuse) for check in found if check.verdict == UNCHECKED):
        which = (
            c.trial if c.figure == "all" else c.figure
            for c in found
            if (c.verdict, c.excuse) == (UNCHECKED, excuse)
        )
        sentences.append(f"Unchecked ({', '.join(dict.fromkeys(which))}): {_why(excuse)}.")
    if status(found) == WRONG:
        ending = f"FAILURE: {counts}. Do not rely on the figures that failed until the cause is known."
    elif not whole:
        ending = f"INCOMPLETE: {counts}. The other trials were not run."
    elif status(found):
        ending = f"INCOMPLETE: {counts}. Accounting, which gives a job its figures, stays unchecked."
    else:
        ending = f"PASS: {counts}."
    return Text([*sentences, ending])


def _why(excuse: str) -> str:
    """Put an excuse into words, if it is the code of a note."""
    note = notes.NOTES.get(excuse)
    return "; ".join(filter(None, [note.cause, note.remedy])) if note else excuse


def page(recording: Recording, found: Sequence[Comparison]) -> list[Block]:
    identity = recording.first.identity
    blocks: list[Block] = [Heading(f"Selftest of {identity.name or 'a GPU'}", identity.uuid or "")]
    blocks += [table(found)] if found else []
    remarks = Text(list(_remarks(recording, found)), bullets=True)
    return [*blocks, remarks, conclusion(found, whole=not recording.stopped)]


def job_page(summary: Summary, found: Sequence[Comparison]) -> list[Block]:
    row = summary.run.last
    heading = Heading(
        f"Selftest of job {row.label} on {row.nodelist}", f"as gpu-report --job {row.label} has it"
    )
    remarks = explain.explanations(summary, unused=False)
    if status(found) == WRONG:
        remarks.append(f'Stage "figures" failed. Run gpu-accounting selftest and doctor on {row.nodelist}.')
    return [heading, table(found), *([Text(remarks, bullets=True)] if remarks else []), conclusion(found)]


def _remarks(recording: Recording, found: Sequence[Comparison]) -> Iterator[str]:
    facts, trials = recording.facts, [trial for trial in recording.trials if trial.loads]
    if "label" in facts:
        yield str(facts["label"])
    persistence = {"True": "on", "False": "off"}.get(str(facts.get("persistence")), UNKNOWN)
    where = "in" if facts.get("pid_namespace") == pid_namespace.HOST_NAMESPACE else "outside"
    driver = facts.get("driver") or UNKNOWN
    yield f"Driver {driver}, persistence mode {persistence}, {where} the host's PID namespace."
    longest = facts.get("longest_seconds")
    if isinstance(longest, dict):
        times = (f"{name} {s * 1000:.0f} ms" for name, s in longest.items() if isinstance(s, float))
        yield f"NVML took at most: {', '.join(times)}."
    if not trials:
        return
    loads = [load for trial in trials for load in trial.loads]
    version, start = loads[0].cuda_version, max(load.began - load.launched for load in loads)
    yield f"CUDA {version // 1000}.{version % 1000 // 10} has the same UUID. It started in {start:.1f} s."
    settled = [trial.settle_seconds for trial in trials if trial.settle_seconds is not None]
    if len(settled) < len(trials):
        yield "A process still read as running long after its exit."
    else:
        yield f"The driver saw each exit within {max(settled) * 1000:.0f} ms."
    usages = [checks.measured(trial) for trial in trials]
    if onlookers := sum(p.peak_memory_mib == 0 for usage in usages for p in usage.processes or ()):
        yield f"The driver also kept records of clients that held no memory: {onlookers}."
    if any(check.verdict == NOTED and check.unit == "s" for check in found):
        yield "The brief processes have no verdict: they show how short a life measures well."
    if FAILED in (check.verdict for check in found):
        if problems := dict.fromkeys(s.problem for t in trials for s in (t.before, t.after) if s.problem):
            yield f"The driver said: {'; '.join(problems)}."
        if any(notes.CLEARED in usage.totals.notes for usage in usages):
            yield "Something cleared the driver's records, or reset the GPU, during a trial."
        if any(t.order.kind in ("duty", "together") and t.order.seconds < STEADY_SECONDS for t in trials):
            yield f"Trials of under {STEADY_SECONDS} s can fail by chance. Repeat without --seconds."
