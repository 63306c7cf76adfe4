"""The views of the present on real Slurm, with stand-in GPUs."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.standin import loads

from tests.support.host import wait_until
from tests.support.jobs import drained, reported

pytestmark = pytest.mark.xdist_group("plain_cluster")


def load(utilization, memory=1024, seconds=600):
    return f"gpu-load --all --seconds {seconds} --utilization {utilization} --memory {memory}"


@pytest.fixture
def cluster(plain_cluster):
    yield plain_cluster
    plain_cluster.run("ctl", "scancel --partition=gpu")
    assert drained(plain_cluster) == {}


def running(cluster, options, script, count=1, user="alice"):
    job = cluster.sbatch(*options.split(), script=script, user=user)
    wait_until(lambda: len(loads(cluster.output(job))) >= count, f"the load of job {job}")
    return job


def ask(cluster, options, host="ctl", user="alice"):
    return json.loads(cluster.run(host, f"gpu-report --format json {options}", user).stdout)


def test_as_root_from_a_login_node_until_the_job_ends(cluster):
    # Five GPUs lie unevenly on two nodes, so a step that repeated the job's request would be refused.
    script = f"{load(80)} & until [ -e stop ]; do sleep 0.1; done; pkill -P $$ gpu-load"
    job = running(cluster, "-N2 -n4 --gpus=5", script)
    busy = {one.uuid: one.pid for one in loads(cluster.output(job))}
    denied = cluster.run("ctl", f"gpu-report --live -j {job}", "bob", check=False)
    assert (denied.returncode, f"Job {job} is alice's" in denied.stdout) == (1, True)

    command = f"gpu-report --live -j {job} --interval 0.2 --format json >frames"
    with ThreadPoolExecutor() as pool:
        view = pool.submit(cluster.run, "ctl", command, "root")
        frames = cluster.path("ctl", "/shared/frames")
        wait_until(lambda: view.done() or (frames.exists() and frames.read_text().count("\n") > 1), "frames")
        cluster.run("ctl", f"scancel --signal=USR1 {job}; touch stop")  # it reaches only the view's steps
        assert f"Job {job} has ended" in view.result().stderr
    [entry] = json.loads(frames.read_text().splitlines()[1])["jobs"]
    assert (entry["missing_nodes"], len(entry["gpus"])) == ([], 5)
    assert {gpu["uuid"] for gpu in entry["gpus"] if gpu["now"]["utilization"] == 80} == set(busy)

    # Having been watched left no mark on the job.
    [run] = reported(cluster, job)
    assert {gpu["uuid"] for gpu in run["gpus"]} == {gpu["uuid"] for gpu in entry["gpus"]}
    assert {gpu["uuid"]: p["pid"] for gpu in run["gpus"] for p in gpu["processes"]} == busy
    codes = cluster.run("ctl", f"sacct -nXP -j {job} -o State,DerivedExitCode").stdout
    assert codes == "COMPLETED|0:0\n"


def test_the_last_line_of_a_batch_script(cluster):
    script = f"srun {load(50, seconds=1.2)}\ngpu-report --job $SLURM_JOB_ID --format json >so-far 2>&1"
    job = cluster.sbatch("-N2", "--ntasks-per-node=1", "--gpus-per-task=1", script=script)
    cluster.wait(job)
    output = cluster.run("ctl", "cat so-far").stdout
    [entry] = json.loads(output[output.index("{") :])["jobs"]
    assert (entry["so_far"], entry["state"], entry["busy_seconds"]) == (True, "RUNNING", 2 * 0.6)
    assert {gpu["uuid"] for gpu in entry["gpus"]} == {one.uuid for one in loads(cluster.output(job))}


def test_shards_and_a_heterogeneous_job_as_their_owner_the_node_and_the_cluster_see_them(cluster):
    # Slurm gives each shard job a GPU of its own while it can, so three are taken first.
    het = "-w n1 --gres=gpu:3 : -w n2 --gres=gpu:t4:1"
    whole = cluster.sbatch(*het.split(), "--wrap", "sleep 600", script="")
    cluster.wait(whole, "RUNNING")
    hers = running(cluster, "-w n1 --gres=shard:2", load(30, 1000))
    his = running(cluster, "-w n1 --gres=shard:1", load(20, 500), user="bob")

    entries = {entry["job"]: entry for entry in ask(cluster, f"--live --once -j {whole},{hers}")["jobs"]}
    assert [gpu["name"] for gpu in entries[f"{whole}+1"]["gpus"]] == ["Tesla T4"]
    assert len(entries[f"{whole}+0"]["gpus"]) == 3
    [gpu] = entries[str(hers)]["gpus"]
    assert (gpu["gpu_count"], gpu["now"]["memory_used_mib"]) == (0.5, 1000)
    assert (gpu["now"]["utilization"], gpu["now"]["power_watts"]) == (None, None)

    stray = f"{load(9).replace('--all', '')} >stray & until [ -s stray ]; do sleep 0.05; done"
    seen = cluster.run("n1", f"{stray}; gpu-report --live --once --format json; kill $!", "bob").stdout
    assert [(sorted(gpu["jobs"]), gpu["mark"]) for gpu in json.loads(seen)["gpus"]] == [
        ([f"{whole}+0"], "no_job"),
        *[([f"{whole}+0"], "idle")] * 2,
        (sorted([str(hers), str(his)]), None),
    ]

    total = ask(cluster, "--nodes")["total"]
    assert [total[key] for key in ("total", "allocated", "shared", "free")] == [8, 5, 1, 3]
    assert [node["node"] for node in ask(cluster, f"--free -M {cluster.name.lower()}")["nodes"]] == ["n2"]
