"""record_gpu_usage as slurmd runs it, on the stand-in library under the real nvidia-ml-py."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness.standin import DEFAULT_DRIVER, Gpu, MigSlice

from gpu_accounting.model.readings import Identity, Process
from tests.support.hooks import job, pids
from tests.support.host import wait_until


def four(**options):
    return [Gpu(**options) for _ in range(4)]


def test_the_record_has_the_jobs_processes_and_each_gpus_identity_and_energy(node):
    driver = node.fit(*four())
    driver.set_energy(1, 5_000_000)
    driver.set_energy(2, 0)

    def work():
        driver.add_process(
            1,
            pid=4711,
            start_us=123,
            milliseconds=3_600_000,
            utilization=87,
            memory_utilization=41,
            peak_memory_mib=15511,
        )
        driver.set_energy(1, 1_015_000_000)

    used, unused = job(node, work, gpus="1,2", start=1000, SLURM_JOB_NUM_NODES=3)

    fitted = driver.gpus[1]
    assert used.identity == Identity(
        1, 1, fitted.uuid, fitted.serial, fitted.name, 40960, 400, DEFAULT_DRIVER
    )
    assert used.processes == (Process(4711, 123, 3_600_000, 87, 41, 15511),)
    assert (used.energy_millijoules, used.notes) == (1_010_000_000, set())
    assert (unused.processes, unused.energy_millijoules, unused.notes) == ((), 0, set())
    [record] = node.records()
    assert (record.cluster, record.job_id, record.node, record.start, record.node_count) == (
        "lab",
        1234,
        "n1",
        1000,
        3,
    )
    assert [driver.accounting(index) for index in range(4)] == [False, True, True, False]
    assert "nvmlDeviceClearAccountingPids" not in driver.calls()
    assert node.log() == ""


def test_earlier_jobs_processes_are_left_out_whatever_the_clock_says(node):
    driver = node.fit(Gpu(accounting=True))
    driver.add_process(0, pid=1, start_us=2**52)
    driver.add_process(0, pid=2)
    driver.add_process(0, pid=3, running=True)

    def work():
        driver.add_process(0, pid=2, start_us=5)  # a reused pid, which replaces the older record
        driver.end_process(0, pid=3, milliseconds=9000)

    [gpu] = job(node, work)
    assert [process.key for process in gpu.processes] == [(2, 5)]
    assert gpu.notes == set()


def test_a_process_that_still_reads_as_running_has_lived_until_now(node):
    driver = node.fit(Gpu())
    before = time.time()
    [gpu] = job(node, lambda: driver.add_process(0, pid=5, milliseconds=60_000, running=True))
    assert before <= gpu.processes[0].end_us / 1e6 <= time.time()
    assert gpu.processes[0].milliseconds >= 60_000


def test_jobs_side_by_side_keep_their_own_processes(node):
    driver = node.fit(*four())
    node.hook("prolog", 1, "0,1")
    node.hook("prolog", 2, "2")
    for index in range(3):
        driver.add_process(index, pid=100 + index)
    node.hook("epilog", 2, "2")
    node.hook("epilog", 1, "0,1")
    assert {r.job_id: list(map(pids, r.gpus)) for r in node.records()} == {1: [[100], [101]], 2: [[102]]}


@pytest.mark.parametrize(
    "variables",
    [
        lambda uuid: {"gpus": uuid, "SLURM_JOB_GPUS": "0"},
        lambda uuid: {"gpus": uuid[:12]},
        lambda uuid: {"gpus": None, "SLURM_JOB_GPUS": "2"},
        lambda uuid: {"gpus": "0", "SLURM_JOB_GPUS": "2"},
    ],
    ids=["whole UUID", "short UUID", "SLURM_JOB_GPUS alone", "SLURM_JOB_GPUS first"],
)
def test_the_gpu_is_found_whatever_slurm_calls_it(node, variables):
    driver = node.fit(*four())
    [gpu] = job(node, lambda: driver.add_process(2, pid=9), **variables(driver.gpus[2].uuid))
    assert (gpu.identity.uuid, pids(gpu)) == (driver.gpus[2].uuid, [9])


@pytest.mark.parametrize(("plugin", "index"), [("TaskPlugin=task/cgroup", 6), ("", 0)])
def test_only_with_constrained_devices_is_the_record_of_the_gpu_behind_the_device_file(node, plugin, index):
    driver = node.fit(*(Gpu(minor=(place + 2) % 8) for place in range(8)))
    (node.directory / "slurm.conf").write_text(f"SlurmctldHost=ctl\n{plugin}\nNodeName=n[1-2] Gres=gpu:8\n")
    (node.directory / "gres.conf").write_text("Name=gpu File=/dev/nvidia[0-7]\n")
    (node.directory / "cgroup.conf").write_text("ConstrainDevices=yes\n")
    [gpu] = job(node, lambda: driver.add_process(index, pid=9), gpus="0")
    assert (gpu.identity.index, pids(gpu)) == (index, [9])


def test_a_mig_slice_is_listed_with_its_use_unknown(node):
    part = MigSlice()
    driver = node.fit(Gpu(), Gpu(mig_slices=[MigSlice(), part]))
    whole, new, old = job(node, gpus=f"0,{part.uuid},MIG-{driver.gpus[1].uuid}/3/0")
    assert (whole.processes, whole.notes) == ((), set())
    assert (new.identity.uuid, new.identity.name, new.identity.memory_total_mib) == (
        part.uuid,
        part.name,
        4864,
    )
    for gpu in (new, old):
        assert (gpu.identity.index, gpu.processes, gpu.energy_millijoules, gpu.notes) == (
            1,
            None,
            None,
            {"mig"},
        )


def test_a_slice_that_slurm_names_by_index_gets_neither_its_cards_energy_nor_its_size(node):
    node.fit(Gpu(mig_slices=[MigSlice(), MigSlice()]))
    [gpu] = job(node)
    assert (gpu.identity.memory_total_mib, gpu.energy_millijoules, gpu.notes) == (None, None, {"mig"})


@pytest.mark.parametrize("gpus", ["", "NoDevFiles", None])
def test_a_job_without_gpus_leaves_nothing_and_starts_no_python(node, gpus):
    hook = node.front.with_name("gpu-accounting-hook")
    hook.unlink()  # the front would log that
    node.hook("prolog", gpus=gpus)
    node.hook("epilog", gpus=gpus)
    assert not os.path.exists(node.spool.directory)
    node.hook("epilog", gpus="0")
    assert "gpu-accounting-hook failed" in node.log()


@pytest.mark.parametrize("told", [None, "3"], ids=["no GPUs", "another node's"])
def test_after_an_irregular_end_the_epilog_takes_the_prologs_gpus(node, told):
    driver = node.fit(*four())
    node.hook("prolog", gpus="1")
    driver.add_process(1, pid=9)
    node.hook("epilog", gpus=told)
    assert [(gpu.identity.index, pids(gpu)) for gpu in node.records()[0].gpus] == [(1, [9])]


def test_an_epilog_alone_switches_accounting_on_for_the_next_job(node):
    driver = node.fit(Gpu())
    now = int(time.time())
    node.hook(None, 1, start=now - 100)
    driver.add_process(0, pid=20, milliseconds=5000)
    node.hook(None, 2, start=now - 10)
    node.hook(None, 3, start=now - 10)

    first, second, third = (record.gpus[0] for record in node.records())
    assert (pids(first), first.notes) == (None, {"accounting_off", "no_prolog"})
    assert (pids(second), second.energy_millijoules, second.notes) == ([20], None, {"no_prolog"})
    assert pids(third) == []


def test_an_epilog_alone_leaves_out_what_began_before_the_run(node):
    driver = node.fit(Gpu(accounting=True))
    driver.add_process(0, pid=1, milliseconds=500_000)
    driver.add_process(0, pid=2, milliseconds=50_000)
    node.hook("epilog", start=int(time.time()) - 100)
    assert pids(node.records()[0].gpus[0]) == [2]


def test_an_epilog_alone_sees_that_its_clock_is_behind_slurms(node):
    driver = node.fit(Gpu(accounting=True))
    driver.add_process(0, pid=2, milliseconds=50_000)
    now = int(time.time())
    node.hook("epilog", start=now + 100, SLURM_JOB_END_TIME=now + 200)
    assert pids(node.records()[0].gpus[0]) == [2]


def test_a_prolog_of_an_earlier_run_is_not_taken_for_this_ones(node):
    driver = node.fit(Gpu())
    now = int(time.time())
    node.hook("prolog", start=now - 1000)
    driver.add_process(0, pid=1, start_us=(now - 990) * 10**6, milliseconds=900_000)
    node.hook("epilog", start=now - 10)
    [gpu] = node.records()[0].gpus
    assert (pids(gpu), gpu.energy_millijoules) == ([], None)


def test_with_enable_accounting_off_nothing_is_set_on_a_gpu(node):
    driver = node.fit(Gpu(), Gpu(accounting=True))
    node.configure(node="enable_accounting = no")
    off, on = job(node, lambda: driver.add_process(1, pid=9), gpus="0,1")
    assert (pids(off), off.notes, pids(on)) == (None, {"accounting_off"}, [9])
    assert off.energy_millijoules is not None
    assert [call for call in driver.calls() if "Set" in call or "Clear" in call] == []


def test_a_name_that_is_not_utf_8_is_readable_and_unified_memory_has_no_total(node):
    driver = node.fit(Gpu(name=b"NVIDIA GB10 \xff", memory_mib=None, serial=None))
    [gpu] = job(node, lambda: driver.add_process(0, pid=9, utilization=50))
    assert (gpu.identity.name, gpu.identity.memory_total_mib, gpu.identity.serial) == (
        "NVIDIA GB10 \ufffd",
        None,
        None,
    )
    assert (gpu.processes[0].utilization, gpu.notes) == (50, {"unsupported"})


def test_a_symlink_to_the_front_records_as_usual(node, tmp_path):
    node.fit(Gpu())
    (tmp_path / "50-gpu").symlink_to(node.front)
    assert pids(job(node, front=tmp_path / "50-gpu")[0]) == []


def test_the_sluid_travels_as_the_rows_key(node):
    node.fit(Gpu())
    job(node, start=5, SLURM_JOB_SLUID="s800000000001Z")
    assert node.records()[0].sluid == 2**63 + 32 + 31


def test_a_divided_gpu_says_so_and_whether_another_job_was_on_it(node):
    node.fit(Gpu(), Gpu())
    (node.directory / "slurm.conf").write_text("NodeName=n1 Gres=gpu:2,shard:8\n")
    (node.directory / "gres.conf").write_text("Name=gpu File=/dev/nvidia[0-1]\nName=shard Count=8\n")
    for job_id, gpus in [(1, "0"), (2, "0"), (3, "1")]:
        node.hook("prolog", job_id, gpus)
    time.sleep(1.1)  # an Epilog within a second of a run's start may be that of the job before it
    for job_id, gpus in [(1, "0"), (2, "0"), (3, "1")]:
        node.hook("epilog", job_id, gpus)
    assert [(r.gpus[0].divisions, r.gpus[0].contended) for r in node.records()] == [
        (4, True),
        (4, True),
        (4, False),
    ]


def test_under_an_mps_server_older_than_the_job_its_use_is_unknown(node, tmp_path):
    driver = node.fit(Gpu(accounting=True))
    (tmp_path / "nvidia-cuda-mps-server").symlink_to("/bin/sleep")
    with subprocess.Popen([tmp_path / "nvidia-cuda-mps-server", "60"]) as server:
        try:
            driver.add_process(0, pid=server.pid, running=True)
            [gpu] = job(node)
        finally:
            server.kill()
    assert (pids(gpu), gpu.energy_millijoules, gpu.notes) == (None, None, {"shared"})


def test_a_bad_value_is_logged_by_name_and_the_record_is_kept(node):
    driver = node.fit(Gpu())
    node.configure(
        "[COMMENT]\nformat = xml\n", node="deadline = soon\nenable_accounting = perhaps\nwhat is this"
    )
    assert pids(job(node, lambda: driver.add_process(0, pid=9))[0]) == [9]
    for words in ("deadline = 'soon'", "enable_accounting = 'perhaps'", "format = 'xml'", "line 5"):
        assert words in node.log()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff[NODE]\r\nstate_dir = {0}\r\n",
        "[ node ]\n\tState_Dir:{0}  \n[DATABASE]\nstate_dir = /nonexistent\n",
        "[NODE] ; this host\nstate_dir = /nonexistent\n# state_dir = /no\nstate_dir={0}\nstate_dir = x",
    ],
)
def test_the_front_finds_the_state_directory_wherever_python_does(node, text):
    node.fit(Gpu())
    node.spool.directory = str(node.directory / "a dir=*")
    node.config.write_bytes(text.format(node.spool.directory).encode())
    node.hook("prolog")
    node.hook("epilog", gpus=None)
    assert len(node.records()) == 1


def test_the_configuration_is_found_beside_slurm_conf(node):
    node.fit(Gpu())
    node.hook("prolog", GPU_ACCOUNTING_CONFIG=None)
    node.hook("epilog", gpus=None, GPU_ACCOUNTING_CONFIG=None)
    assert len(node.records()) == 1


def test_the_epilog_starts_a_flush_that_outlives_it_and_waits_for_the_row(node, db):
    driver = node.fit(Gpu())
    now = int(time.time())
    job(node, lambda: driver.add_process(0, pid=9, milliseconds=50_000, utilization=100), start=now - 100)
    [pid] = wait_until(node.detached_flushes, "the flush to start")
    assert os.getsid(pid) == pid
    wait_until(lambda: "has no row" in node.flush("--status", expect=75).stdout, "its first try")

    key = db.add_job(1234, now - 100, now)
    assert '"utilization":50.0' in wait_until(lambda: db.comment(key), "the comment")

    job_after = db.add_job(1235, now - 100, now)
    node.hook("epilog", 1235, start=now - 100)
    wait_until(lambda: db.comment(job_after), "the second comment")
    assert len(node.detached_flushes()) <= 1


def test_with_nowhere_to_deliver_the_hook_only_spools(node):
    node.fit(Gpu())
    job(node)
    assert node.detached_flushes() == []
    assert "has no [DATABASE] section" in node.flush(expect=75).stderr


def test_the_hook_imports_only_the_standard_library_and_nvidias_binding():
    modules = [
        f"gpu_accounting.node.{name}" for name in ("hook", "attribute", "allocation", "watcher.handover")
    ]
    program = (
        "import sys; before = set(sys.modules)\n"
        f"import gpu_accounting.gpu.inventory, {', '.join(modules)}\n"
        "gpu_accounting.gpu.backend.driver()\n"
        "print(*(getattr(sys.modules[name], '__file__', '') for name in set(sys.modules) - before))"
    )
    files = list(map(Path, subprocess.check_output([sys.executable, "-c", program], text=True).split()))
    assert [
        file.name for file in files if "site-packages" in file.parts and "gpu_accounting" not in file.parts
    ] == ["pynvml.py"]
    assert not {"dataclasses.py", "subprocess.py", "inspect.py"} & {
        file.name for file in files
    }  # slow to import
