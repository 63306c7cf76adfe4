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

from gpu_accounting.errors import Code
from gpu_accounting.formats.record_file import decode_record, encode_record
from gpu_accounting.model.record import FINAL, INTERIM, Record
from gpu_accounting.system import files

WAITING = "waiting"
DELIVERED = "delivered"
ASIDE = "aside"
_REASONS = "reasons"

NAME = r"[\w%-]*\.\d+\.\d+\.[\w%-]+(?:\.node_lost|\.interim)?\.json"  # what name_of gives
WAITING_LIMIT = 20_000
ASIDE_LIMIT_BYTES = 2**30  # of disk, which is some 250,000 records
KEEP_DELIVERED_SECONDS = 15 * 60
_BLOCK_BYTES = 4096
_ABANDONED_SECONDS = 3600


class SpoolFile(NamedTuple):
    folder: str
    name: str


class Reason(NamedTuple):
    """Why a record waits, or is set aside."""

    text: str
    code: Code | None = None

    def __str__(self) -> str:
        return self.text


def name_of(record: Record) -> str:
    """The name of a record's file. It is the same for two Epilogs of one run, if Slurm names the run."""
    moment, kind = record.epilog_at, ""
    if record.kind != FINAL:
        moment, kind = record.prolog_at or 0, f".{record.kind}"
    run = record.sluid or record.start or round(moment * 1000)
    return (
        f"{files.safe_name(record.cluster)}.{record.job_id}.{run}.{files.safe_name(record.node)}{kind}.json"
    )


def is_interim(name: str) -> bool:
    """Whether a file holds an interim record, which the next replaces, and which goes once delivered."""
    return name.endswith(f".{INTERIM}.json")


class Spool:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def prepare(self) -> None:
        files.own_directory(self.directory)
        for folder in (WAITING, DELIVERED, ASIDE, _REASONS):
            files.own_directory(os.path.join(self.directory, folder))

    def path(self, entry: SpoolFile) -> str:
        return os.path.join(self.directory, *entry)

    def entries(self, folder: str) -> list[SpoolFile]:
        return [SpoolFile(folder, name) for name in files.names(os.path.join(self.directory, folder))]

    def add(self, record: Record) -> None:
        self.add_file(name_of(record), encode_record(record))

    def add_file(self, name: str, data: bytes) -> None:
        """Queue a record, unless the spool has it already."""
        self.prepare()
        if not is_interim(name) and any(
            os.path.lexists(self.path(SpoolFile(folder, name))) for folder in (WAITING, DELIVERED)
        ):
            return
        if len(os.listdir(os.path.join(self.directory, WAITING))) >= WAITING_LIMIT:
            raise OSError(errno.EDQUOT, f"{WAITING_LIMIT} records wait already", self.directory)
        files.write(self.path(SpoolFile(WAITING, name)), data, durable=True)

    def read(self, entry: SpoolFile) -> Record:
        return decode_record(files.read(self.path(entry)))

    def age_seconds(self, entry: SpoolFile) -> float:
        """Since the file was written; for a delivered one, since it was last delivered."""
        return time.time() - os.lstat(self.path(entry)).st_mtime

    def reason(self, entry: SpoolFile) -> Reason | None:
        """Why the last flush left the record waiting, or set it aside."""
        try:
            stored = files.read(self.path(SpoolFile(_REASONS, entry.name))).decode(errors="replace")
        except OSError:
            return None
        text, _, code = stored.partition("\n")
        return Reason(text, next((known for known in Code if known.value == code), None))

    def explain(self, entry: SpoolFile, reason: Reason) -> None:
        lines = [reason.text.replace("\n", " "), reason.code.value if reason.code else ""]
        with contextlib.suppress(OSError):  # a full disk must not stop delivery
            files.write(self.path(SpoolFile(_REASONS, entry.name)), "\n".join(lines).encode(errors="replace"))

    def mark_delivered(self, entry: SpoolFile) -> None:
        if is_interim(entry.name):
            return
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path(entry))
        self.move(entry, DELIVERED)
        files.remove(self.path(SpoolFile(_REASONS, entry.name)))

    def set_aside(self, entry: SpoolFile, reason: Reason) -> None:
        target = SpoolFile(ASIDE, entry.name)
        if os.path.lexists(self.path(target)):
            target = SpoolFile(ASIDE, f"{entry.name[:200]}.{time.time_ns()}")
        self.explain(target, reason)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path(entry), self.path(target))

    def move(self, entry: SpoolFile, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # another flush was first
            os.rename(self.path(entry), self.path(SpoolFile(folder, entry.name)))

    def forget(self, entry: SpoolFile) -> None:
        files.remove(self.path(entry))
        files.remove(self.path(SpoolFile(_REASONS, entry.name)))

    def tidy(self) -> list[SpoolFile]:
        """Clear away what killed writers left, and return the set-aside records dropped to make room."""
        aside = self.entries(ASIDE)
        kept = {entry.name for entry in aside + self.entries(WAITING)}
        for folder in (WAITING, _REASONS):
            for name in os.listdir(os.path.join(self.directory, folder)):
                entry = SpoolFile(folder, name)
                orphan = name.startswith(files.TEMPORARY) or (folder == _REASONS and name not in kept)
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

    def aside_bytes(self) -> dict[SpoolFile, int]:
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
