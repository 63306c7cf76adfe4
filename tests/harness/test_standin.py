"""The stand-in NVML library and gpu-load, seen through the real nvidia-ml-py."""

import ast
import os
import signal
import subprocess
import sys
import time

import pytest
from harness.standin import Gpu, MigSlice, StandIn, loads

MIB = 2**20
NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, DRIVER_NOT_LOADED, GPU_LOST, UNKNOWN = 3, 4, 6, 9, 15, 999

PRELUDE = """
from pynvml import *
gpu = nvmlDeviceGetHandleByIndex
def pids(index):
    return nvmlDeviceGetAccountingPids(gpu(index))
def stats(index, pid):
    s = nvmlDeviceGetAccountingStats(gpu(index), pid)
    return s.gpuUtilization, s.memoryUtilization, s.maxMemoryUsage, s.time, s.startTime, s.isRunning
def code(function, *arguments):
    try:
        function(*arguments)
    except NVMLError as error:
        return error.value
    return 0
def sample(index, instance=None):
    if instance is None:
        return nvmlGpmSampleGet(gpu(index), nvmlGpmSampleAlloc())
    return nvmlGpmMigSampleGet(gpu(index), instance, nvmlGpmSampleAlloc())
def activity(first, second):
    ask = c_nvmlGpmMetricsGet_t(NVML_GPM_METRICS_GET_VERSION, 2, first, second)
    ask.metrics[0].metricId = NVML_GPM_METRIC_SM_UTIL
    ask.metrics[1].metricId = NVML_GPM_METRIC_ANY_TENSOR_UTIL
    return [metric.value for metric in nvmlGpmMetricsGet(ask).metrics[:2]]
def measure(*where):
    first = sample(*where)
    __import__("time").sleep(0.11)
    return activity(first, sample(*where))
"""


class Machine(StandIn):
    """A stand-in, and processes that use it."""

    def __init__(self, built, *arguments, **options):
        super().__init__(*arguments, **options)
        self.built = built
        self.children = []

    def start(self, command, **variables):
        env = {**self.env(self.built), "PATH": os.environ["PATH"], **variables}
        self.children.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return self.children[-1]

    def python(self, expression, setup="nvmlInit()", wrapper=()):
        return self.start([*wrapper, sys.executable, "-c", f"{PRELUDE}\n{setup}\nprint(({expression},))"])

    def ask(self, expression, **options):
        values = ast.literal_eval(self.python(expression, **options).communicate(timeout=30)[0])
        return values if len(values) > 1 else values[0]

    def load(self, *options, seconds=0, **variables):
        command = [self.built / "gpu-load", f"--seconds={seconds}", "--utilization=80", "--memory=512"]
        return self.start([*command, *options], **variables)


@pytest.fixture
def machine(built, tmp_path):
    made = []

    def make(*gpus, **options):
        made.append(Machine(built, tmp_path / "state", gpus or [Gpu(accounting=True)], **options))
        return made[-1]

    yield make
    for child in (child for one in made for child in one.children):
        with child:
            child.kill()


def test_a_gpu_is_what_it_was_described_as(machine):
    m = machine(
        Gpu(), Gpu(name="T4", uuid="GPU-t4", serial="7", minor=5, memory_mib=16, power_limit_watts=70)
    )
    assert m.ask(
        "nvmlDeviceGetCount(), nvmlDeviceGetName(g), nvmlDeviceGetSerial(g), nvmlDeviceGetIndex(g),"
        "nvmlDeviceGetMinorNumber(g), nvmlDeviceGetMemoryInfo(g).total, nvmlDeviceGetEnforcedPowerLimit(g)",
        setup="nvmlInit(); g = nvmlDeviceGetHandleByUUID('GPU-t4')",
    ) == (2, "T4", "7", 1, 5, 16 * MIB, 70_000)


def test_a_name_need_not_be_utf8(machine):
    assert machine(Gpu(name=b"\xff\xfe")).ask("nvmlDeviceGetName.__wrapped__(gpu(0))") == b"\xff\xfe"


def test_what_a_gpu_lacks_is_not_supported(machine):
    m = machine(Gpu(serial=None, memory_mib=None, energy=False, accounting=None, mig_capable=False))
    getters = ["Serial", "MemoryInfo", "TotalEnergyConsumption", "AccountingMode", "MigMode"]
    assert set(m.ask(",".join(f"code(nvmlDeviceGet{name}, gpu(0))" for name in getters))) == {NOT_SUPPORTED}


def test_without_state_the_driver_is_not_loaded(machine):
    m = machine()
    (m.state_dir / "state").unlink()
    assert m.ask("code(nvmlInit)", setup="") == DRIVER_NOT_LOADED


def test_only_the_last_128_to_exit_are_kept_and_live_ones_come_last(machine):
    m = machine()
    m.add_process(0, pid=9000, running=True)
    for pid in range(200, 0, -1):
        m.add_process(0, pid=pid)
    assert m.ask("pids(0)") == [*range(128, 0, -1), 9000]


def test_time_is_zero_until_the_process_ends(machine):
    m = machine()
    m.add_process(
        0, pid=7, start_us=5, utilization=76, memory_utilization=19, peak_memory_mib=3, running=True
    )
    assert m.ask("stats(0, 7)") == (76, 19, 3 * MIB, 0, 5, 1)
    m.end_process(0, pid=7, milliseconds=1234)
    assert m.ask("stats(0, 7)") == (76, 19, 3 * MIB, 1234, 5, 0)


def test_a_reused_pid_shows_the_finished_record_until_it_replaces_it(machine):
    m = machine()
    m.add_process(0, pid=7, utilization=10)
    m.add_process(0, pid=8)
    m.add_process(0, pid=7, utilization=20, running=True)
    assert m.ask("pids(0), stats(0, 7)[0]") == ([7, 8, 7], 10)
    m.end_process(0, pid=7, milliseconds=1)
    assert m.ask("pids(0), stats(0, 7)[0]") == ([8, 7], 20)


def test_not_available_values_are_all_ones(machine):
    m = machine()
    m.add_process(0, pid=7, utilization=None, memory_utilization=None)
    m.add_process(0, pid=8, peak_memory_mib=None)
    assert m.ask("stats(0, 7)[:2]") == (2**32 - 1, 2**32 - 1)
    raises = "import unittest; nvmlInit(); unittest.TestCase().assertRaises(TypeError, stats, 0, 8)"
    assert m.ask("True", setup=raises)


def test_a_process_begun_while_accounting_was_off_has_no_record(machine):
    m = machine(Gpu(), needs_root=False)
    m.add_process(0, pid=7, running=True)
    assert m.ask("code(pids, 0), code(stats, 0, 7)") == (0, NOT_FOUND)
    assert m.ask("nvmlDeviceSetAccountingMode(gpu(0), 1), pids(0), code(stats, 0, 7)") == (
        None,
        [],
        NOT_FOUND,
    )
    assert m.accounting(0)


@pytest.mark.parametrize("through_nvml", [True, False])
def test_clearing_drops_finished_records_and_switching_off_the_living(machine, through_nvml):
    m = machine(needs_root=False)
    m.load().wait()
    m.add_process(0, pid=8, running=True)
    if through_nvml:
        m.ask("nvmlDeviceClearAccountingPids(gpu(0))")
    else:
        m.clear(0)
    assert m.ask("pids(0)") == [8]
    m.add_process(0, pid=9)
    if through_nvml:
        m.ask("nvmlDeviceSetAccountingMode(gpu(0), 0)")
    else:
        m.set_accounting(0, False)
    m.set_accounting(0, True)
    assert m.ask("pids(0)") == [9]


def test_changing_the_mode_or_clearing_needs_root(machine):
    # Another user could not reach pytest's directories, except from inside.
    m = machine()
    setup = f"import os; os.chdir({str(m.state_dir)!r}); os.environ['NVML_STANDIN_DIR'] = '.'; nvmlInit()"
    assert m.ask(
        "code(nvmlDeviceSetAccountingMode, gpu(0), 0), code(nvmlDeviceClearAccountingPids, gpu(0))",
        setup=f"{setup}; os.chmod('.', 0o755); os.seteuid(os.geteuid() or 65534)",
    ) == (NO_PERMISSION, NO_PERMISSION)


@pytest.mark.parametrize(("driver", "expected"), [("570.86.10", [7, 8]), ("570.86.15", [8]), ("580.9", [8])])
def test_new_drivers_hide_finished_processes_from_other_pid_namespaces(machine, driver, expected):
    wrapper = []
    if os.readlink("/proc/self/ns/pid") == "pid:[4026531836]":
        wrapper = ["unshare", "--pid", "--fork", *(["--map-root-user"] if os.geteuid() else [])]
        if subprocess.run([*wrapper, "true"], check=False).returncode:
            pytest.skip("this user cannot make a PID namespace")
    m = machine(driver=driver)
    m.add_process(0, pid=7)
    m.add_process(0, pid=8, running=True)
    assert m.ask("pids(0)", wrapper=wrapper) == expected


def test_energy_is_idle_power_plus_a_share_of_the_rest(machine):
    began = time.monotonic()
    m = machine(Gpu(idle_watts=50, power_limit_watts=400))
    m.add_process(0, pid=7, milliseconds=100_000, utilization=80)
    joules = m.ask("nvmlDeviceGetTotalEnergyConsumption(gpu(0))") / 1000
    assert m.gpus[0].joules(0, busy_seconds=80) == 350 * 80
    assert 350 * 80 < joules < 350 * 80 + 50 * (time.monotonic() - began)
    m.set_energy(0, 42)
    m.add_process(0, pid=8, utilization=80)
    assert m.ask("nvmlDeviceGetTotalEnergyConsumption(gpu(0))") == 42


def test_a_mig_slice_has_an_identity_and_processes_but_no_accounting(machine):
    m = machine(Gpu(), Gpu(accounting=True, mig_slices=[MigSlice(), MigSlice("1g", "MIG-two", 1000)]))
    load = m.load(seconds=60, CUDA_VISIBLE_DEVICES="MIG-two")
    load.stdout.readline()
    assert m.ask(
        "nvmlDeviceGetName(s), nvmlDeviceGetMemoryInfo(s).free, nvmlDeviceGetMigMode(gpu(1)),"
        "nvmlDeviceGetIndex(nvmlDeviceGetDeviceHandleFromMigDeviceHandle(s)),"
        "[p.pid for p in nvmlDeviceGetComputeRunningProcesses(s)],"
        "nvmlDeviceGetComputeRunningProcesses(nvmlDeviceGetMigDeviceHandleByIndex(gpu(1), 0)),"
        "code(nvmlDeviceGetMigDeviceHandleByIndex, gpu(1), 2),"
        "{code(pids, 1), code(nvmlDeviceGetAccountingMode, s), code(nvmlDeviceGetUtilizationRates, gpu(1))}",
        setup="nvmlInit(); s = nvmlDeviceGetHandleByUUID('MIG-two')",
    ) == ("1g", (1000 - 512) * MIB, [1, 1], 1, [load.pid], [], NOT_FOUND, {NOT_SUPPORTED})


def test_temperature_follows_power_in_both_functions(machine):
    m = machine(Gpu(), Gpu())
    m.add_process(1, pid=7, utilization=100, running=True)
    question = "[f(gpu(i), 0) for f in (nvmlDeviceGetTemperature, nvmlDeviceGetTemperatureV) for i in (0, 1)]"
    assert m.ask(question) == [35, 70, 35, 70]


def test_memory_in_use_can_fall_while_the_record_keeps_the_most(machine):
    m = machine()
    m.add_process(0, pid=7, peak_memory_mib=100, running=True)
    m.set_memory(0, 7, 300)
    m.set_memory(0, 7, 20)
    assert m.ask(
        "stats(0, 7)[2], nvmlDeviceGetMemoryInfo(gpu(0)).used,"
        "nvmlDeviceGetComputeRunningProcesses(gpu(0))[0].usedGpuMemory"
    ) == (300 * MIB, (20 + Gpu().reserved_mib) * MIB, 20 * MIB)


def test_gpm_sums_the_activity_of_a_gpu_or_a_slice(machine):
    m = machine(Gpu(gpm=True), Gpu(gpm=True, mig_slices=[MigSlice(), MigSlice()]), Gpu())
    m.add_process(0, pid=7, utilization=30, running=True)
    m.load("--sm-activity=12", "--tensor-activity=5", seconds=60).stdout.readline()
    m.add_process(1, pid=8, sm_activity=60, tensor_activity=9, running=True, mig_slice=1)
    instance = "nvmlDeviceGetGpuInstanceId(nvmlDeviceGetMigDeviceHandleByIndex(gpu(1), {}))".format
    assert m.ask(
        f"measure(0), measure(1, {instance(0)}), measure(1, {instance(1)}), code(sample, 2),"
        "[nvmlGpmQueryDeviceSupport(gpu(i)).isSupportedDevice for i in (0, 2)], nvmlGpmSampleFree(sample(0))"
    ) == ([42, 5], [0, 0], [60, 9], NOT_SUPPORTED, [1, 0], None)


def test_gpm_remembers_a_process_that_came_and_went_between_two_samples(machine):
    m = machine(Gpu(gpm=True))
    load = [str(m.built / "gpu-load"), "--seconds=0.2", "--utilization=80", "--memory=1"]
    setup = f"import subprocess; nvmlInit(); a = sample(0); subprocess.check_output({load}); b = sample(0)"
    (sm, tensor), too_close = m.ask("activity(a, b), str(activity(b, b))", setup=setup)
    assert 0 < sm < 80
    assert (tensor, too_close) == (0, "[nan, nan]")


def test_gpm_suffers_faults_too(machine):
    m = machine(Gpu(gpm=True), Gpu(gpm=True))
    m.fail("nvmlGpmMetricsGet", UNKNOWN, gpu=1)
    assert m.ask("[code(activity, sample(i), sample(i)) for i in (0, 1)]") == [0, UNKNOWN]


def test_a_call_fails_for_the_chosen_gpu_until_healed(machine):
    m = machine(Gpu(), Gpu())
    question = "[code(nvmlDeviceGetUUID, gpu(i)) for i in (0, 1)]"
    m.fail("nvmlDeviceGetUUID", UNKNOWN, gpu=1)
    assert m.ask(question) == [0, UNKNOWN]
    m.heal()
    assert m.ask(question) == [0, 0]


def test_calls_are_listed_under_names_that_can_be_failed(machine):
    m = machine()
    m.ask("nvmlDeviceGetCount()")
    assert m.calls() == ["nvmlInit", "nvmlDeviceGetCount"]
    m.fail("nvmlDeviceGetCount", UNKNOWN)
    assert m.ask("code(nvmlDeviceGetCount)") == UNKNOWN
    with pytest.raises(ValueError, match="no function nvmlDeviceGetCoutn"):
        m.fail("nvmlDeviceGetCoutn", UNKNOWN)


def test_a_lost_gpu_spoils_its_own_index_and_every_lookup_by_uuid(machine):
    m = machine(Gpu(uuid="GPU-a"), Gpu())
    m.lose(1)
    assert m.ask("code(gpu, 0), code(gpu, 1), code(nvmlDeviceGetHandleByUUID, 'GPU-a')") == (
        0,
        999,
        GPU_LOST,
    )


def test_a_hanging_call_is_deaf_to_signals_and_holds_up_nobody_else(machine):
    m = machine()
    m.hang("nvmlDeviceGetCount")
    hung = m.python("nvmlDeviceGetCount()")
    while "nvmlDeviceGetCount" not in m.calls():
        assert hung.poll() is None
        time.sleep(0.01)
    assert m.ask("pids(0)") == []
    for number in signal.SIGTERM, signal.SIGALRM, signal.SIGINT:
        hung.send_signal(number)
    with pytest.raises(subprocess.TimeoutExpired):
        hung.wait(0.2)
    m.heal()
    hung.wait(10)


def test_threads_get_whole_answers_while_processes_come_and_go(machine):
    m = machine()
    for pid in range(128):
        m.add_process(0, pid=10**7 + pid)
    setup = "from concurrent.futures import ThreadPoolExecutor as Pool; nvmlInit()"
    reader = m.python("all(len(set(p)) == len(p) >= 128 for p in Pool(8).map(pids, [0] * 2000))", setup=setup)
    while reader.poll() is None:
        m.load().communicate()
    assert reader.stdout.read() == "(True,)\n"


def test_gpu_load_leaves_the_record_that_it_printed(machine):
    m = machine()
    process = m.load("--memory-utilization=30", seconds=0.2)
    (load,) = loads(process.communicate()[0])
    assert (load.pid, load.uuid) == (process.pid, m.gpus[0].uuid)
    assert load.milliseconds >= 200
    assert m.ask(f"stats(0, {load.pid})") == (80, 30, 512 * MIB, load.milliseconds, load.start_us, 0)


def test_gpu_load_runs_processes_one_after_another(machine):
    m = machine()
    made = loads(m.load("--count=200").communicate()[0])
    assert len({load.pid for load in made}) == 200
    assert m.ask("pids(0)") == [load.pid for load in made[-128:]]
    assert m.load("--count=200", "--gpu=1").wait() == 1


def test_a_killed_gpu_load_becomes_a_finished_record_with_its_lifetime(machine):
    m = machine()
    process = m.load(seconds=60)
    (load,) = loads(process.stdout.readline())
    assert m.ask("nvmlDeviceGetUtilizationRates(gpu(0)).gpu, nvmlDeviceGetPowerUsage(gpu(0))") == (
        80,
        (50 + 350 * 0.8) * 1000,
    )
    time.sleep(0.3)
    process.kill()
    lived_ms = time.time() * 1000 - load.start_us / 1000
    time.sleep(0.3)
    *_, milliseconds, _, running = m.ask(f"stats(0, {load.pid})")
    assert (milliseconds, running) == (pytest.approx(lived_ms, abs=150), 0)


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, ["--all"], ["GPU-fast1", "GPU-fast2", "GPU-slow"]),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [], ["GPU-slow"]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, [], ["GPU-slow"]),
        ({"CUDA_VISIBLE_DEVICES": "2,1,0"}, ["--gpu=1", "--gpu=2"], ["GPU-fast2", "GPU-fast1"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-sl,GPU-fast2"}, ["--all"], ["GPU-slow", "GPU-fast2"]),
        ({"CUDA_VISIBLE_DEVICES": "1,9,0"}, ["--all"], ["GPU-fast2"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-fast"}, [], []),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["--all"], []),
        ({"CUDA_VISIBLE_DEVICES": "0"}, ["--gpu=1"], []),
        ({}, ["--utilization=101"], []),
    ],
)
def test_gpu_load_chooses_gpus_as_cuda_does(machine, variables, options, expected):
    m = machine(Gpu(uuid="GPU-slow", speed=1), Gpu(uuid="GPU-fast1"), Gpu(uuid="GPU-fast2"))
    process = m.load(*options, **variables)
    assert [load.uuid for load in loads(process.communicate()[0])] == expected
    assert (process.returncode == 0) == bool(expected)
