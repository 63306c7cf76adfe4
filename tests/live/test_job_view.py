"""gpu-report --live and a job's report on itself: stand-in GPUs, and stand-ins for Slurm's commands."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from harness.standin import Gpu, MigSlice

from tests.support import sacct, slurmctld
from tests.support.host import BIN
from tests.support.slurmctld import job

IN_JOB = {"SLURM_JOB_ID": "7"}
TWO = "gpu:a100:2(IDX:0-1)"
# The command, with little patience for a GPU and no pause between its questions to Slurm.
HASTY = """
from gpu_accounting.cli import report
from gpu_accounting.live import agent_pipe, job_view
agent_pipe.GPU_TIMEOUT_SECONDS, job_view._RECHECK_SECONDS = {}, 0
report.main()
"""


@pytest.fixture
def n1(node):
    """GPU 0 has been 80 % busy for the last 500 s."""
    node.environment["SLURMD_NODENAME"] = "n1"
    driver = node.fit(Gpu(accounting=True), Gpu(accounting=True), Gpu(accounting=True))
    driver.add_process(0, pid=2**23, milliseconds=500_000, utilization=80, peak_memory_mib=8192, running=True)
    driver.set_memory(0, 2**23, 4096)
    return node


def once(host, *options, **variables):
    done = host.run("gpu-report", "--live", "--once", "--format", "json", *options, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def watching(host, *options, stdout=subprocess.PIPE, patience=2, **variables):
    command = [sys.executable, "-c", HASTY.format(patience), "--live", "--interval=0.1", *options]
    with subprocess.Popen(
        command,
        env={**host.environment, **variables},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def until(process, wanted):
    """Read frames until the GPUs' utilisations are these."""
    for _, line in zip(range(300), process.stdout):
        gpus = json.loads(line)["jobs"][0]["gpus"]
        if [gpu["now"]["utilization"] for gpu in gpus] == wanted:
            return gpus
    pytest.fail(f"never saw {wanted}")


def test_a_frame_has_the_present_and_the_figures_so_far_and_changes_nothing(n1):
    slurmctld.install(n1, job(7, TWO))
    lines = n1.run("gpu-report", "--live", "--once", **IN_JOB).stdout.splitlines()
    assert [lines[0], *lines[3:6]] == [
        "Job 7: train",
        "GPU  Model           Util   Mem GiB  Temp  Power W  So far  Peak GiB",
        "  0  A100-SXM4-40GB  80 %  4.0/40.0  63 C  330/400    40 %       8.0",
        "  1  A100-SXM4-40GB   0 %    0/40.0  35 C   50/400     0 %         0",
    ]
    assert not [call for call in n1.driver.calls() if "Set" in call or "Clear" in call]


@pytest.mark.parametrize(
    ("form", "expected"),
    [("csv", ",40960,400,80,4096,63,330,"), ("markdown", "| 80 % | 4.0/40.0 |"), ("html", ">330/400</td>")],
)
def test_one_frame_in_any_format(n1, form, expected):
    slurmctld.install(n1, job(7))
    assert expected in n1.run("gpu-report", "--live", "--once", "-j", 7, "--format", form).stdout


def test_time_spent_suspended_is_not_idle(n1):
    slurmctld.install(n1, job(7, seconds=3000, used=1000))
    assert once(n1, "-j", 7)["jobs"][0]["utilization"] == pytest.approx(40, abs=1)


@pytest.mark.parametrize(
    ("lines", "sentence"),
    [
        ([job(7, "")], "Job 7 has no GPUs"),
        ([job(7, state="PENDING")], "Job 7 is pending"),
        ([job(7, state="SUSPENDED")], "Job 7 is suspended"),
        ([job(7, state="FAILED")], "Job 7 has ended (FAILED). For its figures, run gpu-report --job 7"),
        ([], "Job 7 is not running"),
    ],
)
def test_a_job_with_nothing_to_show_gets_a_sentence(report, lines, sentence):
    slurmctld.install(report.host, *lines)
    assert (sentence in report("--live", "-j", 7), report.status) == (True, 1)
    assert report.json("--live", "--once", "-j", 7)["jobs"] == []
    assert sentence in report.errors


@pytest.mark.parametrize(
    ("uid", "status", "sentence"),
    [
        (4243, 1, "Job 7 is alice's, and Slurm lets only its owner"),
        (0, 3, "not know the job's owner, uid 4242"),
    ],
)
def test_another_users_job(report, monkeypatch, uid, status, sentence):
    slurmctld.install(report.host, job(7, uid=4242, nodes="n2"))
    monkeypatch.setattr(os, "getuid", lambda: uid)
    assert (sentence in report("--live", "-j", 7) + report.errors, report.status) == (True, status)


@pytest.mark.parametrize(
    ("line", "sentence"), [(job(7, ""), "Job 7 has no GPUs"), (job(7, nodes="n2"), "No reading came from n2")]
)
def test_a_last_line_that_has_no_figures_does_not_fail_its_job(report, line, sentence):
    slurmctld.install(report.host, line)
    report.host.environment.update(IN_JOB)
    (report.host.directory / "bin/srun").symlink_to("/bin/false")
    assert (sentence in report("-j", 7), report.status) == (True, 0)


def test_a_large_array_is_not_followed(report):
    slurmctld.install(report.host, *(job(100 + task, label=f"7_{task}") for task in range(17)))
    assert (report("--live", "-j", 7), report.status) == ("", 2)
    assert "as in --job 7_0" in report.errors


@pytest.mark.parametrize("with_slurm", [True, False])
@pytest.mark.parametrize("visible", ["0", "GPU-own"])
def test_a_cgroup_that_renumbers_the_jobs_gpu(node, with_slurm, visible):
    node.fit(Gpu(uuid="GPU-own-1", minor=2, accounting=True)).add_process(0, pid=1, start_us=1)
    slurmctld.install(node, job(7, "gpu:a100:1(IDX:2)"))
    variables = {"SLURMD_NODENAME": "n1", "SLURM_JOB_GPUS": "2", "CUDA_VISIBLE_DEVICES": visible, **IN_JOB}
    [entry] = once(node, **variables, **({} if with_slurm else {"PATH": "/nowhere"}))["jobs"]
    assert [(gpu["uuid"], gpu["now"]["utilization"]) for gpu in entry["gpus"]] == [("GPU-own-1", 0)]
    assert entry["utilization"] == (0 if with_slurm else None)  # nothing else told of the job's start


def test_a_gpu_that_has_left_the_list_is_not_replaced_by_a_neighbour(n1):
    slurmctld.install(n1, job(7, "gpu:a100:3(IDX:1-3)"))
    [entry] = once(n1, CUDA_VISIBLE_DEVICES="1,2,3", **IN_JOB)["jobs"]
    assert [gpu["index"] for gpu in entry["gpus"]] == [1, 2, None]


def test_mig_slices_have_memory_but_no_utilisation(node):
    driver = node.fit(Gpu(mig_slices=[MigSlice(uuid="MIG-a"), MigSlice(uuid="MIG-b")]))
    driver.add_process(0, pid=2**23, peak_memory_mib=100, running=True, mig_slice=1)
    slurmctld.install(node, job(7, "gpu:1g.5gb:1(IDX:1)"), nodes="NodeName=n1 GresUsed=gpu:1g.5gb:1(IDX:1)")
    [gpu] = once(node, SLURMD_NODENAME="n1", CUDA_VISIBLE_DEVICES="MIG-b", **IN_JOB)["jobs"][0]["gpus"]
    assert (gpu["uuid"], gpu["now"]["memory_used_mib"], gpu["now"]["utilization"]) == ("MIG-b", 100, None)
    assert [(gpu["uuid"], gpu["memory_used_mib"], gpu["allocated"]) for gpu in once(node)["gpus"]] == [
        ("MIG-a", 0, None),
        ("MIG-b", 100, None),
    ]


def test_a_whole_gpu_that_is_numbered_after_slices_is_seen_to_be_idle(node):
    node.fit(Gpu(mig_slices=[MigSlice(), MigSlice()]), Gpu())
    (node.directory / "slurm.conf").write_text("NodeName=n1 Gres=gpu:1g.5gb:2,gpu:a100:1\n")
    (node.directory / "gres.conf").write_text(
        "Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap21\n"
        "Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap30\n"
        "Name=gpu Type=a100 File=/dev/nvidia1\n"
    )
    slurmctld.install(node, job(7, "gpu:a100:1(IDX:2)"), nodes="NodeName=n1 GresUsed=gpu:a100:1(IDX:2)")
    marks = [(gpu["allocated"], gpu["mark"]) for gpu in once(node)["gpus"]]
    assert marks == [(False, None), (False, None), (True, "idle")]


@pytest.mark.slow
def test_a_gpu_that_hangs_or_is_lost_costs_its_own_row_until_it_is_back(n1):
    slurmctld.install(n1, job(7, TWO))
    with watching(n1, "--format=json", patience=0.5, **IN_JOB) as process:
        until(process, [80, 0])
        for function, others in (("nvmlDeviceGetUtilizationRates", 1), ("nvmlDeviceGetHandleByIndex", 2)):
            n1.driver.hang(function, gpu=1)
            hung = until(process, [80, None])[1]
            assert (hung["uuid"], hung["notes"]) == (n1.driver.gpus[1].uuid, ["timeout"])
            n1.driver.forget_calls()
            for _ in range(5):
                until(process, [80, None])
            # It is not asked again, or threads would pile up: a frame makes the call only for other GPUs.
            calls = n1.driver.calls()
            assert calls.count(function) <= others * (calls.count("nvmlDeviceGetCount") + 1)
            n1.driver.heal()
            until(process, [80, 0])
        n1.driver.lose(0)
        assert until(process, [None, 0])[0]["utilization"] is None


def test_a_driver_that_never_starts_does_not_hang_the_command(n1):
    slurmctld.install(n1, job(7))
    n1.driver.hang("nvmlInit")
    with watching(n1, "--once", patience=0.05, **IN_JOB) as process:
        assert "On n1: NVML does not answer." in process.communicate(timeout=60)[0]
    with watching(n1, patience=0.05) as process:
        assert "cannot read the GPUs of n1: NVML does not answer" in process.communicate(timeout=60)[1]
        assert process.returncode == 3


def test_a_pipe_gets_one_header_and_the_view_ends_with_the_job(n1):
    slurmctld.install(n1, job(7))
    with watching(n1, "-j", "7", "--format=csv") as process:
        lines = [process.stdout.readline() for _ in range(3)]
        slurmctld.install(n1, job(7, state="COMPLETING"))
        assert process.wait(60) == 0, process.stderr.read()
        assert process.stderr.read().startswith("Job 7 has ended.")
    assert [line.split(",")[1] for line in lines] == ["job", "7", "7"]


def test_a_closed_pipe_ends_it_in_silence(n1):
    slurmctld.install(n1, job(7))
    with watching(n1, **IN_JOB) as process:
        assert process.stdout.readline() == "Job 7: train\n"
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (128 + signal.SIGPIPE, "")


def test_a_terminal_is_drawn_over_and_left_as_it_was_by_ctrl_c(n1):
    slurmctld.install(n1, job(7, TWO))
    ours, theirs = pty.openpty()
    with watching(n1, stdout=theirs, TERM="xterm", LINES="7", **IN_JOB) as process:
        os.close(theirs)  # so that reading fails, and does not wait, if the command dies
        seen = b""
        while seen.count(b"\x1b[J") < 2:
            seen += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, "")
    os.close(ours)
    second = seen.split(b"\x1b[H")[2]
    assert (seen.count(b"\x1b[2J"), second.count(b"\n")) == (1, 6)
    assert second.endswith(b"use --once\r\n\x1b[?7h\x1b[J")


def test_a_job_reports_on_itself_without_sacct_and_names_the_node_it_cannot_reach(n1):
    slurmctld.install(n1, job(7, TWO, nodes="n[1-2]"))
    (n1.directory / "bin/srun").write_text("#!/bin/sh\necho 'srun: error: no more steps' >&2; exit 1\n")
    (n1.directory / "bin/srun").chmod(0o755)
    done = n1.run("gpu-report", "--job", 7, **IN_JOB)
    text = " ".join(done.stdout.split())
    assert (done.returncode, done.stderr) == (0, "")
    for part in (
        "RUNNING (so far)",
        "figures so far.",
        "from n2: srun: error: no more steps.",
        "Ask for 3 GPUs",
    ):
        assert part in text
    [entry] = json.loads(n1.run("gpu-report", "--job", 7, "--format", "json", **IN_JOB).stdout)["jobs"]
    assert (entry["so_far"], entry["end"], entry["missing_nodes"], entry["gpu_count"]) == (
        True,
        None,
        ["n2"],
        4,
    )
    assert entry["utilization"] == pytest.approx(20, abs=1)

    slurmctld.install(n1, job(7, nodes="n2"))
    done = n1.run("gpu-report", "--live", "--job", 7)
    assert (done.returncode, "no more steps; check that srun --jobid=7" in done.stderr) == (3, True)


def test_a_step_is_tried_again_in_other_words_and_without_a_node_that_is_away(n1):
    slurmctld.install(n1, job(7, nodes="n[2-3]"))
    (n1.directory / "bin/srun").write_text(
        f"""#!/bin/sh
case "$*" in
*--gres=gpu:1*) echo >&2 'srun: error: Invalid generic resource (gres) specification' ;;
*--nodes=2*) echo >&2 'srun: error: Task launch for StepId=7.1 failed on node n2: Communication' ;;
*) SLURMD_NODENAME=n3 exec {BIN}/gpu-report --serve-readings ;;
esac
"""
    )
    (n1.directory / "bin/srun").chmod(0o755)
    done = n1.run("gpu-report", "--live", "--once", "--job", 7, "--format", "json")
    [entry] = json.loads(done.stdout)["jobs"]
    assert ([gpu["node"] for gpu in entry["gpus"]], entry["missing_nodes"]) == (["n3"], ["n2"])
    assert done.stderr.startswith("No reading came from n2: srun: error: Task launch")


def test_the_last_task_of_an_array_means_itself_and_a_requeued_job_has_its_earlier_runs(n1):
    sacct.install(
        n1,
        sacct.job("7_2", 50),
        sacct.job("7_1", 50, JobIDRaw=8),
        sacct.line("7_2", end=0, Submit=1717986918),
    )
    slurmctld.install(n1, job(7, label="7_2"), job(8, label="7_1"))

    def runs(**variables):
        done = n1.run("gpu-report", "--job", 7, "--format", "json", **IN_JOB, **variables)
        return [(entry["job"], "so_far" in entry) for entry in json.loads(done.stdout)["jobs"]]

    assert runs() == [("7_2", True)]
    assert runs(SLURM_RESTART_COUNT="1") == [("7_2", False), ("7_2", True)]


def test_the_report_of_an_ended_job_loads_none_of_this(host):
    sacct.install(host, sacct.job(1234, 50))
    done = host.run("gpu-report", "--job", 1234, PYTHONPROFILEIMPORTTIME="1", **IN_JOB)
    assert "gpu_accounting.report.pages.job_page" in done.stderr
    assert not [word for word in (".live", ".rollup", "gpu_accounting.node", "pynvml") if word in done.stderr]


def test_a_node_whose_slurm_gives_only_a_count_of_gpus_in_use(n1):
    nodes = "NodeName=n1 GresUsed=gpu:{}".format
    slurmctld.install(n1, job(7, "gpu:1(IDX:1)"), nodes=nodes(1))
    assert [(gpu["allocated"], gpu["mark"]) for gpu in once(n1)["gpus"]] == [
        (False, "no_job"),
        (True, "idle"),
        (False, None),
    ]
    slurmctld.install(n1, job(7, "gpu:1(IDX:1)"), nodes=nodes(2))
    assert [gpu["allocated"] for gpu in once(n1)["gpus"]] == [None, True, None]
