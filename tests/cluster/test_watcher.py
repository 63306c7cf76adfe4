"""The watcher under real Slurm, with the ledger."""

import json
import os

import pytest
from harness import site
from harness.cluster import Cluster
from harness.standin import loads

from tests.support.host import wait_until
from tests.support.jobs import drained, report, reported
from tests.support.release import SLURM

pytestmark = pytest.mark.xdist_group("watcher")
HOLD = "while [ ! -e stop.$SLURM_JOB_ID ]; do sleep 0.1; done"


@pytest.fixture(scope="module")
def started(deb, can_run_cluster):
    settings = site.project_file("etc/record_gpu_usage.conf", "lab")
    settings = settings.replace("[NODE]", "[NODE]\nwatch = yes\ninterval = 0.25\ninterim = 4\ndeadline = 30")
    with Cluster(SLURM, deb=deb, files={"record_gpu_usage.conf": settings}) as made:
        made.add_ledger()
        yield made


@pytest.fixture
def cluster(started):
    yield started
    assert drained(started) == {} and started.alive("slurmdbd")
    wait_until(lambda: not watchers(started, "n1") + watchers(started, "n2"), "the watchers to leave")


def watchers(cluster, node):
    return cluster.run(
        node, ["pgrep", "-f", "gpu_accounting.node.[w]atcher.main"], check=False
    ).stdout.split()


def load(utilization, seconds, memory=1024):
    return f"gpu-load --seconds {seconds} --utilization {utilization} --memory {memory}"


def so_far(cluster, *options):
    done = cluster.run("ctl", ["gpu-report", "-a", "--format", "json", *options], check=False)
    assert done.returncode in (0, 1), done.stderr
    return {run["job_id_raw"]: run for run in json.loads(done.stdout)["jobs"]}


def test_two_shard_jobs_on_one_gpu_each_get_their_own_processes_steps_and_fraction(cluster):
    first = cluster.sbatch("-w", "n1", "--gres=shard:1", script=f"{load(10, 3, 500)}; {HOLD}")
    second = cluster.sbatch("-w", "n1", "--gres=shard:2", script=f"srun {load(30, 3, 900)}; {HOLD}")
    [one], [other] = (
        wait_until(lambda job=job: loads(cluster.output(job)), "its load") for job in (first, second)
    )
    assert one.uuid == other.uuid
    cluster.run(
        "n1", f"CUDA_VISIBLE_DEVICES={one.uuid} SLURM_JOB_ID={first} {load(50, 3, 7000)}", user="alice"
    )
    cluster.run("ctl", ["touch", f"stop.{first}", f"stop.{second}"])
    for job, asked, step, share in [(first, one, "batch", 0.25), (second, other, "0", 0.5)]:
        [run] = reported(cluster, job)
        [gpu] = run["gpus"]
        assert [(process["pid"], process["step"]) for process in gpu["processes"]] == [(asked.pid, step)]
        assert (run["gpu_count"], run["measured_gpu_seconds"]) == (share, share * run["elapsed_seconds"])
        assert (run["busy_seconds"], run["peak_memory_mib"]) == (
            3 * asked.utilization / 100,
            asked.peak_memory_mib,
        )
        assert (run["energy_joules"], run["notes"]) == (None, ["shared"])


def test_a_job_of_many_short_processes_has_exact_totals(cluster):
    count = int(os.environ.get("TEST_PROCESSES", 400))
    # The sleep is for a machine so busy that the watcher takes long to start.
    waits = "until ls /run/gpu-accounting/checkpoints/*.$SLURM_JOB_ID.* >/dev/null 2>&1; do sleep 0.1; done"
    job = cluster.sbatch("-w", "n2", "--gres=gpu:t4:1", script=f"{waits}; {load(50, 0.01)} --count {count}")
    cluster.wait(job, timeout=600)
    [run] = wait_until(lambda: [r for r in report(cluster, job, user="root") if r["gpus"]], "its record")
    [gpu] = run["gpus"]
    assert (gpu["process_count"], run["busy_seconds"], run["notes"]) == (count, count * 0.005, [])
    assert {process["pid"] for process in gpu["processes"]} == {one.pid for one in loads(cluster.output(job))}


def test_idle_jobs_are_listed_while_they_run_and_a_silent_node_is_not_idle(cluster):
    idle = cluster.sbatch("-w", "n2", "--gres=gpu:t4:1", script=HOLD)
    busy = cluster.sbatch("-w", "n1", "--gres=gpu:1", script=f"{load(80, 600)} & {HOLD}; kill $!")
    wait_until(lambda: list(so_far(cluster, "--idle-for", "2s")) == [idle], "the idle job to be listed")
    run = wait_until(
        lambda: (r := so_far(cluster, "-s", "R")[busy])["busy_seconds"] and r, "the busy job's figures"
    )
    assert (run["idle_for_seconds"] or 0, run["peak_memory_mib"]) == (0, 1024) and run["age_seconds"] < 60
    assert cluster.sql("SELECT COUNT(admin_comment) FROM lab_job_table WHERE time_end = 0") == [("0",)]

    cluster.run("n2", ["kill", "-KILL", *watchers(cluster, "n2")])
    wait_until(lambda: not so_far(cluster, "--idle-for", "2s"), "the silent node's job to drop out")
    cluster.run("ctl", ["touch", f"stop.{idle}", f"stop.{busy}"])
    assert [run["utilization"] for run in reported(cluster, idle)] == [0]
    assert reported(cluster, busy)[0]["gpus"][0]["process_count"] == 1


def test_after_a_node_crash_the_run_is_delivered_up_to_its_last_checkpoint(cluster):
    job = cluster.sbatch("-w", "n1", "--gres=gpu:1", "--no-requeue", script=f"{load(80, 2)}; {load(80, 600)}")
    wait_until(lambda: len(loads(cluster.output(job))) == 2, "its second load")
    wait_until(
        lambda: (
            so_far(cluster, "-s", "R")[job]["gpus"][:1]
            and so_far(cluster)[job]["gpus"][0]["process_count"] == 2
        ),
        "a checkpoint",
    )
    cluster.stop("slurmd@n1", "KILL")
    cluster.run("n1", "kill -KILL $(pgrep 'slurmstepd|gpu-load|slurm_script')")
    cluster.run("n1", ["kill", "-KILL", *watchers(cluster, "n1")])
    cluster.run("n1", "rm -r /run/gpu-accounting")
    cluster.run("ctl", "scontrol update NodeName=n1 State=DOWN Reason=crashed")
    try:
        # Slurm never closes the steps of a node that is gone, and delivery would wait ten minutes for them.
        wait_until(lambda: so_far(cluster)[job]["end"], "the job's end")
        cluster.sql("UPDATE lab_step_table SET time_end = time_start + 1 WHERE time_end = 0")
        wait_until(lambda: cluster.run("n1", "gpu-accounting flush", check=False).returncode == 0, "delivery")
        [run] = report(cluster, job)
        assert (run["state"], run["notes"]) == ("NODE_FAIL", ["node_lost"])
        assert 1.6 <= run["busy_seconds"] <= 0.8 * run["measured_gpu_seconds"] + 0.01
    finally:
        cluster.start("slurmd@n1")
        cluster.run("ctl", "scontrol update NodeName=n1 State=RESUME", check=False)
