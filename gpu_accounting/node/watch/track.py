"""All that the watcher knows of one GPU for one run, and the record that comes of it. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpu_accounting.core import arithmetic, notes
from gpu_accounting.core.arithmetic import known_max
from gpu_accounting.core.record import Figures, GpuRecord, Process
from gpu_accounting.node.snapshot import Gauge, Snapshot
from gpu_accounting.node.watch import census as censuses
from gpu_accounting.node.watch.census import Census
from gpu_accounting.node.watch.claims import OTHER, UNSEEN, Claim
from gpu_accounting.node.watch.samples import Sample, Samples

_IDLE_SM_PERCENT = 0.05
_BRIEF_MS = 5000
_NEGLIGIBLE = 1 / 20
_RESERVED_MIB = 1536  # more than the driver keeps for itself
# The Epilog's own verdicts on two snapshots, which the looks between them overrule.
_OVERRULED = {notes.TRUNCATED, notes.CLEARED, notes.SHARED}


class Look(NamedTuple):
    """One reading of a GPU. A hook takes only the snapshot."""

    snapshot: Snapshot
    gauge: Gauge | None = None
    sm_activity: float | None = None
    tensor_activity: float | None = None
    quiet_since: float | None = None  # no process has begun or ended since the look at this moment


class Track(NamedTuple):
    began: float
    at: float
    census: Census
    samples: Samples = Samples()

    def follow(self, look: Look, claims: Mapping[int, Claim], patience: float, room: int) -> Track:
        """A sample stands for at most `patience` seconds. Of a longer gap, only the driver's records tell."""
        now, gauge, census = look.snapshot, look.gauge, self.census
        seconds = max(0, now.at - self.at)
        if gauge and census.sampled and not gauge.processes and (gauge.memory_used_mib or 0) > _RESERVED_MIB:
            gauge = gauge._replace(processes=None)  # somebody holds it whom the driver does not show us
        if not census.sampled and look.quiet_since == census.at:
            census = censuses.update(census, now, claims)
        elif not census.sampled:
            census = censuses.copy(census, now, claims, room)
        elif gauge and gauge.processes is not None:
            census = censuses.sight(census, now, gauge.processes, claims, room)
        sample = self.samples.last if gauge is None else _sample(look, gauge, census, claims)
        if census.ended_percent_ms > self.census.ended_percent_ms:
            sample = sample._replace(idle=False)  # work that began and ended between two samples
        samples, milliseconds = self.samples, round(seconds * 1000)
        if seconds > patience:
            samples = samples.add(Sample(), milliseconds - 1)
            sample, milliseconds = Sample(memory_mib=sample.memory_mib) if gauge else Sample(), 1
        return Track(self.began, now.at, census, samples.add(sample, milliseconds))

    def conclude(self, base: GpuRecord, *, listing: bool = True) -> GpuRecord:
        """Better the record that two snapshots gave. Living processes count as they were last seen.

        Without `listing`, only they are listed.
        """
        census, samples = self.census, self.samples
        total_mib = base.identity.memory_total_mib
        tally = census.tally.add(census.charged, [], total_mib)
        figures = tally.figures()
        processes: Sequence[Process] | None = census.processes() if listing else census.charged
        if processes and len(processes) == tally.count and figures.busy_ms is not None:
            figures = figures._replace(busy_ms=arithmetic.busy_ms(processes, arithmetic.alive_ms(processes)))
        found = {*(base.notes - _OVERRULED), *census.notes}
        if not tally.count:
            found |= base.notes & {notes.CLEARED}  # the Epilog can also tell by the power drawn
        if not census.sampled:
            found |= tally.gaps() | ({notes.TRUNCATED} if census.incomplete else set())
        if census.at < self.at:
            figures = figures._replace(known_ms=max(0, round((census.at - self.began) * 1000)))

        lost = not census.sampled and not found.isdisjoint({notes.CLEARED, notes.ACCOUNTING_OFF})
        if lost:
            figures, processes = Figures(), None
        blind_ms = samples.blind_ms if lost or census.sampled else 1000 * (self.at - census.at)
        if not figures.process_count and not any(samples.percent_ms) and blind_ms > _BRIEF_MS:
            return base  # to have seen nothing in a part of the run is not to know that nothing ran
        if lost or census.sampled:
            figures = _from_samples(figures, samples)
            if figures == Figures():
                return base
            found.add(notes.SAMPLED)
        else:
            peak_mib = known_max([figures.peak_memory_mib, *samples.memory_mib])
            upper_mib = known_max([figures.peak_memory_upper_mib, peak_mib])
            figures = figures._replace(peak_memory_mib=peak_mib, peak_memory_upper_mib=upper_mib)

        if census.left_out or census.under_server:
            found.add(notes.SHARED)
        if UNSEEN in census.left_out:
            found.add(notes.TRUNCATED)
        if _is_in_doubt(census, tally.count, tally.percent_ms):
            found.discard(notes.TRUNCATED)
            figures = figures._replace(busy_ms=None)
            if census.under_server:
                processes = [process._replace(utilization=None) for process in processes or ()]
            if not tally.count:
                peak_mib = known_max(samples.memory_mib) or None
                figures = Figures(peak_memory_mib=peak_mib, peak_memory_upper_mib=peak_mib)
        return base._replace(
            processes=None if processes is None or figures.process_count is None else tuple(processes),
            energy_millijoules=None if notes.SHARED in found else base.energy_millijoules,
            notes=frozenset(found),
            figures=figures,
            activity=samples.activity(self.began),
        )


def begin(prolog: Snapshot, *, shared: bool) -> Track:
    return Track(prolog.at, prolog.at, censuses.begin(prolog, shared=shared))


def restored(values: Sequence[Any]) -> Track:
    """From the lists that JSON makes of it."""
    began, at, census, kept = values
    samples = Samples(*kept)
    return Track(began, at, censuses.restored(census), samples._replace(last=Sample(*samples.last)))


def _sample(look: Look, gauge: Gauge, census: Census, claims: Mapping[int, Claim]) -> Sample:
    """The GPU's counters are the run's only while nobody else is on it."""
    if gauge.processes is None:
        if census.shared:
            return Sample()
        return Sample(
            gauge.utilization, gauge.memory_used_mib if census.sampled else None, idle=gauge.utilization == 0
        )
    living = {process.pid for process, claim in census.living if claim.is_charged(shared=census.shared)}
    older = {pid for pid, _ in census.passed_over}
    own = {
        pid: mib
        for pid, mib in gauge.processes.items()
        if pid in living or (pid not in older and claims.get(pid, Claim()).is_charged(shared=census.shared))
    }
    memory_mib = None if None in own.values() else sum(mib or 0 for mib in own.values())
    if len(own) == len(gauge.processes) and (own or not census.shared):
        sm = look.sm_activity
        if gauge.utilization is not None:
            idle = gauge.utilization == 0 and (sm or 0) < _IDLE_SM_PERCENT
        else:
            idle = not own if sm is None else sm < _IDLE_SM_PERCENT
        # GPM counts all who were there since the last sample, and on a shared GPU anyone may have been.
        activity = (None, None) if census.shared else (sm, look.tensor_activity)
        return Sample(gauge.utilization, memory_mib, *activity, idle)
    # A process that only draws is in the driver's accounting, and not in the gauge.
    absent = census.shared and not own and not living and not look.snapshot.mps_servers
    kinds = {claims.get(pid, Claim()).kind for pid in gauge.processes}
    if gauge.utilization == 0 or (absent and kinds == {OTHER}):
        return Sample(0, memory_mib, idle=True)
    return Sample(None, memory_mib)


def _from_samples(figures: Figures, samples: Samples) -> Figures:
    known_ms, peak_mib = sum(samples.known_ms), known_max(samples.memory_mib)
    busy_ms = round(sum(samples.percent_ms) / 100) if known_ms else None
    if not figures.process_count and (busy_ms or peak_mib != 0):  # something ran that no sample caught
        figures, peak_mib = Figures(), peak_mib or None
    return figures._replace(
        busy_ms=busy_ms, known_ms=known_ms or None, peak_memory_mib=peak_mib, peak_memory_upper_mib=peak_mib
    )


def _is_in_doubt(census: Census, count: int, percent_ms: int) -> bool:
    """Whether what could not be charged may well be most of the job's work."""
    if census.under_server or census.unseen_percent_ms > percent_ms:
        return True
    # A daemon such as Docker's starts a job's programs outside the job.
    strays = (
        p for p, claim in census.living if claim.kind != OTHER and not claim.is_charged(shared=census.shared)
    )
    if percent_ms < _NEGLIGIBLE * (census.stray_percent_ms + arithmetic.percent_ms(strays)):
        return True
    return not count and bool({*census.left_out} - {OTHER})
