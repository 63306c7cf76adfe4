"""The watcher as hooks start it, on the stand-in library under the real nvidia-ml-py."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness.standin import Gpu, MigSlice

from gpu_accounting.model.record import FINAL, NODE_LOST
from gpu_accounting.node.watcher import checkpoint
from tests.support.host import BIN, wait_until

pytestmark = pytest.mark.slow

ABSENT = 5_000_000  # above any pid that Linux gives


@pytest.fixture
def node(node):
    node.configure(node="watch = yes\ninterval = 0.1\ndeadline = 30")
    return node


def watchers(node):
    found = []
    for pid in node.detached_flushes():
        try:
            found += [pid] * (b"watcher" in Path(f"/proc/{pid}/cmdline").read_bytes())
        except OSError:
            continue
    return found


def last_checkpoint(node, job_id=1234):
    paths = list(node.directory.glob(f"run/checkpoints/lab.n1.{job_id}.*"))
    return checkpoint.decode(paths[0].read_bytes()) if paths else None


def looked(node, job_id=1234, place=0, times=2):
    """Wait until the watcher has seen what is there now."""

    def looks():
        run = last_checkpoint(node, job_id)
        return run.gpus[place].looks if run else 0

    before = looks()
    wait_until(lambda: looks() >= before + times, "the watcher's samples")


def burst(driver, first, count, gpu=0):
    for pid in range(ABSENT + first, ABSENT + first + count):
        driver.add_process(
            gpu, pid=pid, start_us=10**15 + pid * 10_000, milliseconds=10, utilization=50, peak_memory_mib=1
        )


def kill(node, number=signal.SIGKILL):
    [pid] = watchers(node)
    os.kill(pid, number)
    wait_until(lambda: not watchers(node), "the watcher to end")


def test_jobs_share_one_watcher_which_leaves_after_the_last_and_leaves_nothing(node):
    node.fit(Gpu(), Gpu())
    node.hook("prolog", 1, "0")
    looked(node, 1)
    first = watchers(node)
    node.hook("prolog", 2, "1")
    node.hook("epilog", 1, "0")
    looked(node, 2)
    assert watchers(node) == first and len(first) == 1
    node.hook("epilog", 2, "1")
    wait_until(lambda: not watchers(node), "the watcher to leave")
    assert [gpu.activity is not None for record in node.records() for gpu in record.gpus] == [True, True]
    assert not [*node.directory.glob("*/checkpoints/*"), *node.directory.glob("state/watched/*")]
    assert node.log() == ""


def test_with_watch_off_nothing_stays_and_the_record_has_no_samples(node):
    node.configure()
    node.fit(Gpu())
    node.hook("prolog")
    assert node.detached_flushes() == []
    node.hook("epilog")
    [record] = node.records()
    assert record.gpus[0].activity is None
    assert not (node.directory / "run").exists()


def test_its_death_loses_nothing_that_it_saw_and_the_next_hook_replaces_it(node):
    driver = node.fit(Gpu(), Gpu())
    node.hook("prolog")
    for first in (0, 100, 200):
        burst(driver, first, 100)
        looked(node)
    kill(node)
    burst(driver, 300, 100)
    node.hook("prolog", 2, "1")
    looked(node)
    burst(driver, 400, 100)
    looked(node)
    kill(node, signal.SIGTERM)
    burst(driver, 500, 100)
    node.hook("epilog")
    [[gpu]] = [record.gpus for record in node.records()]
    assert sorted(process.pid - ABSENT for process in gpu.processes) == list(range(600))
    assert (gpu.figures.busy_ms, gpu.notes) == (600 * 10 * 0.5, set())


def test_a_reused_pid_is_two_processes(node):
    driver = node.fit(Gpu())
    node.hook("prolog")
    for pid, start_us in [(1, 1), (2, 2), (2, 3), (1, 4)]:
        driver.add_process(0, pid=ABSENT + pid, start_us=start_us * 10**6)
        looked(node)
    kill(node)
    assert last_checkpoint(node).gpus[0].tracks[0].seen.totals.count == 4


def test_gpm_and_memory_in_use_are_read_from_whole_gpus_and_slices(node):
    driver = node.fit(Gpu(gpm=True), Gpu(gpm=True, mig_slices=[MigSlice(), MigSlice()]))
    options = {"running": True, "utilization": 90, "tensor_activity": 5}
    devices = f"{driver.gpus[0].uuid},{driver.gpus[1].mig_slices[1].uuid}"
    node.hook("prolog", gpus=devices)
    driver.add_process(0, pid=ABSENT, peak_memory_mib=3000, sm_activity=12, **options)
    driver.set_memory(0, ABSENT, 1000)
    driver.add_process(0, pid=ABSENT + 1, peak_memory_mib=2500, sm_activity=0, running=True)
    driver.add_process(1, pid=ABSENT + 2, peak_memory_mib=700, sm_activity=40, mig_slice=1, **options)
    driver.add_process(1, pid=ABSENT + 3, peak_memory_mib=900, sm_activity=99, mig_slice=0, **options)
    wait_until(lambda: (run := last_checkpoint(node)) and run.gpus[1].tracks[0].samples.sm[1] > 500, "GPM")
    whole, part = last_checkpoint(node).gpus
    assert whole.tracks[0].samples.last[:4] == (90, 3500, pytest.approx(12, abs=1), pytest.approx(5, abs=1))
    assert part.tracks[0].samples.last[:3] == (None, 700, pytest.approx(40, abs=1))
    node.hook("epilog", gpus=devices)
    whole, part = node.records()[0].gpus
    assert (whole.figures.peak_memory_mib, whole.figures.peak_memory_upper_mib) == (3500, 5500)
    assert ([p.pid for p in part.processes], part.figures.busy_ms, part.notes) == (
        [ABSENT + 2],
        None,
        {"mig", "sampled"},
    )


def test_a_gpu_that_hangs_costs_only_itself_and_the_watcher_still_leaves(node):
    driver = node.fit(Gpu(), Gpu())
    node.hook("prolog", gpus="0,1")
    burst(driver, 0, 5)
    looked(node)
    driver.hang("nvmlDeviceGetAccountingPids", 0)
    for first in (100, 200):
        burst(driver, first, 100, gpu=1)
        looked(node, place=1)
    assert len(os.listdir(f"/proc/{watchers(node)[0]}/task")) <= 4
    node.configure(node="watch = yes\ndeadline = 4")
    node.hook("epilog", gpus="0,1")
    wait_until(lambda: not watchers(node), "the watcher to leave")
    hung, well = wait_until(node.records, "the record")[0].gpus
    assert (hung.figures.process_count, hung.notes) == (5, {"timeout"})
    assert hung.figures.known_ms is not None and well.figures.process_count == 200
    assert "is slow to answer" in node.log()


@pytest.mark.parametrize("lost", [0, 1])
def test_it_lets_go_when_any_gpu_is_lost_and_stays_away_until_another_job_starts(node, lost):
    driver = node.fit(Gpu(), Gpu(), Gpu())
    node.hook("prolog", 1, "0")
    node.hook("prolog", 2, "2")
    burst(driver, 0, 5)
    looked(node, 1)
    driver.lose(lost)
    wait_until(lambda: not watchers(node), "the watcher to let go")
    node.hook("epilog", 1, "0")
    assert watchers(node) == [] and "a GPU is lost" in node.log()
    assert node.records()[0].gpus[0].figures.process_count == 5
    driver.heal()
    node.hook("prolog", 3, "0")
    looked(node, 3)


def test_a_job_that_starts_while_nvml_is_slow_to_start_is_watched_at_once(node):
    driver = node.fit(Gpu(), Gpu())
    node.hook("prolog", 1, "0")
    node.hook("prolog", 2, "1")
    looked(node, 2)
    kill(node)
    [second] = node.directory.glob("state/watched/lab.n1.2.*")
    second.rename(node.directory / "later")
    driver.hang("nvmlInit")
    with subprocess.Popen(
        [BIN / "gpu-accounting-watcher"], env=node.environment, start_new_session=True
    ) as process:
        try:
            wait_until(lambda: "NVML is slow" in node.log(), "the watcher to wait for NVML")
            (node.directory / "later").rename(second)
            wait_until(lambda: last_checkpoint(node, 2), "the watcher to take the order")
            driver.heal()
            wait_until(lambda: last_checkpoint(node, 2).gpus[0].looks, "a look at its GPU", seconds=30)
        finally:
            process.kill()


def crash(node, *, reboot):
    kill(node)
    shutil.rmtree(node.directory / "run")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for path in node.directory.glob("state/*/lab.*") if reboot else ():
        path.write_text(path.read_text().replace(boot, "an earlier boot"))


@pytest.mark.parametrize(
    ("reboot", "start", "kinds"),
    [(True, 1000, [NODE_LOST]), (True, None, [NODE_LOST]), (False, 1000, [FINAL, NODE_LOST])],
)
def test_after_a_crash_a_flush_spools_the_last_checkpoint_and_a_late_epilog_does_no_worse(
    node, reboot, start, kinds
):
    driver = node.fit(Gpu())
    node.hook("prolog", start=start)
    burst(driver, 0, 5)
    wait_until(
        lambda: (
            b"[5000004," in next(node.directory.glob("state/checkpoints/lab.*"), node.config).read_bytes()
        ),
        "a copy",
    )
    crash(node, reboot=reboot)
    node.flush(expect=75)
    node.hook("epilog", start=start)
    assert [(one.kind, one.gpus[0].figures.process_count) for one in node.records()] == [
        (k, 5) for k in kinds
    ]


def test_a_run_whose_gpu_goes_to_the_next_job_without_an_epilog_is_given_up(node):
    driver = node.fit(Gpu())
    first = 900_001  # no cluster that another test runs on this machine has a step of it
    node.hook("prolog", first)
    burst(driver, 0, 5)
    looked(node, first)
    node.hook("prolog", 2)
    [record] = wait_until(node.records, "the record")
    assert (record.job_id, record.kind, record.gpus[0].figures.process_count) == (first, NODE_LOST, 5)
    node.hook("epilog", 2)
    wait_until(lambda: not watchers(node), "the watcher to leave")


@pytest.mark.parametrize("damage", [b"", b'{"v":1,"job":[],"gpus":7}', b'{"v":9}'])
def test_with_damaged_checkpoints_the_epilog_does_as_without_a_watcher(node, damage):
    driver = node.fit(Gpu())
    node.hook("prolog")
    burst(driver, 0, 5)
    looked(node)
    kill(node)
    for path in [*node.directory.glob("*/checkpoints/*"), *node.directory.glob("state/watched/*")]:
        path.write_bytes(damage)
    node.hook("epilog")
    [[gpu]] = [record.gpus for record in node.records()]
    assert (len(gpu.processes), gpu.figures, gpu.notes) == (5, None, set())


def test_as_a_unit_it_waits_without_nvml_and_leaves_after_the_job(node):
    driver = node.fit(Gpu())
    command = [BIN / "gpu-accounting-watcher", "--wait"]
    with subprocess.Popen(command, env=node.environment, start_new_session=True) as unit:
        try:
            wait_until((node.directory / "state/watched").exists, "the unit to start")
            assert driver.calls() == []
            order = f"import sys; from gpu_accounting.node import background, hook; {INSIDE}; hook.main()"
            variables = {
                "SLURM_SCRIPT_CONTEXT": "prolog_slurmd",
                "SLURM_JOB_ID": "1234",
                "SLURM_JOB_GPUS": "0",
            }
            variables.update(node.environment, SLURM_CLUSTER_NAME="lab", SLURMD_NODENAME="n1")
            subprocess.run([BIN / "python", "-c", order], env=variables, check=True)
            looked(node)
            assert watchers(node) == [unit.pid]
            node.hook("epilog")
            assert unit.wait(60) == 0
        finally:
            unit.kill()


INSIDE = "background.inside_the_job = lambda: True"  # as under PrologFlags=RunInJob


def test_by_hand_it_says_why_there_is_nothing_to_do(node):
    node.configure()
    done = node.run("gpu-accounting-watcher")
    assert done.returncode == 3 and "without watch = yes" in done.stderr


def test_it_leaves_if_a_gpu_was_lost_before_it_started_and_the_doctor_says_that_none_runs(node):
    node.fit(Gpu(), Gpu()).lose(1)  # opening it gives only "Unknown Error"
    node.hook("prolog")
    wait_until(lambda: "a GPU is lost" in node.log() and not watchers(node), "the watcher to let go")

    def said():
        return node.run("gpu-accounting", "doctor", "--only", "watcher").stdout

    wait_until(lambda: "no watcher runs" in said(), "the doctor to notice")
    node.driver.heal()
    node.hook("prolog", 2, "1")
    looked(node, 2)
    os.utime(Path(node.spool.directory, "watched"), (1, 1))
    assert "no watcher runs" not in said()


@pytest.mark.skipif(os.geteuid() != 0, reason="it has to become other users")
def test_a_checkpoint_can_be_read_by_the_jobs_user_alone_and_changed_by_none(node):
    node.fit(Gpu())
    node.hook("prolog", SLURM_JOB_UID=61500)
    looked(node)
    [path] = node.directory.glob("run/checkpoints/lab.*")

    def may(uid, test):
        return not subprocess.run(["test", test, path.name], cwd=path.parent, user=uid, group=uid).returncode

    assert [may(61500, "-r"), may(61500, "-w"), may(61501, "-r")] == [True, False, False]
