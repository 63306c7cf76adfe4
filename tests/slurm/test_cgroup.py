"""From a pid to its job, on made-up /proc trees: the harness has no cgroups."""

import pytest

from gpu_accounting.slurm.cgroup import NOBODY, Owner, owner_of

SCOPE = "0::/system.slice/slurmstepd.scope"


@pytest.fixture(autouse=True)
def made_up_proc(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_accounting.system.proc.ROOT", tmp_path)


def process(
    proc, pid, cgroup="0::/init.scope", parent=0, name="python", uids="1000 1000 1000 1000", title=""
):
    directory = proc / str(pid)
    directory.mkdir()
    (directory / "cgroup").write_text(cgroup + "\n")
    (directory / "status").write_text(f"Name:\t{name}\nPPid:\t{parent}\nUid:\t{uids}\n")
    (directory / "cmdline").write_text(title + "\0")
    (directory / "environ").write_text("SLURM_JOB_ID=666\0")


@pytest.mark.parametrize(
    ("cgroup", "owner"),
    [
        (
            "5:memory:/slurm/uid_1000/job_77\n4:freezer:/slurm/uid_1000/job_77/step_batch",
            Owner(77, None, "batch"),
        ),
        ("3:cpu,cpuacct:/slurm_n1/uid_1000/job_77/step_3/task_0", Owner(77, None, "3")),
        (f"{SCOPE}/job_77/step_0/user/task_1", Owner(77, None, "0")),
        ("0::/system.slice/n1_slurmstepd.scope/job_77/step_extern/user/task_0", Owner(77, None, "extern")),
        ("0::/kubepods/pod1/system.slice/slurmstepd.scope/job_77/step_0/user", Owner(77, None, "0")),
        (f"{SCOPE}/s0000000000011/step_0/user/task_0", Owner(None, 33, "0")),
        (f"{SCOPE}/job_77/step_0/user/task_0/slurmstepd.scope/job_666/step_1", Owner(77, None, "0")),
        ("0::/user.slice/user-1000.slice/user@1000.service/slurmstepd.scope/job_666/step_0", NOBODY),
        (f"{SCOPE}/system", NOBODY),
        ("0::/system.slice/docker-job_666.scope", NOBODY),
    ],
)
def test_a_cgroup_that_slurm_made_names_the_job(tmp_path, cgroup, owner):
    process(tmp_path, 10, cgroup)
    assert owner_of(10) == owner


def test_without_cgroups_the_nearest_slurmstepd_that_root_started_names_it(tmp_path):
    process(tmp_path, 2, name="slurmstepd", uids="0 0 0 0", title="slurmstepd: [77.batch]")
    process(tmp_path, 3, parent=2, name="slurmstepd", title="slurmstepd: [666.0]")
    process(tmp_path, 4, parent=3, name="slurmstepd", uids="1000 0 0 0", title="slurmstepd: [666.0]")
    process(tmp_path, 5, parent=4)
    assert owner_of(5) == Owner(77, None, "batch")


def test_a_process_that_has_gone_is_unknown_and_not_nobodys(tmp_path):
    process(tmp_path, 5, parent=4)
    assert owner_of(5) is owner_of(6) is None
