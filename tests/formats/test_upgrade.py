"""Comments and ledgers from before idle time needed evidence, other tools' comments, and damaged ones."""

import json
import re
from decimal import Decimal

import pytest

from gpu_accounting.formats import jobstats, other_tools
from gpu_accounting.formats.merge import merged
from gpu_accounting.model.measure import measure_node
from gpu_accounting.report.summary import summarise
from tests.support import slurmdb
from tests.support.ledger import add_ledger, deliver, view
from tests.support.samples import END, START, gpu, process, record, run
from tests.support.server import PROJECT

IN_TURN = [process(100, begins=n, seconds=1, pid=n) for n in range(872, 1000)]


def as_stored_by_0_1(used, notes):
    """That release took what its records did not show for idle."""
    text = merged("", run(), [measure_node(record(used._replace(notes=frozenset({"MARK"}))), run())], "json")
    return re.sub(r',"busy_upper_seconds":[\d.]+', "", text).replace("MARK", notes)


EVICTED = as_stored_by_0_1(gpu(*IN_TURN), "truncated")
UNWITNESSED = as_stored_by_0_1(gpu(), "no_prolog")
DAMAGED = as_stored_by_0_1(gpu(process(80)), "no_prolog").replace(
    '"busy_seconds":800.0', '"busy_seconds":5000.0'
)


def saved(comment, gpus=1):
    return (
        "JobID|User|State|Start|End|NodeList|AllocTRES|AdminComment\n"
        f"1234|alice|COMPLETED|{START}|{END}|n1|gres/gpu={gpus}|{comment}\n"
    )


def totals_in_list_and_rollup(host, text):
    def report(*options):
        done = host.run("gpu-report", "--source", "-", "-a", "--format", "json", *options, input=text)
        return json.loads(done.stdout), done.stderr

    [job], [group] = report()[0]["jobs"], report("--group-by", "user")[0]["groups"]
    assert group["measured_gpu_hours"] == pytest.approx(job["measured_gpu_seconds"] / 3600)
    return job["measured_gpu_seconds"], job["busy_seconds"], report("--group-by", "user")[1]


@pytest.mark.parametrize(
    ("comment", "figures"), [(EVICTED, (127, 127)), (UNWITNESSED, (0, None))], ids=["evicted", "unwitnessed"]
)
def test_stored_idle_time_without_evidence_is_unmeasured(host, comment, figures):
    assert json.loads(comment)["gpu_accounting"]["measured_gpu_seconds"] == 1000
    assert totals_in_list_and_rollup(host, saved(comment))[:2] == figures


def test_a_stored_run_with_a_prolog_stays_idle_and_one_of_many_processes_is_not_under_used():
    idle = summarise(run(comment=as_stored_by_0_1(gpu(), "unsupported")))
    assert (idle.totals.utilization, idle.trust.is_below(1)) == (0, True)
    crowd = json.loads(as_stored_by_0_1(gpu(process(0)), "unsupported"))
    stored = crowd["gpu_accounting"]["nodes"][0]["gpus"][0]
    stored.update(process_count=100, processes=stored["processes"] * 100)
    assert not summarise(run(comment=json.dumps(crowd))).trust.is_below(99)


def test_more_busy_time_than_was_allocated_is_damage(host):
    measured, busy, warnings = totals_in_list_and_rollup(host, saved(DAMAGED))
    assert (measured, busy) == (0, None)
    assert "job 1234 cannot be read: it is damaged" in warnings


def test_the_iu_scripts_empty_array_is_idle_only_if_the_site_says_so(host):
    assert totals_in_list_and_rollup(host, saved("[]", gpus=4))[:2] == (0, None)
    (host.directory / "gpu-report.conf").write_text("[HISTORY]\nempty_means_idle = yes\n")
    assert totals_in_list_and_rollup(host, saved("[]", gpus=4))[:2] == (4000, 0)


def test_an_imported_empty_array_follows_the_same_setting():
    imported = summarise(run(comment="[]", gpus=2)).usage
    assert other_tools.with_empty_arrays_as_idle(imported).reported.utilization == 0


@pytest.mark.parametrize(
    ("hosts", "utilization"), [({"n1": 2, "n2": 2}, 50), ({"n1": 4}, None), ({"a": 2, "b": 2}, None)]
)
def test_on_a_runs_nodes_and_gpus_slurm_wins_over_a_jobstats_blob(hosts, utilization):
    nodes = {host: {"gpu_utilization": {str(n): 50 for n in range(count)}} for host, count in hosts.items()}
    totals = summarise(run(comment=jobstats.pack({"nodes": nodes}), gpus=2)).totals
    assert (totals.milligpus, totals.gpu_ms, totals.utilization) == (2000, 2 * 10**6, utilization)


@pytest.mark.parametrize(("percent", "picked"), [(50, False), (56, True)])
def test_below_picks_a_run_only_if_it_would_stay_so_with_all_unmeasured_time_busy(host, percent, picked):
    # One GPU of two is 9 % busy, or at most 10 %. With the other at 100 %, that is 55 %.
    comment = merged("", run(gpus=2), [measure_node(record(gpu(process(9))), run(gpus=2))], "json")
    done = host.run("gpu-report", "--source", "-", "-a", "--below", percent, input=saved(comment, gpus=2))
    assert ("~9 %" in done.stdout, "covers less than 95 %" in done.stdout) == (picked, picked)


@pytest.mark.parametrize("kind", ["mariadb", "mysql"])
@pytest.mark.parametrize(
    "comment", [EVICTED, UNWITNESSED, DAMAGED], ids=["evicted", "unwitnessed", "damaged"]
)
def test_the_documented_sql_finds_no_idle_hours_in_them(make_db, kind, comment):
    db = make_db(kind=kind)
    db.update(db.add_job(1234, START, END), admin_comment=comment)
    assert {(row[4], row[5]) for row in first_result(db, "comment/idle-gpu-hours")} == {
        (Decimal("0.28"), None)
    }
    assert [row[4:7] for row in first_result(db, "comment/job-totals")] == [(0, None, None)]
    assert first_result(db, "comment/never-used") == []


@pytest.mark.parametrize("kind", ["mariadb", "mysql"])
@pytest.mark.parametrize(
    ("used", "notes"), [(gpu(*IN_TURN), "truncated"), (gpu(), "no_prolog")], ids=["evicted", "unwitnessed"]
)
def test_nor_does_the_ledger(make_db, kind, used, notes):
    db = add_ledger(make_db(kind=kind))
    db.add_job(1234, START, END)
    deliver(db, record(used))
    assert view(db, "measured_gpu_seconds") == [(1000,)]
    for table in "gpu_run", "gpu_node", "gpu_device":
        db.sql(f"UPDATE {table} SET busy_upper_ms = NULL, notes = '{notes}'")
    assert view(db, "measured_gpu_seconds, busy_seconds, utilization") == [(0, None, None)]
    assert [row[4] for row in first_result(db, "ledger/job-gpus")] == [None]
    assert first_result(db, "ledger/never-used") == []


def first_result(db, name):
    db.sql("SET @since = 1, @job = 1234")
    text = (PROJECT / f"sql/{name}.sql").read_text().replace("mycluster", "lab")
    setting, query, *_ = slurmdb.statements(text)
    db.sql(setting)
    return db.sql(query)
