"""The Slurm release on which the cluster tests run. `make test-releases` chooses each of the others."""

import os

SLURM = os.environ.get("TEST_SLURM", "24.11")
