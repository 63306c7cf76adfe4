"""Which GPU a GRES index means.

The index is a position in a list that slurmd builds at its start and shows to nobody, so the list is
rebuilt here from the same files. Where they allow several lists, only what all agree on is answered.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from gpu_accounting.slurm import conf
from gpu_accounting.slurm.gres import counts_by_type, is_mig_profile

_MAX_DEVICES = 1024  # bounds the work that a mistyped count can cause
_MAX_LOST = 2  # the guesses multiply with each lost card
_IMPLY_ALLOC = ("alloc", "contain", "deferbatch", "forcerequeueonfail", "nohold", "x11")
_FOR_NVIDIA = ("", "nvml", "nvidia", "full")


class Card(NamedTuple):
    """One whole GPU as NVML lists it to this process."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    minor: int | None  # None, like name, when the GPU is lost or the call failed
    name: str | None
    mig: bool
    power_limit_watts: int | None = None


class Placement(NamedTuple):
    index: int | None  # type: ignore[assignment]  # Card.index, or None when it cannot be told
    reason: str


class _ConfiguredGpu(NamedTuple):
    """One GPU or MIG slice as configured."""

    type: str
    file: str = ""
    minor: int | None = None
    link: int | None = None

    @property
    def is_slice(self) -> bool:
        return "nvidia-cap" in self.file or is_mig_profile(self.type)


class Layout:
    """What Slurm's files say about this node."""

    def __init__(
        self, slurm: dict[str, str], cgroup: dict[str, str], autodetect: str, lines: list[conf.Resource]
    ) -> None:
        asked = cgroup.get("constraindevices", "").lower() in ("yes", "true", "up", "1")
        # Slurm's default is no task plugin. But of a slurm.conf that names no controller we have only a part.
        whole = "slurmctldhost" in slurm or "controlmachine" in slurm
        self._constrained = asked and "cgroup" in slurm.get("taskplugin", "" if whole else "cgroup").lower()
        self._confined = self._constrained and "runinjob" in slurm.get("prologflags", "").lower()
        self._prolog_flags = set(slurm.get("prologflags", "").lower().split(","))
        self._blank = not (slurm or cgroup or autodetect or lines)
        self._gres = slurm.get("gres", "")
        self._autodetect = autodetect
        self._lines = lines
        self._devices = _merge(counts_by_type(self._gres, "gpu"), lines, bool(autodetect))

    @classmethod
    def read(cls, slurm_conf: str, node: str) -> Layout:
        """Never raises for missing or malformed files."""
        directory = os.path.dirname(slurm_conf)
        slurm = conf.settings(slurm_conf, node)
        cgroup = conf.settings(os.path.join(directory, "cgroup.conf"))
        try:
            found = conf.resources(os.path.join(directory, "gres.conf"), node)
        except ValueError:
            found = "", []  # one bad line shifts all that follow it
        return cls(slurm, cgroup, *found)

    @property
    def is_nvidia(self) -> bool:
        files = [device.file for device in self._devices]
        others = bool(files) and all(file.startswith("/dev/dri/") for file in files)
        return self._autodetect in _FOR_NVIDIA and not others

    @property
    def is_unconstrained(self) -> bool:
        """Whether a job is known to be able to use GPUs that it was not given."""
        return not self._constrained and not self._blank

    @property
    def has_several_types(self) -> bool:
        types = counts_by_type(self._gres, "gpu") or {one.type for one in self._lines if one.name == "gpu"}
        return len(types) > 1

    @property
    def controller_names_gpus(self) -> bool:
        """Whether a Prolog's variables come from slurmctld. Otherwise the node works them out."""
        return "runinjob" not in self._prolog_flags and not self._prolog_flags.isdisjoint(_IMPLY_ALLOC)

    @property
    def whole_gpus(self) -> list[int]:
        """The GRES indexes that Slurm hands out here, less those known to be MIG slices."""
        count = min(sum(counts_by_type(self._gres, "gpu").values()), _MAX_DEVICES)
        slices = {number for number, device in enumerate(self._devices) if device.is_slice}
        return [number for number in range(count or len(self._devices)) if number not in slices]

    def place(
        self, gres_indexes: Sequence[int], cards: Sequence[Card], *, before_23_02: bool = False
    ) -> list[Placement]:
        """A placement for each index. Pass all of a job's at once. A MIG slice is placed on its card."""
        if self._autodetect not in _FOR_NVIDIA:
            return [Placement(None, f"AutoDetect={self._autodetect} is not for NVIDIA GPUs")] * len(
                gres_indexes
            )
        if self._sees_only_the_job(cards):
            return self._place_among_own(gres_indexes, cards)
        if before_23_02 and self._autodetect and any(card.mig for card in cards):
            return [Placement(None, "this Slurm sorts MIG slices in among whole GPUs")] * len(gres_indexes)
        guesses = self._guesses(cards)
        placements = []
        for number in gres_indexes:
            answers = [self._place_one(number, guess, order) for guess, order in guesses]
            if self.is_unconstrained and len(set(gres_indexes)) < len(cards):
                answers = [
                    _as_cuda_counts(number, guess, order, one)
                    for (guess, order), one in zip(guesses, answers)
                ]
            if len({answer.index for answer in answers}) > 1:
                answers = [Placement(None, "it depends on a lost GPU, or on what AutoDetect=full chose")]
            placements.append(answers[0])
        return placements

    def shares(self, card: Card, cards: Sequence[Card]) -> dict[str, int]:
        """The shards or MPS units that this GPU is divided into. 0 is divided, by an unknown count."""
        counts = {name: self._share(name, card, cards) for name in ("shard", "mps")}
        return {name: count for name, count in counts.items() if count is not None}

    def _place_one(self, number: int, cards: Sequence[Card], order: list[int | None] | None) -> Placement:
        if self._blank or self._by_ordinal(cards):
            if all(card.index != number for card in cards):
                return Placement(None, f"NVML lists no GPU {number}")
            why = "Slurm's files cannot be read" if self._blank else "the GPUs are alike and not constrained"
            return Placement(number, f"taken as the NVML index, since {why}")
        if not order:
            return Placement(
                None, "slurm.conf and gres.conf do not give the order of the GPUs that NVML lists"
            )
        if not 0 <= number < len(order):
            return Placement(None, f"only {len(order)} of Slurm's devices can be matched with whole GPUs")
        return _behind(order[number], cards)

    def _by_ordinal(self, cards: Sequence[Card]) -> bool:
        """Whether nothing ties a job to its device files, and CUDA counts the cards as NVML does."""
        alike = len({card.name for card in cards} - {None}) <= 1 and not any(card.mig for card in cards)
        return alike and not self._constrained

    def _sees_only_the_job(self, cards: Sequence[Card]) -> bool:
        size = len(self._devices)
        sees_all = len(cards) == size and all((card.minor or 0) < size for card in cards)
        return self._confined and not sees_all

    def _place_among_own(self, numbers: Sequence[int], cards: Sequence[Card]) -> list[Placement]:
        files = {} if self._autodetect else dict(enumerate(device.minor for device in self._devices))
        minors = [files.get(number) for number in numbers]
        if None not in minors:
            unseen = set(minors) - {card.minor for card in cards}
            if len(unseen) == 1 == sum(card.minor is None for card in cards):
                cards = [card._replace(minor=unseen.pop()) if card.minor is None else card for card in cards]
            return [_behind(minor, cards) for minor in minors]
        # A GPU that Slurm does not manage is hidden from no job, so the counts have to agree.
        ranks = sorted(set(numbers))
        if len(ranks) != len(cards) or (len(cards) > 1 and any(card.mig for card in cards)):
            why = (
                f"inside the job the hook sees {len(cards)} GPUs and cannot tell which {len(ranks)} are meant"
            )
            return [Placement(None, why) for _ in numbers]
        if self._autodetect == "nvidia":  # a lost card can swap numbers here, but only within the job
            cards = sorted(cards, key=lambda card: card.minor or 0)
        return [Placement(cards[ranks.index(n)].index, "the hook sees only the job's GPUs") for n in numbers]

    def _guesses(self, cards: Sequence[Card]) -> list[tuple[Sequence[Card], list[int | None] | None]]:
        """Each thing that the cards may be, lost ones filled in, with the minors in Slurm's order for it."""
        worlds: list[Sequence[Card]] = [cards]
        if 0 < sum(card.minor is None for card in cards) <= _MAX_LOST:
            choices = [list(self._stand_ins(card, cards)) if card.minor is None else [card] for card in cards]
            worlds = [w for w in product(*choices) if len({card.minor for card in w}) == len(w)] or worlds
        if not self._autodetect:
            return [(world, [device.minor for device in self._devices]) for world in worlds]
        plugins = ["nvml", "nvidia"] if self._autodetect == "full" else [self._autodetect]
        guesses = [(w, _detect(self._devices, w, plugin == "nvml")) for w in worlds for plugin in plugins]
        return [guess for guess in guesses if guess[1] is not None] or guesses

    def _stand_ins(self, lost: Card, cards: Sequence[Card]) -> Iterator[Card]:
        types = {device.minor: device.type for device in self._devices if device.minor is not None}
        minors = set(types) if len(types) >= len(cards) else {*types, *range(len(cards))}
        models = {card.name for card in cards if card.name}
        unseen = {d.type for d in self._devices if not d.is_slice and not any(_is(d.type, m) for m in models)}
        any_mig = any(card.mig for card in cards) or any(device.is_slice for device in self._devices)
        for minor in minors - {card.minor for card in cards}:
            if minor in types:
                peers = [c for c in cards if c.minor is not None and types.get(c.minor) == types[minor]]
                names = {card.name for card in peers if card.name} or {types[minor], ""}
                if not types[minor]:  # without types, nothing says that it is like the others
                    names.add("")
            else:
                # "" is a model that Slurm was not told of, such as a display card.
                names = models | unseen | ({""} if 0 < len(self._devices) < len(cards) else set())
            for name, mig in product([lost.name] if lost.name else names or {""}, {lost.mig, any_mig}):
                limits = {card.power_limit_watts for card in cards if card.name == name}
                for limit_watts in limits or (1, 10**6):  # another model may be slower or faster
                    yield Card(lost.index, minor, name, mig, limit_watts)

    def _share(self, name: str, card: Card, cards: Sequence[Card]) -> int | None:
        lines = [line for line in self._lines if line.name == name]
        listed = sum(line.total for line in lines)
        total = sum(counts_by_type(self._gres, name).values()) if self._gres else listed
        if not total:
            return None
        size = len(self._devices) or len(cards)
        own = self._sees_only_the_job(cards)
        placed: list[int | None] = [None] if own else [one.index for one in self.place(range(size), cards)]
        position = placed.index(card.index) if card.index in placed else None
        if position is None and None not in placed:
            return None  # not one of Slurm's GPUs
        if card.mig:
            return 0
        files = {_minor(file): line.total // len(line.files) for line in lines for file in line.files}
        if files:
            minors = {card.minor}
            if position is not None:
                minors = {o[position] if o and position < len(o) else None for _, o in self._guesses(cards)}
            if None in minors or None in files or len(minors) > 1 or total < listed:
                return 0
            return files.get(minors.pop()) or None
        if not size or (own and not self._devices):
            return 0
        each, spare = divmod(total, size)
        if position is None:
            return 0 if spare else each
        return each + (position >= size - spare) or None  # the last devices get the remainder


def _as_cuda_counts(
    number: int, cards: Sequence[Card], minors: list[int | None] | None, by_file: Placement
) -> Placement:
    """With nothing to tie a job to its device file, it gets the GPU that has this number in CUDA.

    CUDA counts the fastest model first, taken here as that with the highest power limit. But a job can ask
    for another order, so the answer stands only where that is the model which Slurm meant.
    """
    limits = {card.name: card.power_limit_watts or 0 for card in cards if card.name is not None}
    if by_file.index is None or len(limits) < 2 or any(card.mig for card in cards):
        return by_file
    in_slurm = {card.name for card in cards if card.minor in (minors or ())}
    order = sorted(
        cards, key=lambda card: (-limits.get(card.name or "", 0), card.name not in in_slurm, card.index)
    )
    meant = next(card for card in cards if card.index == by_file.index)
    is_clear = len({limits.get(name or "") for name in in_slurm}) == len(in_slurm)
    if not is_clear or number >= len(order) or order[number].name != meant.name:
        return Placement(None, "devices are not constrained, and CUDA may give that number to another model")
    return by_file if order[number] == meant else Placement(order[number].index, "CUDA counts this GPU so")


def _merge(counts: dict[str, int], lines: list[conf.Resource], detected: bool) -> list[_ConfiguredGpu]:
    """gres.conf's GPUs in the order of slurm.conf's types, cut or filled up to its counts."""
    left = [line for line in lines if line.name == "gpu"]
    if not counts:  # a dynamic node, whose Gres= is on slurmd's command line
        if not detected and len({line.type for line in left}) > 1:
            return []
        for line in left:
            counts[line.type] = counts.get(line.type, 0) + line.total
    devices = []
    for kind, count in counts.items():
        count = min(count, _MAX_DEVICES)
        files = [(file, line.link) for line in left if kind in ("", line.type) for file in line.files][:count]
        devices += [_ConfiguredGpu(kind, file, _minor(file), link) for file, link in files]
        if detected:
            devices += [_ConfiguredGpu(kind)] * (count - len(files))
    return devices


def _detect(devices: list[_ConfiguredGpu], cards: Sequence[Card], nvml: bool) -> list[int | None] | None:
    """The minors of the whole GPUs in AutoDetect's order; None if these cards are not those configured."""
    if any(card.minor is None for card in cards):
        return None
    wanted = [device for device in devices if not device.is_slice]
    sliced = nvml and (not devices or wanted != devices or len(devices) > len(cards))
    pool = sorted((card for card in cards if not (sliced and card.mig)), key=lambda card: card.minor or 0)
    types = _deal_types(wanted, pool)
    found: list[tuple[int | None, int | None]] = []  # position in Links, minor
    for device in (
        sorted(wanted, key=lambda device: not device.file) if devices else [_ConfiguredGpu("")] * len(pool)
    ):
        fits = [card for card in pool if not device.file or card.minor == device.minor]
        match = next((card for card in fits if device.type in ("", types.get(card))), None)
        if match:
            pool.remove(match)
            found.append((match.index if nvml else None, match.minor))
        elif device.file and (fits or not nvml):
            found.append((device.link, device.minor))  # kept as written, though its Type fits no card
        elif not (sliced and wanted == devices and any(card.mig for card in cards)):
            return None  # a card has vanished, perhaps since slurmd counted
    found.sort(key=lambda pair: (pair[0] is None, pair[0] or 0, pair[1] or 0))
    mig = {card.minor for card in cards if card.mig and nvml}
    order = []
    for link, minor in found:
        # Slices mix with the unlinked devices. A card in MIG mode keeps its place only if it has none.
        if mig and (link is None or minor in mig):
            break
        order.append(minor)
    return order


def _deal_types(devices: list[_ConfiguredGpu], cards: list[Card]) -> dict[Card, str]:
    """Longest first on both sides, as in Slurm, so that the type a10 does not take an A100."""
    left = sorted((device.type for device in devices), key=lambda kind: (-len(kind), kind))
    types = {}
    for card in sorted(cards, key=lambda card: (-len(card.name or ""), (card.name or "").lower())):
        kind = next((kind for kind in left if _is(kind, card.name or "")), None)
        if kind is not None:
            left.remove(kind)
            types[card] = kind
    return types


def _is(kind: str, model: str) -> bool:
    return kind in model.lower().replace(" ", "_")


def _minor(files: str) -> int | None:
    paths = (os.path.realpath(file) for file in files.split(","))
    minors = {int(match[1]) for path in paths if (match := re.search(r"/nvidia([0-9]{1,3})$", path))}
    return minors.pop() if len(minors) == 1 else None


def _behind(minor: int | None, cards: Sequence[Card]) -> Placement:
    if minor is None:
        return Placement(None, "its File in gres.conf is not one /dev/nvidiaN")
    for card in cards:
        if card.minor == minor:
            return Placement(card.index, f"Slurm's device file for it is /dev/nvidia{minor}")
    return Placement(None, f"NVML lists no GPU behind /dev/nvidia{minor}")
