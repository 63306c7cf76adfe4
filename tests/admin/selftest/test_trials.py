"""`gpu-accounting selftest`, on the stand-in libcuda and NVML."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import libcuda
from harness.standin import Gpu, MigSlice

from gpu_accounting.admin.selftest import load
from tests.support.host import BIN, wait_until

QUICK = ("--only", "memory", "--seconds", "0.1")


@pytest.fixture(scope="session")
def with_cuda(built):
    libcuda.build(built)


@pytest.fixture
def node(node, with_cuda):
    node.environment["PATH"] = str(BIN)  # Slurm stays out of reach, should this machine have it
    return node


def selftest(node, *options, **variables):
    return node.run("gpu-accounting", "selftest", *options, **variables)


def verdicts(done):
    rows = (re.split(r"  +", line) for line in done.stdout.splitlines())
    return {(row[0], row[1]): row[-1] for row in rows if len(row) > 3 and row[0] != "Trial"}


def having(done, verdict):
    return {key for key, value in verdicts(done).items() if value == verdict}


def words(text):
    return " ".join(text.split())


def changes(driver):
    return [call for call in driver.calls() if "Set" in call or "Clear" in call]


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start(node, *options, **variables):
    command = [BIN / "gpu-accounting", "selftest", *options]
    environment = {**node.environment, **variables}
    return subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True, cwd=node.directory)


def workers_of(child, count=1):
    def found():
        pids = children(child.pid)
        return (
            len(pids) == count
            and all("libcuda" in Path(f"/proc/{p}/maps").read_text() for p in pids)
            and pids
        )

    return wait_until(found, "the loads")


@pytest.mark.slow
def test_every_trial_passes_changes_nothing_and_replays_alike(node):
    # CUDA's first GPU is NVML's second, so an ordinal would load the wrong one.
    driver = node.fit(Gpu(accounting=True, speed=1, name="Tesla T4"), Gpu(accounting=True))
    done = selftest(node, "--seconds", "0.5", "--save", "saved.json")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "Selftest of Tesla T4" in done.stdout
    assert "200 short processes kept 128 128 128 ok 200 short truncated yes yes yes ok" in words(done.stdout)
    assert "1024 MiB peak - context 1024 MiB 1024 MiB 992-1056 MiB ok" in words(done.stdout)
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert changes(driver) == []

    trials = json.loads((node.directory / "saved.json").read_text())["trials"]
    busy = [t["loads"][0]["busy_seconds"] for t in trials if t["order"]["kind"] == "duty"]
    assert 0 == busy[0] < busy[1] < busy[3]
    assert len({one["pid"] for one in trials[-1]["loads"]}) == 200
    again = selftest(node, "--replay", "saved.json", NVML_STANDIN_DIR="/nonexistent")
    assert (again.returncode, again.stdout) == (0, done.stdout)


@pytest.mark.slow
def test_a_driver_that_loses_busy_time_is_a_failure(node):
    node.fit(Gpu(accounting=True))
    done = selftest(node, "--only", "duty", "--seconds", "0.2", CUDA_STANDIN_BUSY_SCALE="0.3")
    assert (done.returncode, "FAILURE" in done.stdout) == (1, True)
    assert {("50 % duty", "busy"), ("100 % duty", "busy")} <= having(done, "FAILED")
    assert ("0 % duty", "busy") in having(done, "ok")


def test_a_driver_that_overstates_memory_is_a_failure(node):
    node.fit(Gpu(accounting=True))
    done = selftest(node, *QUICK, CUDA_STANDIN_MEMORY_SCALE="1.25")
    assert (done.returncode, "FAILURE" in done.stdout) == (1, True)
    assert "peak - context 1024 MiB 1280 MiB 992-1056 MiB FAILED" in words(done.stdout)


@pytest.mark.slow
def test_a_driver_that_fails_is_a_failure_and_not_merely_unchecked(node):
    node.fit(Gpu(accounting=True)).fail("nvmlDeviceGetAccountingStats", 999)
    done = selftest(node, *QUICK)
    assert (done.returncode, "Unknown Error (code 999)" in words(done.stdout)) == (1, True)


@pytest.mark.slow
def test_with_accounting_off_the_rest_is_checked(node):
    driver = node.fit(Gpu())
    done = selftest(node, "--seconds", "0.3")
    assert (done.returncode, changes(driver)) == (4, []), done.stdout
    assert "Accounting, which gives a job its figures, stays unchecked" in words(done.stdout)
    assert {figure for _, figure in having(done, "ok")} == {
        "total memory",
        "used - context",
        "sampled use",
        "energy / time",
    }
    assert {("50 % duty", "busy"), ("200 short", "all")} <= having(done, "unchecked")


@pytest.mark.slow
def test_a_gpu_without_accounting_is_not_a_failure(node):
    node.fit(Gpu(accounting=None))
    done = selftest(node, *QUICK, "--enable-accounting")
    assert (done.returncode, "does not measure them" in words(done.stdout)) == (4, True)


@pytest.mark.slow
def test_of_a_mig_gpu_it_takes_a_free_slice(node):
    slices = [MigSlice(), MigSlice(memory_mib=2048)]
    node.fit(Gpu(mig_slices=slices)).add_process(0, pid=4242, running=True, mig_slice=0)
    done = selftest(node, *QUICK)
    assert (done.returncode, slices[1].uuid in done.stdout) == (4, True)
    assert ("identity", "total memory") in having(done, "ok")
    assert ("512 MiB", "peak - context") in having(done, "unchecked")


@pytest.mark.slow
def test_in_exclusive_mode_processes_at_once_are_left_out(node):
    node.fit(Gpu(accounting=True))
    done = selftest(node, *QUICK, "--only", "together", CUDA_STANDIN_COMPUTE_MODE="3")
    assert (done.returncode, "allows only one process" in words(done.stdout)) == (0, True)
    assert {("2 at once", "all"), ("4 at once", "all")} <= having(done, "unchecked")


def test_a_gpu_in_use_is_refused_untouched_and_a_free_one_is_taken(node):
    driver = node.fit(Gpu(), Gpu())
    driver.add_process(0, pid=4242, running=True)
    done = selftest(node, "--gpu", driver.gpus[0].uuid.lower(), "--enable-accounting", "--save", "saved.json")
    assert (done.returncode, done.stdout, changes(driver)) == (75, "", [])
    assert "GPU 0 is in use: it has process 4242" in done.stderr
    assert not (node.directory / "saved.json").exists()

    done = selftest(node, *QUICK, "--enable-accounting")
    assert (done.returncode, driver.gpus[1].uuid in done.stdout) == (0, True)
    assert (len(changes(driver)), driver.accounting(1)) == (2, False)


@pytest.mark.slow
def test_it_leaves_when_another_process_comes(node):
    driver = node.fit(Gpu())
    with start(node, "--only", "duty", "--enable-accounting") as child:
        [worker] = workers_of(child)
        driver.add_process(0, pid=4242, running=True)
        assert "another process has come" in child.communicate()[1]
    assert (child.returncode, is_alive(worker), driver.accounting(0)) == (75, False, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_even_hanging_loads_and_restores_the_mode(node, number):
    driver = node.fit(Gpu())
    with start(
        node, "--only", "together", "--enable-accounting", CUDA_STANDIN_FAIL="cuCtxSynchronize:-1"
    ) as child:
        workers = workers_of(child, 2)
        assert driver.accounting(0)
        child.send_signal(number)
        assert child.communicate()[1] == f"gpu-accounting: stopped by {number.name}\n"
    assert (child.returncode, driver.accounting(0)) == (128 + number, False)
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)


@pytest.mark.slow
def test_loads_do_not_outlive_a_selftest_that_is_killed(node):
    node.fit(Gpu(accounting=True))
    with start(node, "--only", "duty", "--seconds", "300") as child:
        [worker] = workers_of(child)
        child.kill()
    wait_until(lambda: not is_alive(worker), "the load to end")


def impatient(node, patch, *options, **variables):
    """The command, with one of its time limits cut short."""
    program = f"from gpu_accounting.cli.admin import main\n{patch}\nmain()"
    command = [sys.executable, "-c", program, "selftest", *options]
    return subprocess.run(command, env={**node.environment, **variables}, capture_output=True, text=True)


@pytest.mark.slow
def test_a_load_that_hangs_is_given_up(node):
    driver = node.fit(Gpu())
    patch = "from gpu_accounting.admin.selftest import load; load.GRACE_SECONDS = 0.2"
    done = impatient(node, patch, *QUICK, "--enable-accounting", CUDA_STANDIN_FAIL="cuModuleLoadData:-1")
    assert (done.returncode, "CUDA does not answer" in done.stderr, driver.accounting(0)) == (3, True, False)


@pytest.mark.slow
def test_the_mode_is_restored_when_the_driver_obeys_and_then_hangs(node):
    driver = node.fit(Gpu())
    driver.hang("nvmlDeviceGetComputeRunningProcesses")  # asked right after the mode is set
    program = (
        "from gpu_accounting.gpu import local\n"
        "gpus = local.inventory()\n"
        "local._SECONDS = 1\n"
        "devices = local.visible_devices(gpus)\n"
        "with local.accounting(gpus, devices, True, print) as [first]: print(*first.notes)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=node.environment, text=True)
    assert (output, len(changes(driver)), driver.accounting(0)) == (
        "NVML did not answer in time\ntimeout\n",
        2,
        False,
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CUDA_STANDIN_FAIL": "cuInit:802"}, "cuInit: error (code 802); start nvidia-fabricmanager"),
        ({"CUDA_STANDIN_OTHER_GPU": "1"}, "CUDA does not list GPU-"),
    ],
)
@pytest.mark.slow
def test_a_load_that_cannot_start_says_why_and_restores_the_mode(node, variables, message):
    driver = node.fit(Gpu(), Gpu())
    done = selftest(node, "--enable-accounting", **variables)
    assert (done.returncode, done.stderr.count("\n"), driver.accounting(0)) == (3, 1, False)
    assert message in done.stderr


@pytest.mark.slow
def test_what_was_measured_before_a_failure_is_shown_and_saved(node):
    node.fit(Gpu(accounting=True))
    done = selftest(node, *QUICK, "--save", "saved.json", CUDA_STANDIN_FAIL="cuMemFree_v2:700")
    assert (done.returncode, "CUDA_ERROR_ILLEGAL_ADDRESS" in done.stderr) == (3, True)
    assert (("context", "peak memory") in having(done, "ok"), "PASS" in done.stdout) == (True, False)
    assert selftest(node, "--replay", "saved.json").returncode == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('b"spin"', 'b"spun"', "cuModuleGetFunction: CUDA_ERROR_NOT_FOUND"),
        (", .param .u64 span)", ")", "cuModuleLoadData: CUDA_ERROR_INVALID_PTX"),
        (
            '"cuCtxSetCurrent", cuda.get("cuDevicePrimaryCtxRetain", device)',
            '"cuCtxSetCurrent", None',
            "CONTEXT",
        ),
        ('"cuLaunchKernel", kernel', '"cuLaunchKernel", table', "CUDA_ERROR_INVALID_HANDLE"),
        ("PERIOD_SECONDS * 1e7 * percent)), c_uint64()", "1e6)), c_uint()", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("cuMemAlloc_v2", "cuMemAlloc", "libcuda has no cuMemAlloc"),
    ],
)
@pytest.mark.slow
def test_the_stand_in_refuses_a_load_that_misuses_cuda(node, old, new, message):
    node.fit(Gpu())
    source = Path(load.__file__).read_text()
    assert old in source
    command = [sys.executable, "-S", "-c", source.replace(old, new), '{"percent": 50, "seconds": 0.02}']
    done = subprocess.run(command, env=node.environment, input="", capture_output=True, text=True)
    assert (done.returncode, message in done.stdout) == (1, True), done.stdout
