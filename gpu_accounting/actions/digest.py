"""A mail for each user whose GPUs stood idle for long. It is written to a file, and not sent."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from email.message import EmailMessage
from email.utils import formatdate

from gpu_accounting import units
from gpu_accounting.model.selection import Selection
from gpu_accounting.model.sums import group_by
from gpu_accounting.report import columns, explain, findings, job_rows
from gpu_accounting.report.arrays import findings_of, fold, id_of
from gpu_accounting.report.pages import job_page
from gpu_accounting.report.pages.overview import Idlest
from gpu_accounting.report.render import terminal
from gpu_accounting.report.render.blocks import Block, Heading, Table, Text
from gpu_accounting.report.rollup import Rollup
from gpu_accounting.report.summary import Summary
from gpu_accounting.site_config import Site
from gpu_accounting.system import files

_WORST_JOBS = 5
_SURE_POINTS = 5
_KEPT_RUNS = 1000  # for each user
_COLUMNS = ("job", "name", "gpu_count", "gpu_hours", "idle_gpu_hours", "utilization")


def write(
    directory: str,
    summaries: Iterable[Summary],
    selection: Selection,
    site: Site,
    warn: Callable[[str], None],
) -> list[str]:
    """Write the mails, and return their paths."""
    rollup = Rollup(group_by("user"), selection)
    idlest: defaultdict[str, Idlest] = defaultdict(lambda: Idlest(_KEPT_RUNS))
    for summary in summaries:
        if _is_idle_time_sure(summary, site) and findings.can_judge(summary, site.thresholds):
            rollup.add(summary)
            idlest[summary.run.last.user].add(summary)
    os.makedirs(directory, 0o700, exist_ok=True)
    paths = []
    for row in rollup.result(site).groups:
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
        blocks = [Text([" ".join(opening.split())]), *_worst(idlest[user].rising(), site)]
        mail.set_content(terminal.render(blocks, terminal.Style()) + "\n", cte="7bit")
        paths.append(os.path.join(directory, f"{user}.eml"))
        files.write(paths[-1], bytes(mail))
    return paths


def _is_idle_time_sure(summary: Summary, site: Site) -> bool:
    """Whether the run is under-used whatever went unmeasured, or too little did to matter."""
    near = (summary.totals.utilization or 0) + _SURE_POINTS
    return summary.trust.is_below(max(near, site.thresholds.low_utilization))


def _worst(summaries: list[Summary], site: Site) -> list[Block]:
    items = sorted(fold(summaries), key=lambda one: (one.totals.busy_ms or 0) - one.totals.measured_ms)[
        :_WORST_JOBS
    ]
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
