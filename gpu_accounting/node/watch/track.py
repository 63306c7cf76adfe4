"""All that the watcher knows of one GPU for one run, and the record that comes of it. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpu_accounting.core import arithmetic, notes
from gpu_accounting.core.arithmetic import IGNORED_DOUBT, known_max
from gpu_accounting.core.record import Figures, GpuRecord, Process
from gpu_accounting.node.harvest import is_clock_step
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.watch import census as censuses
from gpu_accounting.node.watch import draw as draws
from gpu_accounting.node.watch.census import Census
from gpu_accounting.node.watch.claims import OTHER, UNSEEN, Claim
from gpu_accounting.node.watch.draw import Draw
from gpu_accounting.node.watch.look import Look, sample_of
from gpu_accounting.node.watch.samples import Sample, Samples

_BRIEF_MS = 5000
_NEGLIGIBLE = 1 / 20
_RESERVED_MIB = 1536  # more than the driver keeps for itself
# The Epilog's verdicts on two snapshots. The looks between them overrule these, for the time that they cover.
_VERDICTS = {notes.CLEARED, notes.CLOCK_STEP, notes.NO_EVIDENCE, notes.UNRECORDED_WORK}
# With one of these, the driver's records of the run cannot be used.
_SPOILT = {notes.ACCOUNTING_OFF, notes.CLEARED, notes.CLOCK_STEP, notes.UNRECORDED_WORK}


class Track(NamedTuple):
    began: float
    at: float
    census: Census
    samples: Samples = Samples()
    uptime: float | None = None  # at the last look
    draw: Draw = Draw()
    stepped_seconds: float = 0  # by how much the clock has been set, in either direction
    covered_work_ms: float = 0  # the work that the driver's own samples have shown
    unrecorded_ms: float = 0  # the work that was seen while a process had no record, or none had one

    def follow(self, look: Look, claims: Mapping[int, Claim], patience: float, room: int) -> Track:
        """A sample stands for at most `patience` seconds. Of a longer gap, only the driver's records tell."""
        now, gauge, census = look.snapshot, look.gauge, self.census
        seconds = self.seconds_until(now)
        step_seconds = abs(now.at - self.at - seconds)
        seconds = max(0, seconds)
        if gauge and census.sampled and not gauge.processes and (gauge.memory_used_mib or 0) > _RESERVED_MIB:
            gauge = gauge._replace(processes=None)  # somebody holds it whom the driver does not show us
        if not census.sampled and look.quiet_since == census.at:
            census = censuses.update(census, now, claims)
        elif not census.sampled:
            census = censuses.copy(census, now, claims, room)
        elif gauge and gauge.processes is not None:
            census = censuses.sight(census, now, gauge.processes, claims, room)
        draw, trend = self.draw.follow(now, seconds)
        sample = self.samples.last if gauge is None else sample_of(look, gauge, trend, census, claims)
        if census.ended_percent_ms > self.census.ended_percent_ms:
            sample = sample._replace(idle=False)  # work that began and ended between two samples
        samples, milliseconds = self.samples, round(seconds * 1000)
        if seconds > patience:
            samples = samples.add(Sample(), milliseconds - 1)
            sample, milliseconds = Sample(memory_mib=sample.memory_mib) if gauge else Sample(), 1
        followed = self._replace(
            at=now.at,
            uptime=now.uptime,
            census=census,
            samples=samples.add(sample, milliseconds),
            draw=draw,
            stepped_seconds=self.stepped_seconds + (step_seconds if step_seconds > 0.5 else 0),
        )
        if gauge is None or now.processes is None or census.shared:
            return followed
        if gauge.mean_utilization is not None:
            work_ms = (sample.utilization or 0) / 100 * milliseconds
            followed = followed._replace(covered_work_ms=self.covered_work_ms + work_ms)
        is_silent = not now.running and census.finished == self.census.finished
        if is_silent or not now.unaccounted.isdisjoint(gauge.processes or ()):
            share = 1 if sample.utilization is None and gauge.utilization is not None else 0
            work_ms = max(share, (sample.utilization or 0) / 100) * milliseconds
            followed = followed._replace(unrecorded_ms=self.unrecorded_ms + work_ms)
        return followed

    def seconds_until(self, now: Snapshot) -> float:
        if self.uptime is None or now.uptime is None:
            return now.at - self.at
        return now.uptime - self.uptime

    def conclude(self, base: GpuRecord, *, listing: bool = True) -> GpuRecord:
        """Better the record that two snapshots gave. Living processes count as they were last seen.

        Without `listing`, only they are listed.
        """
        census, samples = self.census, self.samples
        tally = census.tally.add(census.charged, [], base.identity.memory_total_mib)
        figures = tally.figures()
        processes: Sequence[Process] | None = census.processes() if listing else census.charged
        if processes and len(processes) == tally.count and figures.busy_ms is not None:
            # The tally cannot place a process that it met only after a later one.
            whole = arithmetic.figures(processes, arithmetic.alive_ms(processes), None)
            figures = figures._replace(busy_ms=whole.busy_ms, doubt_ms=whole.doubt_ms)
        found = {*(base.notes - _VERDICTS - {notes.TRUNCATED}), *census.notes}
        if not tally.count:
            found |= base.notes & _SPOILT  # the Epilog can also tell by the power drawn
        elif is_clock_step(self.stepped_seconds, samples.milliseconds / 1000):
            found.add(notes.CLOCK_STEP)
            figures = figures._replace(first_start=None, last_end=None)
        if census.at != self.at:  # the last looks gave no records
            figures = figures._replace(known_ms=max(0, round((census.at - self.began) * 1000)))

        lost = not census.sampled and not found.isdisjoint(_SPOILT)
        if lost:
            figures, processes = Figures(), None
        blind_ms = samples.blind_ms if lost or census.sampled else 1000 * abs(self.at - census.at)
        if not figures.process_count and not any(samples.percent_ms) and blind_ms > _BRIEF_MS:
            return base  # to have seen nothing in a part of the run is not to know that nothing ran
        if lost and census.shared:
            return base  # the samples would cover just the time in which the job had no process
        if lost or census.sampled:
            figures = _from_samples(figures, samples)
            if figures == Figures(doubt_ms=0):
                return base
            found.add(notes.SAMPLED)
        else:
            figures, causes = self._from_records(figures, base)
            found |= causes | tally.gaps()
            if tally.without_memory and any(samples.memory_mib):
                found.add(notes.SAMPLED)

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
            missing_before_us=None,
        )

    def _from_records(self, figures: Figures, base: GpuRecord) -> tuple[Figures, set[str]]:
        """The figures and their notes. Where too much work may be missing, the samples give the use."""
        census, samples = self.census, self.samples
        peak_mib = known_max([figures.peak_memory_mib, *samples.memory_mib])
        if figures.peak_memory_mib is None and not peak_mib:
            peak_mib = None  # no sample caught the processes whose peak the driver lost
        # Spot readings can be far out, so they count against the records only where the energy does too.
        is_doubted = not base.notes.isdisjoint({notes.CLEARED, notes.UNRECORDED_WORK})
        seen_ms = sum(samples.percent_ms) / 100 if is_doubted else self.covered_work_ms
        unexplained_ms = seen_ms - (figures.busy_ms or 0) - (figures.rounding_ms or 0)
        unexplained_ms = max(unexplained_ms, self.unrecorded_ms)
        if census.doubt_ms:
            causes, unexplained_ms = {notes.TRUNCATED}, max(unexplained_ms, census.doubt_ms)
        elif unexplained_ms > _BRIEF_MS:
            causes = {notes.UNRECORDED_WORK}
        else:
            causes, unexplained_ms = set(), 0
        doubt_ms = (figures.doubt_ms or 0) + round(unexplained_ms + census.unseen_percent_ms / 100)
        if samples.blind_ms and base.notes & _VERDICTS:
            causes |= base.notes & _VERDICTS
            doubt_ms += samples.blind_ms
        if census.incomplete:
            causes.add(notes.TRUNCATED)
            doubt_ms = 2 * samples.milliseconds
        figures = figures._replace(
            peak_memory_mib=peak_mib,
            peak_memory_upper_mib=known_max([figures.peak_memory_upper_mib, peak_mib]),
            doubt_ms=doubt_ms,
        )
        span_ms = samples.milliseconds if figures.known_ms is None else figures.known_ms
        if arithmetic.is_crowded(figures, span_ms):
            causes.add(notes.MANY_PROCESSES)
        elif min(doubt_ms, span_ms - (figures.busy_ms or 0)) <= IGNORED_DOUBT * span_ms:
            return figures, causes & {notes.TRUNCATED}
        if census.shared or not any(samples.known_ms):
            return figures, causes
        sampled = _from_samples(figures, samples)
        return sampled._replace(
            peak_memory_mib=figures.peak_memory_mib if sampled.process_count else sampled.peak_memory_mib,
            peak_memory_upper_mib=figures.peak_memory_upper_mib
            if sampled.process_count
            else sampled.peak_memory_mib,
            first_start=None,
            last_end=None,
        ), causes | {notes.SAMPLED}


def begin(prolog: Snapshot, *, shared: bool) -> Track:
    census = censuses.begin(prolog, shared=shared)
    return Track(prolog.at, prolog.at, census, uptime=prolog.uptime, draw=draws.begin(prolog))


def restored(values: Sequence[Any]) -> Track:
    """From the lists that JSON makes of it."""
    track = Track(*values)
    samples = Samples(*track.samples)
    return track._replace(
        census=censuses.restored(track.census),
        samples=samples._replace(last=Sample(*samples.last)),
        draw=Draw(*track.draw),
    )


def _from_samples(figures: Figures, samples: Samples) -> Figures:
    known_ms, peak_mib = sum(samples.known_ms), known_max(samples.memory_mib)
    busy_ms = round(sum(samples.percent_ms) / 100) if known_ms else None
    if not figures.process_count and (busy_ms or peak_mib != 0):  # something ran that no sample caught
        figures, peak_mib = Figures(), peak_mib or None
    return Figures(
        process_count=figures.process_count,
        busy_ms=busy_ms,
        peak_memory_mib=peak_mib,
        peak_memory_upper_mib=peak_mib,
        first_start=figures.first_start,
        last_end=figures.last_end,
        known_ms=known_ms or None,
        doubt_ms=0,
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
