"""The real hooks and commands, on a stand-in that behaves as public output from real cards shows."""

import json
import time
from pathlib import Path

import pytest
from harness.standin import Gpu, captured

from gpu_accounting.model.measure import measure_node
from gpu_accounting.system import proc
from tests.support.samples import run


def measured(node, seconds):
    [record] = node.records()
    start = int(record.prolog_at or record.epilog_at)
    return measure_node(record, run(start=start, end=start + seconds)).gpus[0]


def shown(node):
    done = node.run("gpu-report", "--live", "--once", "--format", "json")
    return json.loads(done.stdout)["gpus"][0]


def test_a_record_that_outlived_the_mode_is_not_the_next_jobs(node):
    driver = node.fit(captured("H200", accounting=True))
    driver.add_process(0, pid=1, milliseconds=3_600_000, utilization=95, peak_memory_mib=30_000)
    driver.reset(0)
    node.hook("prolog")
    node.hook("epilog")
    gpu = measured(node, 3)
    assert (gpu.process_count, gpu.totals.utilization, gpu.totals.peak_memory_mib) == (0, 0, 0)


def test_an_l40s_that_loses_its_peaks_has_its_use_and_no_memory(node):
    driver = node.fit(captured("L40S"), driver="550.54.15")
    node.hook("prolog")
    driver.add_process(0, pid=1, milliseconds=154_000, utilization=99, peak_memory_mib=9000)
    node.hook("epilog")
    gpu = measured(node, 154)
    assert (gpu.totals.utilization, gpu.totals.peak_memory_mib, gpu.totals.notes) == (
        99,
        None,
        {"unsupported"},
    )
    assert gpu.identity.driver_version == "550.54.15"


@pytest.mark.parametrize(("driver", "utilization"), [("595.80", None), ("610.57.04", 90)])
def test_the_v2_statistics_measure_a_hundred_small_processes(node, driver, utilization):
    standin = node.fit(captured("H100", accounting=True), driver=driver)
    standin.add_process(0, pid=1, start_us=1)
    with standin._driver() as state:
        state.hides_finished = False  # the tests may run in a PID namespace
    node.hook("prolog")
    for pid in range(100, 200):
        standin.add_process(0, pid=pid, milliseconds=100_000, utilization=0.9, peak_memory_mib=500)
    node.hook("epilog")
    assert measured(node, 100).totals.utilization == utilization


def test_a_node_that_restarted_under_the_job_does_not_call_it_idle(node):
    start = int(time.time())
    [card] = node.fit(Gpu()).gpus
    node.hook("prolog", start=start)
    [note] = Path(node.spool.directory, "prologs").iterdir()
    note.write_text(note.read_text().replace(proc.boot_id(), "an earlier boot"))
    node.fit(card).set_accounting(0, True)
    node.hook("epilog", start=start, gpus="")
    totals = measured(node, 1000).totals
    assert (totals.utilization, totals.energy_joules, totals.notes) == (None, None, {"rebooted"})


def test_a_process_that_began_while_the_mode_was_off_is_not_idleness(node):
    driver = node.fit(Gpu())
    node.hook("prolog")
    driver.set_accounting(0, False)
    driver.add_process(0, pid=1, running=True)
    driver.set_accounting(0, True)
    node.hook("epilog")
    assert measured(node, 1000).totals.notes == {"unrecorded_work"}


def test_memory_in_use_leaves_out_the_drivers_reserve(node):
    node.fit(captured("L40S"))
    assert shown(node)["memory_used_mib"] == 0


@pytest.mark.parametrize("driver", ["525.147.05", "535.54.03", "535.98", "535.104.05"])
def test_every_living_process_is_seen_whatever_the_size_of_the_drivers_entries(node, driver):
    standin = node.fit(Gpu(), driver=driver)
    for pid, mib in (4_100_001, 100), (4_100_002, 200), (4_100_003, 300):
        standin.add_process(0, pid=pid, peak_memory_mib=mib, running=True)
    program = "from gpu_accounting.gpu import local; print(local.inventory().at(0).gauge().processes)"
    assert node.run("python", "-c", program).stdout == "{4100001: 100, 4100002: 200, 4100003: 300}\n"


def test_a_users_mps_enumeration_reaches_the_command_and_not_our_own_calls(node):
    node.fit(Gpu(accounting=True))
    words = "run", "--", "sh", "-c", "echo kept=$NVML_MPS_DEVICE_ENUMERATION"
    done = node.run("gpu-accounting", *words, NVML_MPS_DEVICE_ENUMERATION="1")
    assert (done.returncode, "kept=1" in done.stdout, "A100" in done.stdout) == (0, True, True)


def test_run_says_that_accounting_cannot_be_switched_on(node):
    node.fit(Gpu()).fail("nvmlDeviceSetAccountingMode", 3)
    done = node.run("gpu-accounting", "run", "--enable-accounting", "true")
    assert "does not let accounting be switched on" in done.stderr
    assert "was off" not in done.stdout
