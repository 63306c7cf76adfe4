"""The files by which hooks and the watcher hand a run to each other. They never speak otherwise.

A run is under watch for as long as its request exists, which a Prolog writes and an Epilog removes. The
watcher writes a checkpoint in memory after every sample, and a copy that outlives a crash less often.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Sequence

from gpu_accounting import spool
from gpu_accounting.errors import FormatError
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.model.record import NODE_LOST
from gpu_accounting.node.watcher import WATCHED, checkpoint, watched_run
from gpu_accounting.node.watcher.watched_run import WatchedRun
from gpu_accounting.slurm.variables import HookJob
from gpu_accounting.system import files, proc

_COPIES = "checkpoints"
_LOST = "lost"  # of runs that were given up, in case an Epilog comes after all
_LET_GO = "watcher-let-go"
_KEEP_SECONDS = 7 * 86400
_STARTING_SECONDS = 2


def _fresh_directory() -> str:
    return os.path.join(spool.run_directory(), _COPIES)


def _prefix(job: HookJob) -> str:
    return f"{files.safe_name(job.cluster)}.{files.safe_name(job.node)}.{job.job_id}."


def _name(job: HookJob, prolog: Sequence[Snapshot]) -> str:
    return f"{_prefix(job)}{round(min(snapshot.at for snapshot in prolog) * 1000)}"


def _read(*paths: str) -> WatchedRun | None:
    """The run in the first of these files that is whole."""
    for path in paths:
        with contextlib.suppress(OSError, FormatError):
            return checkpoint.decode(files.read(path))
    return None


def published(job_id: int) -> list[WatchedRun]:
    """The last checkpoints of a job on this host. Root and the job's user may read them."""
    names = [name for name in files.names(_fresh_directory()) if name.split(".")[2:3] == [str(job_id)]]
    return [run for name in names if (run := _read(os.path.join(_fresh_directory(), name)))]


def left_unwatched(state_dir: str) -> int:
    """How many runs wait for a watcher that is not there. It takes no lock, which would keep one out."""
    requests = os.path.join(state_dir, WATCHED)
    names = files.names(requests)
    if not names or time.time() - os.stat(requests).st_mtime < _STARTING_SECONDS:
        return 0
    claimed = re.search(rf"FLOCK .*:{os.stat(requests).st_ino} ", proc.read("locks"))
    return 0 if claimed else len(names)


class CheckpointFiles:
    def __init__(self, state_dir: str) -> None:
        self._state_dir = files.own_directory(state_dir)
        self._requests, self._copies, self._lost = (
            files.own_directory(os.path.join(state_dir, name)) for name in (WATCHED, _COPIES, _LOST)
        )
        self._fresh = _fresh_directory()
        self._prepared = False

    def names(self) -> list[str]:
        """The names of the runs under watch."""
        return files.names(self._requests)

    def claim(self) -> int | None:
        """Become the host's one watcher, until the descriptor is closed. None if there is one."""
        return files.claim(self._requests)

    def request(self, job: HookJob, prolog: Sequence[Snapshot], interval: float) -> None:
        run = watched_run.begin(job, prolog, proc.boot_id(), interval)
        files.write(os.path.join(self._requests, _name(job, prolog)), checkpoint.encode(run))

    def load(self, name: str) -> WatchedRun | None:
        return _read(
            *(os.path.join(place, name) for place in (self._fresh, self._copies, self._lost, self._requests))
        )

    def find(self, job: HookJob, prolog: Sequence[Snapshot]) -> WatchedRun | None:
        return self.load(_name(job, prolog))

    def save(self, name: str, run: WatchedRun, *, durable: bool) -> None:
        data = checkpoint.encode(run)
        if durable or not self._prepared:
            self._prepared = False
            for directory in (spool.run_directory(), self._fresh):
                os.chmod(files.own_directory(directory), 0o755)
            self._prepared = True
        files.write(os.path.join(self._fresh, name), data, reader=run.job.uid)
        if durable:
            files.write(os.path.join(self._copies, name), data, durable=True)

    def remove(self, name: str) -> None:
        # In this order, so that no moment of it looks like a crash.
        for place in (self._requests, self._copies, self._fresh):
            files.remove(os.path.join(place, name))

    def close(self, job: HookJob) -> None:
        self.recover(job)  # an earlier run of the job may have gone down with the node
        for name in self.names():
            if name.startswith(_prefix(job)):
                self.remove(name)

    def give_up(self, name: str) -> None:
        """Spool what is known of a run whose Epilog will not come."""
        if run := self.load(name):
            spool.keep(self._state_dir, run.record(NODE_LOST))
            files.write(os.path.join(self._lost, name), checkpoint.encode(run))
        self.remove(name)

    def recover(self, job: HookJob | None = None) -> None:
        """Give up the runs, or one job's, that were under watch when the node went down."""
        requested, copied = self.names(), files.names(self._copies)
        for name in sorted({*requested, *copied}):
            if job is None or name.startswith(_prefix(job)):
                run = _read(*(os.path.join(place, name) for place in (self._requests, self._copies)))
                # A container keeps its host's boot id when it restarts, but not its /run.
                wiped = name in copied and not os.path.exists(os.path.join(self._fresh, name))
                if run and (run.boot != proc.boot_id() or (wiped and name in self.names())):
                    self.give_up(name)
                elif name not in requested and name not in self.names():
                    self.remove(name)

    def crashed(self, job: HookJob) -> bool:
        """Whether the node has restarted under this very run, so that the driver knows nothing of it."""
        self.recover(job)
        names = [name for name in files.names(self._lost) if name.startswith(_prefix(job))]
        lost = filter(None, map(self.load, names))
        return any(run.job.run == job.run and run.boot != proc.boot_id() for run in lost)

    def tidy(self) -> None:
        """Clear away what no Epilog will ask for, and what killed writers left."""
        for place in (self._fresh, self._copies, self._lost):
            with contextlib.suppress(OSError), os.scandir(place) as entries:
                for entry in entries:
                    limit = 60 if entry.name.startswith(files.TEMPORARY) else _KEEP_SECONDS
                    if time.time() - entry.stat().st_mtime > limit and entry.name not in self.names():
                        files.remove(entry.path)

    def let_go(self) -> None:
        """Keep any watcher off the driver until another job starts, so that a lost GPU can be reset."""
        files.write(os.path.join(self._state_dir, _LET_GO), "\n".join(self.names()).encode())

    def want_watcher(self) -> bool:
        try:
            passed = files.read(os.path.join(self._state_dir, _LET_GO)).decode(errors="replace").split("\n")
        except OSError:
            passed = []
        return not set(self.names()) <= set(passed)
