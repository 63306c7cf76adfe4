"""The one way to run a Slurm command. A script stands for squeue."""

import pytest

from gpu_accounting.errors import Code, SourceError
from gpu_accounting.slurm import commands


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "squeue").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "squeue").chmod(0o755)

    return install


def test_a_users_defaults_do_not_reach_the_command_but_the_way_to_slurm_does(squeue, monkeypatch):
    squeue('echo "$SQUEUE_USERS,$SLURM_CLUSTERS,$SLURM_CONF,$SLURM_TIME_FORMAT"')
    for name in ("SQUEUE_USERS", "SLURM_CLUSTERS", "SLURM_CONF", "SLURM_TIME_FORMAT"):
        monkeypatch.setenv(name, "theirs")
    assert commands.ask("squeue") == ",,theirs,%s\n"
    assert commands.ask("squeue", users_cluster=True) == ",theirs,theirs,%s\n"


@pytest.mark.parametrize(
    ("script", "code", "cause"),
    [
        (None, Code.NOT_INSTALLED, "cannot run squeue: it is not on PATH"),
        ("exec /bin/sleep 60", Code.TIMEOUT, "squeue did not answer within 1 s"),
        ("echo 'squeue: error: No munge.' >&2; exit 1", Code.SOURCE_FAILED, "squeue failed: No munge"),
        ("echo 'Invalid job id' >&2; exit 1", Code.UNKNOWN_TO_SLURM, "squeue failed: Invalid job id"),
        ("exit 9", Code.SOURCE_FAILED, "squeue failed: exit status 9"),
    ],
)
def test_a_failure_has_a_code_a_cause_and_a_remedy(squeue, script, code, cause):
    if script:
        squeue(script)
    with pytest.raises(SourceError) as raised:
        commands.ask("squeue", seconds=1 if code is Code.TIMEOUT else 60)
    assert (raised.value.code, raised.value.cause) == (code, cause)
    assert raised.value.remedy
