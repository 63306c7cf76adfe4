"""The durable queue between a node's hooks and the database.

A record is one file, which moves between three directories by rename. Any number of hooks and
flushes may work on the spool at once, and any of them may be killed at any point.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable
from typing import NamedTuple

from gpu_accounting import files
from gpu_accounting.core import record as records
from gpu_accounting.core.record import FINAL, INTERIM, Record

WAITING = "waiting"
DELIVERED = "delivered"
ASIDE = "aside"
_REASONS = "reasons"
HELD = "the comment waits until slurmctld has forgotten the job"  # how such a reason begins

NAME = r"[\w%-]*\.\d+\.\d+\.[\w%-]+(?:\.node_lost|\.interim)?\.json"  # what name_of gives
WAITING_LIMIT = 20_000
ASIDE_LIMIT_BYTES = 2**30  # of disk, which is some 250,000 records
KEEP_DELIVERED_SECONDS = 15 * 60
_BLOCK_BYTES = 4096
_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    shelf: str
    name: str


def name_of(record: Record) -> str:
    """The same for two Epilogs of one run, where Slurm tells hooks which run it is."""
    moment, kind = (
        (record.epilog_at, "") if record.kind == FINAL else (record.prolog_at or 0, f".{record.kind}")
    )
    run = record.sluid or record.start or round(moment * 1000)
    return (
        f"{files.safe_name(record.cluster)}.{record.job_id}.{run}.{files.safe_name(record.node)}{kind}.json"
    )


def is_interim(name: str) -> bool:
    """A run has one interim record at most, which the next replaces, and which is not kept once delivered."""
    return name.endswith(f".{INTERIM}.json")


class Spool:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def prepare(self) -> None:
        files.own_directory(self.directory)
        for shelf in (WAITING, DELIVERED, ASIDE, _REASONS):
            files.own_directory(os.path.join(self.directory, shelf))

    def path(self, entry: Entry) -> str:
        return os.path.join(self.directory, *entry)

    def entries(self, shelf: str) -> list[Entry]:
        return [Entry(shelf, name) for name in files.names(os.path.join(self.directory, shelf))]

    def add(self, record: Record) -> None:
        self.add_file(name_of(record), records.encode(record))

    def add_file(self, name: str, data: bytes) -> None:
        """Queue a record, unless the spool has it already."""
        self.prepare()
        if not is_interim(name) and any(
            os.path.lexists(self.path(Entry(shelf, name))) for shelf in (WAITING, DELIVERED)
        ):
            return
        if len(os.listdir(os.path.join(self.directory, WAITING))) >= WAITING_LIMIT:
            raise OSError(errno.EDQUOT, f"{WAITING_LIMIT} records wait already", self.directory)
        files.write(self.path(Entry(WAITING, name)), data, durable=True)

    def read(self, entry: Entry) -> Record:
        return records.decode(files.read(self.path(entry)))

    def age_seconds(self, entry: Entry) -> float:
        """Since the file was written; for a delivered one, since it was last delivered."""
        return time.time() - os.lstat(self.path(entry)).st_mtime

    def reason(self, entry: Entry) -> str | None:
        """Why the last flush left the record waiting, or set it aside."""
        try:
            return files.read(self.path(Entry(_REASONS, entry.name))).decode(errors="replace")
        except OSError:
            return None

    def explain(self, entry: Entry, reason: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop delivery
            files.write(self.path(Entry(_REASONS, entry.name)), reason.encode(errors="replace"))

    def mark_delivered(self, entry: Entry) -> None:
        if is_interim(entry.name):
            return
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path(entry))
        self.move(entry, DELIVERED)
        files.remove(self.path(Entry(_REASONS, entry.name)))

    def set_aside(self, entry: Entry, reason: str) -> None:
        target = Entry(ASIDE, entry.name)
        if os.path.lexists(self.path(target)):
            target = Entry(ASIDE, f"{entry.name[:200]}.{time.time_ns()}")
        self.explain(target, reason)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path(entry), self.path(target))

    def move(self, entry: Entry, shelf: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # another flush was first
            os.rename(self.path(entry), self.path(Entry(shelf, entry.name)))

    def forget(self, entry: Entry) -> None:
        files.remove(self.path(entry))
        files.remove(self.path(Entry(_REASONS, entry.name)))

    def tidy(self) -> list[Entry]:
        """Clear away what killed writers left, and return the set-aside records dropped to make room."""
        aside = self.entries(ASIDE)
        kept = {entry.name for entry in aside + self.entries(WAITING)}
        for shelf in (WAITING, _REASONS):
            for name in os.listdir(os.path.join(self.directory, shelf)):
                entry = Entry(shelf, name)
                orphan = name.startswith(files.TEMPORARY) or (shelf == _REASONS and name not in kept)
                with contextlib.suppress(OSError):
                    if orphan and self.age_seconds(entry) > _ABANDONED_SECONDS:
                        os.unlink(self.path(entry))
        dropped = []
        sizes = self.aside_bytes()
        excess_bytes = sum(sizes.values()) - ASIDE_LIMIT_BYTES
        with contextlib.suppress(OSError):
            for entry in sorted(sizes, key=self.age_seconds, reverse=True) if excess_bytes > 0 else ():
                if excess_bytes > 0:
                    self.forget(entry)
                    dropped.append(entry)
                    excess_bytes -= sizes[entry]
        return dropped

    def aside_bytes(self) -> dict[Entry, int]:
        """The room that each set-aside file takes."""
        sizes = {}
        for entry in self.entries(ASIDE):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.path(entry))
                if not stat.S_ISDIR(status.st_mode):
                    sizes[entry] = max(_BLOCK_BYTES, 512 * status.st_blocks)
        return sizes

    def wants_flush(self) -> bool:
        try:
            return bool(self.entries(WAITING) and files.own_directory(self.directory))
        except OSError:
            return False

    def claim(self) -> int | None:
        """Become the host's one detached flush, until the descriptor is closed. None if there is one."""
        waiting = os.path.join(self.directory, WAITING)
        try:
            return files.claim(waiting)
        except OSError:  # a file system without locks: several flushes are wasteful, but safe
            return os.open(waiting, os.O_RDONLY | os.O_DIRECTORY)


def run_directory() -> str:
    return os.environ.get("GPU_ACCOUNTING_RUN_DIR") or "/run/gpu-accounting"


def spools(state_dir: str) -> tuple[Spool, Spool]:
    """The spool, and the one in memory that takes records while its disk is full or read-only."""
    overflow = files.safe_name(state_dir.strip("/").replace("/", "-"))
    return Spool(state_dir), Spool(os.path.join(run_directory(), overflow))


def keep(state_dir: str, record: Record, warn: Callable[[str], None] = lambda _: None) -> None:
    spool, overflow = spools(state_dir)
    try:
        spool.add(record)
    except OSError as error:
        warn(f"cannot spool the record: {error}; trying {overflow.directory}")
        overflow.add(record)
