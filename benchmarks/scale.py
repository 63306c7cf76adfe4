"""Delivery at scale: PYTHONPATH=.:slurm python benchmarks/scale.py [burst] [wide] [table]

burst  1,024 nodes of one job end together, on the harness, while sacct is polled (needs root)
wide   one host delivers the records of a job of 10,000 nodes
table  each statement that the product sends, explained and timed on a job table of 5 million rows

It exits 1 if a goal is missed.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy as sa
from harness import site
from harness.cluster import NODES, Cluster

from gpu_accounting.core import config as configs
from gpu_accounting.core import jobids
from gpu_accounting.core import record as records
from gpu_accounting.report import database as report
from gpu_accounting.spool import DELIVERED, WAITING, Entry, Spool, name_of
from gpu_accounting.store import courier, schema
from gpu_accounting.store.flush import Flush
from gpu_accounting.store.repair import repair
from tests.support import samples, slurmdb
from tests.support.server import PROJECT, Server

GPUS = 8
SECONDS = 1000
GOAL_SECONDS = 60
GOAL_BYTES = 32 * 1024
PROCESSES_PER_HOST = 2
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
        Path(spool.path(Entry(WAITING, name_of(record)))).write_bytes(records.encode(record))
    return spool


def deliver_together(config, spools, at_once=FLUSHES_PER_PROCESS):
    """A thread for each node's detached flush, on its schedule. Gives each one's time and tries."""
    waiting = set(spools)
    finished = threading.Event()
    running = threading.Semaphore(at_once)

    def node(spool):
        [entry] = spool.entries(WAITING)
        plan = courier.first_plan(spool, entry, time.monotonic())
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
                if outcome.shelf == DELIVERED:
                    break
                if outcome.shelf != WAITING or not plan.retry(time.monotonic()):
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


def share(order):
    """Runs on a node of the harness, and stands for some of the job's nodes."""
    job_id, count, end, first, step, begin = json.loads(order)
    with tempfile.TemporaryDirectory() as directory:
        spools = [
            spooled(Path(directory, str(number)), [node_record(job_id, number, count, end)])
            for number in range(first, count + 1, step)
        ]
        time.sleep(begin - time.time())  # fails if spooling took too long for a fair start
        print(json.dumps(deliver_together(configs.load(os.environ), spools)))


def burst(options):
    with tempfile.TemporaryDirectory() as directory:
        if not options.wheel:
            command = [sys.executable, "-m", "build", "--wheel", "--outdir", directory, PROJECT]
            subprocess.run(command, check=True, capture_output=True)
        with Cluster("24.11", wheel=options.wheel or next(Path(directory).glob("*.whl"))) as cluster:
            shared = cluster.path("ctl", "/shared")
            for package in ("tests/support", "slurm/harness"):
                shutil.copytree(PROJECT / package, shared / package.removeprefix("slurm/"))
            shutil.copy(__file__, shared)
            [(version, limit)] = cluster.sql("SELECT VERSION(), @@max_connections")
            print(f"burst: {options.nodes} nodes x {GPUS} GPUs, MariaDB {version}, {limit} connections")
            missed = one_burst(cluster, 1001, options.nodes, ledger=False)
            for file in ("ledger.sql", "grant-ledger.sql"):
                cluster.sql(site.project_file(f"sql/{file}", "lab"))
            return missed + one_burst(cluster, 1002, options.nodes, ledger=True)


def one_burst(cluster, job_id, count, ledger):
    end = int(time.time())
    cluster.sql(
        "SET sql_mode = ''; FLUSH STATUS; INSERT INTO lab_job_table (job_db_inx, id_job, job_name, id_assoc,"
        " state, time_submit, time_eligible, time_start, time_end, nodelist, nodes_alloc, het_job_offset,"
        f" tres_alloc) SELECT {job_id}, {job_id}, 'wide', (SELECT MAX(id_assoc) FROM lab_assoc_table), 3,"
        f" {end - SECONDS}, {end - SECONDS}, {end - SECONDS}, {end}, 'n[1-{count}]', {count}, 0xFFFFFFFE,"
        f" CONCAT(id, '={GPUS * count}') FROM tres_table WHERE type = 'gres' AND name = 'gpu'"
    )
    hosts = NODES * PROCESSES_PER_HOST
    begin = time.time() + 12
    # Each TLS connection loads the system's CAs, though it checks none. Real nodes have a CPU each for that.
    program = "import sys; sys.path.append('.'); import scale; sys.exit(scale.main())"
    python = ["env", "SSL_CERT_FILE=/dev/null", "gpu-accounting-python", "-c", program, "--share"]
    polls = []
    with ThreadPoolExecutor(len(hosts)) as pool:
        orders = [json.dumps([job_id, count, end, n + 1, len(hosts), begin]) for n in range(len(hosts))]
        shares = [
            pool.submit(cluster.run, h, [*python, order], timeout=900) for h, order in zip(hosts, orders)
        ]
        time.sleep(begin - time.time())
        while not all(one.done() for one in shares):
            asked = time.monotonic()
            done = cluster.run("ctl", f"sacct -nPX -j {job_id} -o JobID,AdminComment", check=False)
            answered = done.returncode == 0 and done.stdout.startswith(f"{job_id}|")
            polls.append((answered, time.monotonic() - asked, len(done.stdout) - len(f"{job_id}|\n")))
            time.sleep(0.2)
        results = [result for one in shares for result in json.loads(one.result().stdout)]
    seconds = max(at for at, _ in results) - begin
    failures = sum(not answered for answered, _, _ in polls)
    largest = max(size for _, _, size in polls)
    [(_, peak)] = cluster.sql("SHOW GLOBAL STATUS LIKE 'Max_used_connections'")
    [(size,)] = cluster.sql(f"SELECT LENGTH(admin_comment) FROM lab_job_table WHERE id_job = {job_id}")
    print(
        f"  {'with' if ledger else 'no'} ledger: whole after {seconds:.1f} s,"
        f" {sum(tries for _, tries in results)} tries, peak {peak} connections,"
        f" comment {size} bytes (largest seen {largest}), {failures} of {len(polls)} sacct calls failed"
        f" (slowest {max(took for _, took, _ in polls):.2f} s), load {os.getloadavg()[0]:.1f}"
    )
    goals = {
        f"it took over {GOAL_SECONDS} s": seconds <= GOAL_SECONDS,
        "sacct failed": not failures,
        "the comment grew too large on the way": largest < GOAL_BYTES,
        "slurmdbd died": cluster.alive("slurmdbd"),
    }
    return faults(cluster.sql, job_id, count, ledger) + [miss for miss, met in goals.items() if not met]


@contextlib.contextmanager
def database(*options):
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory, "db"), options=options) as server:
        yield slurmdb.SlurmDb(server), Path(directory)


def add_ledger(db):
    for statement in schema.statements():
        db.sql(statement)
    db.grant("grant-ledger.sql")


def add_job(db, job_id, count, end, **columns):
    return db.add_job(job_id, end - SECONDS, end, nodes=f"n[1-{count}]", gpus=GPUS * count, **columns)


def wide(options):
    count = options.wide_nodes
    with database("--innodb-flush-log-at-trx-commit=2") as (db, directory):
        add_ledger(db)
        add_job(db, 1, count, samples.END)
        spool = spooled(
            directory / "spool", (node_record(1, n, count, samples.END) for n in range(1, count + 1))
        )
        began = time.monotonic()
        Flush(configs.parse(db.settings(), "scale"), spool).everything()
        [(size,)] = db.sql("SELECT LENGTH(admin_comment) FROM lab_job_table")
        print(
            f"wide: {count} nodes x {GPUS} GPUs with the ledger, by one flush:"
            f" {time.monotonic() - began:.0f} s, comment {size} bytes, load {os.getloadavg()[0]:.1f}"
        )
        return faults(db.sql, 1, count, ledger=True)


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
    config = configs.parse(db.settings(), "scale")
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
    found = report.named(jobids.parse([f"{job_id},{job_id + 1}"]), [], config, print)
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


def table(options):
    quick = ["--innodb-flush-log-at-trx-commit=2", "--innodb-doublewrite=0", "--innodb-log-file-size=1G"]
    with database("--innodb-buffer-pool-size=4G", *quick) as (db, directory):
        add_ledger(db)
        fill(db, options.rows)
        with captured() as statements:
            missed = exercise(db, directory, options.rows + 1)
        [(version,)] = db.sql("SELECT VERSION()")
        print(
            f"table: {options.rows} jobs, a fifth in the ledger, MariaDB {version},"
            f" load {os.getloadavg()[0]:.1f}"
        )
        for seconds, statement, plan in explained(db, statements):
            brief = re.sub(r"^SELECT .*? FROM| SET .*? (?=WHERE)| \(.*\) VALUES .*", " ", statement)
            brief = re.sub(r"%\(\w+\)s|%s", "?", re.sub(r"\w+\.(?=\w)", "", brief)).strip()
            steps = "; ".join(f"{access} on {key}, {rows} rows" for access, key, rows in plan if access)
            print(f"  {seconds * 1000:6.1f} ms  {brief[:100]}" + (f"\n{'':13}{steps}" if steps else ""))
            if scans(plan):
                missed.append(f"no index serves {statement}")
        for file in sorted((PROJECT / "sql/ledger").glob("*.sql")):
            db.sql("SET @since = 0")
            began = time.monotonic()
            for statement in slurmdb.statements(file.read_text().replace("mycluster", "lab")):
                db.sql(statement)
            print(f"  {time.monotonic() - began:6.1f} s   ledger/{file.name}, with @since = 0")
        return missed


def main():
    parts = {part.__name__: part for part in (burst, wide, table)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all three")
    parser.add_argument("--nodes", type=int, default=1024, help="for burst")
    parser.add_argument("--wheel", type=Path, help="for burst; by default one is built")
    parser.add_argument("--wide-nodes", type=int, default=10_000, help="for wide")
    parser.add_argument("--rows", type=int, default=5_000_000, help="for table")
    parser.add_argument("--share", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.share:
        return share(options.share)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    missed = [f"{name}: {miss}" for name in options.parts or parts for miss in parts[name](options)]
    for miss in missed:
        print(f"MISSED {miss}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
