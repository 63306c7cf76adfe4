"""The checks of the places where records wait: the spool and forward_dir."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from shlex import quote
from typing import NamedTuple

from gpu_accounting import units
from gpu_accounting.admin.doctor.host import Host, once
from gpu_accounting.admin.doctor.results import Figure, Results, SkipError, critical, ok, warning
from gpu_accounting.errors import Code
from gpu_accounting.spool import ASIDE, ASIDE_LIMIT_BYTES, NAME, WAITING, WAITING_LIMIT, Reason, Spool, spools
from gpu_accounting.system import files, log, mounts

LATE_SECONDS = 30 * 60  # an open step holds a record for ten minutes, and the timer takes up to seven
_RUNAWAY_SECONDS = 7 * 86400
_IN_TRANSIT_SECONDS = 5 * 60
_LOG_SECONDS = 3600
_ASIDE_CRITICAL_BYTES = ASIDE_LIMIT_BYTES // 50
_HELD_LATE_SECONDS = 2 * 3600  # a host that cannot ask slurmctld waits for one
_LEAST_FREE_BYTES = 16 * 2**20
_NOBODY = (65534, 4294967294)


class _Undelivered(NamedTuple):
    age_seconds: float
    folder: str
    directory: str
    reason: str
    code: Code | None


def _spools(host: Host) -> tuple[Spool, Spool]:
    found = spools(host.need_config().state_dir)
    if not host.has_spool and not os.path.isdir(os.path.join(found[0].directory, WAITING)):
        raise SkipError("no records pass through this host")
    return found


@once
def _undelivered(host: Host) -> list[_Undelivered]:
    """The records that are not delivered, oldest first."""
    held = []
    for one in _spools(host):
        for entry in one.entries(WAITING) + one.entries(ASIDE):
            with contextlib.suppress(FileNotFoundError):  # a flush has just moved it
                reason = one.reason(entry) or Reason("no flush has tried it")
                held.append(
                    _Undelivered(max(0, one.age_seconds(entry)), entry.folder, one.directory, *reason)
                )
    return sorted(held, key=lambda one: -one.age_seconds)


def _account(held: list[_Undelivered], verb: str) -> str:
    """Describe records by their commonest reason. Reasons that differ only in their numbers count as one."""
    kinds = [re.sub(r"\d+", "", one.reason) for one in held]
    reason = held[kinds.index(Counter(kinds).most_common(1)[0][0])].reason
    age = units.duration(held[0].age_seconds * 1000)
    return f"{units.count(len(held), 'record')} {verb} for up to {age}: {reason}"


def spool(host: Host) -> Results:
    waiting, aside = (
        [one for one in _undelivered(host) if one.folder == folder] for folder in (WAITING, ASIDE)
    )
    yield Figure("waiting_records", "Records that wait in the spool.", len(waiting))
    yield Figure("set_aside_records", "Records that cannot be delivered.", len(aside))
    oldest = round(waiting[0].age_seconds) if waiting else 0
    yield Figure("oldest_waiting_seconds", "How long the oldest record has waited.", oldest)
    for directory, count in Counter(one.directory for one in waiting).items():
        if count >= WAITING_LIMIT:
            yield critical(
                f"{directory} is full with {count:,} records; new ones go to memory, and then are lost",
                "gpu-accounting flush",
            )
    # A node that a job has released holds its record until the job ends.
    if late := [one for one in waiting if one.code is not Code.JOB_RUNS and _is_late(one)]:
        yield warning(_account(late, "waiting"), "gpu-accounting flush")
    if stuck := [one for one in waiting if one.code is Code.JOB_RUNS and one.age_seconds > _RUNAWAY_SECONDS]:
        yield warning(_account(stuck, "waiting"), "sacctmgr show runawayjobs")
    if aside:
        taken_bytes = max(sum(one.aside_bytes().values()) for one in _spools(host))
        level, found = warning, _account(aside, "set aside")
        if taken_bytes >= _ASIDE_CRITICAL_BYTES:
            level = critical
            found += f"; they take {taken_bytes >> 20} MiB, of at most {ASIDE_LIMIT_BYTES >> 20}"
        yield level(
            found,
            "gpu-accounting flush --status; mend the cause; gpu-accounting flush --retry",
        )
    yield ok(
        f"{units.count(len(waiting), 'record')} waiting, none for too long" if waiting else "no record waits"
    )


def _is_late(one: _Undelivered) -> bool:
    return one.age_seconds > (_HELD_LATE_SECONDS if one.code is Code.JOB_HELD else LATE_SECONDS)


def state_dir(host: Host) -> Results:
    directory = place = _spools(host)[0].directory
    while not os.path.exists(place):
        place = os.path.dirname(place)
    move = f"set state_dir in {host.config.path} to a directory on a local disk"
    disk = os.statvfs(place)
    instead = "so records go to memory, and energy is unknown"
    if not os.path.isdir(place):
        yield warning(f"{place} is not a directory, {instead}", move)
    elif disk.f_flag & os.ST_RDONLY:
        yield warning(
            f"{directory} is on a read-only file system, {instead}", f"mount it for writing, or {move}"
        )
    elif (
        disk.f_blocks and disk.f_bfree * disk.f_frsize < _LEAST_FREE_BYTES
    ) or disk.f_files > 0 == disk.f_ffree:
        yield warning(
            f"the disk of {directory} is all but full", f"df -h {quote(place)}; df -i {quote(place)}"
        )
    if (kind := mounts.file_system(directory)) in mounts.NETWORK_FILE_SYSTEMS:
        yield warning(f"{directory} is on {kind}, so every hook waits for the network", move)
    yield ok(directory if place == directory else f"{directory} will be made by the first hook")


def reboot(host: Host) -> Results:
    own, overflow = _spools(host)
    in_memory = mounts.is_in_memory(own.directory)
    at_stake = [one for one in _undelivered(host) if in_memory or one.directory == overflow.directory]
    yield Figure("records_in_memory", "Undelivered records that a reboot would lose.", len(at_stake))
    where = own.directory if in_memory else overflow.directory
    loss = f"{where} is in memory, so a reboot now loses {units.count(len(at_stake), 'record')}"
    if any(one.age_seconds > _IN_TRANSIT_SECONDS or one.folder == ASIDE for one in at_stake):
        yield warning(loss, f"gpu-accounting flush; if any are left, copy {quote(where)} before a reboot")
    yield ok(loss if in_memory or at_stake else "the spool is on disk, and outlives a reboot")


def hook_log(host: Host) -> Results:
    spool_on_disk, _ = _spools(host)
    path = os.path.join(spool_on_disk.directory, log.FILE_NAME)
    failures = log.messages(spool_on_disk.directory, Code.HOOK_FAILED, time.time() - _LOG_SECONDS)
    if failures:
        yield warning(
            f"{units.count(len(failures), 'hook')} failed in the last hour;"
            f" the latest was {failures[-1][:300]}",
            f"tail {quote(path)}",
        )
    yield ok("no hook has logged a failure in the last hour")


def forward_dir(host: Host) -> Results:
    directory = host.need_config().forward_dir
    if not directory:
        raise SkipError("the configuration names none")
    stay = "so records stay on their nodes"
    if not os.path.isdir(directory):
        yield warning(
            f"there is no directory {directory}, {stay}", f"mount it, or mkdir -m 700 {quote(directory)}"
        )
        return
    status = os.stat(directory)
    unless_needed = "  # or, if others need it, name a directory of its own as forward_dir"
    if status.st_mode & 0o022:
        remedy = f"chmod go-w {quote(directory)}{unless_needed}"
        yield warning(f"other users can write to {directory}, {stay}", remedy)
    # An NFS server may map root to another user. Which, a flush learns by making a file.
    if status.st_uid not in (0, os.geteuid(), *_NOBODY):
        yield warning(
            f"{directory} belongs to another user, {stay}", f"chown root {quote(directory)}{unless_needed}"
        )
    if not os.geteuid() and not os.access(directory, os.W_OK):
        yield warning(f"root cannot write to {directory}, {stay}", "export and mount it for writing by root")
        return
    ages = []
    for name in files.names(directory):
        with contextlib.suppress(FileNotFoundError):
            if re.fullmatch(NAME, name):
                ages.append(time.time() - os.lstat(os.path.join(directory, name)).st_mtime)
    yield Figure("forwarded_records", "Records that wait in forward_dir.", len(ages))
    found = f"{units.count(len(ages), 'record')} waiting in {directory}"
    if max(ages, default=0) > LATE_SECONDS:
        yield warning(
            f"{found} for up to {units.duration(max(ages) * 1000)}: no host collects them",
            "on the host that has [DATABASE]: systemctl enable --now gpu-accounting-flush.timer",
        )
    yield ok(found)
