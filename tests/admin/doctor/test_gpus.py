"""The doctor's checks of the driver, each with its fault planted in the stand-in NVML."""

import json
import subprocess

import pytest
from harness.standin import Gpu, MigSlice

from gpu_accounting.admin.doctor import gpus
from gpu_accounting.system import proc
from tests.support.doctor import expect
from tests.support.host import BIN

ALL = "driver,accounting,persistence,mig,pid_namespace,gres"
pytestmark = [pytest.mark.usefixtures("node"), pytest.mark.slow]


def test_a_driver_that_does_not_start_is_critical_and_the_rest_is_not_called_ok(doctor):
    doctor.host.fit(Gpu(), Gpu()).fail("nvmlInit", 18)
    found = doctor.checks(ALL)
    expect(found.pop("driver"), "critical", "(code 18), so jobs' use is unknown", "nvidia-smi")
    assert {check["status"] for check in found.values()} == {"skipped"}


def test_a_driver_that_hangs_is_critical(doctor):
    doctor.host.fit(Gpu(), Gpu()).hang("nvmlInit")
    doctor.finds("driver", "critical", "NVML does not answer", "reboot", "--timeout", 3)


def test_a_lost_or_hanging_gpu_costs_only_itself(doctor):
    driver = doctor.host.fit(Gpu(), Gpu(), Gpu(accounting=True))
    doctor.slurm(gres="gpu:3", gres_conf="Name=gpu File=/dev/nvidia[0-2]")
    driver.lose(0)
    driver.hang("nvmlDeviceGetAccountingMode", 1)
    found = doctor.checks(ALL, "--timeout", 4)
    expect(found["driver"], "critical", "GPU 0 fails: cannot open GPU 0", "reset the GPU")
    assert "GPU 1 does not answer" in found["driver"]["results"][1]["message"]
    expect(found["accounting"], "ok", "on for GPU 2")


def test_nvml_is_left_alone_while_many_earlier_calls_hang(doctor, monkeypatch):
    monkeypatch.setattr(proc, "ROOT", doctor.directory / "proc")
    for pid, (state, pending) in enumerate([("D", 0x100)] * 8 + [("S", 0), ("Z", 0x100)]):
        (proc.ROOT / str(pid)).mkdir(parents=True)
        text = f"Name:\tgpu-accounting\nState:\t{state} (x)\nThreads:\t1\nShdPnd:\t{pending:016x}\n"
        (proc.ROOT / f"{pid}/status").write_text(text)
    doctor.finds("driver", "critical", "NVML was not asked, since 8 earlier calls still hang", "reboot")


def test_accounting_that_nobody_switches_on_is_critical(doctor):
    driver = doctor.host.fit(Gpu(accounting=True), Gpu())
    doctor.host.configure(node="enable_accounting = no")
    doctor.finds("accounting", "critical", "off on GPU 1", "nvidia-smi -i 1 -am 1")
    assert not driver.accounting(1)


def test_no_accounting_and_no_persistence_are_warnings(doctor):
    doctor.host.fit(Gpu(name="GeForce", accounting=None), Gpu(name="GeForce", persistence=False))
    found = doctor.checks(ALL)
    expect(found["accounting"], "warning", "GPU 0 (GeForce) has no accounting", "-i 0 -q -d ACCOUNTING")
    expect(found["persistence"], "warning", "off on GPU 1", "nvidia-smi -i 1 -pm 1")


def test_a_mode_that_cannot_be_read_is_unknown(doctor):
    driver = doctor.host.fit(Gpu(), Gpu())
    driver.fail("nvmlDeviceGetAccountingMode", 999, 0)
    driver.fail("nvmlDeviceGetPersistenceMode", 3, 1)
    found = doctor.checks(ALL)
    expect(found["driver"], "critical", "GPU 0 fails: nvmlDeviceGetAccountingMode", "nvidia-smi")
    expect(found["accounting"], "unknown", "GPU 0", "nvidia-smi -i 0")
    expect(found["persistence"], "unknown", "GPU 1", "nvidia-smi -i 1")


def test_mig_wants_the_watcher_and_its_slices_need_no_index(doctor):
    doctor.host.fit(Gpu(mig_slices=[MigSlice(), MigSlice()]), Gpu())
    doctor.slurm(gres="gpu:a100:1,gpu:1g.5gb:2", gres_conf="AutoDetect=nvml")
    found = doctor.checks(ALL)
    expect(found.pop("mig"), "warning", "MIG is on for GPU 0", "set watch = yes")
    expect(found["gres"], "ok", "index 0 is GPU 1")
    assert {check["status"] for check in found.values()} == {"ok"}
    doctor.host.configure(node="watch = yes")
    doctor.finds("mig", "ok", "the watcher samples the slices")


def test_each_gres_index_is_shown_with_its_gpu_and_a_display_card_is_left_out(doctor):
    doctor.host.fit(
        Gpu(minor=1), Gpu(name="Quadro", minor=2, accounting=None, persistence=False), Gpu(minor=0)
    )
    found = doctor.checks(ALL)
    expect(found["gres"], "ok", "index 0 is GPU 0 (/dev/nvidia1); index 1 is GPU 2 (/dev/nvidia0)")
    assert doctor.status == 0


def test_a_gres_index_without_a_gpu_is_critical(doctor):
    doctor.host.fit(Gpu())
    doctor.finds("gres", "critical", "GRES index 1 cannot be told", "slurmd -G")
    doctor.host.environment["SLURM_JOB_ID"] = "7"
    doctor.finds("gres", "skipped", "inside a job")


@pytest.mark.parametrize("gres_conf", ["AutoDetect=rsmi", "Name=gpu File=/dev/dri/renderD[128-129]"])
def test_another_makers_gpus_are_not_ours_to_check(doctor, gres_conf):
    doctor.slurm(gres_conf=gres_conf)
    doctor.finds("driver", "skipped", "n1 has no NVIDIA GPUs")


@pytest.mark.parametrize(
    ("pids", "found"),
    [("9", ("ok", "in the host's")), ("9\t1", ("critical", "slurmd is in a", "--pid=host"))],
)
def test_from_the_host_it_is_slurmds_namespace_that_counts(doctor, monkeypatch, pids, found):
    monkeypatch.setattr(gpus, "HOST_NAMESPACE", gpus.own_namespace())
    monkeypatch.setattr(gpus, "_answered", lambda _: {})
    monkeypatch.setattr(gpus, "_driver", lambda _: gpus._DriverState(None, "580.65.06"))
    monkeypatch.setattr(proc, "ROOT", doctor.directory / "proc")
    (proc.ROOT / "9").mkdir(parents=True)
    (proc.ROOT / "9/status").write_text(f"Name:\tslurmd\nUid:\t0\t0\nNSpid:\t{pids}\n")
    doctor.finds("pid_namespace", *found)


@pytest.mark.parametrize(
    ("version", "found"),
    [("570.86.15", ("critical", "hides finished processes", "--pid=host")), ("570.86.10", ("ok", "allows"))],
)
def test_a_pid_namespace_is_critical_with_a_driver_that_hides(doctor, version, found):
    doctor.host.fit(Gpu(), Gpu(), driver=version)
    contained = ["/usr/bin/unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*contained, "true"]).returncode:
        pytest.skip("no PID namespace can be made here")
    command = [BIN / "gpu-accounting", "doctor", "--format=json", "--only=pid_namespace"]
    done = subprocess.run([*contained, *command], env=doctor.host.environment, capture_output=True)
    expect(json.loads(done.stdout)["checks"][0], *found)


def test_a_mode_that_a_hook_could_not_switch_on_is_critical(doctor):
    doctor.host.fit(Gpu(), Gpu()).fail("nvmlDeviceSetAccountingMode", 3)
    doctor.host.hook("prolog", front=BIN / "gpu-accounting-hook")
    doctor.finds("accounting", "critical", "cannot be switched on", "nvidia-smi -i 0 -am 1")


def test_unconstrained_models_that_cuda_counts_in_another_order_are_critical(doctor):
    doctor.host.fit(Gpu(name="Tesla T4", power_limit_watts=70), Gpu())
    files = "Name=gpu Type=t4 File=/dev/nvidia0\nName=gpu Type=a100 File=/dev/nvidia1"
    doctor.slurm(gres="gpu:t4:1,gpu:a100:1", gres_conf=files)
    doctor.finds("gres", "critical", "may get another model", "ConstrainDevices=yes")
