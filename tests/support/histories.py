"""A node's made-up history around one run, and its truth. Times are seconds from the run's start."""

from __future__ import annotations

import random
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import count

NEVER = float("inf")


@dataclass
class Worker:
    """A process. From `works_from` to `works_until` it keeps the GPU busy for the share `rate`."""

    pid: int
    begins: float
    ends: float
    rate: float = 0
    works_from: float = -NEVER
    works_until: float = NEVER
    is_own: bool = True

    def work(self, until=NEVER, since=-NEVER):
        first, last = max(self.begins, self.works_from, since), min(self.ends, self.works_until, until)
        return self.rate * max(0, last - first)


@dataclass
class Card:
    workers: list
    idle_watts: int
    limit_watts: int
    intensity: float  # what being busy costs, as a share of the range from idle draw to the limit
    awake: float  # and what a living process costs while it is not
    warm_seconds: float  # for how long, at the start, it still draws as under the last job
    has_energy: bool
    is_exact: bool  # the driver has the v2 statistics
    clearings: list = field(default_factory=list)
    off: tuple = (NEVER, NEVER)  # when accounting was
    reset_at: float = NEVER
    lost_at: float = NEVER

    def settle(self, boot):
        """Work out the draw once the workers are final."""
        self.workers.sort(key=lambda worker: worker.ends)
        changes = [(boot, 0, 0, 0), (-1, 0, 0, 1), (self.warm_seconds - 1, 0, 0, -1)]
        for one in self.workers:
            first, last = max(one.begins, one.works_from), min(one.ends, one.works_until)
            changes += [(one.begins, 0, 1, 0), (one.ends, 0, -1, 0)]
            if first < last:
                changes += [(first, one.rate, 0, 0), (last, -one.rate, 0, 0)]
        self._times, self._steps = [], []
        rate = alive = warm = joules = work = watts = 0
        self.most_at_once = 0
        for at, more_rate, more_alive, more_warm in sorted(changes, key=lambda one: (one[0], one[2])):
            if self._times:
                joules += watts * (at - self._times[-1])
                work += rate * (at - self._times[-1])
            rate, alive, warm = max(0, rate + more_rate), alive + more_alive, warm + more_warm
            share = self.intensity * rate + self.awake * (1 - rate) if alive else 0.4 * max(0, warm)
            watts = self.idle_watts + (self.limit_watts - self.idle_watts) * share
            self._times.append(at)
            self._steps.append((joules, watts, work, rate))
            self.most_at_once = max(self.most_at_once, alive)

    def state(self, at):
        """The joules so far, the watts, the busy seconds so far, and the share of time that is busy."""
        place = max(0, bisect_right(self._times, at) - 1)
        joules, watts, work, rate = self._steps[place]
        return (
            joules + watts * (at - self._times[place]),
            watts,
            work + rate * (at - self._times[place]),
            rate,
        )

    def kill(self, at, until=NEVER):
        """End what lives at that moment, and let nothing start before `until`."""
        self.workers = [one for one in self.workers if not at <= one.begins < until]
        for one in self.workers:
            if one.begins < at < one.ends:
                one.ends = at

    def has_record(self, worker, at):
        """Leaving eviction aside."""
        off_from, off_until = self.off
        if worker.begins > at or (off_from <= at and worker.ends > off_from and worker.begins < off_until):
            return False
        return not any(worker.ends <= moment <= at for moment in self.clearings)

    @property
    def own(self):
        return [worker for worker in self.workers if worker.is_own]


@dataclass
class History:
    seconds: int
    cards: list
    has_prolog: bool
    knows_start: bool  # Slurm tells hooks, as it does from 23.02
    earlier_epilog: float | None
    watched: list | None  # the stretches in which a watcher lives
    reboot_at: float = NEVER
    step: tuple = (NEVER, 0)  # when the clock was put right, and how far ahead it had been
    disturbances: set = field(default_factory=set)


BOOT = -200_000


def draw(seed):
    chance = random.Random(seed)
    seconds = chance.choice([600, 1000, 3600] if chance.random() < 0.7 else [7200, 30 * 3600])
    has_prolog = chance.random() < 0.75
    earlier_epilog = -chance.choice([2, 60, 5000]) if chance.random() < 0.8 else None
    watched = None
    if has_prolog and seconds <= 3600 and chance.random() < 0.4:
        dies, returns = sorted(chance.uniform(0, seconds) for _ in range(2))
        watched = chance.choice([[(0, NEVER)]] * 3 + [[(0, dies)], [(0, dies), (returns, NEVER)]])
    pids = count(100)
    cards = [_card(chance, pids, seconds, earlier_epilog) for _ in range(chance.choice([1, 1, 2]))]
    history = History(seconds, cards, has_prolog, chance.random() < 0.8, earlier_epilog, watched)
    if earlier_epilog and chance.random() < 0.3:  # the site clears after every job, and after our Epilog
        for card in cards:
            card.clearings.append(earlier_epilog + 0.5)
    for disturb in chance.sample(_DISTURBANCES, chance.choice([0, 0, 1, 1, 1, 2])):
        disturb(chance, history, chance.choice(cards), chance.uniform(1, seconds - 1))
        history.disturbances.add(disturb.__name__.strip("_"))
    for card in cards:
        card.settle(BOOT)
    return history


def _card(chance, pids, seconds, earlier_epilog):
    workers = _run_of(chance, pids, seconds) if chance.random() < 0.8 else []
    if earlier_epilog:
        for place in range(chance.choice([0, 1, 5, 128])):
            ends = earlier_epilog - 1 - 10 * place
            workers.append(Worker(next(pids), ends - 9, ends, chance.random(), is_own=False))
    idle_watts, limit_watts = chance.choice([(50, 400), (70, 700), (37, 350), (10, 70)])
    intensity = chance.uniform(0.3, 1)
    return Card(
        workers,
        idle_watts,
        limit_watts,
        intensity,
        awake=chance.uniform(0, 0.3),
        warm_seconds=chance.uniform(0, 20) if earlier_epilog == -2 else 0,
        has_energy=chance.random() < 0.95,
        is_exact=chance.random() < 0.2,
    )


def _run_of(chance, pids, seconds):
    """Phases one after another, and helpers beside them. Together they never take over 100 %."""
    edges = [1.5, *sorted(chance.uniform(2, seconds - 1) for _ in range(chance.randrange(4))), seconds - 0.5]
    workers = []
    for first, last in zip(edges, edges[1:]):
        rate = 0.98 * chance.choice([1, chance.random(), chance.random() / 10])
        kind = chance.choice(["pause", "one", "one", "lingering", "group", "crowd", "storm"])
        if kind == "one":
            workers.append(Worker(next(pids), first, last, rate))
        elif kind == "lingering":
            workers.append(Worker(next(pids), edges[0], edges[-1], rate, first, last))
        elif kind in ("group", "crowd"):
            number = chance.randint(2, 28) if kind == "group" else chance.randint(33, 160)
            workers += [Worker(next(pids), first, last, rate / number) for _ in range(number)]
        elif kind == "storm":
            number, duty = chance.choice([10, 100, 130, 400]), chance.uniform(0.2, 1)
            width = (last - first) / number
            starts = (first + place * width for place in range(number))
            workers += [Worker(next(pids), at, at + duty * width, rate) for at in starts]
    helpers = chance.choice([0, 0, 0, 1, 20])
    return workers + [Worker(next(pids), edges[0], edges[-1], 0.0009) for _ in range(helpers)]


def _cleared_before_our_epilog(chance, history, card, at):
    for one in chance.choice([[card], history.cards]):
        one.clearings.append(history.seconds)


def _cleared_meanwhile(chance, history, card, at):
    for one in chance.choice([[card], history.cards]):
        one.clearings.append(at)


def _switched_off(chance, history, card, at):
    if card.off[0] == NEVER:
        card.off = at, chance.choice([NEVER, chance.uniform(at, history.seconds)])


def _reset(chance, history, card, at):
    card.kill(at, at + 5)
    card.reset_at, card.off = at, (at, chance.choice([NEVER, at + 3]))
    if chance.random() < 0.5:  # the driver was loaded anew
        card.clearings.append(at)


def _rebooted(chance, history, card, at):
    history.reboot_at = at
    switched_on = chance.choice([NEVER, at])
    for one in history.cards:
        one.kill(at)
        one.clearings.append(at)
        one.reset_at, one.off = at, (at, switched_on)


def _lost(chance, history, card, at):
    card.kill(at)
    card.lost_at = at


def _clock_stepped(chance, history, card, at):
    history.step = at, chance.choice([-1, 1]) * chance.choice([0.3, 5, 200, 3600])


def _left_over(chance, history, card, at):
    """An earlier job's process works on, until the run's own begin."""
    works_until = min([at, *(one.begins for one in card.own)])
    card.workers.append(
        Worker(99, -6000, chance.choice([at, NEVER]), chance.random(), -6000, works_until, False)
    )
    card.workers[-1].ends = min(card.workers[-1].ends, 2 * history.seconds, card.lost_at, card.reset_at)
    card.workers[-1].works_from = -1


_DISTURBANCES = [
    _cleared_before_our_epilog,
    _cleared_meanwhile,
    _switched_off,
    _reset,
    _rebooted,
    _lost,
    _clock_stepped,
    _left_over,
]
