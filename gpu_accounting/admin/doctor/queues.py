"""The checks of the places where records wait: the spool and forward_dir."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from datetime import datetime
from shlex import quote
from typing import NamedTuple

from gpu_accounting import files, log
from gpu_accounting.admin import system
from gpu_accounting.admin.doctor.host import Host, once
from gpu_accounting.admin.doctor.results import Figure, Results, SkipError, critical, ok, warning
from gpu_accounting.report import units, words
from gpu_accounting.spool import ASIDE, ASIDE_LIMIT_BYTES, HELD, NAME, WAITING, WAITING_LIMIT, Spool, spools

LATE_SECONDS = 30 * 60  # an open step holds a record for ten minutes, and the timer takes up to seven
_RUNAWAY_SECONDS = 7 * 86400
_IN_TRANSIT_SECONDS = 5 * 60
_LOG_SECONDS = 3600
_FAILURE = re.compile(r"-hook failed|: internal error|log: cannot .* the watcher")
_JOB_RUNS = "no end time yet"
_ASIDE_CRITICAL_BYTES = ASIDE_LIMIT_BYTES // 50
_HELD_LATE_SECONDS = 2 * 3600  # a host that cannot ask slurmctld waits for one
_LEAST_FREE_BYTES = 16 * 2**20
_NOBODY = (65534, 4294967294)


class _Held(NamedTuple):
    age_seconds: float
    shelf: str
    directory: str
    reason: str


def _spools(host: Host) -> tuple[Spool, Spool]:
    found = spools(host.need_config().state_dir)
    if not host.has_spool and not os.path.isdir(os.path.join(found[0].directory, WAITING)):
        raise SkipError("no records pass through this host")
    return found


@once
def _held(host: Host) -> list[_Held]:
    """The records that are not delivered, oldest first."""
    held = []
    for one in _spools(host):
        for entry in one.entries(WAITING) + one.entries(ASIDE):
            with contextlib.suppress(FileNotFoundError):  # a flush has just moved it
                reason = one.reason(entry) or "no flush has tried it"
                held.append(_Held(max(0, one.age_seconds(entry)), entry.shelf, one.directory, reason))
    return sorted(held, reverse=True)


def _account(held: list[_Held], verb: str) -> str:
    """With the commonest reason. Those that differ only in their numbers count as one."""
    kinds = [re.sub(r"\d+", "", one.reason) for one in held]
    reason = held[kinds.index(Counter(kinds).most_common(1)[0][0])].reason
    age = units.duration(held[0].age_seconds * 1000)
    return f"{words.count(len(held), 'record')} {verb} for up to {age}: {reason}"


def spool(host: Host) -> Results:
    waiting, aside = ([one for one in _held(host) if one.shelf == shelf] for shelf in (WAITING, ASIDE))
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
    if late := [one for one in waiting if _JOB_RUNS not in one.reason and _is_late(one)]:
        yield warning(_account(late, "waiting"), "gpu-accounting flush")
    if stuck := [one for one in waiting if _JOB_RUNS in one.reason and one.age_seconds > _RUNAWAY_SECONDS]:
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
        f"{words.count(len(waiting), 'record')} waiting, none for too long" if waiting else "no record waits"
    )


def _is_late(one: _Held) -> bool:
    return one.age_seconds > (_HELD_LATE_SECONDS if one.reason.startswith(HELD) else LATE_SECONDS)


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
    if (kind := system.file_system(directory)) in system.NETWORK_FILE_SYSTEMS:
        yield warning(f"{directory} is on {kind}, so every hook waits for the network", move)
    yield ok(directory if place == directory else f"{directory} will be made by the first hook")


def reboot(host: Host) -> Results:
    own, overflow = _spools(host)
    in_memory = system.is_in_memory(own.directory)
    at_stake = [one for one in _held(host) if in_memory or one.directory == overflow.directory]
    yield Figure("records_in_memory", "Undelivered records that a reboot would lose.", len(at_stake))
    where = own.directory if in_memory else overflow.directory
    loss = f"{where} is in memory, so a reboot now loses {words.count(len(at_stake), 'record')}"
    if any(one.age_seconds > _IN_TRANSIT_SECONDS or one.shelf == ASIDE for one in at_stake):
        yield warning(loss, f"gpu-accounting flush; if any are left, copy {quote(where)} before a reboot")
    yield ok(loss if in_memory or at_stake else "the spool is on disk, and outlives a reboot")


def hook_log(host: Host) -> Results:
    path = os.path.join(_spools(host)[0].directory, log.FILE_NAME)
    failures = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for line in files.read(path).decode(errors="replace").splitlines():
            stamp, _, message = line.partition(" ")
            with contextlib.suppress(ValueError):
                age_seconds = time.time() - datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S%z").timestamp()
                if age_seconds < _LOG_SECONDS and _FAILURE.search(message):
                    failures.append(message)
    if failures:
        yield warning(
            f"{words.count(len(failures), 'hook')} failed in the last hour;"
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
    found = f"{words.count(len(ages), 'record')} waiting in {directory}"
    if max(ages, default=0) > LATE_SECONDS:
        yield warning(
            f"{found} for up to {units.duration(max(ages) * 1000)}: no host collects them",
            "on the host that has [DATABASE]: systemctl enable --now gpu-accounting-flush.timer",
        )
    yield ok(found)
