"""The optional process that samples a node's GPUs between the hooks, and how its results reach a record."""

# In state_dir. Where it is absent no watcher has been asked for, and hooks load none of this package.
WATCHED = "watched"
