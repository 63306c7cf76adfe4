"""A GPU's energy counter as a witness. It can show that a GPU worked or did not, never how much. Pure."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_accounting.model import arithmetic, notes
from gpu_accounting.model.readings import Process, Snapshot, seconds_between

# Shares of the power limit. Real cards rest at a tenth of it; a small card that is kept awake, at 40 %.
RESTING = 0.25
NEVER_RESTING = 0.5
# Shares of the range from idle draw to the limit.
_CLOSE = 0.04
_FAR = 0.12
_AWAKE = 0.3  # what a process that holds a context can cost without working
_LEAST_MARGIN_WATTS = 3
_COOLING_SECONDS = 30  # a card draws far more than its idle power for a while after a process
TICK_SECONDS = 0.2  # the counter moves in steps, and is not read at the very moment of the snapshot
_JITTER_MILLIJOULES = 1000
_SETTLED_SECONDS = 30


def counter_fell(first: int | None, last: int | None) -> bool:
    """Whether the counter started again, as it does when the GPU is reset or the driver loaded."""
    return first is not None and last is not None and last < first - _JITTER_MILLIJOULES


def lowest_watts(*snapshots: Snapshot | None) -> int | None:
    readings = [watts for one in snapshots if one for watts in (one.power_watts, one.lowest_watts) if watts]
    return min(readings, default=None)


def margin_watts(idle_watts: float, limit_watts: int, share: float = _CLOSE) -> float:
    return max(_LEAST_MARGIN_WATTS, share * (limit_watts - idle_watts))


def used_millijoules(before: Snapshot, now: Snapshot) -> int | None:
    """The energy between two snapshots. None unless the counter ran on from one to the other."""
    first, last = before.energy_millijoules, now.energy_millijoules
    if first is None or last is None or last < first:
        return None
    # What switches accounting off unasked is the driver unloading, which also restarts the counter.
    if before.processes is not None and (now.switched_on or notes.ACCOUNTING_OFF in now.notes):
        return None
    seconds = seconds_between(before, now)
    resting_watts = min(lowest_watts(before, now) or 0, RESTING * (now.identity.power_limit_watts or 0))
    if seconds >= _SETTLED_SECONDS and (last - first) / 1000 < resting_watts * seconds / 4:
        return None
    return last - first


def shows_idle(prolog: Snapshot, now: Snapshot, previous: Snapshot | None) -> bool:
    """Whether the run's energy is close to the card's idle draw."""
    millijoules, limit_watts = used_millijoules(prolog, now), now.identity.power_limit_watts
    idle_watts = lowest_watts(prolog, now, previous)
    if millijoules is None or not limit_watts or not idle_watts or idle_watts > RESTING * limit_watts:
        return False
    seconds = seconds_between(prolog, now)
    excess_joules = millijoules / 1000 - idle_watts * seconds
    if excess_joules < 0 and seconds < _SETTLED_SECONDS:
        return True
    return abs(excess_joules) <= margin_watts(idle_watts, limit_watts) * seconds + idle_watts * TICK_SECONDS


def shows_more_work(
    before: Snapshot,
    now: Snapshot,
    previous: Snapshot | None,
    processes: Sequence[Process],
    *,
    records_were_kept: bool,
    unknown_seconds: float,
) -> bool:
    """Whether the GPU used more energy than these processes can explain.

    It may have worked flat out for `unknown_seconds`. Where an older record shows that nothing was cleared,
    only work from a time with accounting off can be missing, so it takes more to doubt the records.
    """
    millijoules, limit_watts = used_millijoules(before, now), now.identity.power_limit_watts
    seconds = seconds_between(before, now)
    if millijoules is None or not limit_watts or millijoules / 1000 > 2 * limit_watts * (seconds + 1):
        return False
    idle_watts: float = lowest_watts(before, now) or limit_watts
    if idle_watts > RESTING * limit_watts:  # it was warm at both hooks
        idle_watts = min(lowest_watts(before, now, previous) or limit_watts, NEVER_RESTING * limit_watts)
    if records_were_kept:
        busy_ms: float = arithmetic.alive_ms(processes)
    else:
        busy_ms = arithmetic.percent_ms(processes) / 100 + arithmetic.rounding_ms(processes)
        busy_ms += arithmetic.alive_ms(process for process in processes if process.utilization is None)
    busy_seconds = busy_ms / 1000 + unknown_seconds + 1
    cooled = (p._replace(milliseconds=p.milliseconds + 1000 * _COOLING_SECONDS) for p in processes)
    awake_seconds = min(seconds, arithmetic.alive_ms(cooled) / 1000 + unknown_seconds)
    explained_joules = (
        (idle_watts + margin_watts(idle_watts, limit_watts, _FAR if records_were_kept else _CLOSE)) * seconds
        + (limit_watts - idle_watts) * (busy_seconds + _AWAKE * max(0, awake_seconds - busy_seconds))
        + ((before.power_watts or limit_watts) - idle_watts) * min(seconds, _COOLING_SECONDS)
    )
    # A card under full load can draw a little more than its limit.
    return busy_seconds < seconds and millijoules / 1000 > explained_joules + 0.1 * limit_watts * busy_seconds
