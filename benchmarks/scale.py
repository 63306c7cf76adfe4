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
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import site
from harness.cluster import NODES, Cluster

from gpu_accounting.config import load_config, parse_config
from gpu_accounting.db import migrate
from gpu_accounting.delivery.flush import Flush
from tests.support import samples, slurmdb
from tests.support.scale import (
    GOAL_BYTES,
    GOAL_SECONDS,
    GPUS,
    SECONDS,
    add_job,
    captured,
    deliver_together,
    exercise,
    explained,
    faults,
    fill,
    node_record,
    scans,
    spooled,
)
from tests.support.server import PROJECT, Server

PROCESSES_PER_HOST = 2


def share(order):
    """Runs on a node of the harness, and stands for some of the job's nodes."""
    job_id, count, end, first, step, begin = json.loads(order)
    with tempfile.TemporaryDirectory() as directory:
        spools = [
            spooled(Path(directory, str(number)), [node_record(job_id, number, count, end)])
            for number in range(first, count + 1, step)
        ]
        time.sleep(begin - time.time())  # fails if spooling took too long for a fair start
        print(json.dumps(deliver_together(load_config(), spools)))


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
    for statement in migrate.statements():
        db.sql(statement)
    db.grant("grant-ledger.sql")


def wide(options):
    count = options.wide_nodes
    with database("--innodb-flush-log-at-trx-commit=2") as (db, directory):
        add_ledger(db)
        add_job(db, 1, count, samples.END)
        spool = spooled(
            directory / "spool", (node_record(1, n, count, samples.END) for n in range(1, count + 1))
        )
        began = time.monotonic()
        Flush(parse_config(db.settings(), "scale"), spool).everything()
        [(size,)] = db.sql("SELECT LENGTH(admin_comment) FROM lab_job_table")
        print(
            f"wide: {count} nodes x {GPUS} GPUs with the ledger, by one flush:"
            f" {time.monotonic() - began:.0f} s, comment {size} bytes, load {os.getloadavg()[0]:.1f}"
        )
        return faults(db.sql, 1, count, ledger=True)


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
