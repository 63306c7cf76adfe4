"""What a live view makes of a reading, and how readings travel."""

import os
import subprocess

import pytest
from harness.standin import Gpu

from gpu_accounting.live import job_view, node_view, srun
from gpu_accounting.model.readings import Identity, Process
from gpu_accounting.model.record import GpuRecord, Record
from gpu_accounting.node import live_protocol
from gpu_accounting.node.live_protocol import NO_JOB, Holder, NodeReading, Now
from gpu_accounting.slurm.gres import read_gres
from gpu_accounting.slurm.squeue import QueuedJob
from tests.support import slurmctld
from tests.support.samples import run


@pytest.mark.parametrize(
    ("owners", "expected"),
    [
        ([7, 7], (90, 200)),
        ([7, 8], (None, 100)),
        ([7, NO_JOB], (None, 100)),
        ([8], (0, 0)),
        ([7, None], (None, None)),
        ([], (None, None)),  # somebody works there whom the driver does not show
    ],
)
def test_a_shard_job_is_shown_only_what_is_its_own(owners, expected):
    whole = Now(90, 999, 60, 300, tuple(Holder(pid, owner, 100) for pid, owner in enumerate(owners)))
    assert job_view.own_part(whole, 7, is_mps=False)[:4] == (*expected, 60, None)
    assert job_view.own_part(whole, 7, is_mps=True)[:4] == (None, None, 60, None)


@pytest.mark.parametrize(
    ("index", "utilization", "owners", "complete", "expected"),
    [
        (0, 50, [1234], True, (True, ["1234"], None)),
        (0, 0, [1234], True, (True, ["1234"], "idle")),
        (0, 50, [1234, NO_JOB], True, (True, ["1234"], "no_job")),
        (0, 50, [None], True, (True, ["1234"], None)),
        (1, 50, [99], True, (True, [], None)),  # PrivateData hides its job
        (2, 0, [], True, (False, [], None)),
        (2, 0, [None], True, (False, [], "no_job")),
        (2, 50, [1234], True, (False, [], "wrong_job")),
        (2, 50, [99], False, (None, [], None)),
        (None, None, [1234], True, (True, ["1234"], None)),  # a slice
    ],
)
def test_what_a_nodes_gpu_is_marked_as(index, utilization, owners, complete, expected):
    now = Now(utilization, holders=tuple(Holder(1, owner, 1) for owner in owners), gres_index=index)
    held = QueuedJob(run().last, 0, {"n1": read_gres("gpu:1(IDX:0)")})
    seen = NodeReading(Record("", 0, "n1", 0, (GpuRecord(Identity(0), None),)), (now,))
    [row] = node_view.frame(seen, node_view.Allocations([held], [0, 1], complete)).rows
    assert (row["allocated"], row["jobs"], row["mark"]) == expected


def test_long_readings_survive_being_mingled_with_others_and_with_noise():
    processes = tuple(Process(pid, 1, 2, 3, 4, 5) for pid in range(500))
    sent = [
        NodeReading(
            Record("", 7, node, 1.5, (GpuRecord(Identity(0), processes),)),
            (Now(1, holders=(Holder(1, 2, 3),)),),
        )
        for node in ("n1", "n2")
    ]
    lines = [
        line for pair in zip(*map(live_protocol.encode, sent)) for line in (*pair, b"from a TaskProlog\n")
    ]
    assert max(map(len, lines)) < 1024
    output, decoder = b"".join(lines), live_protocol.Decoder(["n1", "n2"])
    assert [one for at in range(0, len(output), 999) for one in decoder.feed(output[at : at + 999])] == sent
    assert live_protocol.Decoder(["n1", "n2"]).feed(b"".join(lines[1:])) == sent[1:]
    assert live_protocol.Decoder(["n1"]).feed(output) == sent[:1]
    assert (
        live_protocol.Decoder(["n1"]).feed(b"".join(live_protocol.encode(sent[1])).replace(b" n2 ", b" n1 "))
        == []
    )


@pytest.mark.parametrize(("gres", "promised"), [("gpu:1(IDX:0)", True), ("shard:2(2/4)", False)])
def test_energy_is_promised_only_to_a_job_that_will_have_it(node, gres, promised):
    node.fit(Gpu(accounting=True))
    slurmctld.install(node, slurmctld.job(7, gres))
    done = node.run("gpu-report", "--job", 7, SLURM_JOB_ID="7", SLURMD_NODENAME="n1")
    assert (done.returncode, "Its energy is recorded" in done.stdout) == (0, promised)


def test_a_node_whose_reader_has_ended_says_so_and_is_not_waited_for():
    decoder = live_protocol.Decoder(["n1", "n2"])
    variables = {"SLURMD_NODENAME": "n2", "PATH": "/nowhere"}
    done = subprocess.run(
        ["/bin/sh", "-c", srun._SCRIPT, "sh", "/nowhere"], env=variables, capture_output=True
    )
    assert (done.returncode, decoder.feed(done.stdout), decoder.gone) == (0, [], {"n2"})


def test_roots_srun_has_the_owners_rights_and_none_of_roots_secrets(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": "/bin", "SLURM_JWT": "secret", "MYSQL_PWD": "secret"})
    assert srun._as_user(1) == {
        "env": {"PATH": "/bin"},
        "cwd": "/",
        "user": 1,
        "group": 1,
        "extra_groups": [1],
    }


def test_a_node_asks_once_where_a_jobs_gpus_are_and_calls_no_unplaced_job_a_trespasser(host, monkeypatch):
    line, details = slurmctld.job(7)
    nodes = "NodeName=n1 GresUsed=gpu:a100:1(IDX:0)"
    slurmctld.install(host, (line, details), nodes=nodes)
    monkeypatch.setenv("PATH", host.environment["PATH"])
    first = node_view._allocations("n1", [])
    slurmctld.install(host, (line, ""), nodes=nodes)
    assert [list(one.places) for one in node_view._allocations("n1", first.jobs).jobs] == [["n1"]]
    assert node_view._allocations("n1", [])[:2] == ([], [0])
