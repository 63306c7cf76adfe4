"""A run's processes on one GPU, followed from look to look. Pure."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpu_accounting.core import notes
from gpu_accounting.core.arithmetic import known_max, percent_ms
from gpu_accounting.core.record import DRIVER_KEEPS, Process
from gpu_accounting.node.snapshot import Snapshot
from gpu_accounting.node.watch.claims import LOOSE, STRAY, UNSEEN, Claim
from gpu_accounting.node.watch.tally import Tally

# A clearing this soon after a look took little with it, so what was copied stands as a lower bound.
_RECENT_SECONDS = 30
_MOST_KEYS = 3 * DRIVER_KEEPS

Key = tuple[int, int]


class Census(NamedTuple):
    at: float  # of the last look that listed processes
    shared: bool  # only what is shown to be the job's own counts
    sampled: bool  # the GPU keeps no accounting, so a process is known only by being seen
    since_us: int = 0  # what began earlier is not the run's
    finished: str = "[]"  # the keys of the driver's finished records at that look, as JSON like `listed`
    passed_over: Sequence[Key] = ()  # alive before the run, or counted already
    living: Sequence[tuple[Process, Claim]] = ()
    tally: Tally = Tally()
    listed: str = ""  # the first of the ended processes as JSON, which a checkpoint need not encode again
    listed_count: int = 0
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()  # the kinds of claim that were not charged
    unseen_percent_ms: int = 0  # the work of those whose owner nobody saw, on a shared GPU
    stray_percent_ms: int = 0  # and of those of no job
    incomplete: bool = False  # at the last look, some records could not be read
    under_server: bool = False  # an MPS server that is not the job's is charged with its work
    doubt_ms: int = 0  # the time between looks in which records were lost

    @property
    def charged(self) -> list[Process]:
        return [
            p._replace(step=claim.step) for p, claim in self.living if claim.is_charged(shared=self.shared)
        ]

    @property
    def ended_percent_ms(self) -> int:
        """The work of the ended processes that are not known to be another job's."""
        return self.tally.percent_ms + self.unseen_percent_ms + self.stray_percent_ms

    def noting(self, code: str) -> Census:
        return self._replace(notes=sorted({*self.notes, code}))

    def processes(self) -> list[Process]:
        """Those that are listed, and the living."""
        return [*(Process(*values) for values in json.loads(f"[{self.listed[1:]}]")), *self.charged]


def begin(prolog: Snapshot, *, shared: bool) -> Census:
    unkept = {notes.ACCOUNTING_OFF, notes.MIG, notes.PID_NAMESPACE, notes.UNSUPPORTED}
    sampled = prolog.processes is None and not unkept.isdisjoint(prolog.notes)
    partial = not sampled and (prolog.processes is None or prolog.incomplete)
    return Census(
        prolog.at,
        shared,
        sampled,
        since_us=round(prolog.at * 1_000_000) if partial else 0,
        finished=_compact([process.key for process in prolog.finished]),
        passed_over=[process.key for process in prolog.processes or () if process.pid in prolog.running],
    )


def restored(values: Sequence[Any]) -> Census:
    """From the lists that JSON makes of it."""
    census = Census(*values)
    return census._replace(
        passed_over=[(pid, start) for pid, start in census.passed_over],
        living=[(Process(*process), Claim(*claim)) for process, claim in census.living],
        tally=Tally(*census.tally),
    )


def copy(census: Census, now: Snapshot, claims: Mapping[int, Claim], room: int) -> Census:
    """Take in the driver's records. At most `room` more processes are listed."""
    if notes.ACCOUNTING_OFF in now.notes or now.switched_on:
        return census.noting(notes.ACCOUNTING_OFF)
    if now.processes is None:
        return census
    finished = [process.key for process in now.finished]
    earlier = [(pid, start) for pid, start in json.loads(census.finished)]
    known = {*earlier, *census.passed_over}
    before = {process.key: claim for process, claim in census.living}
    ended, living = [], []
    for process in now.processes:
        if process.key not in known and process.start_us >= census.since_us:
            claim = before.pop(process.key, Claim())
            if process.pid not in now.running:
                ended.append((process, claim))
            else:
                living.append((process, claims.get(process.pid, claim) if claim.kind == UNSEEN else claim))
    absent = [(process, claim) for process, claim in census.living if process.key in before]
    census = _judged(census, now, earlier, finished, bool(absent))
    if now.incomplete:  # what could not be read this time may be there the next
        living += absent
        finished = list(dict.fromkeys([*earlier, *finished]))[-_MOST_KEYS:]
    elif absent:  # they count as they were last seen
        ended += absent
        census = census._replace(passed_over=[*census.passed_over, *before][-_MOST_KEYS:])
    if now.mps_servers:
        census, living = _with_servers(census, now.mps_servers, living)
    return _counted(census._replace(finished=_compact(finished)), now, ended, living, room)


def update(census: Census, now: Snapshot, claims: Mapping[int, Claim]) -> Census:
    """As `copy`, for the usual look, at which the same processes are running as at the last."""
    running = (
        {process.pid: process for process in (now.processes or ())[-len(now.running) :]}
        if now.running
        else {}
    )
    living, steady = [], not now.mps_servers
    for before, claim in census.living:
        process = running.get(before.pid, before)
        found = claims.get(before.pid, claim) if claim.kind == UNSEEN else claim
        steady = steady and found == claim and process.peak_memory_mib == before.peak_memory_mib
        living.append((process, found))
    if steady:  # nothing has changed but their age
        ends = (process.end_us for process, claim in living if claim.is_charged(shared=census.shared))
        return census._replace(at=now.at, living=living, tally=census.tally.lived_until(max(ends, default=0)))
    if now.mps_servers:
        census, living = _with_servers(census, now.mps_servers, living)
    return _counted(census, now, [], living, 0)


def _judged(
    census: Census, now: Snapshot, earlier: list[Key], finished: list[Key], any_absent: bool
) -> Census:
    """Eviction goes in order of exit, so a survivor of the last look proves that nothing was missed."""
    if len(finished) >= (DRIVER_KEEPS // 2 if now.incomplete else DRIVER_KEEPS):
        whole = not set(earlier).isdisjoint(finished) and (now.incomplete or not any_absent)
        return census if whole else _doubting(census, now).noting(notes.TRUNCATED)
    pids = {process.pid for process in now.processes or ()}
    if now.incomplete or not (any_absent or any(pid not in pids for pid, _ in earlier)):
        return census
    note = notes.TRUNCATED if now.at - census.at <= _RECENT_SECONDS else notes.CLEARED
    return _doubting(census, now).noting(note)


def _doubting(census: Census, now: Snapshot) -> Census:
    return census._replace(doubt_ms=census.doubt_ms + max(0, round(1000 * (now.at - census.at))))


def _with_servers(
    census: Census, servers: frozenset[int], living: list[tuple[Process, Claim]]
) -> tuple[Census, list[tuple[Process, Claim]]]:
    """Root's daemon starts a server for whoever uses the GPU, so on a whole one a new server is the job's."""
    living = [(p, Claim(LOOSE) if p.pid in servers and claim.kind == STRAY else claim) for p, claim in living]
    own = {process.pid for process, claim in living if claim.is_charged(shared=census.shared)}
    return census._replace(under_server=census.under_server or not servers <= own), living


def sight(
    census: Census, now: Snapshot, held_mib: Mapping[int, int | None], claims: Mapping[int, Claim], room: int
) -> Census:
    """Take in the processes that are on the GPU now. Each lived at least from its first sight to its last."""
    now_us = round(now.at * 1_000_000)
    before = {process.pid: (process, claim) for process, claim in census.living}
    living = []
    for pid, mib in held_mib.items():
        process, claim = before.pop(pid, (Process(pid, now_us, 0, None, None, None), Claim()))
        process = process._replace(
            milliseconds=max(0, now_us - process.start_us) // 1000,
            peak_memory_mib=known_max([process.peak_memory_mib, mib]),
        )
        living.append((process, claims.get(pid, claim) if claim.kind == UNSEEN else claim))
    return _counted(census, now, list(before.values()), living, room)


def _counted(
    census: Census,
    now: Snapshot,
    ended: list[tuple[Process, Claim]],
    living: list[tuple[Process, Claim]],
    room: int,
) -> Census:
    own = [p._replace(step=claim.step) for p, claim in ended if claim.is_charged(shared=census.shared)]
    others = [(p, claim) for p, claim in ended if not claim.is_charged(shared=census.shared)]
    # One whose owner has not been seen yet may still turn out to be the job's.
    present = [
        claim for _, claim in living if claim.kind != UNSEEN and not claim.is_charged(shared=census.shared)
    ]
    listed = own[: max(0, room)]
    census = census._replace(
        at=now.at,
        living=living,
        listed=census.listed + f",{_compact(listed)[1:-1]}" if listed else census.listed,
        listed_count=census.listed_count + len(listed),
        left_out=sorted({*census.left_out, *(claim.kind for claim in [*present, *(c for _, c in others)])}),
        unseen_percent_ms=census.unseen_percent_ms + percent_ms(p for p, c in others if c.kind == UNSEEN),
        stray_percent_ms=census.stray_percent_ms
        + percent_ms(p for p, c in others if c.kind in (LOOSE, STRAY)),
        incomplete=now.incomplete,
    )
    return census._replace(tally=census.tally.add(own, census.charged, now.identity.memory_total_mib))


def _compact(values: object) -> str:
    return json.dumps(values, separators=(",", ":"))
