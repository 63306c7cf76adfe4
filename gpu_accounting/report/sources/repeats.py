"""Count a run once where saved text has it twice, as when two months' files are joined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

from gpu_accounting.model import notes
from gpu_accounting.slurm.sacct import Lines
from gpu_accounting.system.spill import Spill

_NOT_ENDED = ("", "Unknown", "None")
_NOTES_WITHIN = 500  # characters of a comment's start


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
    """Of two copies, one that has ended counts before one that runs, and then the one with more figures."""
    places = {name: place for place, name in enumerate(lines.columns)}
    comment, tres, end = places["AdminComment"], places.get("AllocTRES"), places.get("End")
    state = places.get("State")
    # Without times only the whole line tells two runs of a job apart.
    names = ("Cluster", "JobID", "JobIDRaw", "Submit", "Start") if "Start" in places else places
    key_of = itemgetter(*(places[name] for name in names if name in places))
    seen = _HashSet()
    partly_recorded: Spill[list[str]] = Spill()
    unrecorded: Spill[list[str]] = Spill()
    running = {}
    for values in lines.values:
        if state is not None and end is not None and "RESIZING" in values[state]:
            if "Submit" in places:  # else the run's next row can have the same key
                seen.is_new(key_of(values))
            if seen.is_new((key_of(values), values[end])):
                yield values
        elif not values[comment] and tres is not None and "gres/" not in values[tres]:
            yield values  # it has no GPU time to count twice
        elif end is not None and values[end] in _NOT_ENDED:
            running[key_of(values)] = values
        elif not values[comment]:
            unrecorded.append(values)
        elif notes.MISSING_NODES in values[comment][:_NOTES_WITHIN]:
            partly_recorded.append(values)
        elif seen.is_new(key_of(values)):
            yield values
    for later in partly_recorded, unrecorded, running.values():
        yield from (values for values in later if seen.is_new(key_of(values)))
