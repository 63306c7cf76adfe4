"""Choosing and ordering jobs, alike from every source."""

import time
from datetime import datetime, timezone

import pytest

from gpu_accounting.errors import UsageError
from gpu_accounting.slurm import times
from tests.support import sacct
from tests.support.ledger import add_ledger
from tests.support.sacct import job, line, text
from tests.support.samples import START, gpu, identity, process
from tests.support.slurmdb import GPU

NOW = datetime(2025, 3, 10, 9, 30, 15, tzinfo=timezone.utc).timestamp()
T4 = gpu(process(50, start=START + 4000), identity=identity()._replace(name="Tesla T4"))
JOBS = [
    job(1, 90, 90),
    job(
        2,
        10,
        start=START + 2000,
        end=START + 9200,
        User="bob",
        Account="biology",
        State="FAILED",
        JobName="md",
    ),
    job(3, T4, start=START + 4000, end=START + 5000, Partition="debug"),
    line("4", start=START + 6000, end=START + 7000, NodeList="n2"),
    line("5", AllocTRES="cpu=8"),
    line("6", start=START + 8000, end=0, State="RUNNING"),
]


@pytest.mark.parametrize(
    ("spelling", "wanted"),
    [
        ("2025-01-02", "2025-01-02 00:00:00"),
        ("2025-01-02T03:04", "2025-01-02 03:04:00"),
        ("2025-01-02T03:04:05", "2025-01-02 03:04:05"),
        ("14:00", "2025-03-10 14:00:00"),
        ("2:30 PM", "2025-03-10 14:30:00"),
        ("12:05am", "2025-03-10 00:05:00"),
        ("02/28", "2025-02-28 00:00:00"),
        ("12/24", "2024-12-24 00:00:00"),
        ("02.28.23", "2023-02-28 00:00:00"),
        ("022823", "2023-02-28 00:00:00"),
        ("02/28/23-10:11", "2023-02-28 10:11:00"),
        ("today", "2025-03-10 00:00:00"),
        ("midnight", "2025-03-10 00:00:00"),
        ("Noon", "2025-03-10 12:00:00"),
        ("tomorrow", "2025-03-11 00:00:00"),
        ("now", "2025-03-10 09:30:15"),
        ("now-7days", "2025-03-03 09:30:15"),
        ("now-1week", "2025-03-03 09:30:15"),
        ("now+90", "2025-03-10 09:31:45"),
    ],
)
def test_times_are_spelled_as_for_sacct(in_zone, spelling, wanted):
    assert time.strftime("%F %T", time.localtime(times.parse(spelling, NOW))) == wanted


@pytest.mark.parametrize(
    "spelling", ["", "last week", "2025-13", "2025-02-30", "25:00", "13:00pm", "now-7dogs", "30/03", "7"]
)
def test_a_bad_time_is_named(spelling):
    with pytest.raises(UsageError, match="is not a time"):
        times.parse(spelling, NOW)


def at(seconds):
    return f"uts{START + seconds}"


CHOICES = {
    "": "1 2 3 4 6",
    "-u bob": "2",
    "-u alice,bob -A Biology": "2",
    "-r debug": "3",
    "-s F,to": "2",
    "-N n[2-3]": "4",
    "--name md": "2",
    "--gpu-model t4": "3",
    "--below 50": "2",
    "--min-gpu-hours 0.5 -s CD,FAILED": "1 2",
    f"-S {at(5000)} -E {at(6000)}": "2",
    f"-S {at(4999)} -E {at(6001)}": "2 3 4",
    f"-s R -S {at(4500)} -E {at(4600)}": "2 3",
    f"-s F -E {at(9000)}": "",
    "--sort utilization": "1 3 2 4 6",
    "--sort +util": "2 3 1 4 6",
    "--sort -user,-job": "2 6 4 3 1",
    "--top 2": "2 3",
    "-j 1,2,3 -u alice": "1 3",
}


def store(db):
    for one in JOBS:
        gpus = one["AllocTRES"].partition("gres/gpu=")[2].partition(",")[0]
        db.add_job(
            int(one["JobID"]),
            int(one["Start"]),
            int(one["End"].replace("Unknown", "0")),
            nodes=one["NodeList"],
            tres_alloc=f"1=8,{GPU}={gpus}" if gpus else "1=8",
            id_assoc=1 + (one["User"] == "bob"),
            state={"COMPLETED": 3, "FAILED": 5, "RUNNING": 1}[one["State"]],
            admin_comment=one["AdminComment"] or None,
            **{
                column: one[field]
                for column, field in [
                    ("account", "Account"),
                    ("partition", "Partition"),
                    ("job_name", "JobName"),
                ]
            },
        )


@pytest.mark.parametrize("source", ["-", "sacct", "db"])
def test_each_option_selects_the_same_from_every_source(report, request, source):
    sacct.install(report.host, *JOBS)
    if source == "db":
        db = request.getfixturevalue("db")
        store(db)
        report.host.configure(db.settings(add_ledger(db).grant("grant-reader.sql")))
    options = ["--source", source, "-S", at(0), *(["-a"] * (source != "-"))]

    def selected(choice):
        mine = [word for word in options if word != "-a" or "-u " not in choice]
        return " ".join(report.jobs(*mine, *choice.split(), text=text(*JOBS) if source == "-" else None))

    assert {choice: selected(choice) for choice in CHOICES} == CHOICES


def test_alone_it_lists_your_jobs_of_the_last_seven_days(report, mocker):
    now = int(time.time())
    ages = {1: 8, 2: 6, 3: 1}
    lines = [job(n, 50, start=now - days * 86400, end=now - days * 86400 + 60) for n, days in ages.items()]
    sacct.install(report.host, *lines, {**lines[2], "JobID": "4", "JobIDRaw": "4", "User": "bob"})
    mocker.patch("os.getuid", return_value=61500)
    mocker.patch("pwd.getpwuid", return_value=mocker.Mock(pw_name="alice"))
    assert (report.jobs(), report.jobs("-a"), report.jobs(text=text(*lines))) == (
        ["2", "3"],
        ["2", "3", "4"],
        ["1", "2", "3"],
    )
    assert "No GPU job of nobody matches" in report("-u", "nobody")
    assert report.status == 1


def test_without_a_window_running_means_now(report):
    assert report.jobs("-s", "running", text=text(*JOBS)) == ["6"]


def test_columns_can_be_chosen(report):
    assert (
        report("-o", "job,Idle,model", "--top", 1, text=text(*JOBS)).split("\n\n")[1]
        == "Job  Idle  Model\n2     1.8  A100-SXM4-40GB"
    )


@pytest.mark.parametrize(
    "options",
    [
        "-o nope",
        "--sort nope",
        "-s nope",
        "-N n[1",
        "-S nope",
        "-S noon -E midnight",
        "--group-by nope",
        "--group-by day,month",
        "--below 101",
        "--processes",
        "--top 0",
    ],
)
def test_a_bad_option_is_one_line(report, options):
    assert (report(*options.split(), text=text(*JOBS)), report.status, report.errors.count("\n")) == (
        "",
        2,
        1,
    )


def test_an_array_is_one_line_with_its_spread_its_outliers_and_one_set_of_findings(report):
    tasks = [
        job(f"70_{task}", gpu(process(90 if task == 4 else 10 + task, mib=1024 * task)), JobIDRaw=70 + task)
        for task in range(1, 11)
    ]
    listed = report(text=text(*tasks))
    assert "70_[x10] train COMPLETED 1 2.8 23 % 11-90 % 10.0 GiB" in " ".join(listed.split())
    assert report("--unfold", text=text(*tasks)).count("\n70_") == 10

    shown = " ".join(report("-j", 70, text=text(*tasks)).split())
    assert "Outliers: 70_4 (90 %). The largest peak of memory is 10.0 GiB, in 70_10." in shown
    assert (shown.count("* "), "* In 9 of 10 runs, as in 70_1: The GPU was busy 11 %" in shown) == (1, True)
    [array] = report.json("-j", 70, text=text(*tasks))["arrays"]
    assert (array["spread"], array["outliers"], len(array["findings"])) == (
        [11, 90],
        [{"job": "70_4", "utilization": 90}],
        1,
    )
