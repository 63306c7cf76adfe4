"""The hooks' dealings with the watcher. Whatever fails here, their own record is made as without it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from gpu_accounting.config import Config
from gpu_accounting.model.readings import Snapshot
from gpu_accounting.model.record import GpuRecord
from gpu_accounting.node import background
from gpu_accounting.node.watcher.checkpoint_files import CheckpointFiles
from gpu_accounting.node.watcher.watched_run import WatchedRun
from gpu_accounting.slurm.variables import HookJob


class Handover:
    def __init__(self, config: Config, job: HookJob, warn: Callable[[str], None]) -> None:
        self._config = config
        self._job = job
        self._warn = warn
        self._checkpoints = CheckpointFiles(config.state_dir)
        self._run: WatchedRun | None = None

    def request(self, prolog: Sequence[Snapshot]) -> None:
        with self._guarded("hand the job to the watcher"):
            if self._config.watch and any(snapshot.identity.uuid for snapshot in prolog):
                self._checkpoints.request(self._job, prolog, self._config.interval)

    def take_over(self, prolog: Sequence[Snapshot]) -> bool:
        """Read the checkpoint, before the Epilog takes its snapshots. False if it has nothing to add."""
        with self._guarded("read the watcher's checkpoint"):
            if not prolog:
                return not self._checkpoints.crashed(self._job)
            self._run = self._checkpoints.find(self._job, prolog)
        return True

    def finish(self, snapshots: Sequence[Snapshot], gpus: list[GpuRecord]) -> list[GpuRecord]:
        with self._guarded("use the watcher's checkpoint"):
            gpus = self._run.finish(snapshots, gpus) if self._run else gpus
        return gpus

    def close(self) -> None:
        with self._guarded("take the job from the watcher"):
            self._checkpoints.close(self._job)

    def start_watcher(self) -> None:
        """Start the watcher if none runs. Any hook does this, so that one that was killed is replaced."""
        with self._guarded("start the watcher"):
            wanted = self._config.watch and self._checkpoints.want_watcher()
            if wanted and (claim := self._checkpoints.claim()) is not None:
                os.close(claim)
                background.detach([sys.executable, "-m", "gpu_accounting.node.watcher.main"], self._config, 0)

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"cannot {what}: {error if isinstance(error, OSError) else repr(error)}")
