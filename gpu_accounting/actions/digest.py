"""A mail for each user whose GPUs stood idle for long. It is written to a file, and not sent."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from email.message import EmailMessage
from email.utils import formatdate

from gpu_accounting import units
from gpu_accounting.model import trust
from gpu_accounting.model.metrics import Totals
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import Sum, group_by
from gpu_accounting.report import columns, entries, explain, findings, job_rows
from gpu_accounting.report.arrays import JobArray, findings_of, id_of
from gpu_accounting.report.entries import Entry
from gpu_accounting.report.pages import job_page
from gpu_accounting.report.pages.overview import Idlest
from gpu_accounting.report.render import terminal
from gpu_accounting.report.render.blocks import Block, Heading, Table, Text
from gpu_accounting.report.rollup import Rollup
from gpu_accounting.report.sources.source import Source
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.system import files

_WORST_JOBS = 5
_SURE_POINTS = 5
_COLUMNS = ("job", "name", "gpu_count", "gpu_hours", "idle_gpu_hours", "utilization")


def write(
    directory: str,
    source: Source,
    selection: Selection,
    site: Site,
    warn: Callable[[str], None],
) -> list[str]:
    """Write the mails, and return their paths."""
    rollup = Rollup(group_by("user"), selection, site)
    idlest: defaultdict[str, Idlest] = defaultdict(lambda: Idlest(_WORST_JOBS))
    with entries.scratch_database() as database:
        tasks = entries.ArrayTasks(database)
        for entry in source.entries(selection, rollup.grouping):
            if isinstance(entry, Sum) and entry.totals.busy_upper_ms is None:
                entry = entries.whole(entry)
            if _is_idle_time_sure(entry.totals, site) and _is_long_enough(entry, site):
                rollup.add(entry)
                if not tasks.take(entry):
                    idlest[_user_of(entry)].add(entry.totals.idle_ms, [entry])
        for line in tasks.lines():
            idlest[_user_of(line[0])].add(sum(entry.totals.idle_ms or 0 for entry in line), line)
    os.makedirs(directory, 0o700, exist_ok=True)
    paths = []
    for row in rollup.result().groups:
        user, idle_hours = row["user"] or "", row["idle_gpu_hours"] or 0
        if idle_hours <= site.thresholds.digest_idle_gpu_hours:
            continue
        if user.isdigit() or not re.fullmatch(r"\w[\w.-]*(@[\w.-]+)?", user, re.ASCII):
            warn(f"no mail is written for user {user!r}: the name is not a mail address")
            continue
        opening = (
            f"Your jobs held {units.amount(row['measured_gpu_hours'])} measured GPU-hours"
            f" {explain.window(selection)}".rstrip()
            + f", of which {units.amount(idle_hours)} were idle. These jobs had the most idle time:"
        )
        mail = EmailMessage()
        mail["From"] = site.mail_from
        mail["To"] = f"{user}@{site.mail_domain}" if site.mail_domain and "@" not in user else user
        mail["Subject"] = f"Your GPU jobs left {units.amount(idle_hours)} GPU-hours idle"
        mail["Date"] = formatdate(localtime=True)
        mail["Auto-Submitted"] = "auto-generated"
        blocks = [Text([" ".join(opening.split())]), *_worst(idlest[user].items(), site)]
        mail.set_content(terminal.render(blocks, terminal.Style()) + "\n", cte="7bit")
        paths.append(os.path.join(directory, f"{user}.eml"))
        files.write(paths[-1], bytes(mail))
    return paths


def _user_of(entry: Entry) -> str:
    return entry.values[0] if isinstance(entry, Sum) else entry.run.last.user


def _is_long_enough(entry: Entry, site: Site) -> bool:
    if isinstance(entry, Sum):
        return entry.end - entry.start >= site.thresholds.min_minutes * 60
    return findings.can_judge(entry, site.thresholds)


def _is_idle_time_sure(totals: Totals, site: Site) -> bool:
    """Whether the run is under-used whatever went unmeasured, or too little did to matter."""
    near = (totals.utilization or 0) + _SURE_POINTS
    return trust.of(totals).is_below(max(near, site.thresholds.low_utilization))


def _worst(items: Sequence[Summary | JobArray], site: Site) -> list[Block]:
    lines = [job_rows.line(item, site) for item in items]
    blocks: list[Block] = [Table(columns.choose(columns.JOB, _COLUMNS), lines)]
    for item, line in zip(items, lines):
        if found := findings_of(item, site):
            blocks += [Heading(f"Job {line['job']}: {line['name'] or ''}"), *job_page.advice(found)]
    first = id_of(items[0])
    return [
        *blocks,
        Text([explain.SHARE_OF_MEASURED, f"For each GPU of a job, run: gpu-report --job {first}"]),
    ]
