"""What kind of GPU a run held, which decides its rate."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from gpu_accounting.model import notes
from gpu_accounting.model.metrics import Totals
from gpu_accounting.slurm.gres import count_of, is_mig_profile


class GpuKind(NamedTuple):
    type: str = ""  # Slurm's GRES type
    model: str = ""  # as it was recorded; only where Slurm gives no type
    is_slice: bool = False

    @property
    def name(self) -> str:
        return self.type or self.model


UNTYPED = GpuKind()

# Each kind of an allocation, with its share of the GPU time.
Kinds = tuple[tuple[GpuKind, float], ...]


def of_type(gres_type: str) -> GpuKind:
    return GpuKind(gres_type, is_slice=is_mig_profile(gres_type))


def as_shares(amounts: Mapping[GpuKind, float]) -> Kinds:
    total = sum(amounts.values())
    shares = tuple((kind, amount / total) for kind, amount in sorted(amounts.items()) if amount > 0)
    return shares or ((UNTYPED, 1.0),)


def kinds_of(gres: Mapping[str, int] | None) -> Kinds:
    """The kinds by Slurm's account alone."""
    held = next((name for name in ("gpu", "shard", "mps") if count_of(gres, name)), "gpu")
    counts = {
        of_type(name.partition(":")[2]): count
        for name, count in (gres or {}).items()
        if name.startswith(f"{held}:")
    }
    counts[UNTYPED] = max(0, count_of(gres, held) - sum(counts.values()))
    return as_shares(counts)


def with_recorded(kinds: Kinds, recorded: Iterable[tuple[GpuKind, float]]) -> Kinds:
    """Divide the share that has no type among the recorded GPUs, which come with their shares of the run."""
    shares = dict(kinds)
    typed = {kind: share for kind, share in kinds if kind.type}
    for kind, share in recorded:
        if own := next(
            (one for one in typed if typed[one] > 1e-9 and names_model(one.type, kind.model)), None
        ):
            typed[own] -= share
        elif kind != UNTYPED and (taken := min(share, shares.get(UNTYPED, 0))) > 0:
            left = shares[UNTYPED] - taken
            shares[UNTYPED] = left if left > 1e-9 else 0
            shares[kind] = shares.get(kind, 0) + taken
    return as_shares(shares)


@lru_cache(maxsize=1024)
def all_of_model(kinds: Kinds, model: str, is_slice: bool) -> Kinds:
    return with_recorded(kinds, [(GpuKind("", model, is_slice), 1)])


def is_partly_slices(totals: Totals) -> bool:
    """Whether a run had both MIG slices and whole GPUs. Only the latter are ever measured."""
    return notes.MIG in totals.notes and totals.measured_ms > 0


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


@lru_cache(maxsize=4096)
def names_model(name: str, model: str) -> bool:
    """Whether a GRES type or a rate's key, such as a100, a100_40gb or rtx6000, fits a recorded model.

    Each of its words must be a whole word of the model, or several in a row. So a10 does not fit an A100.
    """
    words = _words(model)
    joined = {run for first in range(len(words)) for run in itertools.accumulate(words[first : first + 4])}
    return bool(_words(name)) and joined.issuperset(_words(name))
