"""The doctor's checks of the database and of the records in it, on a real server."""

import contextlib
import re
import time

import pytest

from gpu_accounting.admin.install import systemd_units
from gpu_accounting.config import load_config, parse_config
from gpu_accounting.db import coverage, migrate, privileges, schema
from gpu_accounting.db.connection import connect
from gpu_accounting.delivery.flush import Flush
from gpu_accounting.formats.merge import merged
from gpu_accounting.model.measure import measure_node
from tests.support import samples
from tests.support.doctor import age, expect
from tests.support.server import PROJECT
from tests.support.slurmdb import PASSWORD, SHARD, setting, statements

ALL = "login,schema,grants,ledger,clock,isolation,coverage,silent_nodes"
HOUR = 3600
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def installed_a_week_ago(doctor, db):
    for path in doctor.directory.glob("*.conf"):
        age(path, 7 * 24 * HOUR)


def add_ledger(db):
    with connect(
        parse_config(db.settings("root", "") + f"unix_socket = {db.server.socket}", "root.conf")
    ) as connected:
        migrate.migrate(connected)
    db.grant("grant-ledger.sql")


def job(db, job_id, hours_ago, nodes="n1", reported=(), gpu=None, **columns):
    """A run of 1,000 s with a GPU on each node, and with the records of the nodes that `reported`."""
    end = int(time.time() - hours_ago * HOUR) - 1
    times = {"start": end - 1000, "end": end}
    count = len(samples.run(nodes=nodes).nodes)
    run = samples.run(job_id=job_id, nodes=nodes, gpus=count, **times)
    records = [samples.record(*filter(None, [gpu]), job_id=job_id, node=node, **times) for node in reported]
    if records:
        columns["admin_comment"] = merged("", run, [measure_node(one, run, 0) for one in records], "json")
    db.add_job(job_id, end - 1000, end, nodes=nodes, **{"gpus": count, **columns})
    return samples.record(job_id=job_id, **times)


def mend(db, check):
    for result in check["results"]:
        db.sql(result["remedy"].partition("  --")[0].rstrip(";"))


@pytest.mark.parametrize("kind", ["mariadb", "mysql"])
def test_all_is_well_while_every_row_is_locked_and_only_reads_are_sent(doctor, make_db, kind):
    db = make_db(kind=kind)
    doctor.host.configure(db.settings())
    add_ledger(db)
    job(db, 1, 1, reported=["n1"])
    with contextlib.closing(db.server.connect(database=db.name)) as slurmdbd, slurmdbd.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("UPDATE lab_job_table SET mod_time = 1")
        db.sql("TRUNCATE mysql.general_log")
        with setting(db, "log_output", "TABLE"), setting(db, "general_log", "ON"):
            found = doctor.checks(ALL)
    assert {check["status"] for check in found.values()} == {"ok"}, found
    sent = db.sql(
        "SELECT command_type, CONVERT(argument, CHAR) FROM mysql.general_log"
        f" WHERE user_host LIKE '%{db.writer}%'"
    )
    assert [kind for kind, _ in sent if kind != "Query"] == ["Connect", "Quit"]
    for text in (text for kind, text in sent if kind == "Query"):
        assert re.match(r"(?i)SELECT|SHOW|SET (?!GLOBAL)|ROLLBACK|EXPLAIN DELETE FROM gpu_", text)
        assert not re.search(r"(?i)FOR UPDATE|FOR SHARE|LOCK IN|GET_LOCK", text)


def test_a_refused_login_is_a_warning_that_shows_no_password(doctor, db):
    doctor.host.configure(db.settings(password="hunter2"))
    found = doctor.checks(ALL)
    assert "hunter2" not in str(found)
    expect(found.pop("login"), "warning", "Access denied", f"check user and password in {doctor.host.config}")
    assert {check["status"] for check in found.values()} == {"skipped"}
    doctor.host.configure(f"[DATABASE]\nunix_socket = {doctor.directory}/gone")
    doctor.finds("login", "warning", "records wait", "check that the server is up")


def test_an_unescaped_password_in_the_url_is_not_shown_as_a_host(doctor):
    doctor.host.configure(
        f"[DATABASE]\nurl = mysql://u:x@hunter2@localhost/db\nunix_socket = {doctor.directory}/gone"
    )
    assert "hunter2" not in str(doctor.finds("login", "warning", "more than one @", "%40"))


def test_a_job_table_that_is_absent_or_lacks_a_column_is_a_warning(doctor, db):
    db.sql("ALTER TABLE lab_job_table DROP COLUMN tres_req")
    doctor.finds("schema", "warning", "lab_job_table has no tres_req", "upgrade gpu-accounting")
    doctor.slurm(ClusterName="Big-Red")
    found = doctor.checks(ALL)
    expect(
        found["schema"],
        "warning",
        "no table big-red_job_table, so records wait; it sees those of lab",
        "grant",
    )
    assert [found[name]["status"] for name in ("grants", "coverage")] == ["skipped"] * 2


def test_the_iu_scripts_grant_runs_what_it_can_and_the_remedies_complete_it(doctor, db):
    doctor.host.configure(db.settings(db.login("iu", "SELECT, UPDATE ON lab_job_table")))
    found = doctor.checks(ALL)
    assert [found[name]["status"] for name in ("login", "schema", "clock", "isolation")] == ["ok"] * 4
    expect(found["coverage"], "skipped", "tres_table")
    expect(
        found["grants"], "warning", "cannot read tres_table", f"GRANT SELECT ON `{db.name}`.`tres_table` TO"
    )
    assert ["step_table" in one["message"] for one in found["grants"]["results"]] == [False, True, False]
    assert "MAX_USER_CONNECTIONS 20" in found["grants"]["results"][2]["remedy"]
    mend(db, found["grants"])
    doctor.finds("grants", "ok")


def test_slurmdbds_own_login_is_not_to_be_capped(doctor, db):
    doctor.host.configure(db.settings(db.login("dbd", "ALL ON *")))
    assert "ALTER" not in str(doctor.finds("grants", "warning", "no cap", "may be slurmdbd's login"))


def test_a_login_that_cannot_write_is_enough_only_where_nothing_is_delivered(doctor, db):
    add_ledger(db)
    doctor.host.configure(db.settings(db.grant("grant-reader.sql")))
    doctor.finds("grants", "warning", "cannot write comments", "GRANT UPDATE (admin_comment) ON")
    doctor.on("login1")
    assert {check["status"] for check in doctor.checks("grants,ledger").values()} == {"ok"}


def test_a_read_only_server_is_a_warning(doctor, db):
    with setting(db, "read_only", 1):
        doctor.finds("grants", "warning", "read-only", "name the primary")


def test_the_repair_timer_needs_a_ledger(doctor, monkeypatch):
    monkeypatch.setattr(systemd_units, "DIRECTORY", str(doctor.directory))
    doctor.finds("ledger", "skipped", "none is needed")
    (doctor.directory / "gpu-accounting-repair.timer").touch()
    doctor.finds("ledger", "warning", "the repair timer needs the ledger", "init-db --print")


def test_every_grant_of_the_ledger_is_checked(doctor, db):
    add_ledger(db)
    text = (PROJECT / "sql/grant-ledger.sql").read_text().replace("mycluster", "lab")
    grants = [re.search(r"GRANT (.*) ON \w+\.`?(\w+)", one).groups() for one in statements(text)]
    for granted, table in grants:  # the last of each line, and so DELETE where there is one
        last = granted if "(" in granted else granted.split()[-1]
        db.sql(f"REVOKE {last} ON {table} FROM {db.writer}")
    check = doctor.finds("ledger", "warning", "this login lacks", "GRANT ")
    assert {re.search(r" on (\w+)", one["message"])[1] for one in check["results"]} == {t for _, t in grants}
    mend(db, check)
    doctor.finds("ledger", "ok", f"version {migrate.newest_version()}")


def test_the_ledger_must_be_of_this_release_and_there_if_nothing_else_is_written(doctor, db, monkeypatch):
    doctor.finds("ledger", "skipped", "none is needed")
    doctor.host.configure(db.settings() + "[COMMENT]\nformat = none")
    doctor.finds("ledger", "warning", "format = none needs the ledger", "gpu-accounting init-db")
    add_ledger(db)
    monkeypatch.setattr(migrate, "FILES", [*migrate.FILES, None])
    doctor.finds("ledger", "warning", "the ledger is version", "gpu-accounting init-db")
    db.insert(schema.versions.name, version=99)
    doctor.finds("ledger", "warning", "the ledger is version 99", "upgrade gpu-accounting")


def test_a_clock_that_differs_from_the_databases_is_a_warning(doctor, db):
    with setting(db, "init_connect", "SET timestamp = UNIX_TIMESTAMP() + 600"):
        check = doctor.finds("clock", "warning", "s behind the database's", "chronyc")
    assert check["figures"]["clock_offset_seconds"] == pytest.approx(-600, abs=30)


def test_it_says_whether_comments_wait_and_is_critical_where_the_wait_cannot_end(doctor, db):
    remedy = "then systemctl restart slurmdbd"
    doctor.finds("isolation", "ok", "written at once")
    with setting(db, "innodb_snapshot_isolation", "ON"):
        doctor.finds("isolation", "warning", "no squeue, and so waits for an hour", remedy)
        doctor.script("path/squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
        doctor.finds("isolation", "warning", "MinJobAge, which is 300 s", remedy)
        with (doctor.directory / "slurm.conf").open("a") as file:
            file.write("\nMinJobAge=0\n")
        doctor.finds("isolation", "critical", "cannot end: MinJobAge=0", remedy)
        doctor.script("path/squeue", "echo 'Munge encode failed' >&2; exit 1")
        doctor.finds("isolation", "critical", "cannot end: squeue failed: Munge", remedy)


def test_no_format_shows_the_password(doctor):
    for form in "table", "json", "prometheus":
        shown = doctor.run("--format", form, "--skip", "driver")
        assert "login" in shown
        assert PASSWORD not in shown + doctor.errors


def test_only_runs_that_owe_a_record_count(doctor, db):
    for job_id in 1, 2, 3:
        job(db, job_id, 9)  # before the first record, and so before the installation
    job(db, 4, 8, reported=["n1"])
    job(db, 5, 7, gpus=0)
    job(db, 6, 6, state=7)  # NODE_FAIL
    job(db, 7, 5, nodes="n2", admin_comment="[]")  # the IU script's
    job(db, 8, 0.1)
    db.add_job(9, round(time.time()) - HOUR, 0)
    found = doctor.checks("coverage,silent_nodes")
    expect(found["coverage"], "ok", "1 of 1 GPU run since")
    expect(found["silent_nodes"], "ok", "1 node had GPU runs")


def test_with_no_record_at_all_runs_count_from_the_configurations_last_change(doctor, db):
    for job_id in 1, 2, 3:
        job(db, job_id, 2)
    doctor.finds("coverage", "critical", "0 of 3 GPU runs", "ssh n1 gpu-accounting doctor")
    age(doctor.slurm_conf, HOUR)
    doctor.finds("coverage", "skipped", "no GPU job since the installation")
    job(db, 4, 100, reported=["n1"])  # it has worked before, so the change excuses nothing
    doctor.finds("coverage", "critical", "0 of 3 GPU runs", "ssh n1")
    doctor.finds("coverage", "critical", "1 of 4 GPU runs", "ssh n1", "--hours", 200)
    job(db, 5, 0, reported=["n1"])
    doctor.finds("coverage", "warning", "0 of 3 GPU runs", "ssh n1")


def test_a_gap_that_has_closed_is_only_a_warning(doctor, db):
    for job_id in range(1, 11):
        job(db, job_id, 12 - job_id, reported=["n1"] * (job_id != 4), tres_alloc=f"1=8,{SHARD}=2")
    found = doctor.checks("coverage,silent_nodes")
    expect(found["coverage"], "warning", "have a record (90 %); the latest without is job 4", "ssh n1")
    assert found["coverage"]["figures"] == {"recent_gpu_runs": 10, "recent_recorded_runs": 9}
    expect(found["silent_nodes"], "ok")


def test_records_that_know_nothing_are_a_warning(doctor, db):
    job(db, 1, 1, reported=["n1"], gpu=samples.gpu(processes=None, notes=frozenset({"cleared"})))
    doctor.finds("coverage", "warning", "leave use unknown (cleared)", "ssh n1 gpu-accounting doctor")


def test_a_node_that_never_reports_or_has_stopped_is_named(doctor, db):
    job(db, 1, 5, "n[1-2]", reported=["n1", "n2"])
    job(db, 2, 4, "n[1-3]", reported=["n1"])
    doctor.finds("silent_nodes", "warning", "n3 had a GPU run", "ssh n3 gpu-accounting doctor")
    job(db, 3, 3, "n[1-3]", reported=["n1"])
    job(db, 4, 2, "n[1-3]", reported=["n1"])
    check = doctor.finds("silent_nodes", "critical", "n[2-3] sent no record", "ssh n2 gpu-accounting doctor")
    assert check["figures"] == {"silent_nodes": 2}
    job(db, 5, 0, "n[1-3]", reported=["n2"])  # n1's and n3's records may still come
    doctor.finds("silent_nodes", "critical", "n3 sent no record", "ssh n3")


@pytest.mark.parametrize("style", ["none", "iu", "jobstats"])
def test_a_delivered_record_is_found_in_every_format(doctor, db, style):
    if style == "none":
        add_ledger(db)
    doctor.host.configure(db.settings() + f"[COMMENT]\nformat = {style}")
    doctor.host.spool.add(job(db, 1, 2))
    job(db, 2, 1)
    config = load_config(str(doctor.host.config))
    Flush(config, doctor.host.spool).everything()
    doctor.finds("coverage", "warning", "1 of 2 GPU runs", "ssh n1")


def test_a_record_whose_job_still_runs_may_wait_for_days(doctor, db):
    spool = doctor.host.spool
    spool.add(samples.record())
    db.add_job(1234, samples.START, 0)
    [outcome] = Flush(load_config(str(doctor.host.config)), spool).everything()
    age(spool.path(outcome.entry), 6 * 24 * HOUR)
    doctor.finds("spool", "ok", "1 record waiting")
    age(spool.path(outcome.entry), 8 * 24 * HOUR)
    doctor.finds("spool", "warning", str(outcome.reason), "sacctmgr show runawayjobs")


def test_the_server_ends_a_slow_query(doctor, db, monkeypatch):
    db.sql("RENAME TABLE tres_table TO quick")
    db.sql("CREATE VIEW tres_table AS SELECT * FROM quick WHERE NOT SLEEP(60)")
    monkeypatch.setattr(privileges, "STATEMENT_SECONDS", 0.5)
    doctor.finds("coverage", "unknown", "the server ended a slow query", "ANALYZE TABLE `lab_job_table`")


def test_nodes_leave_the_clusters_coverage_to_other_hosts(doctor, db):
    job(db, 1, 1, reported=["n1"])
    quick = ("--skip", "driver,accounting,persistence,mig,pid_namespace,gres")
    expect(doctor.checks("", *quick)["coverage"], "skipped", "the same on every node")
    doctor.on("ctl")
    expect(doctor.checks("", *quick)["coverage"], "ok", "1 of 1")


@pytest.mark.parametrize("release", ["22.05", "26.05"])
def test_coverage_reads_a_bounded_number_of_rows_of_a_large_table(doctor, make_db, monkeypatch, release):
    db = make_db(release)
    doctor.host.configure(db.settings())
    job(db, 1, 1, reported=["n1"])
    db.sql(
        "INSERT INTO lab_job_table (job_db_inx, id_job, time_start, time_end, tres_alloc)"
        " SELECT seq + 9, seq + 9, 1, UNIX_TIMESTAMP() - 7200 - seq, '1=8' FROM seq_1_to_5000"
    )
    monkeypatch.setattr(coverage, "ROW_LIMIT", 100)
    with setting(db, "userstat", 1):
        doctor.finds("coverage", "ok", "1 of 1")
    [(read,)] = db.sql(
        "SELECT rows_read FROM information_schema.table_statistics"
        f" WHERE table_schema = '{db.name}' AND table_name = 'lab_job_table'"
    )
    assert 100 < read < 500  # three walks of 100, and the one run
