"""What a GPU's energy counter says of the time between two looks. Pure.

A process that only holds memory raises the draw too, so the sign of idleness is a draw that stays level.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from gpu_accounting.model.readings import Snapshot
from gpu_accounting.node import energy

_MEMORY_SECONDS = 60  # the level follows a slow drift, as of a card that cools


class Trend(Enum):
    RESTING = "level, and as low as that of a card with no process"
    LEVEL = "level"
    FALLING = "below the level, so the stretch may hold the end of some work"
    WORKING = "above the level, or more than any idle card draws"


class PowerLevel(NamedTuple):
    millijoules: int | None = None  # the counter at the last look
    level_watts: float = 0
    level_seconds: float = 0  # for how long it has been at that level

    def follow(self, now: Snapshot, seconds: float) -> tuple[PowerLevel, Trend | None]:
        limit_watts, counter = now.identity.power_limit_watts, now.energy_millijoules
        if counter is None or self.millijoules is None or counter < self.millijoules or not limit_watts:
            return self._replace(millijoules=counter), None
        seconds = max(seconds, 0.001)
        joules = (counter - self.millijoules) / 1000
        level_watts = self.level_watts if self.level_seconds else joules / seconds
        slack_joules = energy.RESTING * limit_watts * energy.TICK_SECONDS
        excess_joules = joules - level_watts * seconds
        if abs(excess_joules) > energy.margin_watts(level_watts, limit_watts) * seconds + slack_joules:
            after = PowerLevel(counter, joules / seconds, seconds)
            trend = Trend.WORKING if excess_joules > 0 else Trend.FALLING
        else:
            span_seconds = min(_MEMORY_SECONDS, self.level_seconds) + seconds
            after = PowerLevel(counter, level_watts + excess_joules / span_seconds, span_seconds)
            trend = Trend.RESTING if after.level_watts <= energy.RESTING * limit_watts else Trend.LEVEL
        if joules > energy.NEVER_RESTING * limit_watts * seconds + slack_joules:
            trend = Trend.WORKING
        return after, trend


def begin(prolog: Snapshot) -> PowerLevel:
    return PowerLevel(prolog.energy_millijoules, prolog.power_watts or 0, 1 if prolog.power_watts else 0)
