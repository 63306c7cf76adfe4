"""Count a run once where saved text has it twice, as when two months' files are joined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

from gpu_accounting.slurm.sacct import Lines
from gpu_accounting.system.spill import Spill

_NOT_ENDED = ("", "Unknown", "None")


class _HashSet:
    """A set of hashes in 8 bytes each. Python's own set would take 65 MiB for a million."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def is_new(self, key: object) -> bool:
        number = hash(key)
        bucket, packed = self._buckets[number & 0x3FFF], number.to_bytes(8, "big", signed=True)
        if packed in bucket:
            return False
        bucket += packed
        return True


def without_repeats(lines: Lines) -> Iterator[list[str]]:
    """Of two copies, the one with a comment counts, and then the one that has ended."""
    places = {name: place for place, name in enumerate(lines.columns)}
    comment, tres, end = places["AdminComment"], places.get("AllocTRES"), places.get("End")
    state = places.get("State")
    # Without times only the whole line tells two runs of a job apart.
    names = ("Cluster", "JobID", "JobIDRaw", "Submit", "Start") if "Start" in places else places
    key_of = itemgetter(*(places[name] for name in names if name in places))
    seen = _HashSet()
    without_comment: Spill[list[str]] = Spill()
    running = {}
    for values in lines.values:
        if state is not None and end is not None and "RESIZING" in values[state]:
            if seen.is_new((key_of(values), values[end])):  # the run's next row can have the same start
                yield values
        elif values[comment]:
            if seen.is_new(key_of(values)):
                yield values
        elif tres is not None and "gres/" not in values[tres]:
            yield values  # it has no GPU time to count twice
        elif end is not None and values[end].strip() in _NOT_ENDED:
            running[key_of(values)] = values
        else:
            without_comment.append(values)
    for later in without_comment, running.values():
        yield from (values for values in later if seen.is_new(key_of(values)))
