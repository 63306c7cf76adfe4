"""gpu-report.conf: what every user's report needs to know of the site. It holds no secret."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_accounting.config import Problem, read_settings, yes_or_no

SITE_CONFIG_NAME = "gpu-report.conf"
FINDINGS = (
    "unused_gpus",
    "exclusive_gpus",
    "crowded_gpu",
    "low_utilization",
    "idle_session",
    "uneven_gpus",
    "late_start",
    "late_end",
    "idle_stretch",
    "low_power",
    "barely_filled",
    "smaller_gpu",
    "memory_full",
)


class Thresholds(NamedTuple):
    min_minutes: float = 5
    low_utilization: float = 30
    uneven_points: float = 30
    wait_minutes: float = 10
    wait_percent: float = 20
    low_power_utilization: float = 90
    low_power_percent: float = 30
    memory_margin_percent: float = 20
    memory_full_percent: float = 95
    digest_idle_gpu_hours: float = 24
    idle_minutes: float = 30
    idle_percent: float = 5
    barely_filled_utilization: float = 70
    barely_filled_sm_percent: float = 20


@dataclass
class Site:
    rates: dict[str, float] = field(default_factory=dict)  # for a GPU-hour, by GRES type or "default"
    sizes_gib: dict[str, float] = field(default_factory=dict)
    thresholds: Thresholds = field(default_factory=Thresholds)
    help: dict[str, str] = field(default_factory=dict)
    currency: str = ""
    co2_grams_per_kwh: float | None = None
    empty_means_idle: bool = False  # accounting was on for as long as the IU script ran
    mail_from: str = "root"
    mail_domain: str = ""
    problems: list[Problem] = field(default_factory=list)


def load_site(beside: str, slurm_conf: str) -> Site:
    """Read the file from beside record_gpu_usage.conf, or else beside slurm.conf. It is optional."""
    paths = [os.path.join(os.path.dirname(other), SITE_CONFIG_NAME) for other in (beside, slurm_conf)]
    path = next(filter(os.path.exists, paths), None)
    if path is None:
        return Site()
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            site = parse_site(file.read())
    except OSError as error:
        site = Site(problems=[Problem(f"cannot read it: {error.strerror}", "the defaults are used")])
    site.problems = [problem.in_file(path) for problem in site.problems]
    return site


def parse_site(text: str) -> Site:
    site = Site()
    for section, key, value in read_settings(text, site.problems):
        try:
            if value:
                _set(site, section, key, value)
        except KeyError:
            site.problems.append(Problem(f"[{section}] {key} is not a known key"))
        except ValueError:
            wanted = "yes or no" if section == "HISTORY" else "a number such as 2.5"
            site.problems.append(Problem(f"[{section}] {key} = {value!r} is not {wanted}", "it is ignored"))
    return site


def _number(value: str) -> float:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) *%?(?:\s+[;#].*)?", value)
    return float(match[1] if match else "")


def _set(site: Site, section: str, key: str, value: str) -> None:
    if (section, key) == ("RATES", "currency"):
        site.currency = value
    elif section == "RATES":
        site.rates[key] = _number(value)
    elif section == "GPUS":
        site.sizes_gib[key] = _number(value)
    elif (section, key) == ("ENERGY", "co2_grams_per_kwh"):
        site.co2_grams_per_kwh = _number(value)
    elif section == "THRESHOLDS" and key in Thresholds._fields:
        site.thresholds = site.thresholds._replace(**{key: _number(value)})
    elif section == "HELP" and key in FINDINGS:
        site.help[key] = value
    elif (section, key) == ("HISTORY", "empty_means_idle"):
        site.empty_means_idle = yes_or_no(re.split(r"\s+[;#]", value)[0])
    elif section == "MAIL" and key in ("from", "domain"):
        setattr(site, f"mail_{key}", value)
    else:
        raise KeyError(key)
