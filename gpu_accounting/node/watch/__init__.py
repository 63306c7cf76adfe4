"""What the watcher learns of a run, sample by sample, and how it reaches the run's record."""

ORDERS = (
    "watched"  # in state_dir. Where it is absent no watcher has been asked for, and hooks load none of this
)
