"""On real Slurm, with MariaDB's snapshot isolation on and CommitDelay=1, our writes cost Slurm nothing."""

import json

import pytest
from harness.cluster import Cluster

from tests.support.host import wait_until
from tests.support.jobs import report
from tests.support.release import SLURM
from tests.support.soak import CLASH

pytestmark = pytest.mark.xdist_group("writes")

CONFIG = "/etc/slurm/record_gpu_usage.conf"
GPU_JOBS = 60


@pytest.fixture(scope="module")
def cluster(deb, can_run_cluster):
    isolated = ["loose_innodb_snapshot_isolation = ON"]
    with Cluster(SLURM, deb=deb, slurmdbd_conf=["CommitDelay=1"], mariadb_conf=isolated) as made:
        if not made.sql("SHOW GLOBAL VARIABLES LIKE 'innodb_snapshot_isolation'"):
            pytest.skip("this MariaDB has no snapshot isolation")
        yield made


def count(cluster, condition):
    return int(cluster.sql(f"SELECT COUNT(*) FROM lab_job_table WHERE {condition}")[0][0])


def test_a_flush_during_a_restart_of_slurmctld_costs_no_other_job_its_row(cluster):
    config = cluster.path("ctl", CONFIG)
    settings = config.read_text()
    config.write_text("[NODE]\ndeadline = 60\n")  # so that the records stay in the spool
    load = "gpu-load --seconds 0.05 --utilization 50 --memory 64"
    array = cluster.sbatch(f"--array=1-{GPU_JOBS}", "--nodelist=n1", "--gres=gpu:1", script=load)
    cluster.wait(array)
    wait_until(lambda: count(cluster, "time_end > 0") == GPU_JOBS, "the GPU jobs' rows")
    config.write_text(settings)

    cluster.stop("slurmdbd")
    for job in [cluster.sbatch("--job-name=bystander", script="true") for _ in range(10)]:
        cluster.wait(job)
    cluster.stop("slurmctld")
    cluster.start("slurmdbd")
    cluster.run("n1", "setsid -f sh -c 'gpu-accounting flush; touch flushed' >/dev/null 2>&1")
    wait_until(
        lambda: count(cluster, "admin_comment <> ''") or waiting_reasons(cluster),
        "the flush to reach a record",
    )
    cluster.start("slurmctld")
    wait_until(cluster.path("n1", "/shared/flushed").exists, "the flush to end")
    assert "slurmctld still holds the job" in cluster.run("n1", "gpu-accounting flush", check=False).stderr

    wait_until(
        lambda: count(cluster, "job_name = 'bystander' AND time_end > 0") == 10, "the bystanders' rows"
    )
    assert (cluster.alive("slurmdbd"), CLASH.findall(cluster.log("slurmdbd"))) == (True, [])
    assert count(cluster, "admin_comment <> ''") == 0
    said = cluster.run("ctl", f"gpu-report -j {array}_1 2>&1", user="alice", check=False).stdout
    assert "has forgotten the job" in " ".join(said.split())
    doctor = cluster.run("n1", "gpu-accounting doctor --only isolation", check=False)
    assert (doctor.returncode, "restart slurmdbd" in " ".join(doctor.stdout.split())) == (1, True)

    # The next job's own detached flush outlasts the wait, and takes these records along.
    cluster.run("ctl", "echo MinJobAge=3 >>/etc/slurm/slurm.conf; scontrol reconfigure")
    job = cluster.sbatch("--nodelist=n1", "--gres=gpu:1", script=load)
    wait_until(lambda: count(cluster, "admin_comment <> ''") == GPU_JOBS + 1, "the comments", 240)
    assert report(cluster, job)[0]["busy_seconds"] is not None
    assert CLASH.findall(cluster.log("slurmdbd")) == []


def waiting_reasons(cluster):
    return list(cluster.path("n1", "/var/spool/gpu-accounting/reasons").iterdir())


def test_a_login_whose_plugin_the_connector_lacks_is_told_so(cluster):
    cluster.sql("INSTALL SONAME 'auth_ed25519'; CREATE USER ed IDENTIFIED VIA ed25519 USING PASSWORD('x')")
    cluster.path("n1", "/shared/ed.conf").write_text("[DATABASE]\nhost = ctl\nuser = ed\npassword = x\n")
    command = "gpu-accounting doctor --only login --format json --config /shared/ed.conf"
    [check] = json.loads(cluster.run("n1", command, check=False).stdout)["checks"]
    assert "give the login a plain password" in check["results"][0]["remedy"]
