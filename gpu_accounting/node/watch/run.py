"""A run under watch: a track for each of its GPUs, from its Prolog to its record. Pure."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpu_accounting.core import notes
from gpu_accounting.core.errors import FormatError
from gpu_accounting.core.fields import Fields
from gpu_accounting.core.record import GpuRecord, Record
from gpu_accounting.node import snapshot as snapshots
from gpu_accounting.node.energy import counter_fell
from gpu_accounting.node.environment import Job
from gpu_accounting.node.owners import Owners
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.watch import track as tracks
from gpu_accounting.node.watch.claims import claim
from gpu_accounting.node.watch.look import Look
from gpu_accounting.node.watch.track import Track

VERSION = 1
# For all of a run's GPUs on a node. Processes beyond them are in the figures, but in no list.
MOST_LISTED = 12_000


class WatchedGpu(NamedTuple):
    prolog: Snapshot  # less its processes
    # As if the job held the GPU whole; and if Slurm divides it, as if a share. Only delivery knows which.
    tracks: Sequence[Track]
    energy_millijoules: int | None  # the counter at the last look
    looks: int = 0

    def follow(self, look: Look, job: Job, owners: Owners, patience: float, room: int) -> WatchedGpu:
        if self.tracks[0].seconds_until(look.snapshot) < 0 and look.gauge:
            return self  # it was taken before this run's Prolog, for another job on the GPU
        claims = {pid: claim(job, *found) for pid, found in owners.items()}
        followed = [track.follow(look, claims, patience, room) for track in self.tracks]
        energy, last = look.snapshot.energy_millijoules, self.energy_millijoules
        prolog = self.prolog
        if counter_fell(last, energy):  # the GPU was reset
            followed = [track._replace(census=track.census.noting(notes.CLEARED)) for track in followed]
            prolog = prolog._replace(energy_millijoules=None)
        return WatchedGpu(prolog, followed, last if energy is None else energy, self.looks + 1)

    def conclude(self, base: GpuRecord, *, listing: bool = True) -> GpuRecord:
        if self.prolog.energy_millijoules is None:
            base = base._replace(energy_millijoules=None)
        whole, *share = (track.conclude(base, listing=listing) for track in self.tracks)
        return whole._replace(own=share[0] if share and share[0].figures else None)

    def so_far(self, *, listing: bool = True) -> GpuRecord:
        """The record up to the last look."""
        first, last = self.prolog.energy_millijoules, self.energy_millijoules
        base = GpuRecord(
            self.prolog.identity,
            None,
            notes=self.prolog.notes,
            divisions=self.prolog.divisions,
            unconstrained=self.prolog.unconstrained,
        )
        if not self.looks:
            return base
        energy = None if first is None or last is None else max(0, last - first)
        return self.conclude(base._replace(energy_millijoules=energy), listing=listing)


class WatchedRun(NamedTuple):
    job: Job
    boot: str
    interval: float
    gpus: Sequence[WatchedGpu]

    @property
    def began(self) -> float:
        return min(gpu.prolog.at for gpu in self.gpus)

    @property
    def at(self) -> float:
        return max(gpu.tracks[0].at for gpu in self.gpus)

    @property
    def _patience(self) -> float:
        return 2 * self.interval + 1

    def follow(self, looks: Mapping[str | None, Look], owners: Owners) -> WatchedRun:
        """`looks` are by UUID. A GPU that has none stays as it is."""
        gpus = list(self.gpus)
        for place, gpu in enumerate(gpus):
            look = looks.get(gpu.prolog.identity.uuid)
            if look and look.snapshot.identity.uuid:
                room = MOST_LISTED - sum(one.tracks[0].census.listed_count for one in gpus)
                gpus[place] = gpu.follow(look, self.job, owners, self._patience, room)
        return self._replace(gpus=gpus)

    def finish(self, now: Sequence[Snapshot], bases: Sequence[GpuRecord]) -> list[GpuRecord]:
        """Take in the Epilog's snapshots, and better the records that it made of them."""
        looks = {
            gpu.prolog.identity.uuid: Look(one._replace(identity=base.identity))
            for gpu, one, base in zip(self.gpus, now, bases)
        }
        gpus = zip(self.gpus, self.follow(looks, {}).gpus, bases)
        return [gpu.conclude(base) if before.looks else base for before, gpu, base in gpus]

    def record(self, kind: str, *, listing: bool = True) -> Record:
        """A record that goes only as far as the last look at each GPU."""
        gpus = []
        for gpu in self.gpus:
            at = gpu.tracks[0].at
            gpus.append(
                _cut_short(gpu.so_far(listing=listing), at - gpu.prolog.at, self.at - at > self._patience)
            )
        return self.job.record(self.at, gpus, self.began)._replace(kind=kind)


def _cut_short(gpu: GpuRecord, seconds: float, silent: bool) -> GpuRecord:
    """A GPU that has stopped answering is not known to be idle still."""
    figures, activity = gpu.figures, gpu.activity
    if activity and silent:
        activity = activity._replace(idle_seconds=0)
    if figures and figures.known_ms is None:
        figures = figures._replace(known_ms=max(0, round(seconds * 1000)))
    return gpu._replace(
        figures=figures, activity=activity, own=gpu.own and _cut_short(gpu.own, seconds, silent)
    )


def begin(job: Job, prolog: Sequence[Snapshot], boot: str, interval: float) -> WatchedRun:
    def gpu(snapshot: Snapshot) -> WatchedGpu:
        divided = snapshot.divisions is not None or job.mps_percent is not None
        return WatchedGpu(
            snapshot._replace(processes=None, running=frozenset(), problem=None),
            [tracks.begin(snapshot, shared=shared) for shared in (False, True)[: 1 + divided]],
            snapshot.energy_millijoules,
        )

    return WatchedRun(job, boot, interval, list(map(gpu, prolog)))


_encoded = lru_cache(maxsize=256)(snapshots.encode)


def encode(run: WatchedRun) -> bytes:
    """A checkpoint. Its lists are the tuples' fields in order, so a new field goes last, with a default."""
    gpus = [(_encoded(gpu.prolog), *gpu[1:]) for gpu in run.gpus]
    values = {"v": VERSION, **run._asdict(), "gpus": gpus}
    return json.dumps(values, separators=(",", ":"), check_circular=False).encode()


def decode(data: bytes) -> WatchedRun:
    try:
        values = json.loads(data)
        Fields(values).require_version(VERSION)
        job = Job(*values["job"])
        gpus = [
            WatchedGpu(snapshots.decode(prolog), list(map(tracks.restored, kept)), *rest)
            for prolog, kept, *rest in values["gpus"]
        ]
        return WatchedRun(job._replace(devices=tuple(job.devices)), values["boot"], values["interval"], gpus)
    except FormatError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError("it is not a checkpoint") from error
