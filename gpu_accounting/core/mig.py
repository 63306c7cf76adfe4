"""Slurm's name for a kind of MIG slice is its profile, such as 1g.5gb, perhaps after the GPU's model."""

import re


def is_profile(gres_type: str) -> bool:
    return re.search(r"\dg\.\d+gb", gres_type) is not None
