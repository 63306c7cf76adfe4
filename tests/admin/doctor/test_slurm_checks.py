"""The doctor's checks of slurm.conf and the hooks, each with its fault planted."""

import os

import pytest

from gpu_accounting.admin.install import hook
from gpu_accounting.admin.install.plan import Plan
from gpu_accounting.slurm.hook_scripts import INSTALLED
from gpu_accounting.system.rootfs import RootFs
from tests.support.doctor import expect
from tests.support.server import PROJECT


@pytest.fixture
def iu(doctor):
    return doctor.script("iu/record_gpu_usage", (PROJECT / "tests/support/iu_epilog").read_text())


def release(doctor, version):
    doctor.script("path/slurmd", f"echo slurm {version}")


@pytest.mark.parametrize(
    ("name", "remedy"), [("n1", "gpu-accounting install"), ("cpu1", "install --hook-only")]
)
def test_a_missing_hook_is_critical_on_every_node(doctor, name, remedy):
    doctor.on(name)
    doctor.host.front.unlink()
    doctor.finds(
        "hooks", "critical", f"{doctor.host.front} does not exist, so Slurm drains this node", remedy
    )


def test_a_login_host_need_not_have_the_nodes_scripts(doctor):
    doctor.on("login1")
    doctor.host.front.unlink()
    doctor.finds("hooks", "skipped", "run doctor on one")
    doctor.slurm(Epilog=None)
    doctor.finds(
        "hooks", "critical", "no Epilog runs gpu-accounting's record_gpu_usage", "gpu-accounting install"
    )


def test_a_hook_that_cannot_run_is_critical(doctor):
    doctor.host.front.chmod(0o644)
    doctor.finds("hooks", "critical", "is not executable", f"chmod 755 {doctor.host.front}")
    doctor.host.front.chmod(0o755)
    doctor.slurm(Prolog=[doctor.directory / "empty.d/*", doctor.host.front])
    doctor.finds("hooks", "critical", "empty.d/* does not exist", "remove Prolog=")
    doctor.script("site", "").write_text("echo no first line\n")
    doctor.slurm(Prolog=[doctor.directory / "site", doctor.host.front])
    doctor.finds("hooks", "critical", "has no #! line that names a program, so Slurm drains", "first line")


def test_a_hook_with_crlf_is_critical_until_the_remedy_is_run(doctor):
    doctor.host.front.write_bytes(doctor.host.front.read_bytes().replace(b"\n", b"\r\n"))
    [result] = doctor.finds("hooks", "critical", "no #! line that names a program", "sed -i")["results"][:1]
    assert os.system(result["remedy"].partition(": ")[2]) == 0
    doctor.finds("hooks", "ok")


def test_a_hook_whose_python_is_gone_is_critical(doctor):
    doctor.script("bin/gpu-accounting-hook", "#!/gone/python3.9\n")
    doctor.finds(
        "hooks", "critical", "needs /gone/python3.9, which is gone", "install the gpu-accounting package"
    )


def test_no_epilog_is_critical_and_no_prolog_a_warning(doctor):
    doctor.slurm(Epilog=None)
    doctor.finds("hooks", "critical", "no job is recorded", "gpu-accounting install prints the Epilog= line")
    doctor.slurm(Prolog=None)
    doctor.finds("hooks", "warning", "energy is unknown", "prints the Prolog= line")


def test_old_releases_use_one_line_and_need_an_absolute_path(doctor):
    doctor.slurm(Epilog=[doctor.host.front, doctor.script("site", "true")], Prolog="bin/record_gpu_usage")
    release(doctor, "24.05.1")
    doctor.finds("hooks", "ok")
    release(doctor, "23.11.4")
    doctor.finds("hooks", "critical", "only the last Epilog= line", "gpu-accounting install")
    release(doctor, "23.02.7")
    doctor.finds("hooks", "critical", "not an absolute path", f"set Prolog={doctor.host.front}")


def test_the_iu_script_is_told_from_ours_though_it_has_our_name(doctor, iu):
    doctor.slurm(Epilog=iu)
    doctor.finds("hooks", "critical", "no Epilog runs gpu-accounting's", "gpu-accounting install")
    doctor.slurm(Epilog=[iu, doctor.host.front])
    doctor.finds("hooks", "critical", f"{iu}, which clears the driver's records before", "take it out")
    doctor.slurm(Epilog=doctor.script("site", f"{doctor.host.front}\n{iu}"))
    doctor.finds("hooks", "warning", f"Indiana University's script, {iu}", "take it out")
    plain = iu.rename(iu.with_name("gpu.py"))
    plain.chmod(0o644)
    doctor.slurm(Epilog=doctor.script("site", f"python3 {plain}\n{doctor.host.front}"))
    doctor.finds("hooks", "critical", f"{plain}, which clears", "take it out")


@pytest.mark.parametrize(
    "text",
    [
        "{bin}/record_gpu_usage",
        '[ -x "{bin}/record_gpu_usage" ] && "{bin}/record_gpu_usage" || true',
        '"$(dirname "$0")"/record_gpu_usage',
        "run-parts {directory}/hooks.d",
        "for one in {directory}/hooks.d/*; do $one; done",
        "{directory}/hooks.d/50-gpu",
        ". {directory}/common.sh",
    ],
)
def test_a_sites_script_that_calls_ours_counts(doctor, text):
    (doctor.directory / "hooks.d").mkdir()
    (doctor.directory / "hooks.d/50-gpu").symlink_to(doctor.host.front)
    (doctor.directory / "common.sh").write_text(f"{doctor.host.front}\n")
    text = text.format(bin=doctor.host.front.parent, directory=doctor.directory)
    doctor.slurm(Epilog=doctor.script("bin/site", f"# nvidia-smi -caa\n{text}\nnvidia-smi -caa"))
    assert [check["status"] for check in doctor.checks("hooks,hook_order").values()] == ["ok", "ok"]


def test_a_call_that_is_commented_out_or_leads_nowhere_does_not_count(doctor):
    doctor.slurm(Epilog=doctor.script("site", f"# {doctor.host.front}\nrm -rf {doctor.host.front.parent}/*"))
    doctor.finds("hooks", "critical", "no Epilog runs gpu-accounting's", "gpu-accounting install")
    doctor.slurm(Epilog=doctor.script("site", "/gone/record_gpu_usage"))
    [_, second] = doctor.finds("hooks", "critical", "no Epilog runs gpu-accounting's", "")["results"]
    assert "calls /gone/record_gpu_usage, which does not exist" in second["message"]


def test_a_call_through_a_variable_is_neither_taken_for_ours_nor_critical(doctor):
    doctor.slurm(Epilog=doctor.script("site", "$TOOLS/record_gpu_usage"))
    doctor.finds("hooks", "unknown", "cannot be found from here", "by its whole path")


def test_the_hook_that_install_writes_counts_until_it_is_uninstalled(doctor):
    def apply(step, *arguments):
        plan = Plan()
        step(RootFs(str(doctor.directory)), *arguments, plan)
        for change in plan.changes:
            change.make()

    commands = doctor.host.front.parent.rename(doctor.directory / "my bin")
    doctor.slurm(Prolog=f"{doctor.directory}{INSTALLED}", Epilog=f"{doctor.directory}{INSTALLED}")
    apply(hook.set_up, str(commands))
    doctor.finds("hooks", "ok", f"{commands}/record_gpu_usage")
    apply(hook.take_down)
    doctor.finds("hooks", "critical", "no job is recorded", "gpu-accounting install")


def test_ours_belongs_last_among_prologs_and_first_among_epilogs(doctor):
    ours, site = doctor.host.front, doctor.script("site", "true")
    doctor.slurm(Prolog=[site, ours], Epilog=[ours, site])
    doctor.finds("hook_order", "ok")
    doctor.slurm(Prolog=[ours, site])
    doctor.finds(
        "hook_order",
        "warning",
        f"{site} runs after gpu-accounting's Prolog",
        f"Prolog={ours} the last Prolog= line",
    )
    doctor.slurm(Epilog=[site, ours])
    doctor.finds(
        "hook_order", "warning", f"{site} runs before gpu-accounting's Epilog", "the first Epilog= line"
    )


@pytest.mark.parametrize(("key", "name"), [("Epilog", "00-a.sh"), ("Prolog", "90-gpu.sh")])
def test_a_glob_runs_in_reverse_and_the_remedy_mends_its_order(doctor, key, name):
    site = doctor.script("hooks.d/00-clean.sh", "true")
    site.with_name(name).symlink_to(doctor.host.front)
    doctor.slurm(**{key: site.with_name("*.sh")})
    [result] = doctor.finds("hook_order", "warning", f"{site} runs", f"mv {site.with_name(name)} ")["results"]
    assert os.system(result["remedy"]) == 0
    doctor.finds("hook_order", "ok")


@pytest.mark.parametrize("command", ["nvidia-smi -caa", "/usr/bin/nvidia-smi -i 0 -r", "nvidia-smi -am 0"])
def test_clearing_the_records_before_our_epilog_is_critical(doctor, command):
    site = doctor.script("site", f"{command}\n{doctor.host.front}")
    doctor.slurm(Epilog=site)
    doctor.finds("hook_order", "critical", f"{site} clears", f"in {site}, call record_gpu_usage first")
    doctor.slurm(Prolog=site)
    doctor.finds("hook_order", "ok")
    doctor.slurm(Prolog=site, Epilog=site)
    doctor.finds("hook_order", "warning", "unless a condition", "call record_gpu_usage first")


def test_a_timeout_within_our_deadline_is_critical(doctor):
    doctor.slurm(PrologEpilogTimeout=6)
    doctor.finds("hook_timeout", "ok")
    doctor.slurm(PrologEpilogTimeout=60, EpilogTimeout=5)
    doctor.finds("hook_timeout", "critical", "EpilogTimeout=5 is within", "set EpilogTimeout=30")


def test_run_in_job_needs_something_else_to_flush(doctor):
    doctor.slurm(PrologFlags="RunInJob")
    doctor.script("path/crontab", "echo '# */5 * * * * /usr/bin/gpu-accounting flush'")
    doctor.finds("prolog_flags", "warning", "an Epilog starts no flush", "crontab -e")
    doctor.script("path/crontab", "echo '*/5 * * * * /usr/bin/gpu-accounting flush'")
    doctor.finds("prolog_flags", "ok")


def test_alloc_is_advised_for_a_time_when_no_job_runs(doctor):
    doctor.slurm(PrologFlags="DeferBatch")
    remedy = f"while no job runs: in {doctor.slurm_conf}, set PrologFlags=DeferBatch,Alloc"
    doctor.finds("prolog_flags", "ok", "energy counts only from a node's first step", remedy)
    doctor.slurm(PrologFlags="x11,contain")
    doctor.finds("prolog_flags", "ok")


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        (
            {"AccountingStorageTRES": None},
            ("warning", "lacks gres/gpu", "set AccountingStorageTRES=gres/gpu;"),
        ),
        ({"GresTypes": "gpu,shard"}, ("warning", "lacks gres/shard", "TRES=gres/gpu,gres/shard;")),
        ({"AccountingStorageEnforce": "limits,nojobs"}, ("critical", "nojobs", "take nojobs out")),
        ({"AccountingStorageType": "accounting_storage/none"}, ("critical", "no row", "storage/slurmdbd")),
    ],
)
def test_slurm_must_store_jobs_and_their_gpus(doctor, settings, found):
    doctor.slurm(**settings)
    expect(doctor.checks("storage")["storage"], *found)
