"""The commands: arguments in, messages and exit statuses out."""

import gc

# Loading modules and reading jobs make many objects and hardly any cycles, so collecting often is a waste.
gc.set_threshold(100_000)
