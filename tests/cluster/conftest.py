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
    """One with PrivateData and the ledger, for tests that break something and then mend it."""
    with Cluster(SLURM, deb=deb, slurm_conf=["PrivateData=jobs"], packages=["reportseff"]) as made:
        made.add_ledger()
        yield made
