"""What the watcher costs a node with 8 busy GPUs, at the default interval.

    PYTHONPATH=.:slurm python benchmarks/watcher.py [--seconds 120] [--jobs 1]

Each stand-in GPU has GPM, the driver's 128 finished records, and two running processes. CPU time is the
kernel's count for all of the watcher's threads, from 20 s after its start, and includes the stand-in's
own work. Memory is the peak resident size. The exit status is 1 if a goal is missed.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.standin import Gpu, build

from tests.support.host import Host

GPUS = 8
GOAL_PERCENT, GOAL_MIB = 0.3, 25


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def measure(directory, seconds, jobs, stack):
    host = stack.enter_context(contextlib.closing(Host(directory / "host", build(directory / "standin"))))
    driver = host.fit(*(Gpu(accounting=True, gpm=True) for _ in range(GPUS)), log_calls=False)
    host.configure(node="watch = yes")
    host.environment["GPU_ACCOUNTING_RUN_DIR"] = stack.enter_context(
        tempfile.TemporaryDirectory(dir="/dev/shm")
    )
    for gpu in range(GPUS):
        for pid in range(128):
            driver.add_process(gpu, pid=5_000_000 + pid, utilization=50)
    for job in range(jobs):
        host.hook("prolog", job + 1, ",".join(map(str, range(job, GPUS, jobs))))
    for _ in range(2):
        load = [
            host.built / "gpu-load",
            "--all",
            "--seconds",
            "9999",
            "--utilization",
            "45",
            "--memory",
            "9000",
        ]
        process = stack.enter_context(subprocess.Popen(load, env=host.environment, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
    time.sleep(20)
    [pid] = host.detached_flushes()
    before = cpu_seconds(pid)
    time.sleep(seconds)
    percent = 100 * (cpu_seconds(pid) - before) / seconds
    status = Path(f"/proc/{pid}/status").read_text()
    mib = max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))) / 1024
    sizes = sum(path.stat().st_size for path in host.directory.glob("state/checkpoints/*"))
    for job in range(jobs):
        host.hook("epilog", job + 1)
    ended = time.monotonic()
    while host.detached_flushes():
        time.sleep(0.05)
    shares = [gpu.activity.utilization[-1] for record in host.records() for gpu in record.gpus]
    assert shares == [90] * GPUS, shares
    return percent, mib, sizes, time.monotonic() - ended


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--jobs", type=int, default=1, choices=(1, 2, 4, 8), help="that share out the GPUs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        percent, mib, sizes, leaving = measure(Path(directory), given.seconds, given.jobs, stack)
    print(f"CPU     {percent:.2f} % of a core (goal {GOAL_PERCENT})")
    print(f"memory  {mib:.1f} MiB (goal {GOAL_MIB})")
    print(f"checkpoints of {sizes / 1024:.0f} KiB; it left {leaving:.1f} s after the last Epilog")
    return percent > GOAL_PERCENT or mib > GOAL_MIB


if __name__ == "__main__":
    sys.exit(main())
