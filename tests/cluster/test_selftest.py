"""The selftest on real Slurm, with the stand-in libcuda on n1 alone."""

import re
import shutil

import pytest
from harness import libcuda

pytestmark = pytest.mark.xdist_group("private_cluster")
QUICK = "gpu-accounting selftest --only memory --seconds 0.1"
FOLLOW = "gpu-accounting selftest --slurm"


@pytest.fixture(scope="module")
def cluster(private_cluster, tmp_path_factory):
    shutil.copy(libcuda.build(tmp_path_factory.mktemp("cuda")), private_cluster.path("n1", "/usr/local/lib"))
    private_cluster.run("n1", "ldconfig")
    return private_cluster


def run(cluster, command, host="ctl", user="alice"):
    done = cluster.run(host, command, user=user, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_a_job_is_followed_to_its_report(cluster):
    status, output = run(cluster, f"{FOLLOW} --seconds 1 -p gpu -A physics -w n1 --gres gpu:a100:2")
    assert (status, "PASS: 5 ok" in output) == (0, True), output
    assert "peak memory 1440 MiB" in output  # 1024, a context of 414, and a page for the kernels' spans
    job = re.search(r"gpu-report --job (\d+)", output)[1]
    assert "gpu-accounting-selftest" in run(cluster, f"gpu-report --job {job}")[1]


def test_wrong_figures_fail_their_stage(cluster):
    status, output = run(cluster, f"CUDA_STANDIN_MEMORY_SCALE=0.25 {FOLLOW} --seconds 0.1 -w n1")
    assert (status, 'Stage "figures" failed' in output) == (1, True), output
    assert "peak memory 671 MiB 1025-2560 MiB FAILED" in output


@pytest.mark.parametrize(
    ("command", "stage", "cause"),
    [
        (f"{FOLLOW} -p nowhere", "submit", "invalid partition"),
        (f"{FOLLOW} -w n2", "run", "on n2: libcuda.so.1: cannot open"),
        (f"CUDA_STANDIN_OTHER_GPU=1 {FOLLOW} -w n1 --seconds 0.1", "record", "check gres.conf"),
    ],
)
def test_a_failure_names_its_stage(cluster, command, stage, cause):
    status, output = run(cluster, command)
    assert (status, f'stage "{stage}" failed' in output, cause in output.lower()) == (3, True, True), output


def test_its_job_is_cancelled_on_ctrl_c(cluster):
    script = f"""
        env --default-signal=INT {FOLLOW} -w n1 --seconds 300 &
        until squeue -h -t running | grep -q .; do sleep 0.1; done
        kill -INT $!; wait $!"""
    status, output = run(cluster, script)
    job = re.search(r"cancelled job (\d+)", output)[1]
    cluster.wait(job)
    assert (status, run(cluster, f"squeue -h -t all -j {job} -o %T")[1]) == (130, "CANCELLED")


def test_only_its_own_jobs_gpu_or_a_free_one_is_taken(cluster):
    idle = cluster.sbatch("--gres=gpu:3", "-w", "n1", script="sleep 300", user="bob")
    cluster.wait(idle, "RUNNING")
    free = cluster.standin("n1").gpus[3].uuid

    status, output = run(cluster, f"{QUICK} --gpu 1", "n1")
    assert (status, "GPU 1 is in use: Slurm has allocated it to another job" in output) == (75, True), output
    assert free in run(cluster, QUICK, "n1")[1]
    inside = f"srun --gres=gpu:1 -w n1 sh -c '{QUICK}; echo status $?; {QUICK} --gpu 0; echo status $?'"
    output = run(cluster, inside)[1]
    assert (free in output, re.findall(r"status (\d+)", output)) == (True, ["0", "75"]), output

    status, output = run(cluster, f"{FOLLOW} -w n1 --gres gpu:4 --timeout 0.1")
    assert (status, 'stage "start" failed' in output) == (3, True), output
    assert cluster.states(re.search(r"cancelled job (\d+)", output)[1]) == []
    cluster.run("ctl", f"scancel {idle}")
    cluster.wait(idle)
