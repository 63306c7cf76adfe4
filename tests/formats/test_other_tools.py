"""Comments that the IU script or jobstats wrote."""

import pytest

from gpu_accounting.formats.merge import merged
from gpu_accounting.model.measure import measure_node
from gpu_accounting.report.summary import summarise
from tests.support.other_tools import array, blob, entry
from tests.support.samples import record, run


@pytest.mark.parametrize(
    ("comment", "nodes", "gpus", "measured", "busy", "notes"),
    [
        (array(entry()), "n1", 1, 1000, 800, ""),
        ("site-note" + array(entry("b'0323818055410'")), "n1", 1, 1000, 800, ""),
        (array(entry()), "n1", 4, 4000, 800, ""),
        ("[]", "n1", 2, 0, None, "no_evidence"),
        (array(entry()) + array(entry("2", 40)), "n[1-2]", 2, 2000, 1200, ""),
        (array(entry()) + "[]", "n[1-2]", 2, 1000, 800, "no_evidence"),
        (array(entry()), "n[1-2]", 2, 1000, 800, "missing_gpus"),
        (array(entry()) + array(entry(begins=2000)), "n1", 1, 1000, 800, ""),  # a later run's
        (array(entry(begins=None, seconds=400), entry(begins=None, seconds=600)), "n1", 1, 1000, 800, ""),
        (array(entry("N/A"), entry("N/A", pid=8)), "n1", 2, 2000, 1600, ""),
        (array(entry(begins=500, seconds=0)), "n1", 1, 1000, 400, ""),  # it still read as running
        (array(entry(utilization="N/A")), "n1", 1, 0, None, "unsupported"),
        (array(entry(), entry("2"))[:-20], "n1", 2, 0, None, "missing_gpus truncated"),
    ],
)
def test_iu_arrays_give_what_they_can(comment, nodes, gpus, measured, busy, notes):
    totals = summarise(run(comment=comment, nodes=nodes, gpus=gpus)).totals.public()
    assert (totals["gpu_count"], totals["measured_gpu_seconds"], totals["busy_seconds"]) == (
        gpus,
        measured,
        busy,
    )
    assert (totals["peak_memory_mib"], totals["energy_joules"]) == (None if comment == "[]" else 15511, None)
    assert totals["notes"] == ["legacy", *notes.split()]


@pytest.mark.parametrize(
    "comment", ["note", "[1, 2]", "tags=[] (none)", '{"tags": []}', "JS1:Short", array(entry(begins=-5000))]
)
def test_other_text_is_no_record(comment):
    assert summarise(run(comment=comment)).totals.notes == {"no_record"}


def test_in_a_job_on_both_kinds_of_node_iu_arrays_count_for_the_gpus_that_we_lack():
    pair = run(nodes="n[1-2]", gpus=2)
    ours = record()
    comment = merged(array(entry(ours.gpus[0].identity.serial, 10)), pair, [measure_node(ours, pair)], "json")
    summary = summarise(run(nodes="n[1-2]", gpus=2, comment=comment + array(entry("2", 40))))
    assert [(node, gpu.totals.utilization) for node, gpu in summary.gpus] == [("n1", 80), ("n2", 40)]
    assert (summary.totals.utilization, summary.totals.notes) == (60, {"legacy"})


@pytest.mark.parametrize(
    ("utilization", "wanted"), [({"gpu_utilization": {"2": 75, "3": 25}}, 50), ({}, None)]
)
def test_a_jobstats_blob_gives_its_gpus(utilization, wanted):
    memory = {"gpu_total_memory": {"2": 2**35, "3": 2**35}, "gpu_used_memory": {"2": 2**30, "3": 2**31}}
    comment = blob({"nodes": {"n1": {"cpus": 4, **memory, **utilization}}, "gpus": True, "total_time": 1000})
    totals = summarise(run(comment=comment, gpus=2)).totals
    assert (totals.utilization, totals.peak_memory_mib, totals.notes) == (wanted, 2048, {"legacy"})
