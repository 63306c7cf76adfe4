"""gpu-report --nodes and --free, on what scontrol printed on the harness."""

import csv
import io

import pytest

from gpu_accounting.slurm import scontrol
from gpu_accounting.slurm.gres import indexes_of
from tests.support import slurmctld

PARTITIONS = "lab|up|gpu\nlab|up|cloud\nlab|down|closed\n"
both_releases = pytest.mark.parametrize("release", ["22.05", "24.11"])


def recorded(report, release="24.11", change=("", "")):
    slurmctld.install(
        report.host, nodes=slurmctld.recorded("nodes", release).replace(*change), partitions=PARTITIONS
    )


def counts(content):
    keys = ("total", "allocated", "free", "unavailable")
    return {
        (node["node"], gpu["model"]): tuple(gpu[key] for key in keys)
        for node in content["nodes"]
        for gpu in node["gpus"]
    }


@both_releases
def test_every_gpu_is_allocated_free_or_unavailable(report, release):
    recorded(report, release)
    assert report("--nodes").split("\n", 3)[3] == (
        "Node    Model    GPUs  Alloc  Free  Unavail  CPUs  Host GiB  State\n"
        "cloud1  h100        8      0     8        0     8       7.8  powered down\n"
        "cloud2  h100        8      0     0        8     0       0.0  reserved\n"
        "down1   h100        8      0     0        8     0       0.0  down\n"
        # Two whole GPUs and two with shards. Of 64,000 MiB, jobs have 13,000 and the system 4,000.
        "n1      gpu         4      4     0        0    25      45.8  mixed\n"
        "n2      a100        1      1     0        0     0       0.0  draining\n"
        "n2      1g.5gb      2      1     0        1\n"
        "n2      3g.20gb     1      0     0        1\n"
        "Total              32      6     8       18    33      53.7\n"
        "\n"
        "Model    GPUs  Alloc  Free  Unavail\n"
        "gpu         4      4     0        0\n"
        "1g.5gb      2      1     0        1\n"
        "3g.20gb     1      0     0        1\n"
        "a100        1      1     0        0\n"
        "h100       24      0     8       16\n"
        "\n"
        "Allocated includes 2 GPUs held by shards or MPS, perhaps only in part.\n"
        "The totals count 3 MIG slices as GPUs, as Slurm does.\n"
    )
    assert counts(report.json("--free")) == {("cloud1", "h100"): (8, 0, 8, 0)}


@pytest.mark.parametrize(
    ("state", "free"),
    [
        *((state, 8) for state in ("IDLE", "IDLE+PLANNED", "MIXED+COMPLETING", "IDLE+REBOOT_REQUESTED")),
        *(
            (f"IDLE+{flag}", 0)
            for flag in ("NOT_RESPONDING", "DRAIN", "MAINTENANCE", "FAIL", "POWERING_DOWN")
        ),
        ("UNKNOWN", 0),
        ("IDLE Owner=somebody(4242)", 0),
    ],
)
def test_a_node_takes_jobs_only_in_some_states(report, state, free):
    recorded(report, change=("State=IDLE+CLOUD+POWERED_DOWN ", f"State={state} "))
    assert counts(report.json("--nodes"))["cloud1", "h100"] == (8, 0, free, 8 - free)
    report("--free")
    assert report.status == (0 if free else 1)


@pytest.mark.parametrize("change", [("CPUAlloc=0", "CPUAlloc=8"), ("AllocMem=0", "AllocMem=8000")])
def test_free_gpus_beside_no_free_cpu_or_memory_can_take_no_job(report, change):
    recorded(report, change=change)
    assert "Free includes 8 GPUs with no CPU or memory left" in report("--nodes")
    assert (report("--free"), report.status) == ("No node could take a GPU job now.\n", 1)


@pytest.mark.parametrize(
    ("gres", "used", "expected"),
    [
        ("gpu:a:2(S:0),gpu:a:2(S:1),nic:1", "gpu:a:3(IDX:0-1,3),nic:1", {"a": (4, 3, 1, 0)}),
        ("gpu:4(S:0-1)", "gpu:a:1(IDX:2)", {None: (4, 1, 3, 0)}),
        ("gpu:a:no_consume:2", "gpu:a:0", {"a": (2, 0, 2, 0)}),
        ("gpu:a:2,mps:a:1K", "gpu:a:0(IDX:N/A),mps:a:50(0/512,50/512)", {"a": (2, 1, 1, 0)}),
        ("gpu:a:1,gpu:b:2", "shard:a:0(0/4),shard:b:5(4/4,1/4)", {"a": (1, 0, 1, 0), "b": (2, 2, 0, 0)}),
        ("gpu:a:2,shard:8", "gpu:a:0,shard:3", {"a": (2, None, None, 0)}),
        ("gpu:a:1,gpu:b:1", "gpu:1", {"a": (1, None, None, 0), "b": (1, None, None, 0)}),
    ],
)
def test_gres_as_sites_have_it(report, gres, used, expected):
    slurmctld.install(
        report.host, nodes=f"NodeName=n1\n   Gres={gres}\n   GresUsed={used}\n   State=MIXED Partitions=gpu\n"
    )
    assert {model: row for (_, model), row in counts(report.json("--nodes")).items()} == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-N", "n[2-3]", "--gpu-model", "G.5,3g"], [("n2", "1g.5gb"), ("n2", "3g.20gb")]),
        (["--gpu-model", "v100"], [("n1", None)]),  # a feature, since its GPUs have no type
        (["-r", "gpu,closed", "--nodelist", "n1", "-M", "lab"], [("n1", None)]),
        (["-r", "cloud"], [("cloud1", "h100"), ("cloud2", "h100"), ("down1", "h100")]),
        (["-N", "cpu1"], []),
    ],
)
def test_filters(report, options, expected):
    recorded(report)
    assert list(counts(report.json("--nodes", *options))) == expected
    assert report.status == (0 if expected else 1)


def test_a_node_is_closed_only_if_every_partition_asked_about_is(report):
    recorded(report)
    states = [
        report.json("--nodes", "-N", "n1", "-r", r)["nodes"][0]["state"] for r in ("closed", "closed,gpu")
    ]
    assert states == ["partition down", "mixed"]


def test_several_clusters_are_told_apart_and_summed(report):
    recorded(report)
    (report.host.directory / "bin/sinfo.txt").write_text("lab|up|cloud\nfar|up|cloud\n")
    content = report.json("--free", "-M", "all")
    assert ([node["cluster"] for node in content["nodes"]], content["total"]["free"]) == (["lab", "far"], 16)


def test_every_format_has_the_figures(report):
    recorded(report)
    rows = list(csv.DictReader(io.StringIO(report("--nodes", "--format", "csv"))))
    assert sum(int(row["total"]) for row in rows) == 32
    assert rows[-1]["reason"].startswith("ECC errors, State=IDLE [root@")
    assert "| cloud1 | h100 | 8 | 0 | 8 | 0 | 8 | 7.8 |" in report("--nodes", "--format", "markdown")
    assert "<td>powered down</td>" in report("--free", "--format", "html")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--nodes -r gpus", "there is no partition 'gpus'; choose from closed, cloud, gpu"),
        ("--nodes -N m[1-2]", "there is no node m[1-2]"),
        ("--free -u alice", "--user does not go with --free"),
        ("--nodes --live", "--nodes does not go with --live"),
        ("--live -M far", "--clusters does not go with --live"),
        ("--once", "--once goes with --live"),
        ("--live --interval nan", "--interval takes a number"),
        ("--live --format html", "add --once"),
    ],
)
def test_what_cannot_be_meant_is_refused(report, options, message):
    recorded(report)
    assert (report(*options.split()), report.status) == ("", 2)
    assert message in report.errors


def test_without_slurm_the_command_is_named(report):
    report.host.environment["PATH"] = "/nowhere"
    assert (report("--nodes"), report.status) == ("", 3)
    assert "cannot run sinfo: it is not on PATH" in report.errors


@pytest.mark.parametrize(("release", "on_n1"), [("22.05", 1), ("24.11", 3)])
def test_a_name_that_looks_like_an_allocation_is_not_taken_for_one(release, on_n1):
    name = "x\n   JOB_GRES=gpu:1\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:7)\n   y"
    places = scontrol.read_places(slurmctld.recorded("job", release), 5, name)
    assert {node: indexes_of(held) for node, held in places.items()} == {"n1": [on_n1], "n2": [0]}


@pytest.mark.parametrize("field", ["QOS=normal", "Command=(null)"])
def test_other_text_that_looks_like_an_allocation_leaves_it_unknown(field):
    forged = f"{field}\n   JOB_GRES=gpu:1\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:2)\n  "
    text = slurmctld.recorded("job", "24.11").replace(field, forged)
    name = text.partition("JobName=")[2].partition("\n   UserId")[0]
    assert scontrol.read_places(text, 5, name) == {}


def test_a_nodes_comment_is_no_node():
    text = "NodeName=n1\n   Comment=as on\nNodeName=n2 Gres=gpu:8\n\nNodeName=n3\n"
    assert [node.name for node in scontrol.read_nodes(text)] == ["n1", "n3"]


def test_free_names_the_nodes_that_it_cannot_judge(report):
    slurmctld.install(report.host, nodes="NodeName=n1 Gres=gpu:2 GresUsed=shard:3 State=MIXED Partitions=gpu")
    assert report("--free").splitlines() == [
        "Slurm does not say which GPUs of n1 are in use.",
        "No other node could take a GPU job now.",
    ]


def test_min_memory_goes_by_the_gpus_own_memory_and_names_those_of_unknown_size(report):
    recorded(report)
    report.site("[GPUS]\nh100 = 80\n")
    found = report.json("--nodes", "--min-memory", "20G")
    assert [(one["model"], one["total"]) for one in found["models"]] == [("3g.20gb", 1), ("h100", 24)]
    assert "does not give their memory: a100, gpu" in " ".join(report.errors.split())
    assert "GPU GiB" in report("--free", "--min-memory", "40960M")
    report("--free", "--min-memory", "81G")
    assert report.status == 1
