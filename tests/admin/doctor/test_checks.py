"""The doctor as a whole: what applies where, its output and exit status, and that it cannot hang."""

import json
import os
import re
import signal
import subprocess
import time

import pytest
from harness.standin import Gpu

from gpu_accounting.admin.doctor import checks
from gpu_accounting.slurm import conf
from gpu_accounting.system import proc
from tests.support import samples
from tests.support.doctor import expect
from tests.support.host import BIN
from tests.support.server import PROJECT
from tests.support.slurmdb import PASSWORD

GPUS = {"driver", "accounting", "persistence", "mig", "pid_namespace", "gres"}
SLURM = {"slurm_conf", "prolog_flags", "storage", "hooks", "hook_order"}
SPOOL = {"state_dir", "spool", "reboot", "hook_log"}
DATABASE = {"login", "schema", "grants", "clock", "isolation"}


def ran(found):
    assert {check["status"] for check in found.values()} <= {"ok", "skipped"}, found
    return {name for name, check in found.items() if check["status"] == "ok"}


def tree(directory):
    paths = [directory, *(path for path in directory.rglob("*") if "nvml" not in path.parts)]
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_size) for path in paths}


def test_a_fresh_gpu_node_is_ok_and_nothing_on_it_is_changed(doctor, node, db):
    driver = node.fit(Gpu(), Gpu())
    before = tree(node.directory)
    found = doctor.checks()
    assert ran(found) == {"config", "permissions", "hook_timeout", *SLURM, *GPUS, *SPOOL, *DATABASE}
    assert (doctor.status, PASSWORD in str(found)) == (0, False)
    expect(found["accounting"], "ok", "off on GPUs 0, 1 until a hook switches it on")
    assert tree(node.directory) == before
    assert {call for call in driver.calls() if "Get" not in call} == {"nvmlInit"}


@pytest.mark.parametrize("form", ["table", "json", "prometheus"])
def test_no_format_shows_the_password(doctor, db, form):
    shown = doctor.run("--format", form, "--only", "config,login,grants")
    assert "login" in shown
    assert PASSWORD in doctor.host.config.read_text()
    assert PASSWORD not in shown + doctor.errors


def test_a_spool_with_records_is_left_as_it_is(doctor):
    doctor.host.spool.add(samples.record())
    (doctor.forward / "lab.1.1.n2.json").write_text("{}")
    before = tree(doctor.directory)
    assert ran(doctor.checks("spool,reboot,forward_dir,permissions,hook_log,state_dir"))
    assert tree(doctor.directory) == before


@pytest.mark.parametrize(
    ("name", "role", "more"), [("login1", "not a node", set()), ("cpu1", "node without", {"permissions"})]
)
def test_a_host_without_gpus_needs_no_configuration(doctor, name, role, more):
    doctor.on(name)
    doctor.host.config.unlink()
    assert ran(doctor.checks()) == SLURM | more
    assert doctor.run().startswith(f"OK: {name} ({role}")
    assert doctor.status == 0


def test_a_forwarding_node_checks_its_directory_and_no_database(doctor):
    assert ran(doctor.checks("", "--skip", ",".join(GPUS))) == {
        *("config", "permissions", "hook_timeout", "forward_dir"),
        *SLURM,
        *SPOOL,
    }


def test_the_collecting_host_checks_the_database_and_its_spool(doctor, db):
    doctor.on("ctl")
    doctor.host.configure(db.settings(), f"forward_dir = {doctor.forward}")
    doctor.finds("timer", "warning", "nothing collects records", "crontab -e")
    doctor.script("path/crontab", "echo '*/5 * * * * /usr/bin/gpu-accounting flush'")
    assert ran(doctor.checks()) == {
        "config",
        "permissions",
        "forward_dir",
        "timer",
        *SLURM,
        *SPOOL,
        *DATABASE,
    }


def test_a_user_who_cannot_read_the_configuration_gets_the_rest_and_no_ok(doctor, node):
    node.fit(Gpu(), Gpu())
    node.config.chmod(0)
    powerless = [] if os.geteuid() else ["/usr/bin/setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    command = [*powerless, BIN / "gpu-accounting", "doctor", "--format=json"]
    done = subprocess.run(command, env=node.environment, capture_output=True)
    found = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    expect(found.pop("config"), "unknown", "permission denied", "sudo gpu-accounting doctor")
    expect(found["login"], "skipped", "the configuration cannot be read")
    assert (ran(found), done.returncode) == ({"permissions", *SLURM, *GPUS} - {"accounting"}, 3)


def test_a_named_configuration_that_is_absent_is_unknown(doctor):
    doctor.on("login1")
    doctor.finds("config", "unknown", "cannot read /no/such.conf", "--config", "--config", "/no/such.conf")


def test_a_node_is_known_by_its_host_name_or_by_the_option(doctor):
    del doctor.host.environment["SLURMD_NODENAME"]
    doctor.slurm(f"NodeName=g[6-7] NodeHostname=other,{os.uname().nodename} Gres=gpu:1")
    assert doctor.run("--only", "hooks").startswith("OK: g7 (GPU node")
    assert doctor.run("--only", "hooks", "--node", "cpu1").startswith("OK: cpu1 (node without")
    assert doctor.run("--only", "hooks", "--node", "cloud7").startswith("OK: cloud7 (node,")


def test_a_dynamic_node_is_known_by_its_slurmd(doctor, monkeypatch):
    doctor.on("cloud7")
    doctor.slurm(Epilog="/gone")
    monkeypatch.setattr(proc, "ROOT", doctor.directory / "proc")
    status = doctor.directory / "proc/9/status"
    status.parent.mkdir(parents=True)
    status.write_text("Name:\tslurmd\nUid:\t1000\t1000\nNSpid:\t9\n")
    doctor.finds("hooks", "skipped")
    status.write_text("Name:\tslurmd-wlm\nUid:\t0\t0\nNSpid:\t9\n")
    doctor.finds("hooks", "critical", "Slurm drains this node", "put it back")


def test_under_configless_slurm_a_node_reads_the_cache(doctor, monkeypatch):
    doctor.slurm(Prolog="bin/record_gpu_usage", PrologFlags=None)
    monkeypatch.setattr(conf, "CONFIGLESS", doctor.host.environment.pop("SLURM_CONF"))
    monkeypatch.setattr(conf, "slurm_conf_path", lambda _: str(doctor.directory / "absent/slurm.conf"))
    doctor.finds("hooks", "ok", str(doctor.host.front))
    doctor.finds("prolog_flags", "ok", "Alloc", "in slurm.conf on the controller, set PrologFlags=Alloc")


def test_without_a_slurm_conf_scontrol_is_asked(doctor):
    doctor.slurm_conf.unlink()
    doctor.on("login1")
    doctor.finds("slurm_conf", "unknown", "scontrol show config does not answer", "SLURM_CONF=")
    doctor.finds("hooks", "skipped", "cannot be read")
    front = doctor.host.front
    shown = f"ClusterName = lab\nEpilog[0]   = {front}\nProlog = {front}\nPrologFlags = (null)"
    doctor.script("path/scontrol", f"echo '{shown}'")
    doctor.finds("slurm_conf", "ok", "cluster lab, by scontrol show config")
    doctor.finds("hooks", "ok", str(doctor.host.front))
    doctor.finds("prolog_flags", "ok", "Alloc", "on the controller, set PrologFlags=Alloc;")


def test_a_slurm_that_was_built_with_another_prefix_says_where_its_file_is(doctor, monkeypatch):
    monkeypatch.setattr(conf, "slurm_conf_path", lambda _: str(doctor.directory / "absent/slurm.conf"))
    monkeypatch.setattr(conf, "CONFIGLESS", str(doctor.directory / "absent/cache.conf"))
    doctor.script("path/scontrol", f"echo 'SLURM_CONF  = {doctor.host.environment.pop('SLURM_CONF')}'")
    assert doctor.run("--only", "slurm_conf").startswith("OK: n1 (GPU node")


def test_the_table_starts_with_one_line_that_names_the_worst(doctor):
    doctor.slurm(Epilog='"/no|such\x1b[2J"', PrologFlags=None, AccountingStorageTRES=None)
    output = doctor.run("--only", "hooks,storage", "--only", "Prolog-Flags")
    first, blank, *_ = output.splitlines()
    assert first.startswith(
        "CRITICAL: n1 (GPU node, forwarding): 1 critical, 1 warning, 1 ok; hooks: the Epilog"
    )
    assert (blank, doctor.status) == ("", 2)
    assert re.search(r"(?m)^WARNING +storage +AccountingStorageTRES lacks", output)
    assert re.search(r"(?m)^ok +prolog_flags .*\n +tip: while no job runs", output)
    assert (
        f"fix: in {doctor.slurm_conf}, set AccountingStorageTRES=gres/gpu; scontrol reconfigure\n" in output
    )
    assert not {"|", "\x1b"} & set(output)


def test_prometheus_gets_a_gauge_for_each_check_that_ran_and_each_figure(doctor):
    doctor.slurm(AccountingStorageTRES=None)
    doctor.host.spool.add(samples.record())
    output = doctor.run("--format", "prometheus", "--only", "storage,spool,login")
    gauge = r"# HELP (\w+) [^\n\\]+\n# TYPE \1 gauge\n(?:\1(?:\{check=\"\w+\"\})? -?[0-9.]+\n)+"
    assert re.fullmatch(f"(?:{gauge})+", output)
    values = dict(re.findall(r"(?m)^gpu_accounting_doctor_(\S+) (\S+)$", output))
    assert abs(int(values.pop("last_run_timestamp_seconds")) - time.time()) < 600
    assert int(values.pop("oldest_waiting_seconds")) < 600
    assert values == {
        "status": "1",
        'check_status{check="storage"}': "1",
        'check_status{check="spool"}': "0",
        "waiting_records": "1",
        "set_aside_records": "0",
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--bogus", "No such option"),
        ("--format xml", "'xml' is not one of"),
        ("--timeout 0", "--timeout"),
        ("--only hook", "there is no check 'hook'; the checks are config,"),
        ("--only gres --skip gres", "no check to run"),
    ],
)
def test_wrong_usage_is_unknown_and_not_critical(doctor, arguments, words):
    assert doctor.run(*arguments.split()) == ""
    assert doctor.status == 3
    assert words in doctor.errors


@pytest.mark.parametrize("how", ["exception", "signal"])
def test_a_crash_costs_one_check(doctor, monkeypatch, how):
    def storage(_):
        if how == "signal":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError(PASSWORD)

    groups = [[storage if one.__name__ == "storage" else one for one in group] for group in checks.GROUPS]
    monkeypatch.setattr(checks, "GROUPS", groups)
    found = doctor.checks(",".join(SLURM))
    assert PASSWORD not in json.dumps(found)
    cause = "its process crashed" if how == "signal" else "internal error: ValueError at test_checks.py"
    expect(found.pop("storage"), "unknown", cause, "")
    assert (ran(found), doctor.status) == (SLURM - {"storage"}, 3)


def test_a_dead_mount_and_a_frozen_database_cost_only_their_checks(doctor, db, monkeypatch):
    doctor.host.configure(db.settings(), f"forward_dir = {doctor.forward}")
    real = os.stat
    monkeypatch.setattr(
        os,
        "stat",
        lambda path, **more: time.sleep(3600) if path == str(doctor.forward) else real(path, **more),
    )
    with db.server.frozen():
        found = doctor.checks("forward_dir,login,clock,spool,hooks", "--timeout", 2)
    for name in "forward_dir", "login":
        expect(found.pop(name), "unknown", "no answer within 2 s", f"--only {name} --timeout")
    expect(found.pop("clock"), "unknown", "held up by login", "--only clock")
    assert (ran(found), doctor.status) == ({"spool", "hooks"}, 3)


def test_a_slurm_conf_that_never_opens_is_unknown(doctor):
    doctor.slurm_conf.unlink()
    os.mkfifo(doctor.slurm_conf)
    doctor.finds("config", "unknown", "took more than 1 s", "ls -lL", "--timeout", 1)


def test_the_manual_lists_every_check():
    assert re.findall(r"(?m)^\| `(\w+)` \|", (PROJECT / "docs/admins/doctor.md").read_text()) == checks.NAMES
