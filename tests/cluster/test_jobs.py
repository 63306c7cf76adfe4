"""From sbatch to gpu-report and SQL on real Slurm, against what gpu-load says that it did."""

import json
import time

import pytest
from harness.standin import DEFAULT_DRIVER, StandIn, captured, loads

from tests.support.host import wait_until
from tests.support.jobs import drained, report, reported

pytestmark = pytest.mark.xdist_group("plain_cluster")


def load(utilization, seconds=1, memory=1024, options=""):
    return f"gpu-load --seconds {seconds} --utilization {utilization} --memory {memory} {options}"


@pytest.fixture
def cluster(plain_cluster):
    yield plain_cluster
    assert drained(plain_cluster) == {}
    assert plain_cluster.alive("slurmdbd")


def check(cluster, run, output):
    """Hold a run to the loads in its output, and its row's comment to the run."""
    asked = loads(output)
    seen = {(gpu["uuid"], process["pid"]): process for gpu in run["gpus"] for process in gpu["processes"]}
    assert set(seen) == {(one.uuid, one.pid) for one in asked}
    for one in asked:
        process = seen[one.uuid, one.pid]
        assert (process["utilization"], process["peak_memory_mib"]) == (one.utilization, one.peak_memory_mib)
        assert process["start"] == one.start_us / 1e6
        assert one.milliseconds is None or process["seconds"] == one.milliseconds / 1000
    for gpu in run["gpus"]:
        busy = sum(process["utilization"] / 100 * process["seconds"] for process in gpu["processes"])
        assert gpu["busy_seconds"] == pytest.approx(min(busy, gpu["gpu_seconds"]), abs=0.001)
    assert run["busy_seconds"] == pytest.approx(sum(gpu["busy_seconds"] for gpu in run["gpus"]))
    assert run["peak_memory_mib"] == max((one.peak_memory_mib for one in asked), default=0)

    [(stored,)] = cluster.sql(
        f"SELECT JSON_EXTRACT(admin_comment, '$.gpu_accounting') FROM `{cluster.name.lower()}_job_table`"
        f" WHERE id_job = {run['job_id_raw']} AND time_end = {run['end']} AND state != 8192"
    )
    totals = (
        "gpu_count",
        "gpu_seconds",
        "measured_gpu_seconds",
        "busy_seconds",
        "utilization",
        "energy_joules",
    )
    assert {key: json.loads(stored)[key] for key in totals} == {key: run[key] for key in totals}


def finished(cluster, job):
    [run] = reported(cluster, job)
    check(cluster, run, cluster.output(job))
    return run


def when_loaded(cluster, job, count=1):
    wait_until(lambda: len(loads(cluster.output(job))) >= count, f"the load of job {job}")


def sacct(cluster, job, field):
    return cluster.run("ctl", ["sacct", "-nXPD", "-j", str(job), "-o", field]).stdout.split()


def test_one_gpu(cluster):
    name = "a|b\nc"
    job = cluster.sbatch("--gres=gpu:1", "-w", "n1", "-J", name, "-t", "UNLIMITED", script=load(80, 2, 4096))
    run = finished(cluster, job)

    assert (run["name"], run["user"], run["account"], run["state"]) == (name, "alice", "physics", "COMPLETED")
    assert (run["cluster"], run["notes"], run["busy_seconds"]) == (cluster.name.lower(), [], 1.6)
    assert [run["gpu_seconds"]] == list(map(int, sacct(cluster, job, "ElapsedRaw")))
    fitted = cluster.standin("n1").gpus[run["gpus"][0]["index"]]
    # The counter runs from the Prolog to the Epilog, which may be a little after the job's end.
    assert fitted.joules(2, 1.6) - 1 <= run["energy_joules"] <= fitted.joules(run["gpu_seconds"] + 10, 1.6)
    text = cluster.run("ctl", f"gpu-report --job {job}.batch", user="bob").stdout
    assert "4.0 of 40.0 GiB" in text


def test_one_of_four_used(cluster):
    run = finished(cluster, cluster.sbatch("--gres=gpu:4", "-w", "n1", script=load(80, options="--gpu 2")))
    assert [(gpu["index"], gpu["busy_seconds"]) for gpu in run["gpus"]] == [(0, 0), (1, 0), (2, 0.8), (3, 0)]
    assert run["utilization"] == pytest.approx(100 * 0.8 / (4 * run["elapsed_seconds"]), abs=0.01)


def test_two_nodes(cluster):
    run = finished(
        cluster, cluster.sbatch("-N2", "--gres=gpu:a100:2", script="srun " + load(50, options="--all"))
    )
    assert [gpu["node"] for gpu in run["gpus"]] == ["n1", "n1", "n2", "n2"]
    assert (run["gpu_count"], run["busy_seconds"], run["notes"]) == (4, 2, [])


def test_two_jobs_side_by_side(cluster):
    scripts = {30: f"{load(30)}; until [ -e go ]; do sleep 0.1; done", 90: f"{load(90)}; touch go"}
    jobs = {
        share: cluster.sbatch("--gres=gpu:1", "-w", "n1", script=script) for share, script in scripts.items()
    }
    runs = {share: finished(cluster, job) for share, job in jobs.items()}
    assert {share: run["busy_seconds"] for share, run in runs.items()} == {30: 0.3, 90: 0.9}
    assert runs[30]["gpus"][0]["uuid"] != runs[90]["gpus"][0]["uuid"]


def test_an_array(cluster):
    job = cluster.sbatch("--array=1-3", "--gres=gpu:1", script=load("${SLURM_ARRAY_TASK_ID}0"))
    runs = {run["job"]: run for run in reported(cluster, job, runs=3)}
    for task in (1, 2, 3):
        run = runs[f"{job}_{task}"]
        check(cluster, run, cluster.output(run["job"]))
        assert run["busy_seconds"] == task / 10
    assert runs[f"{job}_3"]["job_id_raw"] == job
    assert reported(cluster, f"{job}_3") == [runs[f"{job}_3"]]


def test_a_heterogeneous_job(cluster):
    script = (
        f"srun --het-group=0 {load(20)} >het0 & srun --het-group=1 {load(60, options='--all')} >het1; wait"
    )
    job = cluster.sbatch("--gres=gpu:1", "-w", "n1", ":", "--gres=gpu:a100:2", "-w", "n2", script=script)
    runs = {run["job"]: run for run in reported(cluster, job, runs=2)}
    for offset, busy in enumerate([0.2, 1.2]):
        run = runs[f"{job}+{offset}"]
        check(cluster, run, cluster.run("ctl", f"cat het{offset}").stdout)
        assert (run["busy_seconds"], reported(cluster, run["job"])) == (busy, [run])


def test_a_job_requeued_twice_is_three_runs(cluster):
    count = "${SLURM_RESTART_COUNT:-0}"
    script = f"{load(f'$(({count} * 30 + 30))')} >run{count}; echo done; [ {count} = 2 ] || sleep 600"
    job = cluster.sbatch("--gres=gpu:1", "-w", "n1", "--requeue", script=script)
    for attempt in (1, 2):
        wait_until(lambda attempt=attempt: cluster.output(job).count("done\n") == attempt, "a run's load")
        cluster.requeue(job)
    runs = reported(cluster, job, runs=3)

    assert [(run["state"], run["busy_seconds"]) for run in runs] == [
        ("REQUEUED", 0.3),
        ("REQUEUED", 0.6),
        ("COMPLETED", 0.9),
    ]
    for attempt, run in enumerate(runs):
        check(cluster, run, cluster.run("ctl", f"cat run{attempt}").stdout)
    assert "Total of 3 runs" in cluster.run("ctl", f"gpu-report -j {job}", user="alice").stdout


def test_a_shrunk_job_is_one_run(cluster):
    script = f"srun {load(50, 2)}; scontrol update job $SLURM_JOB_ID NumNodes=1; {load(100, 2)}"
    job = cluster.sbatch("-N2", "--gres=gpu:a100:1", script=script)
    run = finished(cluster, job)
    assert sacct(cluster, job, "State") == ["RESIZING", "COMPLETED"]
    kept, released = (gpu["gpu_seconds"] for gpu in run["gpus"])
    assert kept == run["end"] - run["start"] == run["elapsed_seconds"]
    assert 2 <= released <= kept - 2
    assert (run["gpu_count"], run["gpu_seconds"], run["busy_seconds"]) == (2, kept + released, 1 + 1 + 2)


@pytest.mark.parametrize(("kind", "name"), [("t4", "Tesla T4"), ("a100", "NVIDIA A100-SXM4-40GB")])
def test_a_node_with_two_gpu_types(cluster, kind, name):
    run = finished(cluster, cluster.sbatch(f"--gres=gpu:{kind}:1", "-w", "n2", script=load(70)))
    assert [(gpu["name"], gpu["busy_seconds"]) for gpu in run["gpus"]] == [(name, 0.7)]


def test_every_gpu_is_recorded_on_a_node_with_two_types(cluster):
    job = cluster.sbatch("--nodelist=n2", "--gres=gpu:a100:1,gpu:t4:1", script=load(95))
    [run] = reported(cluster, job)
    check(cluster, run, cluster.output(job))
    used = {gpu["name"]: gpu["process_count"] for gpu in run["gpus"]}
    assert (used, run["notes"]) == ({"NVIDIA A100-SXM4-40GB": 1, "Tesla T4": 0}, [])


@pytest.mark.parametrize(("model", "peak_mib"), [("H100", 14_410), ("H200", 14_410), ("L40S", None)])
def test_a_job_has_the_right_figures_on_cards_that_behave_as_real_ones_were_seen_to(cluster, model, peak_mib):
    before = cluster.standin("n1")
    cards = [captured(model, minor=gpu.minor, accounting=True) for gpu in before.gpus]
    driver = StandIn(before.state_dir, cards)
    try:
        for index in range(len(cards)):  # an earlier job's record, which has outlived the mode
            driver.add_process(index, pid=1, milliseconds=3_600_000, utilization=97, peak_memory_mib=30_000)
            driver.reset(index)
        job = cluster.sbatch("--nodelist=n1", "--gres=gpu:2", script=load(71, seconds=2, memory=14_410))
        [run] = reported(cluster, job)
    finally:
        StandIn(before.state_dir, before.gpus)
    used, unused = run["gpus"]
    assert (used["busy_seconds"], used["peak_memory_mib"], used["process_count"]) == (1.42, peak_mib, 1)
    assert (unused["utilization"], unused["process_count"]) == (0, 0)
    assert (run["measured_gpu_seconds"], used["driver_version"]) == (run["gpu_seconds"], DEFAULT_DRIVER)
    assert used["energy_joules"] - unused["energy_joules"] == pytest.approx(cards[0].joules(0, 1.42), rel=0.1)
    assert "count anyone's work" in " ".join(cluster.run("ctl", f"gpu-report --job {job}").stdout.split())


def test_a_cancelled_job(cluster):
    job = cluster.sbatch("--gres=gpu:1", script=load(100, 600))
    when_loaded(cluster, job)
    assert "still running" in wait_until(
        lambda: (
            (text := cluster.run("ctl", f"gpu-report -j {job}", "alice", check=False).stdout)
            and not ("pending" in text or "unknown" in text)
            and text
        ),
        "the job's row",
    )
    cluster.run("ctl", f"sleep 1; scancel {job}")
    run = finished(cluster, job)
    assert run["state"] == "CANCELLED"
    assert run["busy_seconds"] >= 1


def test_a_timeout(cluster):
    job = cluster.sbatch("--gres=gpu:1", "-t1", script=load(50, 600))
    when_loaded(cluster, job)
    cluster.run("ctl", f"scontrol update job {job} EndTime=now+2")
    run = finished(cluster, job)
    assert run["state"] == "TIMEOUT"
    assert run["busy_seconds"] >= 0.5


def test_a_shard_job_gets_its_fraction_and_no_figures(cluster):
    [run] = reported(cluster, cluster.sbatch("--gres=shard:1", script=load(80)))
    assert (run["gpu_count"], run["utilization"], run["energy_joules"], run["notes"]) == (
        0.25,
        None,
        None,
        ["shared"],
    )


def test_a_cpu_only_job_leaves_no_record(cluster):
    job = cluster.sbatch("-w", "n1", script="true")
    cluster.wait(job)
    wait_until(lambda: sacct(cluster, job, "State") == ["COMPLETED"], "the job's row")

    assert (
        cluster.run(
            "n1", f"find /var/spool/gpu-accounting -name '*.{job}.*' -o -name '*.{job}'", check=False
        ).stdout
        == ""
    )
    assert (sacct(cluster, job, "AdminComment"), report(cluster, job)) == ([], [])
    for user in ("alice", "root"):
        done = cluster.run("ctl", f"gpu-report -j {job}", user, check=False)
        assert (done.returncode, done.stdout) == (
            1,
            f"Job {job} had no GPUs: Slurm lists none in its allocation.\n",
        )


def test_a_user_who_asks_for_the_database_is_told_what_to_do(cluster):
    done = cluster.run("ctl", "gpu-report -j 1 --source db", "alice", check=False)
    assert (done.returncode, done.stderr) == (
        3,
        "gpu-report: cannot read /etc/slurm/record_gpu_usage.conf: permission denied;"
        " run as root, or use --source sacct\n",
    )


def test_gpu_hours_agree_with_sreport_and_between_sources(cluster):
    """Jobs that ran in this cluster are moved back into finished hours, the only ones that sreport knows."""
    table = f"`{cluster.name.lower()}_job_table`"
    hour = int(time.time()) // 3600 * 3600 - 3 * 3600
    spans = {
        "-N2 --gres=gpu:a100:2": (-900, 1200),
        "--gres=gpu:1": (3000, 9000),
        "--gres=gpu:3 -wn1": (100, 700),
    }
    jobs = [cluster.sbatch(*options.split(), script="true", user="bob") for options in spans]
    for job, (start, end) in zip(jobs, spans.values()):
        reported(cluster, job)
        times = f"time_submit = {hour + start}, time_eligible = {hour + start}, time_start = {hour + start}"
        cluster.sql(
            f"UPDATE {table} SET {times}, time_end = {hour + end}, admin_comment = NULL WHERE id_job = {job}"
        )
    cluster.sql(
        f"UPDATE `{cluster.name.lower()}_event_table` SET time_start = {hour - 7200} WHERE time_end = 0"
    )
    start, end = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(hour + later)) for later in (0, 7200))
    cluster.run("ctl", ["sacctmgr", "-i", "rollup", start, end])

    usage = "sreport -nP -t seconds -T gres/gpu cluster UserUtilizationByAccount format=Login,Used"
    usage += f" start={start} end={end}"
    wanted = 4 * 1200 + 1 * (7200 - 3000) + 3 * 600
    assert cluster.run("ctl", usage).stdout.split() == [f"bob|{wanted}"]
    for user in ("bob", "root"):
        done = cluster.run("ctl", f"gpu-report -S {start} -E {end} --group-by user --format json", user)
        [group] = json.loads(done.stdout)["groups"]
        assert (group["user"], group["jobs"], round(group["gpu_hours"] * 3600)) == ("bob", 3, wanted)
    assert cluster.run("ctl", f"gpu-report -S {start} -E {end}", "alice", check=False).returncode == 1


def test_a_list_has_what_sacct_selects_and_gpu2csv_each_process(cluster):
    options = ["--gres=gpu:1", "--exclusive", "-w", "n1", "-J", "listed"]
    jobs = [cluster.sbatch(*options, script=f"{load(70)}; exit {status}") for status in (0, 1)]
    runs = [finished(cluster, job) for job in jobs]
    for choice in ["", "-s F", "-N n2", "-A biology", "-u alice -r gpu -s CD,TO"]:
        window = f"--name listed -S now-1hours -E now+1minutes {choice}"
        theirs = cluster.run("ctl", f"sacct -nXPD -o JobID {window}", "alice").stdout.split()
        for user in ("alice", "root"):
            done = cluster.run("ctl", f"gpu-report --format csv -o job {window}", user, check=False)
            assert done.stdout.split()[1:] == theirs, choice
    piped = cluster.run("ctl", f"sacct -P -j {jobs[0]} -o ALL | gpu-report --source - --format json", "alice")
    assert json.loads(piped.stdout)["jobs"] == runs[:1]

    [asked] = loads(cluster.output(jobs[0]))
    serial = runs[0]["gpus"][0]["serial"]
    assert (
        f"alice,{jobs[0]},{asked.pid},1000,70,{serial},1024.0,0"
        in cluster.run("ctl", "gpu2csv -s 2020-01-01").stdout
    )


def test_an_epilog_alone_is_enough(cluster):
    finished(cluster, cluster.sbatch("--gres=gpu:4", "-w", "n1", script=load(90, options="--all")))
    cluster.run("ctl", "sed -i 's/^Prolog=/#&/' /etc/slurm/hooks.conf; scontrol reconfigure")
    try:
        run = finished(cluster, cluster.sbatch("--gres=gpu:4", "-w", "n1", script=load(40)))
    finally:
        cluster.run("ctl", "sed -i 's/^#Prolog=/Prolog=/' /etc/slurm/hooks.conf; scontrol reconfigure")
    assert (run["busy_seconds"], run["energy_joules"], run["notes"]) == (0.4, None, ["no_prolog"])
