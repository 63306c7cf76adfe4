"""An examination for people and Nagios, for programs, and for Prometheus."""

from __future__ import annotations

import json
import textwrap
import time
from collections import Counter
from collections.abc import Iterable

from gpu_accounting.admin.doctor.checks import Examination
from gpu_accounting.admin.doctor.results import Status
from gpu_accounting.units import plain

_WIDTH = 110
_COLOURS = {Status.OK: 32, Status.WARNING: 33, Status.CRITICAL: 31, Status.UNKNOWN: 35, Status.SKIPPED: 2}
_PREFIX = "gpu_accounting_doctor_"
_CODES = "0 ok, 1 warning, 2 critical, 3 unknown"


def summary(found: Examination) -> str:
    counts = Counter(check.status for check in found.checks)
    tally = ", ".join(f"{counts[status]} {status.name.lower()}" for status in sorted(counts, reverse=True))
    line = f"{found.status.name}: {found.host} ({found.role}): {tally}"
    worst = max(found.checks, key=lambda check: check.status)
    return line if worst.status is Status.OK else f"{line}; {worst.name}: {worst.results[0].message}"


def table(found: Examination, colour: bool) -> str:
    """A remedy stays on one line, to be pasted."""
    width = max(len(check.name) for check in found.checks)
    indent = " " * (len("CRITICAL") + width + 4)
    lines = [_inert(summary(found)), ""]
    for check in found.checks:
        for status, message, remedy in check.results:
            word = f"{status.name if status > Status.OK else status.name.lower():8}"
            word = f"\x1b[{_COLOURS[status]}m{word}\x1b[0m" if colour else word
            first, *rest = textwrap.wrap(
                _inert(message), _WIDTH - len(indent), break_long_words=False, break_on_hyphens=False
            )
            lines += [f"{word}  {check.name:{width}}  {first}", *(indent + line for line in rest)]
            if remedy:
                lines.append(f"{indent}{'fix' if status > Status.OK else 'tip'}: {_inert(remedy)}")
    return "\n".join(lines)


def _inert(text: str) -> str:
    """Nagios takes what follows a bar for performance data."""
    return plain(text).replace("|", r"\x7c")


def as_json(found: Examination) -> str:
    checks = [
        {
            "check": check.name,
            "status": check.status.name.lower(),
            "results": [{**one._asdict(), "status": one.status.name.lower()} for one in check.results],
            "figures": {figure.name: figure.value for figure in check.figures},
        }
        for check in found.checks
    ]
    head = {"status": found.status.name.lower(), "summary": summary(found)}
    return json.dumps({**head, "host": found.host, "role": found.role, "checks": checks}, indent=2)


def prometheus(found: Examination) -> str:
    """A sample has no time of its own, which the textfile collector refuses. What is unknown has none."""

    def gauge(name: str, meaning: str, samples: Iterable[tuple[str, float]]) -> list[str]:
        head = [f"# HELP {_PREFIX}{name} {meaning}", f"# TYPE {_PREFIX}{name} gauge"]
        return head + [f"{_PREFIX}{name}{labels} {value}" for labels, value in samples]

    ran = [check for check in found.checks if check.status is not Status.SKIPPED]
    lines = [
        *gauge("status", f"The most urgent status: {_CODES}.", [("", found.status.exit_status)]),
        *gauge(
            "check_status",
            f"The status of each check that applies: {_CODES}.",
            [(f'{{check="{check.name}"}}', check.status.exit_status) for check in ran],
        ),
        *gauge("last_run_timestamp_seconds", "When the checks ran.", [("", round(time.time()))]),
    ]
    for name, meaning, value in (figure for check in ran for figure in check.figures):
        lines += gauge(name, meaning, [("", value)])
    return "\n".join(lines)
