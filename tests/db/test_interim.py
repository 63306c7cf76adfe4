"""Records of runs that go on, or whose node was lost, on real servers with the grants in sql/."""

import itertools
import json
import time

import pytest

from gpu_accounting.delivery.flush import Flush
from gpu_accounting.model.record import INTERIM, NODE_LOST
from gpu_accounting.spool import ASIDE, DELIVERED, WAITING
from tests.support import slurmdb
from tests.support.ledger import TABLES, add_ledger, deliver, init_db, mend, run_script, settings
from tests.support.ledger import report as stored
from tests.support.samples import END, START
from tests.support.watching import Bench, Load


@pytest.fixture
def kept(db):
    return add_ledger(db)


def interim(job_id, start, *, age=0, idle=0, node="n1"):
    """An hour of a run, of which the GPU was 50 % busy until the last `idle` seconds."""
    record = (
        Bench(Load(0.001, 3600 - idle - 0.002 * bool(idle), 50), interval=60)
        .watch(3600)
        .run.record(INTERIM, listing=False)
    )
    return record._replace(
        job_id=job_id, node=node, start=start, epilog_at=time.time() - age, renewed_seconds=600
    )


def test_only_jobs_whose_every_node_has_lately_said_so_are_idle(host, kept, report):
    start = int(time.time()) - 3600
    for job_id in range(1, 8):
        pair = job_id in (4, 5, 6)
        kept.add_job(job_id, start, 0, nodes="n[1-2]" if pair else "n1", gpus=1 + pair)
    for job_id, options in [
        (1, {"idle": 2400, "age": 300}),
        (2, {"idle": 600}),
        (3, {"idle": 2400, "age": 800}),  # silent
        (4, {"idle": 2400}),  # n2 never spoke
        (5, {"idle": 2400}),
        (5, {"node": "n2"}),
        (6, {"idle": 2400}),
        (6, {"idle": 1800, "node": "n2"}),
    ]:
        host.spool.add(interim(job_id, start, **options))
    assert host.flush().stdout.startswith("8 delivered, 0 waiting")
    assert host.spool.entries(DELIVERED) == []
    assert (
        kept.sql("SELECT COUNT(admin_comment) FROM lab_job_table")
        == kept.sql("SELECT COUNT(*) FROM gpu_run")
        == [(0,)]
    )

    runs = report.json("-a", "-s", "running")["jobs"]
    assert [run.get("idle_for_seconds") for run in runs] == [2400, 600, None, None, 0, 1800, None]
    assert [run["utilization"] for run in runs] == [16.67, 41.67, 16.67, 16.67, 33.33, 20.83, None]
    assert 300 <= runs[0]["age_seconds"] < 500
    assert report("-a", "--idle-for", "30m", "-o", "job", "--format", "csv").split() == ["job", "1", "6"]
    assert "Idle for" in report("-a", "-s", "running")
    total = report.json("-a", "--group-by", "user")["total"]
    assert list(total["unmeasured_gpu_hours"]) == ["running"] and not total["measured_gpu_hours"]


def test_time_in_which_a_job_was_suspended_is_not_idle_time(kept, report):
    start = int(time.time()) - 3600
    kept.add_job(1, start, 0, time_suspended=2000)
    deliver(kept, interim(1, start, idle=2400))
    assert report.json("-a", "-s", "running")["jobs"][0]["idle_for_seconds"] == 400


def test_idle_for_names_what_it_lacks(host, db, report):
    report("-a", "--idle-for", "30m")
    assert report.status == 2 and "gpu_interim" in report.errors
    report("-a", "--idle-for", "30m", "--source", "sacct")
    assert report.status == 2 and "needs --source db" in report.errors


def test_a_run_has_one_interim_record_in_the_spool_and_without_a_ledger_it_is_dropped(host, db):
    for age in (1200, 600, 0):
        host.spool.add(interim(1, START, age=age))
    [record] = host.records()
    assert time.time() - record.epilog_at < 600
    assert Flush(settings(db), host.spool).everything() == []
    assert [host.spool.entries(folder) for folder in (WAITING, DELIVERED, ASIDE)] == [[], [], []]


def test_in_any_order_a_final_record_beats_a_lost_one_which_beats_an_interim_one(kept):
    key = kept.add_job(1234, START, END)
    bench = Bench(Load(0.001, 1000, 50), interval=100)
    early, late = bench.watch(200).run.record(INTERIM), bench.watch(600).run.record(NODE_LOST)
    sooner = early._replace(kind=NODE_LOST)
    for records, busy_seconds in [([early, sooner, late], 300), ([early, late, bench.record(1000)], 500)]:
        for order in itertools.permutations(records):
            for table in [*TABLES, "gpu_interim"]:
                kept.sql(f"DELETE FROM {table}")
            kept.update(key, admin_comment=None)
            deliver(kept, *order)
            [run] = stored(kept)
            assert (run["busy_seconds"], run["notes"]) == (
                busy_seconds,
                ["node_lost"] * (busy_seconds == 300),
            )
            assert f'"busy_seconds":{busy_seconds}.0' in kept.comment(key)
            assert kept.sql("SELECT COUNT(*) FROM gpu_interim") == [(0,)]


def test_repair_counts_a_node_that_never_came_back_by_its_last_interim_record(kept):
    key = kept.add_job(1234, START, 0)
    deliver(kept, Bench(Load(0.001, 1000, 50), interval=100).watch(600).run.record(INTERIM, listing=False))
    kept.update(key, time_end=END, state=7)
    assert [(done.lost, done.unreported) for done in (mend(kept), mend(kept))] == [(1, 0), (0, 0)]
    [run] = stored(kept)
    assert (run["measured_gpu_seconds"], run["utilization"], run["notes"]) == (600, 50, ["node_lost"])
    assert "node_lost" in kept.comment(key)


@pytest.mark.parametrize("kind", ["mariadb", "mysql"])
def test_an_older_ledger_is_only_read_and_gets_the_waiting_records_once_upgraded(host, make_db, kind):
    db = make_db(kind=kind)
    run_script(db, (slurmdb.FIXTURES / "ledger-v1.sql").read_text())
    dba = db.login("dba", "ALL ON *")
    host.configure(db.settings(dba))
    key = db.add_job(1, START, END)
    record = Bench(Load(1, 999, sm=30), interval=100).watch(900).record(1000)._replace(job_id=1)
    before = [db.sql(f"SELECT * FROM {table}") for table in TABLES]
    host.spool.add(record._replace(kind=INTERIM))
    host.spool.add(record)

    assert (
        "the ledger is version 1, and must be upgraded first; run gpu-accounting init-db"
        in host.flush(expect=75).stderr
    )
    assert [db.sql(f"SELECT * FROM {table}") for table in TABLES] == before
    assert '"busy_seconds":799.2' in db.comment(key)
    assert stored(db, 1234, dba)[0]["busy_seconds"] == 1200  # which only the ledger has
    summed = host.run("gpu-report", "-a", "-S", "2023-01-01", "--group-by", "cluster", "--format", "json")
    assert json.loads(summed.stdout)["total"]["busy_gpu_hours"] == pytest.approx((1200 + 799.2) / 3600)
    assert "init-db" in host.run("gpu-accounting", "repair").stderr

    host.run("gpu-accounting", "init-db")
    host.flush()
    db.sql("DELETE FROM lab_job_table")
    [gpu] = stored(db, 1, dba)[0]["gpus"]
    assert gpu["busy_seconds"] == 799.2
    assert gpu["sm_activity"] == 30
    assert gpu["processes"][0]["step"] == "0"
    assert len(gpu["timeline"]["memory_mib"]) == 48
    assert db.sql("SELECT sm_activity FROM gpu_device WHERE activity IS NOT NULL") == [(30,)]


def test_a_stored_ledger_of_version_2_opens_whole(db):
    run_script(db, (slurmdb.FIXTURES / "ledger-v2.sql").read_text())
    dba = db.login("dba", "ALL ON *")
    init_db(db, dba)
    db.add_job(2, START, 0)
    [ended], [running] = stored(db, 1, dba), stored(db, 2, dba)
    assert (ended["busy_seconds"], running["busy_seconds"]) == (799.2, 399.2)
    [gpu] = ended["gpus"]
    assert (gpu["sm_activity"], gpu["processes"][0]["step"], gpu["timeline"]["utilization"][0]) == (
        30,
        "0",
        80,
    )
