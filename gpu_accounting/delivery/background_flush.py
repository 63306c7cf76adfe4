"""The detached flush that an Epilog starts: one for each spool, which leaves when its records are settled.

It sleeps only between connections, and loads the database libraries only when a record is due.
"""

from __future__ import annotations

import contextlib
import os
import random
import signal
import sys
import time
from dataclasses import dataclass

from gpu_accounting.config import load_config
from gpu_accounting.errors import Code, FormatError, GpuAccountingError
from gpu_accounting.spool import (
    ASIDE,
    DELIVERED,
    KEEP_DELIVERED_SECONDS,
    WAITING,
    Spool,
    SpoolFile,
    is_interim,
)
from gpu_accounting.system import log

SPREAD_SECONDS_PER_NODE = 0.04  # a little over what one delivery, with its TLS handshake, costs a server
_SPREAD_LIMIT_SECONDS = 300
_FIRST_SECONDS = 0.2  # slurmdbd has usually stored the job's end by then
_RETRY_LIMIT_SECONDS = 30
_GIVE_UP_SECONDS = 300  # the timer and the next job's Epilog take over
_HELD_RETRY_SECONDS = 45  # slurmctld forgets jobs once a minute
_HELD_LIMIT_SECONDS = 86400
_RECHECK_SECONDS = 15  # jobstats overwrites the comment about 5 s after the end
_SWEEP_SECONDS = 60
_POLL_SECONDS = 0.2
_PASS_LIMIT_SECONDS = 900


@dataclass
class Schedule:
    """When to try a record next."""

    entry: SpoolFile
    spread: float
    due: float
    give_up: float
    delay: float = 0.5
    held_since: float | None = None

    def retry(self, now: float) -> bool:
        self.due = now + random.uniform(0.5, 1.5) * self.delay + random.uniform(0, self.spread / 8)
        self.delay = min(2 * self.delay, _RETRY_LIMIT_SECONDS)
        return now < self.give_up

    def hold(self, now: float) -> bool:
        """Outlast the wait for slurmctld, and ask it ever less often."""
        self.held_since = self.held_since or now
        waited_seconds = now - self.held_since
        self.due = now + random.uniform(0.75, 1.25) * min(max(5, waited_seconds), _HELD_RETRY_SECONDS)
        self.give_up = self.due + _GIVE_UP_SECONDS
        return waited_seconds < _HELD_LIMIT_SECONDS

    def again(self, now: float, code: Code | None) -> bool:
        return self.hold(now) if code is Code.JOB_HELD else self.retry(now)

    def recheck(self, now: float) -> None:
        """Look again once the job's other nodes have had their turn."""
        self.entry = SpoolFile(DELIVERED, self.entry.name)
        self.due = now + _RECHECK_SECONDS + random.uniform(self.spread, 2 * self.spread)


def first_schedule(spool: Spool, entry: SpoolFile, now: float) -> Schedule:
    """Start at a random point of a span that grows with the job's nodes, since those all end together."""
    try:
        spread = min(SPREAD_SECONDS_PER_NODE * spool.read(entry).node_count, _SPREAD_LIMIT_SECONDS)
        age_seconds = max(0, spool.age_seconds(entry))
    except (FormatError, OSError):
        spread = age_seconds = 0
    due = now + _FIRST_SECONDS + random.uniform(0, spread)
    return Schedule(entry, spread, due, due + _GIVE_UP_SECONDS - age_seconds)


class BackgroundFlush:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._seen: set[str] = set()
        self._swept = time.monotonic()
        self._plans: dict[str, Schedule] = {}
        self._next_ask = 0.0

    def run(self) -> None:
        # An Epilog that finds the claim taken starts no flush, so look once more after letting go of it.
        while self._plan_arrivals() and (claim := self._spool.claim()) is not None:
            while self._plan_arrivals():
                now = time.monotonic()
                due = [plan for plan in self._plans.values() if plan.due <= now]
                if due:
                    self._attempt(due)
                else:
                    time.sleep(min(_POLL_SECONDS, min(plan.due for plan in self._plans.values()) - now))
            os.close(claim)

    def _plan_arrivals(self) -> bool:
        waiting = self._spool.entries(WAITING)
        now = time.monotonic()
        fresh = [entry for entry in waiting if entry.name not in self._seen]
        if fresh and now - self._swept > _SWEEP_SECONDS:  # as a new flush would, take up what was given up
            fresh, self._swept = [entry for entry in waiting if entry.name not in self._plans], now
        for entry in fresh:
            self._plans[entry.name] = first_schedule(self._spool, entry, now)
        self._seen = {entry.name for entry in waiting}
        return bool(self._plans)

    def _attempt(self, due: list[Schedule]) -> None:
        from gpu_accounting.delivery.flush import Flush

        config = load_config()
        flush = Flush(config, self._spool)
        signal.alarm(_PASS_LIMIT_SECONDS)  # a dead mount must not leave the claim taken for ever
        flush.prepare()
        entries = dict.fromkeys([*(plan.entry for plan in due), *self._expired()])
        outcomes = {outcome.entry: outcome for outcome in flush.these(list(entries))}
        signal.alarm(0)
        now = time.monotonic()
        left: dict[str, list[str]] = {}
        for plan in due:
            name = plan.entry.name
            outcome = outcomes.get(plan.entry)
            delivered = outcome and outcome.folder == DELIVERED and not outcome.reason
            code = outcome.reason.code if outcome and outcome.reason else None
            if delivered and config.database and not is_interim(name):
                plan.recheck(now)
            elif not (outcome and outcome.folder == WAITING and plan.again(now, code)):
                del self._plans[name]
                if is_interim(name) and not (outcome and outcome.folder == WAITING):
                    self._seen.discard(name)  # the watcher may have put the next in its place
                if outcome and outcome.folder == WAITING:
                    left.setdefault(str(outcome.reason), []).append(name)
            elif code is Code.JOB_HELD:
                # All that are held share one pass, and so one question to slurmctld.
                self._next_ask = self._next_ask if self._next_ask > now else plan.due
                plan.due = self._next_ask
        flush.warnings += [
            f"{o.entry.name} is set aside: {o.reason}" for o in outcomes.values() if o.folder == ASIDE
        ]
        flush.warnings += [f"{names[0]} and {len(names) - 1} more wait: {why}" for why, names in left.items()]
        for warning in flush.warnings:
            log.write(self._spool.directory, f"flush: {warning}")

    def _expired(self) -> list[SpoolFile]:
        """Delivered records that are due their last check."""
        expired = []
        for entry in self._spool.entries(DELIVERED):
            with contextlib.suppress(OSError):
                if self._spool.age_seconds(entry) >= KEEP_DELIVERED_SECONDS:
                    expired.append(entry)
        return expired


def main() -> None:
    spool = Spool(sys.argv[1])
    try:
        BackgroundFlush(spool).run()
    except Exception as error:
        log.write(
            spool.directory, f"flush: {error if isinstance(error, GpuAccountingError) else repr(error)}"
        )


if __name__ == "__main__":
    main()
