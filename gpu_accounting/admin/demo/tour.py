"""Three weeks of made-up jobs, sent through the product's own harvest, spool, delivery and report."""

from __future__ import annotations

import os
import random
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

from gpu_accounting.admin.demo.simulation import CLUSTER, SimulatedJob, SimulatedProcess, Simulation
from gpu_accounting.config import CONFIG_NAME, load_config
from gpu_accounting.db import connection, migrate
from gpu_accounting.delivery.flush import Flush
from gpu_accounting.errors import SourceError, UsageError
from gpu_accounting.model.selection import Selection
from gpu_accounting.report import build
from gpu_accounting.report.render import terminal
from gpu_accounting.report.request import ReportRequest
from gpu_accounting.report.sources.choice import open_source
from gpu_accounting.report.sources.source import SourceOptions
from gpu_accounting.site_config import SITE_CONFIG_NAME, parse_site
from gpu_accounting.slurm.jobids import JobId
from gpu_accounting.spool import DELIVERED, Spool

_HOUR = 3600
_FIRST_JOB, _SHOWN_JOB = 1100, 1234
_SHOWN = SimulatedJob(
    "train-resnet",
    "alice",
    "vision",
    ["n1"],
    4,
    2 * _HOUR,
    [
        SimulatedProcess(0, 93, 61440, 0.02),
        SimulatedProcess(1, 88, 60928, 0.02),
        SimulatedProcess(2, 14, 3277, 0.02),
        SimulatedProcess(2, 9, 2150, 0.3, 0.9),
    ],
)
_SITE = """[RATES]
currency = EUR
default = 2
2g.10gb = 0.5
[ENERGY]
co2_grams_per_kwh = 350
[GPUS]
2g.10gb = 10
a100 = 40
"""
_TOUR = [
    ("its processes", "--job 1234 --processes"),
    ("the same as JSON", "--job 1234 --format json"),
    ("a job that was requeued", "--job 1235"),
    ("one task of an array", "--job 1236_2"),
    ("two nodes, of which one never reported", "--job 1240"),
    ("a MIG slice, and more processes than the driver keeps", "--job 1241,1242"),
    ("the last two days' jobs", "-a -S now-2days"),
    ("where three weeks' GPU-hours went", "-a -S now-3weeks --group-by user"),
    (
        "the same with charts, in a file for a browser",
        "-a -S now-3weeks --group-by user --format html > gpu.html",
    ),
]


def tour(directory: Path | None, style: terminal.Style) -> str:
    directory = (directory or Path(tempfile.mkdtemp(prefix="gpu-accounting-demo-"))).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise UsageError(f"{directory} is not empty", "name a new or empty directory")
    path = directory / CONFIG_NAME
    path.write_text(
        f"[CLUSTER]\nname = {CLUSTER}\n[DATABASE]\nurl = sqlite:///{directory / 'slurm.db'}\n"
        f"[NODE]\nstate_dir = {directory / 'state'}\n",
        encoding="utf-8",
    )
    config = load_config(str(path))
    spool = Spool(str(directory / "state"))
    chance = random.Random(_SHOWN_JOB)
    simulation = Simulation(directory / "slurm.db", spool, chance)
    last_job = _simulate(simulation, chance, int(time.time()) // _HOUR * _HOUR)
    simulation.close()
    with connection.connect(config) as connected:
        connected.execute("PRAGMA journal_mode = WAL")  # far fewer waits for the disk
        migrate.migrate(connected)
    for outcome in Flush(config, spool).everything():
        if outcome.folder != DELIVERED:
            raise SourceError(f"the demo could not deliver {outcome.entry.name}: {outcome.reason}")
    (directory / SITE_CONFIG_NAME).write_text(_SITE)
    request = ReportRequest(Selection(), parse_site(_SITE), [JobId(_SHOWN_JOB)], style=style)
    report = build.answer(request, open_source("db", config, SourceOptions(print)))
    command = shlex.join([_gpu_report(), "--config", str(path)])
    introduction = (
        f"This is a demo: jobs {_FIRST_JOB} to {last_job}, their users and their GPUs are simulated."
        " They were recorded and delivered as real ones are, into SQLite."
    )
    commands = "\n".join(f"# {what}\n{command} {options}" for what, options in _TOUR)
    return "\n\n".join([terminal.paragraph(introduction), "".join(report.pieces), "Try these:", commands])


def _gpu_report() -> str:
    """The command as it must be typed here: the demo may be run from a venv that is not on PATH."""
    beside = os.path.join(os.path.dirname(os.path.abspath(sys.argv[0])), "gpu-report")
    found = shutil.which("gpu-report")
    return (
        "gpu-report" if not os.path.exists(beside) or (found and os.path.samefile(found, beside)) else beside
    )


def _everyday_plan(chance: random.Random) -> SimulatedJob:
    seconds = chance.randrange(20 * 60, 3 * _HOUR)
    busy, memory = chance.randrange(78, 99), chance.randrange(20_000, 38_000)
    node = [chance.choice(["n1", "n2", "n3"])]
    plan = chance.choice(
        [
            SimulatedJob(
                "pretrain",
                "alice",
                "vision",
                ["n1", "n2"],
                4,
                seconds,
                [SimulatedProcess(i, busy, 2 * memory) for i in range(4)],
            ),
            SimulatedJob(
                "md-run",
                "bob",
                "chem",
                node,
                1,
                seconds,
                [SimulatedProcess(0, busy - 10, memory // 10, 0.01)],
            ),
            SimulatedJob(
                "finetune", "carol", "nlp", node, 4, seconds, [SimulatedProcess(0, busy, memory, 0.05)]
            ),
            SimulatedJob(
                "notebook",
                "dave",
                "nlp",
                node,
                1,
                seconds,
                [SimulatedProcess(0, chance.randrange(6), memory // 4, 0.1)],
            ),
            SimulatedJob("preprocess", "erin", "vision", node, 2, seconds),
            SimulatedJob(
                "inference",
                "bob",
                "chem",
                node,
                1,
                seconds,
                [SimulatedProcess(0, 45, 6000, i / 5, (i + 1) / 5) for i in range(5)],
            ),
            SimulatedJob("compile", "carol", "nlp", node, 0, seconds),
        ]
    )
    return plan._replace(state=chance.choice(["COMPLETED"] * 7 + ["FAILED", "CANCELLED", "TIMEOUT"]))


def _simulate(simulation: Simulation, chance: random.Random, now: int) -> int:
    """Run the jobs one after another up to now, and return the last one's id."""
    runs: list[tuple[int, SimulatedJob, tuple[int, int] | None]] = [
        (job_id, _everyday_plan(chance), None) for job_id in range(_FIRST_JOB, _SHOWN_JOB)
    ]
    single = SimulatedJob("md-run", "bob", "chem", ["n3"], 1, _HOUR, [SimulatedProcess(0, 81, 3100, 0.01)])
    pair = SimulatedJob(
        "pretrain",
        "alice",
        "vision",
        ["n1", "n2"],
        2,
        _HOUR,
        [SimulatedProcess(0, 95, 70_000), SimulatedProcess(1, 94, 70_000)],
    )
    many = [SimulatedProcess(0, 60, 900, i / 200, (i + 1) / 200) for i in range(200)]
    runs += [
        (_SHOWN_JOB, _SHOWN, None),
        (1235, single._replace(state="REQUEUED", seconds=1500), None),
        (1235, single, None),
        *(
            (
                1236 + task,
                single._replace(name="sweep", loads=[SimulatedProcess(0, 30 + 15 * task, 8000)]),
                (1236, task),
            )
            for task in range(4)
        ),
        (1240, pair._replace(state="NODE_FAIL", silent_node="n2"), None),
        (1241, single._replace(name="slice", nodes=["n4"]), None),
        (1242, single._replace(name="docking", loads=many), None),
        (1243, pair._replace(state="RUNNING"), None),
        (1244, pair._replace(state="PENDING"), None),
    ]
    for place, (job_id, plan, task) in enumerate(runs):
        simulation.run(job_id, plan, now - (len(runs) - place) * 7 * _HOUR // 2, task)
    return runs[-1][0]
