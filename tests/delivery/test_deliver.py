"""`gpu-accounting flush` against a real server: the right row, at the right time, with the least grant."""

import json
import os
import time

import pytest

from gpu_accounting.spool import ASIDE, DELIVERED, WAITING
from tests.support import slurmdb
from tests.support.samples import END, START, gpu, process, record
from tests.support.slurmdb import A100, MPS, RELEASES, REQUEUED, RESIZING, SHARD


def ours(db, key, cluster=None):
    return json.loads(db.comment(key, cluster))["gpu_accounting"]


def at(start, end, utilization=80, **fields):
    """A record of one GPU that was used evenly from `start` to `end`."""
    used = gpu(process(utilization, start=start, seconds=end - start), node=fields.get("node", "n1"))
    return record(used, start=start, end=end, **fields)


def as_on_22_05(sample, **fields):
    return sample._replace(start=None, **fields)


@pytest.mark.parametrize(
    ("release", "kind"), [*((release, "mariadb") for release in RELEASES), ("24.11", "mysql")]
)
def test_a_record_reaches_its_row_and_plain_sql_reads_it(host, make_db, release, kind):
    db = make_db(release, kind=kind)
    host.configure(db.settings())
    key = db.add_job(1234, START, END, gpus=4)
    host.spool.add(record(gpu(process(80)), *(gpu(index=index) for index in (1, 2, 3))))

    assert host.flush().stdout == "1 delivered, 0 waiting, 0 set aside\n"

    [(utilization,)] = db.sql(
        "SELECT JSON_EXTRACT(admin_comment, '$.gpu_accounting.utilization') FROM lab_job_table"
    )
    assert float(utilization) == 20
    totals = {"gpu_count": 4, "gpu_seconds": 4000, "measured_gpu_seconds": 4000, "busy_seconds": 800}
    assert (
        ours(db, key).items() >= {**totals, "v": 1, "peak_memory_mib": 4096, "energy_joules": 400_000}.items()
    )
    assert host.report(1234)[0].items() >= totals.items()


def test_nothing_but_the_comment_of_that_row_changes(host, db):
    key = db.add_job(1234, START, END)
    db.add_job(1235, START, END)
    before = db.sql("SELECT * FROM lab_job_table")
    host.spool.add(record())
    host.flush()
    db.update(key, admin_comment=None)
    assert db.sql("SELECT * FROM lab_job_table") == before


def test_a_record_waits_for_a_late_row_then_for_its_end_then_for_its_steps(host, db):
    now = int(time.time())
    host.spool.add(at(now - 100, now))
    assert "has no row" in host.flush(expect=75).stderr

    key = db.add_job(1234, 0, 0, nodes="None assigned", state=slurmdb.PENDING, id_user=0)
    assert "has no row" in host.flush(expect=75).stderr

    db.update(key, time_start=now - 100, nodelist="n1", state=slurmdb.RUNNING)
    assert "no end time" in host.flush(expect=75).stderr

    db.update(key, time_end=now, state=slurmdb.COMPLETED)
    db.insert("lab_step_table", job_db_inx=key, id_step=-5, time_end=0)
    assert "steps" in host.flush(expect=75).stderr
    assert db.comment(key) is None

    db.sql(f"UPDATE lab_step_table SET time_end = {now}")
    host.flush()
    assert ours(db, key)["utilization"] == 80


def test_a_record_waits_for_the_row_that_slurm_22_05_fills_in_late(host, db):
    now = int(time.time())
    key = db.add_job(1234, now - 1, now, job_name="allocation", partition="", account=None, id_user=0)
    host.spool.add(at(now - 1, now))
    assert "account and partition" in host.flush(expect=75).stderr
    db.update(key, job_name="train", partition="gpu")
    host.flush()


def test_a_step_that_never_closes_holds_a_record_for_ten_minutes_only(host, db):
    end = int(time.time()) - 601
    key = db.add_job(1234, end - 100, end)
    db.insert("lab_step_table", job_db_inx=key, id_step=0, time_end=0)
    host.spool.add(at(end - 100, end))
    host.flush()
    assert ours(db, key)["utilization"] == 80


@pytest.mark.parametrize("release", RELEASES)
def test_each_run_of_a_requeued_or_reused_id_gets_its_own_record_however_late(host, make_db, release):
    db = make_db(release)
    host.configure(db.settings())
    ancient = db.add_job(5012, 1_560_000_000, 1_560_001_000)
    spans = {30: (START, START + 100), 60: (START + 102, START + 202), 90: (START + 203, START + 303)}
    keys = {}
    for utilization, (start, end) in spans.items():
        keys[utilization] = db.add_job(5012, start, end, state=REQUEUED if utilization < 90 else 3)
        sample = at(start, end, utilization, job_id=5012)
        if release == "22.05":
            sample = as_on_22_05(sample, prolog_at=start + 0.5)
        host.spool.add(sample._replace(sluid=keys[utilization]) if release == "26.05" else sample)

    host.flush()

    assert {utilization: ours(db, key)["utilization"] for utilization, key in keys.items()} == {
        30: 30,
        60: 60,
        90: 90,
    }
    assert db.comment(ancient) is None
    assert [run["utilization"] for run in host.report(5012)] == [None, 30, 60, 90]
    text = host.run("gpu-report", "--job", 5012).stdout
    assert "run 4 of 4" in text
    assert "Utilisation ~60 %" in " ".join(text.split())


def test_on_22_05_a_record_does_not_take_an_old_row_while_its_own_is_late(host, db):
    now = int(time.time())
    old = db.add_job(5012, 1_560_000_000, 1_560_001_000)
    host.spool.add(as_on_22_05(at(now - 100, now, job_id=5012)))
    host.flush(expect=75)
    assert db.comment(old) is None


def test_on_22_05_the_rows_start_keeps_out_what_ran_before_the_job(host, db):
    key = db.add_job(1234, START, END)
    earlier = process(100, begins=-5000, seconds=4000, mib=30_000, pid=7)
    host.spool.add(as_on_22_05(record(gpu(earlier, process(50), unfiltered=True))))
    host.flush()
    assert (ours(db, key)["utilization"], ours(db, key)["peak_memory_mib"]) == (50, 4096)


def test_on_22_05_a_nodes_clock_is_corrected_by_the_databases(host, db):
    # This login's clock stands still, 200 s behind the node's.
    now = int(time.time())
    db.sql(f"SET GLOBAL init_connect = 'SET timestamp = {now - 200}'")
    try:
        first = db.add_job(1234, now - 500, now - 400, state=REQUEUED)
        second = db.add_job(1234, now - 310, now - 210)
        host.spool.add(as_on_22_05(at(now - 300, now - 200, 30), prolog_at=now - 299.5))
        host.flush()
    finally:
        db.sql("SET GLOBAL init_connect = ''")
    assert ours(db, first)["utilization"] == 30
    assert db.comment(second) is None


@pytest.mark.parametrize("later_start", [START, START + 11])
def test_a_job_of_28_s_that_shrank_after_11_s_is_one_run_of_28_s(host, db, later_start):
    first = db.add_job(1234, START, START + 11, nodes="n[1-2]", gpus=2, state=RESIZING)
    host.spool.add(at(START, START + 11, 100, node="n2"))
    assert "no end time" in host.flush(expect=75).stderr

    last = db.add_job(1234, later_start, 0, time_submit=START + 11)
    assert "no end time" in host.flush(expect=75).stderr  # for as long as the job runs, which may be years

    db.update(last, time_end=START + 28, state=3)
    host.spool.add(at(START, START + 28, 50))
    host.flush()

    assert db.comment(first) is None
    [run] = host.report(1234)
    assert (run["elapsed_seconds"], run["gpu_count"], run["gpu_seconds"]) == (28, 2, 28 + 11)
    assert run["busy_seconds"] == 11 + 14


def test_suspended_time_is_not_charged(host, db):
    key = db.add_job(1234, START, END, time_suspended=600)
    host.spool.add(record(gpu(process(20))))
    host.flush()
    assert (ours(db, key)["gpu_seconds"], ours(db, key)["utilization"]) == (400, 50)


def test_one_node_of_two_is_named_until_it_reports(host, db):
    key = db.add_job(1234, START, END, nodes="n[1-2]", gpus=2)
    host.spool.add(at(START, END, 80))
    host.flush()
    [run] = host.report(1234)
    assert (run["utilization"], run["gpu_seconds"], run["measured_gpu_seconds"]) == (80, 2000, 1000)
    assert (run["notes"], run["missing_nodes"]) == (["missing_nodes"], ["n2"])
    assert "n2 has not reported" in host.run("gpu-report", "-j", 1234).stdout

    host.spool.add(at(START, END, 40, node="n2"))
    host.flush()
    assert (ours(db, key)["utilization"], ours(db, key)["notes"]) == (60, [])


def test_gpus_that_the_hooks_were_not_told_of_are_unmeasured_and_not_idle(host, db):
    key = db.add_job(1234, START, END, gpus=4)
    host.spool.add(record(gpu(process(80)), gpu(process(80), index=1)))
    host.flush()
    found = ours(db, key)
    assert (found["gpu_count"], found["measured_gpu_seconds"], found["utilization"]) == (4, 2000, 80)
    assert found["notes"] == ["missing_gpus"]


def test_typed_gpus_alone_are_counted(host, db):
    key = db.add_job(1234, START, END, tres_alloc=f"1=8,{A100}=2")
    host.spool.add(record())
    host.flush()
    assert ours(db, key)["gpu_count"] == 2


@pytest.mark.parametrize(
    ("tres", "divisions", "fraction"), [(f"{SHARD}=1", 4, 0.25), (f"{MPS}=50", 100, 0.5), ("4=1", 4, None)]
)
def test_a_job_on_a_shared_gpu_gets_its_fraction_and_nobody_elses_use(host, db, tres, divisions, fraction):
    key = db.add_job(1234, START, END, tres_alloc=f"1=8,{tres}")
    host.spool.add(record(gpu(process(80), divisions=divisions)))
    host.flush()
    found = ours(db, key)
    assert (found["gpu_count"], found["notes"]) == (fraction, ["shared"])
    assert found["utilization"] is found["energy_joules"] is found["peak_memory_mib"] is None


def test_array_tasks_and_het_components_get_their_own_rows(host, db):
    task = db.add_job(1838, START, END, id_array_job=1838, id_array_task=4)
    sibling = db.add_job(1839, START, END, id_array_job=1838, id_array_task=3)
    leader = db.add_job(123, START, END, het_job_id=123, het_job_offset=0)
    component = db.add_job(124, START, END, het_job_id=123, het_job_offset=1)
    for job_id, utilization in [(1838, 10), (1839, 20), (123, 30), (124, 40)]:
        host.spool.add(at(START, END, utilization, job_id=job_id))
    host.flush()

    assert [ours(db, key)["utilization"] for key in (task, sibling, leader, component)] == [10, 20, 30, 40]
    wanted = {
        "1838_4": ["1838_4"],
        "1838": ["1838_4", "1838_3"],
        "1839": ["1838_3"],
        "123+0": ["123+0"],
        "123.batch": ["123+0", "123+1"],
        "123+1,1838_3,123+1": ["123+1", "1838_3"],
    }
    assert {job: [run["job"] for run in host.report(job)] for job in wanted} == wanted


def test_one_id_in_two_clusters_is_two_runs_in_two_tables(host, make_db):
    db = make_db(cluster="Big-Red")
    db.add_cluster("lab")
    db.sql(f"GRANT SELECT, UPDATE ON lab_job_table TO {db.writer}")
    host.configure("[CLUSTER]\nname = Big-Red\n" + db.settings())
    keys = {cluster: db.add_job(1234, START, END, cluster=cluster) for cluster in ("big-red", "lab")}
    host.spool.add(at(START, END, 30, cluster="big-red"))
    host.spool.add(at(START, END, 70, cluster="lab"))
    host.flush()

    assert [ours(db, key, cluster)["utilization"] for cluster, key in keys.items()] == [30, 70]
    assert [run["cluster"] for run in host.report(1234)] == ["big-red"]
    assert [run["utilization"] for run in host.report(1234, "-M", "all")] == [30, 70]
    assert "Job 1234 on lab" in host.run("gpu-report", "-j", 1234, "-M", "Big-Red,lab").stdout


def test_the_iu_scripts_file_and_grant_work_unchanged(host, db):
    user = db.login("iu", "SELECT, UPDATE ON lab_job_table", password="100%")
    # Its parser wanted each % doubled. Only the port and the spool's place are added, for the test's sake.
    host.configure(
        f"[CLUSTER]\nname = lab\n\n[DATABASE]\nhost = 127.0.0.1\nuser = {user}\npassword = 100%%\n"
        f"database = {db.name}\nport = {db.server.port}\n"
    )
    key = db.add_job(1234, START, END, gpus=2)
    host.spool.add(record(gpu(process(80)), gpu(index=1), cluster=""))
    host.flush()
    assert (ours(db, key)["gpu_count"], ours(db, key)["utilization"]) == (2, 40)
    assert host.report(1234)[0]["utilization"] == 40


def test_a_shard_job_delivered_under_the_iu_grant_is_reported_as_shared_by_a_reader_who_can_tell(host, db):
    host.configure(db.settings(db.login("iu", "SELECT, UPDATE ON lab_job_table")))
    db.add_job(1234, START, END, tres_alloc=f"{SHARD}=1")
    seen = db.add_job(1235, START, END, tres_alloc=f"{SHARD}=1")
    host.spool.add(record(gpu(process(80), divisions=4)))
    host.spool.add(record(gpu(process(80), divisions=4, contended=True), job_id=1235))
    host.flush()
    assert (ours(db, seen)["utilization"], ours(db, seen)["notes"]) == (None, ["shared"])

    host.configure(db.settings())
    [run] = host.report(1234)
    assert (run["utilization"], run["notes"]) == (None, ["shared"])


def test_an_overwritten_comment_is_written_again_for_a_quarter_of_an_hour(host, db):
    key = db.add_job(1234, START, END)
    host.spool.add(record())
    host.flush()
    first = db.comment(key)
    assert host.flush().stdout == "0 delivered, 0 waiting, 0 set aside\n"

    db.update(key, admin_comment="held by ops")
    assert host.flush().stdout == "1 delivered, 0 waiting, 0 set aside\n"
    assert db.comment(key) == f"held by ops {first}"

    [entry] = host.spool.entries(DELIVERED)
    os.utime(host.spool.path(entry), (time.time() - 901,) * 2)
    host.flush()
    assert host.spool.entries(DELIVERED) == []


def test_a_record_that_fits_two_rows_or_none_for_a_week_is_set_aside_and_can_be_retried(host, db):
    twins = [db.add_job(1234, START, END, time_submit=START - back) for back in (1, 2)]
    host.spool.add(record())
    host.spool.add(record(job_id=77))
    host.flush()

    status = host.flush("--status").stdout
    assert "fits 2 runs" in status
    assert "no row for this run of job 77 on n1, after 7 days" in status
    assert (len(host.spool.entries(ASIDE)), [db.comment(key) for key in twins]) == (2, [None, None])

    db.update(twins[0], deleted=1)
    late = db.add_job(77, START, END)
    assert host.flush("--retry").stdout == "2 delivered, 0 waiting, 0 set aside\n"
    assert ours(db, late)["utilization"] == ours(db, twins[1])["utilization"] == 80


def test_a_record_of_an_unknown_cluster_waits_and_blocks_no_other(host, db):
    key = db.add_job(1234, START, END)
    host.spool.add(record(cluster="a`b; drop"))
    host.spool.add(record())
    assert "1 waiting" in host.flush(expect=75).stdout
    assert (ours(db, key)["utilization"], len(host.spool.entries(WAITING))) == (80, 1)


def test_a_comment_of_a_later_release_is_left_alone(host, db):
    newer = '{"gpu_accounting":{"v":2,"future":true}}'
    key = db.add_job(1234, START, END, admin_comment=newer)
    host.spool.add(record())
    assert "version 2; upgrade" in host.flush().stderr
    assert (db.comment(key), len(host.spool.entries(ASIDE))) == (newer, 1)
    assert "version 2" in host.run("gpu-report", "-j", 1234).stdout


def test_a_url_can_stand_for_the_other_keys(host, db):
    user = db.login("url", "SELECT, UPDATE ON lab_job_table", password="plain")
    host.configure(f"[DATABASE]\nurl = mysql://{user}:plain@127.0.0.1:{db.server.port}/{db.name}\n")
    key = db.add_job(1234, START, END)
    host.spool.add(record())
    host.flush()
    assert ours(db, key)["utilization"] == 80
