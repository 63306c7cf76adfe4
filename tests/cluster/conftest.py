"""Clusters that several modules share. Such modules are in one xdist group, so that one worker runs them."""

import pytest
from harness.cluster import Cluster

from tests.support.release import SLURM


@pytest.fixture(scope="session")
def plain_cluster(deb, can_run_cluster):
    """For tests that only run jobs. Slurm lower-cases the name, and its tables' names then need quoting."""
    with Cluster(SLURM, deb=deb, name="Big-Red") as made:
        yield made


@pytest.fixture(scope="session")
def private_cluster(deb, can_run_cluster):
    """One with limits on users and the ledger, for tests that change something and then put it back."""
    limits = {
        "slurm_conf": ["PrivateData=jobs"],
        "slurmdbd_conf": ["PrivateData=jobs", "MaxQueryTimeRange=7-0"],
    }
    with Cluster(SLURM, deb=deb, packages=["reportseff"], **limits) as made:
        made.add_ledger()
        yield made
