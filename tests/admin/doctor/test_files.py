"""The doctor's checks of files, the spool and the units, each with its fault planted."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from gpu_accounting.admin.doctor import queues
from gpu_accounting.errors import Code
from gpu_accounting.spool import WAITING, Reason, spools
from gpu_accounting.system import log, proc
from tests.support import samples
from tests.support.doctor import age, expect

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


def wait(spool, seconds=0, reason=None, job_id=1, code=None):
    spool.add(samples.record(job_id=job_id))
    [entry] = [entry for entry in spool.entries(WAITING) if f".{job_id}." in entry.name]
    age(spool.path(entry), seconds)
    if reason:
        spool.explain(entry, Reason(reason, code))
    return entry


@pytest.mark.parametrize(
    ("text", "cause", "remedy"),
    [
        ("deadline = soon\n[DATABASE]\nhost = db", "deadline = 'soon' is not a number", "edit "),
        ("[DATABASE]\nhost = db\npasword = hunter2", "pasword is not a known key", "edit "),
        ("[DATABASE]\nport = 3306 password=hunter2\nhost = db", "port is not a port number", "edit "),
        ("[DATABASE]\nhost = db\npassword =\nhunter2=x", "a key that is not known", "edit "),
        ("", "neither [DATABASE] nor forward_dir", "add one of them"),
        ("forward_dir = /x\n[CLUSTER]\nname = other", "Slurm's is lab", "set name = lab"),
    ],
)
def test_a_fault_in_the_configuration_is_named_without_the_password(doctor, text, cause, remedy):
    doctor.host.configure(text)
    assert "hunter2" not in str(doctor.finds("config", "warning", cause, remedy))


def test_a_gpu_node_needs_a_configuration_and_the_reports_is_checked_too(doctor):
    doctor.host.config.unlink()
    doctor.finds("config", "warning", "records only wait", "gpu-accounting install")
    (doctor.directory / "gpu-report.conf").write_text("[RATES]\na100 = dear\n")
    doctor.finds("config", "warning", "gpu-report.conf: [RATES] a100", "mend that line")


@pytest.mark.parametrize("name", ["bin/record_gpu_usage", "bin/gpu-accounting-hook", "bin", "state", "."])
def test_what_others_can_write_is_critical_until_the_remedy_is_run(doctor, name):
    doctor.host.spool.prepare()
    path = doctor.directory / name
    path.chmod(0o757)
    check = doctor.finds("permissions", "critical", f"other users can write to {path},", f"chmod go-w {path}")
    assert os.system(check["results"][0]["remedy"]) == 0
    doctor.finds("permissions", "ok")


def test_the_configuration_is_roots_alone(doctor):
    doctor.host.configure("[DATABASE]\npassword = x")
    doctor.host.config.chmod(0o644)
    doctor.finds(
        "permissions", "warning", "can read the database's password", f"chmod 600 {doctor.host.config}"
    )
    doctor.host.config.chmod(0o666)
    doctor.finds("permissions", "critical", "change the configuration", f"chmod go-w {doctor.host.config}")


def test_links_and_sites_scripts_are_followed_to_what_others_can_write(doctor):
    inner = doctor.script("open/inner", str(doctor.host.front))
    inner.parent.chmod(0o777)
    (doctor.directory / "link").symlink_to("bin/../open/inner")
    for script in doctor.directory / "link", doctor.script("site", str(inner)):
        doctor.slurm(Epilog=script)
        doctor.finds("permissions", "critical", f"write to {inner.parent},", f"chmod go-w {inner.parent}")


def test_a_sticky_directory_shields_only_what_is_there_already(doctor):
    doctor.directory.chmod(0o1777)
    doctor.finds(
        "permissions",
        "critical",
        "change the spool",
        f"move gpu-accounting's files out of {doctor.directory}",
    )
    doctor.host.spool.prepare()
    doctor.finds("permissions", "ok")
    os.chmod(doctor.host.spool.directory, 0o1777)  # as with state_dir = /tmp, which jobs need as it is
    assert "chmod" not in str(
        doctor.finds("permissions", "critical", "change the spool", "move gpu-accounting's files out of")
    )


@as_root
def test_what_another_user_owns_is_critical_unless_that_is_slurms(doctor):
    os.chown(doctor.host.front, NOBODY, 0)
    doctor.finds("permissions", "critical", "belongs to nobody", f"chown root {doctor.host.front}")
    doctor.slurm(SlurmUser="nobody")
    doctor.finds("permissions", "ok")
    doctor.host.spool.prepare()
    os.chown(doctor.host.spool.directory, NOBODY, 0)
    doctor.finds("permissions", "critical", "change the spool", f"chown root {doctor.host.spool.directory}")


def test_a_record_that_waits_too_long_is_a_warning_with_its_reason(doctor):
    wait(doctor.host.spool, 60)
    wait(doctor.host.spool, 2 * 86400, "the job's row has no end time yet", job_id=2, code=Code.JOB_RUNS)
    doctor.finds("spool", "ok", "2 records waiting")
    wait(doctor.host.spool, 7200, "the database failed", job_id=3)
    check = doctor.finds("spool", "warning", "1 record waiting for up to 02:0", "gpu-accounting flush")
    assert check["results"][0]["message"].endswith(": the database failed")
    assert check["figures"]["waiting_records"] == 3


def test_a_full_spool_is_critical(doctor, monkeypatch):
    spool = doctor.host.spool
    spool.set_aside(wait(spool), Reason("it fits 2 runs"))
    doctor.finds("spool", "warning", "1 record set aside", "gpu-accounting flush --retry")
    with open(spool.path(spool.entries("aside")[0]), "ab") as file:
        file.write(bytes(21 * 2**20))
    doctor.finds("spool", "critical", "they take 21 MiB, of at most 1024", "flush --retry")
    monkeypatch.setattr(queues, "WAITING_LIMIT", 1)
    wait(spool, job_id=2)
    doctor.finds("spool", "critical", "is full", "gpu-accounting flush")


def test_a_spool_in_memory_says_what_a_reboot_loses(doctor):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        doctor.host.spool.directory = directory
        doctor.host.configure()
        doctor.finds("reboot", "ok", "is in memory, so a reboot now loses 0 records")
        wait(doctor.host.spool, 900)
        check = doctor.finds("reboot", "warning", "a reboot now loses 1 record", "gpu-accounting flush")
    assert check["figures"] == {"records_in_memory": 1}


def mount(doctor, monkeypatch, *lines):
    monkeypatch.setattr(proc, "ROOT", doctor.directory / "proc")
    (proc.ROOT / "self").mkdir(parents=True, exist_ok=True)
    (proc.ROOT / "self/mounts").write_text("".join(f"none {line} 0 0\n" for line in ["/ ext4 rw", *lines]))


def test_a_stateless_nodes_overlay_and_the_overflow_are_memory_too(doctor, monkeypatch):
    wait(doctor.host.spool, 900)
    mount(doctor, monkeypatch, f"{doctor.directory}/sta tmpfs rw")
    doctor.finds("reboot", "ok", "on disk")
    monkeypatch.setenv("GPU_ACCOUNTING_RUN_DIR", doctor.host.environment["GPU_ACCOUNTING_RUN_DIR"])
    overflow = spools(doctor.host.spool.directory)[1]
    wait(overflow, 900)
    doctor.finds(
        "reboot", "warning", f"{overflow.directory} is in memory, so a reboot now loses 1 record", ""
    )
    mount(doctor, monkeypatch, "/run tmpfs rw", "/ overlay rw,upperdir=/run/upper,workdir=/run/work")
    doctor.finds("reboot", "warning", "loses 2 records", "gpu-accounting flush")


@pytest.mark.parametrize(
    ("fault", "cause", "remedy"),
    [({8: os.ST_RDONLY}, "read-only", "mount it"), ({3: 0}, "full", "df -h"), ({6: 0}, "full", "df -i")],
)
def test_a_state_dir_that_takes_no_records_is_a_warning(doctor, monkeypatch, fault, cause, remedy):
    healthy = [4096, 4096, 10**6, 10**5, 10**5, 1000, 900, 900, 0, 255]
    disk = os.statvfs_result(fault.get(place, value) for place, value in enumerate(healthy))
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    doctor.finds("state_dir", "warning", cause, remedy)


def test_a_state_dir_must_be_a_local_directory(doctor, monkeypatch):
    mount(doctor, monkeypatch, f"{doctor.directory} nfs4 rw")
    doctor.finds("state_dir", "warning", "is on nfs4", "set state_dir")
    Path(doctor.host.spool.directory).touch()
    doctor.finds("state_dir", "warning", "is not a directory", "set state_dir")


def test_a_hook_that_failed_lately_is_a_warning(doctor):
    doctor.script("bin/gpu-accounting-hook", "echo No module named pynvml; exit 1")
    doctor.host.hook("epilog")
    path = Path(doctor.host.spool.directory, log.FILE_NAME)
    doctor.finds("hook_log", "warning", "hook failed: No module named pynvml", f"tail {path}")
    path.write_text(path.read_text().replace(time.strftime("%Y"), "2020", 1))
    doctor.finds("hook_log", "ok")
    log.write(
        doctor.host.spool.directory, "job 7 Prolog: cannot start the watcher: no memory", Code.HOOK_FAILED
    )
    doctor.finds("hook_log", "warning", "cannot start the watcher", "tail ")


def test_a_forward_dir_must_be_there_closed_and_emptied(doctor):
    left = doctor.forward / "lab.1.1.n1.json"
    left.touch()
    assert doctor.finds("forward_dir", "ok")["figures"] == {"forwarded_records": 1}
    age(left, 7200)
    doctor.finds("forward_dir", "warning", "no host collects them", "enable --now gpu-accounting-flush.timer")
    left.unlink()
    doctor.forward.chmod(0o777)
    doctor.finds("forward_dir", "warning", "other users can write", f"chmod go-w {doctor.forward}")
    doctor.forward.rmdir()
    doctor.finds("forward_dir", "warning", "there is no directory", "mount it")


@as_root
def test_a_forward_dir_of_another_user_is_a_warning(doctor):
    os.chown(doctor.forward, 4242, 0)
    doctor.finds("forward_dir", "warning", "belongs to another user", f"chown root {doctor.forward}")


def systemd(doctor, unit="", state="running", **faults):
    usual = {"LoadState": "loaded", "ActiveState": "active", "UnitFileState": "enabled", "Result": "success"}
    good, bad = (" ".join(map("=".join, values.items())) for values in (usual, {**usual, **faults}))
    doctor.script(
        "path/systemctl",
        f'case "$*" in is-system-running) echo {state};;\n'
        f"show*' gpu-accounting-{unit}') printf '%s\\n' {bad};;\nshow*) printf '%s\\n' {good};; esac",
    )


@pytest.mark.parametrize(
    ("unit", "fault", "cause", "remedy"),
    [
        ("flush.timer", {"LoadState": "not-found"}, "not installed", "gpu-accounting install"),
        ("flush.timer", {"LoadState": "masked"}, "masked", "systemctl unmask gpu-accounting-flush.timer"),
        ("flush.timer", {"ActiveState": "inactive"}, "inactive", "enable --now gpu-accounting-flush.timer"),
        ("flush.timer", {"UnitFileState": "disabled"}, "after a reboot", "enable --now"),
        ("flush.service", {"Result": "exit-code"}, "last flush failed", "journalctl -u gpu-accounting-flush"),
        ("shutdown.service", {"ActiveState": "inactive"}, "a shutdown loses", "gpu-accounting-shutdown"),
    ],
)
def test_the_units_must_run_where_systemd_does(doctor, monkeypatch, unit, fault, cause, remedy):
    mount(doctor, monkeypatch, "/ tmpfs rw")
    systemd(doctor, unit, **fault)
    doctor.finds("timer", "warning", cause, remedy)


def test_the_timer_is_ok_only_when_systemd_says_so(doctor):
    systemd(doctor)
    doctor.finds("timer", "ok")
    systemd(doctor, state="offline")
    doctor.finds("timer", "skipped", "systemd does not run here")
    doctor.script("path/systemctl", "exit 1")
    doctor.finds("timer", "unknown", "does not say", "systemctl status")


def test_under_run_in_job_the_watcher_needs_its_unit(doctor):
    doctor.host.configure(node="watch = yes")
    doctor.finds("watcher", "ok", "a Prolog starts it")
    doctor.slurm(Prolog=None)
    doctor.finds("watcher", "warning", "the watcher is told of no job", "gpu-accounting install")
    doctor.slurm(PrologFlags="RunInJob")
    doctor.finds("watcher", "warning", "systemd does not run here", "gpu-accounting-watcher --wait")
    systemd(doctor, "watcher.service", ActiveState="inactive")
    doctor.finds("watcher", "warning", "RunInJob", "systemctl enable --now gpu-accounting-watcher.service")
    systemd(doctor, "watcher.service", ActiveState="activating", Result="exit-code")
    doctor.finds("watcher", "warning", "keeps failing", "journalctl -u gpu-accounting-watcher.service")
    systemd(doctor, "watcher.service", ActiveState="activating")
    expect(doctor.checks("watcher")["watcher"], "ok", "is active")
