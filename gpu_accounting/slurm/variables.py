"""What Slurm's environment variables tell a hook or a job.

A hook reads only values that Slurm itself sets, never the job owner's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpu_accounting.errors import UsageError

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"


class HookJob(NamedTuple):
    """The job for which a hook runs."""

    cluster: str
    job_id: int
    node: str
    devices: tuple[str, ...]  # GRES indexes and UUIDs
    node_count: int = 1
    user: str | None = None
    start: int | None = None
    end: int | None = None
    sluid: int | None = None
    mps_percent: int | None = None
    uid: int | None = None

    @property
    def run(self) -> int | None:
        """Tells the runs of one job id apart. Slurm 22.05 gives nothing that does."""
        return self.sluid or self.start


def read(environment: Mapping[str, str], configured_cluster: str | None) -> HookJob:
    def number(name: str) -> int | None:
        return whole_number(environment, name)

    job_id = number("SLURM_JOB_ID") or number("SLURM_JOBID")
    if not job_id:
        raise UsageError(
            "SLURM_JOB_ID is not set", "record_gpu_usage is for Prolog= and Epilog= in slurm.conf"
        )
    return HookJob(
        cluster=(environment.get("SLURM_CLUSTER_NAME") or configured_cluster or "").lower(),
        job_id=job_id,
        node=node_name(environment),
        devices=_devices(environment),
        node_count=number("SLURM_JOB_NUM_NODES") or _count_nodes(environment.get("SLURM_NODELIST", "")),
        user=environment.get("SLURM_JOB_USER"),
        start=number("SLURM_JOB_START_TIME") or None,
        end=number("SLURM_JOB_END_TIME") or None,
        sluid=parse_sluid(environment.get("SLURM_JOB_SLUID", "")),
        mps_percent=number("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"),
        uid=number("SLURM_JOB_UID"),
    )


def whole_number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None


def node_name(environment: Mapping[str, str]) -> str:
    return environment.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def visible_devices(environment: Mapping[str, str]) -> tuple[str, ...]:
    return device_list(environment.get(VISIBLE_DEVICES, ""))


def device_list(text: str) -> tuple[str, ...]:
    words = (word.strip() for word in text.split(","))
    return tuple(dict.fromkeys(filter(_is_device, words)))


def _is_device(word: str) -> bool:
    if word.isascii() and word.isdigit():
        return len(word) <= 4
    return re.fullmatch(r"(GPU|MIG)-[\w/-]+", word) is not None


def _devices(environment: Mapping[str, str]) -> tuple[str, ...]:
    visible = visible_devices(environment)
    if not all(word.isdigit() for word in visible):
        return visible  # a UUID needs no interpreting
    return device_list(environment.get("SLURM_JOB_GPUS", "")) or visible


def _count_nodes(nodelist: str) -> int:
    from gpu_accounting.slurm import hostlist

    try:
        return len(hostlist.expand(nodelist)) or 1
    except ValueError:
        return 1


def parse_sluid(text: str) -> int | None:
    if not text or not re.fullmatch(f"s[{_CROCKFORD[:16]}][{_CROCKFORD}]{{12}}", text):
        return None
    return sum(_CROCKFORD.index(digit) << 5 * place for place, digit in enumerate(text[:0:-1])) or None
