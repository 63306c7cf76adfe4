"""Jobs of many nodes and tables of many rows, for benchmarks/scale.py and its untimed tests."""

import contextlib
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy as sa

from gpu_accounting.config import parse_config
from gpu_accounting.delivery import background_flush
from gpu_accounting.delivery.flush import Flush
from gpu_accounting.delivery.repair import repair
from gpu_accounting.formats.record_file import encode_record
from gpu_accounting.model.selection import Selection
from gpu_accounting.report.sources.choice import open_source
from gpu_accounting.report.sources.source import SourceOptions
from gpu_accounting.slurm import jobids
from gpu_accounting.spool import DELIVERED, WAITING, Spool, SpoolFile, name_of
from tests.support import samples, slurmdb

GPUS = 8
SECONDS = 1000
GOAL_SECONDS = 60
GOAL_BYTES = 32 * 1024
# Together more than the grant's 20 connections. Hundreds of busy threads would only fight for Python's lock.
FLUSHES_PER_PROCESS = 6
LEDGER_TOTALS = "SELECT gpu_count, gpu_seconds, measured_gpu_seconds, busy_seconds, energy_joules"
LARGE_TABLE = re.compile(r"_(job|step)_table|gpu_(run|node|device|process)")


def node_record(job_id, number, count, end):
    """Node n keeps its GPUs n % 100 per cent busy, each with two processes in turn, and each uses n J."""
    node, start = f"n{number}", end - SECONDS
    halves = [
        samples.process(number % 100, begins=begins, seconds=SECONDS // 2, mib=number, start=start)
        for begins in (0, SECONDS // 2)
    ]
    gpus = [samples.gpu(*halves, index=index, node=node, joules=number) for index in range(GPUS)]
    return samples.record(*gpus, job_id=job_id, node=node, start=start, end=end, node_count=count)


def totals(count):
    numbers = range(1, count + 1)
    return {
        "gpu_count": GPUS * count,
        "gpu_seconds": GPUS * count * SECONDS,
        "measured_gpu_seconds": GPUS * count * SECONDS,
        "busy_seconds": GPUS * sum(number % 100 for number in numbers) * SECONDS // 100,
        "energy_joules": GPUS * sum(numbers),
    }


def faults(sql, job_id, count, ledger):
    """What is wrong with the job as the database has it."""
    [(comment,)] = sql(f"SELECT admin_comment FROM lab_job_table WHERE id_job = {job_id}")
    ours = json.loads(comment or "{}").get("gpu_accounting", {})
    found = [
        f"the comment's {key} is {ours.get(key)}, not {value}"
        for key, value in {**totals(count), "peak_memory_mib": count}.items()
        if ours.get(key) != value
    ]
    if len(comment or "") >= GOAL_BYTES:
        found.append(f"the comment has {len(comment)} bytes")
    if ledger:
        rows = sql(f"{LEDGER_TOTALS} FROM gpu_job_usage WHERE id_job = {job_id}")
        if [list(map(float, row)) for row in rows] != [list(totals(count).values())]:
            found.append(f"the ledger's totals are {rows}")
        for table, each in [("gpu_node", 1), ("gpu_device", GPUS), ("gpu_process", 2 * GPUS)]:
            [(kept,)] = sql(
                f"SELECT COUNT(*) FROM {table} JOIN gpu_run USING (run_id) WHERE id_job = {job_id}"
            )
            if int(kept) != each * count:
                found.append(f"{table} has {kept} rows, not {each * count}")
    return found


def spooled(directory, made):
    """A spool with these records. Spool.add would wait for the disk at each."""
    spool = Spool(str(directory))
    spool.prepare()
    for record in made:
        Path(spool.path(SpoolFile(WAITING, name_of(record)))).write_bytes(encode_record(record))
    return spool


def deliver_together(config, spools, at_once=FLUSHES_PER_PROCESS):
    """A thread for each node's detached flush, on its schedule. Gives each one's time and tries."""
    waiting = set(spools)
    finished = threading.Event()
    running = threading.Semaphore(at_once)

    def node(spool):
        [entry] = spool.entries(WAITING)
        plan = background_flush.first_schedule(spool, entry, time.monotonic())
        plan.give_up = min(plan.give_up, time.monotonic() + 2 * GOAL_SECONDS)
        tries = 0
        try:
            while True:
                time.sleep(max(0, plan.due - time.monotonic()))
                flush = Flush(config, spool)
                with running:
                    flush.prepare()
                    [outcome] = flush.these([entry])
                tries += 1
                if outcome.folder == DELIVERED:
                    break
                if outcome.folder != WAITING or not plan.retry(time.monotonic()):
                    raise RuntimeError(f"{entry.name}: {outcome.reason}")
        finally:
            waiting.discard(spool)
            if not waiting:
                finished.set()
        delivered_at = time.time()
        # The early nodes' second looks may compete with the late nodes' deliveries.
        plan.recheck(time.monotonic())
        if not finished.wait(plan.due - time.monotonic()):
            with running:
                flush.these([plan.entry])
        return delivered_at, tries

    with ThreadPoolExecutor(len(spools)) as pool:
        return list(pool.map(node, spools))


def add_job(db, job_id, count, end, **columns):
    return db.add_job(job_id, end - SECONDS, end, nodes=f"n[1-{count}]", gpus=GPUS * count, **columns)


def fill(db, rows):
    """Jobs 1 to `rows`, of which one ended every 20 s until yesterday. Every fifth has a step and a GPU."""
    db.sql("CREATE TABLE digit (d INT)")
    db.sql("INSERT INTO digit VALUES " + ", ".join(f"({digit})" for digit in range(10)))
    db.sql("CREATE TABLE number (n BIGINT PRIMARY KEY)")
    places = range(len(str(rows - 1)))
    value = " + ".join(f"d{place}.d * {10**place}" for place in places)
    digits = ", ".join(f"digit AS d{place}" for place in places)
    db.sql(f"INSERT INTO number SELECT {value} + 1 AS n FROM {digits} HAVING n <= {rows} ORDER BY n")
    end = f"{int(time.time()) - 86400 - 20 * rows} + 20 * n"
    times = {"time_submit": f"{end} - 1100", "time_start": f"{end} - 1000", "time_end": end}
    node = {"run_id": "n", "node": "CONCAT('n', n DIV 5 % 500)"}
    figures = {"milligpus": 1000, "gpu_ms": 10**6, "measured_ms": 10**6, "busy_ms": "n % 997 * 1000"}
    tables = {
        "lab_job_table": {
            **times,
            "job_db_inx": "n",
            "id_job": "n",
            "time_eligible": times["time_submit"],
            "state": 3,
            "id_user": "n % 997",
            "id_assoc": "n % 997",
            "nodelist": node["node"],
            "nodes_alloc": 1,
            # Half are in arrays of 100, and 2 in 1,000 are the components of a heterogeneous job.
            "id_array_job": "IF(n DIV 100 % 2, n - n % 100, 0)",
            "id_array_task": "IF(n DIV 100 % 2, n % 100, 4294967294)",
            "het_job_id": "IF(n % 1000 < 2, n - n % 1000, 0)",
            "het_job_offset": "IF(n % 1000 < 2, n % 1000, 4294967294)",
            "tres_alloc": f"IF(n % 5, '1=8', '1=8,{slurmdb.GPU}=1')",
        },
        "lab_step_table": {"job_db_inx": "n", "time_end": end},
        "gpu_run": {
            **times,
            **figures,
            "run_id": "n",
            "cluster": "'lab'",
            "id_job": "n",
            "reported_nodes": "'1'",
            "user": "CONCAT('u', n % 997)",
            "account": "CONCAT('a', n % 97)",
            "partition": "'gpu'",
        },
        "gpu_run_source": {"run_id": "n", "slurm_rows": "'[]'"},
        "gpu_node": {**node, **figures, "kind": "'final'"},
        "gpu_device": {**node, **figures, "name": "CONCAT('model ', n % 3)"},
        "gpu_process": node,
    }
    db.sql("SET unique_checks = 0, foreign_key_checks = 0")  # lets MariaDB load an empty table in bulk
    for table, columns in tables.items():
        names, values = ", ".join(f"`{name}`" for name in columns), ", ".join(map(str, columns.values()))
        every = 1 if table == "lab_job_table" else 5
        db.sql(f"INSERT INTO {table} ({names}) SELECT {values} FROM number WHERE n % {every} = 0")
        db.sql(f"ANALYZE TABLE {table}")
    db.sql("SET unique_checks = 1, foreign_key_checks = 1")


@contextlib.contextmanager
def captured():
    """The statements sent meanwhile, each with the seconds and the values of its slowest execution."""
    slowest = {}
    began = []

    def before(*_):
        began[:] = [time.perf_counter()]

    def after(_connection, _cursor, statement, values, *_):
        took = time.perf_counter() - began[0]
        if took > slowest.get(statement, (0,))[0]:
            slowest[statement] = took, values

    listeners = {"before_cursor_execute": before, "after_cursor_execute": after}
    for event, listener in listeners.items():
        sa.event.listen(sa.Engine, event, listener)
    try:
        yield slowest
    finally:
        for event, listener in listeners.items():
            sa.event.remove(sa.Engine, event, listener)


def exercise(db, directory, job_id):
    """Take the product down each path that sends statements, and return what came out wrong."""
    config = parse_config(db.settings(), "scale")
    now = int(time.time())
    keys = [add_job(db, job_id + n, 2, end) for n, end in enumerate([now, now - 700, now - 700])]
    first, second = (node_record(job_id, number, 2, now) for number in (1, 2))
    repeat = first._replace(epilog_at=now + 9)
    for name, made in enumerate([[repeat, second], [first], [node_record(job_id + 1, 1, 2, now - 700)]]):
        Flush(config, spooled(directory / f"spool{name}", made)).everything()
    db.update(keys[0], admin_comment="")
    done = repair(config, 0.5, [])
    db.update(keys[2], state=slurmdb.CANCELLED)
    Flush(config, spooled(directory / "late", [node_record(job_id + 2, 1, 2, now - 700)])).everything()
    found = open_source("db", config, SourceOptions(print)).named(
        jobids.parse([f"{job_id},{job_id + 1}"]), Selection()
    )[0]
    right = (done.rebuilt, done.unreported, done.problems, len(found)) == (1, 1, [], 2)
    return faults(db.sql, job_id, 2, ledger=True) + ([] if right else [f"{done}, and {len(found)} runs"])


def explained(db, statements):
    """For each statement on a large table: its seconds, its text, and each table's access, key and rows."""
    with db.server.connect(database=db.name) as connection, connection.cursor(dictionary=True) as cursor:
        for statement, (seconds, values) in statements.items():
            if LARGE_TABLE.search(statement):
                plan = []
                if not statement.startswith("INSERT"):
                    cursor.execute(f"EXPLAIN {statement}", values)
                    plan = [(row["type"], row["key"], row["rows"]) for row in cursor.fetchall()]
                yield seconds, " ".join(statement.split()), plan


def scans(plan):
    return any(access in ("ALL", "index") for access, _, _ in plan)
