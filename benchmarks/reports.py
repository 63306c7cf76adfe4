"""How fast reports are: PYTHONPATH=.:slurm python benchmarks/reports.py [job] [text] [ledger]

job     gpu-report --job beside reportseff, on the harness's sacct (needs root)
text    a roll-up of sacct text beside a bare loop that splits each line and parses its comment
ledger  a year's roll-ups from the ledger

Each checks its result. It exits 1 if a goal is missed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.cluster import Cluster

from gpu_accounting.db import migrate
from tests.support import jobs, sacct
from tests.support.host import BIN
from tests.support.server import PROJECT, Server
from tests.support.slurmdb import SlurmDb

YEAR_START, YEAR_SECONDS = 1_735_689_600, 365 * 86400  # 2025
COLUMNS = ["JobID", "User", "Account", "State", "Start", "End", "AllocTRES", "AdminComment"]
BARE_LOOP = """
import json, sys
next(sys.stdin)
for line in sys.stdin:
    json.loads(line.rstrip("\\n").split("|")[-1])
"""
TURNS = """
import json, subprocess, sys, time
seconds = {command: [] for command in sys.argv[1:]}
for _ in range(30):
    for command, found in seconds.items():
        began = time.perf_counter()
        subprocess.run(command.split(), check=True, capture_output=True)
        found.append(time.perf_counter() - began)
print(json.dumps(list(seconds.values())))
"""


def timed(command, path=os.devnull):
    """Seconds, peak MiB and output."""
    with open(path) as source, tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        child = subprocess.Popen(command, stdin=source, stdout=output, env={"TZ": "UTC"})
        _, status, used = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        assert status == 0
        output.seek(0)
        return seconds, used.ru_maxrss / 1024, output.read()


def job(_options, directory):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", directory, PROJECT]
    subprocess.run(build, check=True, capture_output=True)
    with Cluster("24.11", wheel=next(directory.glob("*.whl")), packages=["reportseff"]) as cluster:
        number = cluster.sbatch(
            "--gres=gpu:4", "-wn1", script="gpu-load --seconds 2 --utilization 80 --memory 512 --all"
        )
        jobs.reported(cluster, number)
        commands = [f"gpu-report --job {number}", f"reportseff {number}"]
        done = cluster.run("ctl", ["python3", "-c", TURNS, *commands], "alice")
    ours, theirs = map(statistics.median, json.loads(done.stdout))
    print(f"job: gpu-report {ours * 1000:.0f} ms, reportseff {theirs * 1000:.0f} ms")
    return {"gpu-report --job no slower than reportseff": ours <= theirs}


def text(options, directory):
    """Jobs of 1 to 4 GPUs and 1 minute to 2 days, of 500 users, in sacct's default local times."""
    chance = random.Random(1)
    shapes = [(chance.choice([1, 1, 2, 4]), round(60 * 2880 ** chance.random())) for _ in range(500)]
    made = [
        sacct.job(1, *[chance.randrange(101)] * gpus, end=sacct.START + seconds) for gpus, seconds in shapes
    ]
    path, gpu_seconds = directory / "sacct.txt", 0
    with path.open("w") as file:
        print(*COLUMNS, sep="|", file=file)
        for number in range(1, options.jobs + 1):
            shape, user = chance.randrange(500), chance.randrange(500)
            gpus, seconds = shapes[shape]
            gpu_seconds += gpus * seconds
            start = YEAR_START + YEAR_SECONDS * number // options.jobs
            times = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at)) for at in (start, start + seconds))
            rest = (made[shape][column] for column in COLUMNS[-2:])
            print(number, f"u{user}", f"a{user % 40}", "COMPLETED", *times, *rest, sep="|", file=file)
    command = [BIN / "gpu-report", "--source", "-", "--format", "json", "--group-by"]
    bare, _, _ = timed([sys.executable, "-c", BARE_LOOP], path)
    print(
        f"text: {options.jobs} jobs, {path.stat().st_size / 2**20:.0f} MiB; the bare loop takes {bare:.1f} s"
    )
    goals = {}
    for keys in ("user", "account,month"):
        seconds, mib, output = timed([*command, keys], path)
        assert abs(json.loads(output)["total"]["gpu_hours"] * 3600 - gpu_seconds) < 1
        print(f"  by {keys}: {seconds:.1f} s ({seconds / bare:.2f}x), {mib:.0f} MiB")
        goals[f"text by {keys} within 2.5x and 100 MiB"] = seconds <= 2.5 * bare and mib < 100
    return goals


def ledger(options, directory):
    """Runs of 1 GPU and up to 6 hours, of 500 users."""
    settings = [
        "--innodb-buffer-pool-size=2G",
        "--innodb-flush-log-at-trx-commit=2",
        "--innodb-doublewrite=0",
    ]
    with Server(directory / "db", options=[*settings, "--innodb-log-file-size=1G"]) as server:
        db = SlurmDb(server)
        for statement in migrate.statements():
            db.sql(statement)
        start, ms = (
            f"{YEAR_START} + {YEAR_SECONDS - 86400} * seq DIV {options.jobs}",
            "(60 + seq * 7919 % 21540) * 1000",
        )
        values = {
            **dict.fromkeys(["run_id", "id_job", "job"], "seq"),
            **dict.fromkeys(["elapsed_ms", "gpu_ms", "reported_gpu_ms", "measured_ms"], ms),
            "cluster": "'lab'",
            "user": "CONCAT('u', seq % 500)",
            "account": "CONCAT('a', seq % 40)",
            "time_submit": start,
            "time_start": start,
            "time_end": f"{start} + {ms} DIV 1000",
            "milligpus": 1000,
            "busy_ms": f"{ms} DIV 2",
            "energy_joules": "seq",
            "peak_memory_mib": "seq % 40960",
        }
        db.sql("SET unique_checks = 0, foreign_key_checks = 0")
        db.sql(
            f"INSERT INTO gpu_run ({', '.join(values)})"
            f" SELECT {', '.join(map(str, values.values()))} FROM seq_1_to_{options.jobs}"
        )
        db.sql("ANALYZE TABLE gpu_run")
        [(gpu_ms, version)] = db.sql("SELECT SUM(gpu_ms), VERSION() FROM gpu_run")
        config = directory / "reader.conf"
        config.write_text("[CLUSTER]\nname = lab\n" + db.settings(db.grant("grant-reader.sql")))
        command = [BIN / "gpu-report", "--config", config, "--source", "ledger", "-a", "--format", "json"]
        print(f"ledger: {options.jobs} runs, MariaDB {version}")
        goals = {}
        for keys in ("user", "account,month"):
            turns = [
                timed([*command, "-S", "2025-01-01", "-E", "2026-01-01", "--group-by", keys])
                for _ in range(3)
            ]
            seconds, _, output = sorted(turns)[1]
            total = json.loads(output)["total"]
            assert (total["jobs"], round(total["gpu_hours"] * 3600)) == (options.jobs, gpu_ms // 1000)
            print(f"  by {keys}: {seconds:.1f} s")
            goals[f"the ledger by {keys} within 3 s"] = seconds < 3
        return goals


def main():
    parts = {part.__name__: part for part in (job, text, ledger)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all three")
    parser.add_argument("--jobs", type=int, default=1_000_000)
    options = parser.parse_args()
    goals = {}
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as directory:
            goals.update(parts[name](options, Path(directory)))
    for goal, met in goals.items():
        print(f"{'met' if met else 'MISSED'}: {goal}")
    return not all(goals.values())


if __name__ == "__main__":
    sys.exit(main())
