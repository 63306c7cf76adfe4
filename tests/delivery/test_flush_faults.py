"""Whatever befalls a flush or its server, each record arrives once, or stays with its reason."""

import contextlib
import itertools
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy

from gpu_accounting.config import load_config
from gpu_accounting.db import connection, migrate
from gpu_accounting.db.job_table import JobTable
from gpu_accounting.delivery import background_flush
from gpu_accounting.delivery.flush import Flush
from gpu_accounting.delivery.forward import ForwardDirectory
from gpu_accounting.errors import SourceError
from gpu_accounting.formats.record_file import encode_record
from gpu_accounting.spool import ASIDE, DELIVERED, WAITING, SpoolFile
from tests.support import server as servers
from tests.support.host import Host
from tests.support.samples import END, START, record
from tests.support.slurmdb import PASSWORD, SlurmDb


def busy_seconds(db, key):
    text = db.comment(key)
    return json.loads(text[text.index("{") :])["gpu_accounting"]["busy_seconds"]


def flush_here(host):
    flush = Flush(load_config(environment=host.environment), host.spool)
    flush.prepare()
    return flush.everything()


@pytest.fixture
def own_db(host, servers_by_kind, tmp_path_factory):
    """On a server that no other test uses, so that it can be stopped."""
    servers_by_kind("mariadb")
    with servers.Server(tmp_path_factory.mktemp("db"), options=["--max-connections=10"]) as server:
        db = SlurmDb(server)
        host.configure(db.settings())
        yield db


@pytest.mark.slow
def test_a_record_waits_out_a_server_that_is_down_frozen_full_or_refusing(host, own_db):
    key = own_db.add_job(1234, START, END)
    host.spool.add(record())

    def waits_because(words):
        done = host.flush(expect=75)
        status = host.flush("--status", expect=75).stdout
        assert words in done.stderr
        assert words in status
        assert PASSWORD not in done.stderr + status

    with own_db.server.stopped():
        waits_because("check that the server is up")
    with own_db.server.frozen():
        waits_because("check that the server is up")
    with contextlib.ExitStack() as others:
        own_db.sql("SELECT 1")
        for _ in range(9):
            others.enter_context(own_db.server.connect())
        waits_because("no connection free")
    host.configure(own_db.settings(password=PASSWORD + "x"))
    waits_because("check user and password")

    host.configure(own_db.settings())
    host.flush()
    assert busy_seconds(own_db, key) == 800
    assert "Nothing waits" in host.flush("--status").stdout


def test_a_row_that_slurmdbd_holds_is_given_up_and_our_wait_leaves_no_lock(host, db):
    key = db.add_job(1234, START, END)
    host.spool.add(record())
    db.sql("BEGIN")
    db.update(key, exit_code=1)
    assert "another writer holds the row" in host.flush(expect=75).stderr  # the server's own limit is 900 s
    db.update(key, exit_code=2)
    db.sql("COMMIT")
    host.flush()
    assert busy_seconds(db, key) == 800


def test_a_server_that_freezes_in_the_middle_of_a_query_is_given_up(host, own_db):
    with (
        connection.connect(load_config(environment=host.environment), reply_seconds=1) as connected,
        own_db.server.frozen(),
        pytest.raises(SourceError, match="check that the server is up") as failure,
    ):
        connected.clock_offset()
    assert not isinstance(failure.value, connection.StatementError)


@pytest.mark.parametrize("theirs", ["Note", "note ", None])
def test_a_comment_that_changes_under_us_in_any_byte_is_read_again(host, db, mocker, theirs):
    key = db.add_job(1234, START, END, admin_comment="note")
    host.spool.add(record())
    read = JobTable.comment
    changes = iter([theirs])

    def read_and_be_overtaken(table, run):
        found = read(table, run)
        for text in changes:
            db.update(key, admin_comment=text)
        return found

    mocker.patch.object(JobTable, "comment", read_and_be_overtaken)
    flush_here(host)
    assert db.comment(key).partition("{")[0] == (f"{theirs} " if theirs else "")
    assert busy_seconds(db, key) == 800


def flush_and_die(host, step):
    """Flush in a child that dies at its `step`th statement or change to a file. True if it got to the end."""
    child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    steps = itertools.count()

    def tick(*_):
        if next(steps) == step:
            os.kill(os.getpid(), 9)

    try:
        for moment in ("before_cursor_execute", "after_cursor_execute"):
            sqlalchemy.event.listen(sqlalchemy.Engine, moment, tick)
        sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove", "os.utime") and tick())
        flush_here(host)
    finally:
        os._exit(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_flush_that_is_killed_at_any_step_loses_nothing_and_counts_nothing_twice(host, db):
    host.configure(db.settings(db.login("all", f"ALL ON {db.name}.*")))
    with connection.connect(load_config(environment=host.environment)) as connected:
        migrate.migrate(connected)
    for step in itertools.count():
        job_id = 1000 + step
        key = db.add_job(job_id, START, END)
        host.spool.add(record(job_id=job_id))

        finished = flush_and_die(host, step)
        flush_here(host)

        [entry] = host.spool.entries(DELIVERED)
        host.spool.forget(entry)
        assert (busy_seconds(db, key), host.spool.entries(WAITING)) == (800, [])
        assert db.sql(f"SELECT busy_seconds FROM gpu_job_usage WHERE id_job = {job_id}") == [(800,)]
        assert db.sql("SELECT COUNT(*) FROM gpu_process") == [(step + 1,)]
        if finished:
            break
    assert step > 20


def test_flushes_at_once_count_each_node_once(host, db):
    keys = [db.add_job(job_id, START, END, nodes="n[1-8]", gpus=8) for job_id in range(1, 6)]
    for job_id, place in itertools.product(range(1, 6), range(1, 9)):
        host.spool.add(record(job_id=job_id, node=f"n{place}"))
    with ThreadPoolExecutor() as pool:
        statuses = set(pool.map(lambda _: host.run("gpu-accounting", "flush").returncode, range(3)))
    assert statuses <= {0, 75}
    host.flush()
    assert [busy_seconds(db, key) for key in keys] == [8 * 800] * 5
    assert (len(host.spool.entries(DELIVERED)), host.spool.entries(ASIDE)) == (40, [])


def test_a_torn_or_foreign_file_is_set_aside_whole_and_blocks_nothing(host, db, tmp_path):
    key = db.add_job(1234, START, END)
    host.spool.add(record())
    good = encode_record(record())
    planted = {
        "a-torn.json": good[:100],
        "b-empty.json": b"",
        "c-foreign.txt": b"\xff\x00\x1b[2J",
        "d-wrong.json": good.replace(b'"job_id":1234', b'"job_id":"1234"'),
        "e-deep.json": b"[" * 100_000,
    }
    waiting = Path(host.spool.directory, WAITING)
    for name, data in planted.items():
        (waiting / name).write_bytes(data)
    (tmp_path / "secret").write_bytes(good)
    (waiting / "f-link.json").symlink_to(tmp_path / "secret")
    os.mkfifo(waiting / "g-pipe.json")
    (waiting / "h-directory\n").mkdir()

    assert host.flush().stdout == "1 delivered, 0 waiting, 8 set aside\n"

    assert busy_seconds(db, key) == 800
    assert {name: Path(host.spool.path(SpoolFile(ASIDE, name))).read_bytes() for name in planted} == planted
    status = host.flush("--status").stdout.splitlines()
    assert len(status) == 1 + 8
    assert "job_id is not valid" in status[4]
    assert host.flush("--retry").stdout == "0 delivered, 0 waiting, 8 set aside\n"


def test_a_record_of_a_later_release_waits_for_that_release(host, db):
    host.spool.add_file("new.json", b'{"v": 99}')
    assert "upgrade gpu-accounting" in host.flush(expect=75).stderr


def test_a_full_comment_stays_as_it_is_and_the_record_is_set_aside(host, db):
    key = db.add_job(1234, START, END, admin_comment="x" * 65_500)
    host.spool.add(record())
    assert "no room for the totals" in host.flush().stderr
    assert (db.comment(key), len(host.spool.entries(ASIDE))) == ("x" * 65_500, 1)


def test_format_none_without_a_ledger_keeps_the_record(host, db):
    host.configure(db.settings() + "[COMMENT]\nformat = none\n")
    key = db.add_job(1234, START, END)
    host.spool.add(record())
    assert "init-db" in host.flush(expect=75).stderr
    assert db.comment(key) is None


def test_format_iu_is_delivered_once_and_reported(host, db):
    host.configure(db.settings() + "[COMMENT]\nformat = iu\n")
    key = db.add_job(1234, START, END, nodes="n[1-2]", gpus=2)
    for name in ("n1", "n2"):
        host.spool.add(record(node=name))
    host.flush()
    assert host.flush().stdout == "0 delivered, 0 waiting, 0 set aside\n"
    assert [entry["gpuUtilization"] for entry in json.loads(db.comment(key))] == [80, 80]
    assert [(run["utilization"], run["notes"]) for run in host.report(1234)] == [(80, ["legacy"])]


def test_a_node_without_a_password_forwards_and_one_host_delivers(host, db, tmp_path):
    shared = tmp_path / "forward"
    node = Host(tmp_path / "node")
    node.configure(node=f"forward_dir = {shared}")
    host.configure(db.settings(), node=f"forward_dir = {shared}")
    key = db.add_job(1234, START, END)
    node.spool.add(record())

    assert "No such file" in node.flush(expect=75).stderr  # not mounted
    shared.mkdir()
    shared.chmod(0o1777)
    assert "other users can write" in node.flush(expect=75).stderr
    (shared / "forged.json").write_bytes(encode_record(record()))
    assert "other users can write" in host.flush().stderr
    assert db.comment(key) is None

    (shared / "forged.json").unlink()
    shared.chmod(0o700)
    assert node.flush().stdout == "1 forwarded, 0 waiting, 0 set aside\n"
    assert host.flush().stdout == "1 delivered, 0 waiting, 0 set aside\n"
    node.flush()
    assert (busy_seconds(db, key), list(shared.iterdir())) == (800, [])


def test_the_collector_takes_only_records_and_only_from_a_directory_of_its_own(host, db, tmp_path, mocker):
    shared = tmp_path / "forward"
    shared.mkdir(0o755)
    (shared / "notes.txt").touch()
    host.configure(db.settings(), node=f"forward_dir = {shared}")
    host.flush()
    assert [path.name for path in shared.iterdir()] == ["notes.txt"]

    real = os.stat(shared)
    mocker.patch("os.lstat", return_value=os.stat_result([*real[:4], 61500, *real[5:]]))
    with pytest.raises(PermissionError, match="belongs to another user"):
        ForwardDirectory(str(shared))


def test_a_running_flush_takes_up_what_it_gave_up_when_the_next_job_ends(host, db, mocker):
    mocker.patch.dict(os.environ, host.environment)
    mocker.patch.multiple(background_flush, _RECHECK_SECONDS=0, _GIVE_UP_SECONDS=0, _SWEEP_SECONDS=0)
    host.spool.add(record(epilog_at=2e9))
    keys = []

    def on_giving_up(*_):
        keys.extend(db.add_job(job_id, START, END) for job_id in (1234, 1235))
        host.spool.add(record(job_id=1235))

    mocker.patch.object(background_flush.log, "write", on_giving_up)
    background_flush.BackgroundFlush(host.spool).run()
    assert [busy_seconds(db, key) for key in keys] == [800, 800]


def test_the_nodes_of_a_large_job_spread_their_first_tries(host):
    host.spool.add(record(node_count=1000))
    [entry] = host.spool.entries(WAITING)
    random.seed(1)
    dues = sorted(background_flush.first_schedule(host.spool, entry, 0).due for _ in range(200))
    assert 0 < dues[0] < 2
    assert 38 < dues[-1] < 41


def test_the_detached_flush_repairs_an_overwrite_and_then_leaves(host, db, mocker):
    mocker.patch.dict(os.environ, host.environment)
    mocker.patch.multiple(background_flush, _RECHECK_SECONDS=0, _GIVE_UP_SECONDS=0)
    key = db.add_job(1234, START, END)
    host.spool.add(record())
    host.spool.add(record(job_id=77, epilog_at=2e9))
    mark = host.spool.mark_delivered
    overwrites = iter(["JS1:Short"])
    mocker.patch.object(
        host.spool,
        "mark_delivered",
        lambda entry: (mark(entry), [db.update(key, admin_comment=t) for t in overwrites]),
    )

    background_flush.BackgroundFlush(host.spool).run()

    assert db.comment(key).startswith("JS1:H4sI")
    assert host.report(1234)[0]["busy_seconds"] == 800
    assert "no row for this run of job 77" in host.log()
