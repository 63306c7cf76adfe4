"""Reports on real Slurm, for a user to whom the site shows little."""

import json

import pytest
from harness.standin import loads

from tests.support.host import wait_until
from tests.support.jobs import reported

pytestmark = pytest.mark.xdist_group("private_cluster")
LOAD = "gpu-load --utilization 50 --memory 64 --seconds"


def ask(cluster, options, user="alice"):
    return cluster.run("ctl", f"gpu-report {options}", user)


def test_a_long_window_and_private_data(private_cluster):
    job = private_cluster.sbatch("--gres=gpu:1", script=f"{LOAD} 0.2", user="bob")
    private_cluster.wait(job)
    wait_until(
        lambda: private_cluster.run("ctl", f"gpu-report {job}", "bob", check=False).returncode == 0,
        "its record",
    )
    assert "Too wide" in private_cluster.run("ctl", "sacct -S now-30days", "bob", check=False).stderr
    for window in "", "-S now-30days":
        assert ask(private_cluster, f"-nP -o job {window}", "bob").stdout.split().count(str(job)) == 1
    reported(private_cluster, private_cluster.sbatch("--gres=gpu:1", script=f"{LOAD} 0.2"))
    shown = ask(private_cluster, "-a --group-by user").stdout
    assert ("PrivateData shows you only your own jobs" in shown, "bob" in shown) == (True, False)
    assert "PrivateData" not in ask(private_cluster, "-a --group-by user --source sacct", "root").stdout


def test_a_user_who_has_left(private_cluster):
    job = private_cluster.sbatch("--gres=gpu:1", script=f"{LOAD} 0.2")
    reported(private_cluster, job)
    private_cluster.sql("UPDATE lab_assoc_table SET user = 'left' WHERE user = 'alice'")
    try:
        assert str(job) in ask(private_cluster, "-u left --source sacct -nP -o job", "root").stdout.split()
    finally:
        private_cluster.sql("UPDATE lab_assoc_table SET user = 'alice' WHERE user = 'left'")


def test_live_on_a_login_host_shows_your_running_jobs(private_cluster):
    job = private_cluster.sbatch("--gres=gpu:1", script=f"{LOAD} 600")
    try:
        wait_until(lambda: loads(private_cluster.output(job)), "its load")
        shown = json.loads(ask(private_cluster, "--live --once --json").stdout)
        assert [one["job"] for one in shown["jobs"]] == [str(job)]
        done = private_cluster.run("ctl", "gpu-report --live --once", "bob", check=False)
        assert (done.returncode, "You have no running job" in done.stdout) == (1, True)
    finally:
        private_cluster.run("ctl", f"scancel {job}")
        private_cluster.wait(job)


def test_a_hidden_partition_has_free_gpus_for_those_whom_it_admits(private_cluster):
    private_cluster.run(
        "ctl",
        "scontrol update PartitionName=gpu Nodes=n1;"
        " scontrol create PartitionName=owners Nodes=n2 Hidden=YES AllowGroups=alice",
    )
    try:
        free = json.loads(ask(private_cluster, "--free -r owners --json").stdout)
        assert [node["node"] for node in free["nodes"]] == ["n2"]
        assert private_cluster.run("ctl", "gpu-report --free -r owners", "bob", check=False).returncode == 1
    finally:
        private_cluster.run(
            "ctl", "scontrol delete PartitionName=owners; scontrol update PartitionName=gpu Nodes=n[1-2]"
        )
