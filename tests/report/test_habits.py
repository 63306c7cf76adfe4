"""What people type by habit from sacct and seff, and how tables read."""

import time

import pytest

from gpu_accounting.slurm import jobids
from tests.support import sacct
from tests.support.sacct import job, line, text
from tests.support.samples import END, START, gpu, identity, process

SAVED = text(
    job(1, 80, JobName="train-a"),
    job(2, 20, JobName="train|b", QOS="debug"),
    job(3, 50, JobName="eval", User="bob"),
)


def test_ids_need_no_option(report):
    assert report.jobs(1, "3", text=SAVED) == ["1", "3"]


@pytest.mark.parametrize(
    ("typed", "ids"),
    [
        ("101;lab", ["101"]),
        ("7_[1-2,5%2],8", ["7_1", "7_2", "7_5", "8"]),
        ("7_[x10]", ["7"]),
        ("7_[0-2,4-7,...]", ["7"]),
        ("7_[0-2,4", ["7"]),
        ("7_[0-99999999]", ["7"]),
    ],
)
def test_an_id_is_taken_as_slurms_commands_and_lists_print_it(typed, ids):
    assert list(map(str, jobids.parse([typed]))) == ids


def test_an_id_with_a_cluster_names_only_that_clusters_job(report):
    saved = text(job(1, 80), job(1, 20, Cluster="other"))
    assert [run["utilization"] for run in report.json("1;other", text=saved)["jobs"]] == [20]


def test_a_task_behind_the_dots_of_a_pending_array_is_pending(report):
    saved = text(line("700_[0-2,4-7,...]", start=0, end=0, State="PENDING"))
    assert "is pending" in report("700_9", text=saved)
    assert "is unknown" in report("700_3", text=saved)


def test_saccts_fields_and_flags(report):
    assert (
        report("-X", "-P", "-n", "--format=JobID,JobName%20,NNodes", "--top", 1, text=SAVED)
        == "2|train\\x7cb|1\n"
    )
    assert report("-n", "-o", "JobID,Elapsed", "--qos", "debug", text=SAVED) == "2    00:16:40\n"
    assert report("--json", text=SAVED) == report("--format", "json", text=SAVED)


def test_a_plus_adds_a_column_to_the_usual_ones(report):
    usual, more = (report(*options, text=SAVED).splitlines()[3] for options in ([], ["-o", "+account"]))
    assert more.split() == [*usual.split(), "Account"]


def test_names_take_wildcards_and_can_be_grouped(report):
    assert report.jobs("--name", "train*", text=SAVED) == ["1", "2"]
    assert [group["name"] for group in report.json("--group-by", "name", text=SAVED)["groups"]] == [
        "eval",
        "train-a",
        "train|b",
    ]


def test_a_month_and_yesterday_are_times(report):
    assert report.json("--group-by", "user", "-S", "2023-11", text=SAVED)["start"] == 1_698_796_800
    assert (
        report.json("--group-by", "user", "-S", "yesterday", text=SAVED)["start"]
        == (time.time() // 86400 - 1) * 86400
    )


def test_me_means_the_callers_own_jobs(report, monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 61999)
    assert report.jobs("--me", "-a", text=text(job(1, 50), job(2, 50, User="61999"))) == ["2"]


def test_csv_can_have_dates(report):
    assert report("--format", "csv", "--dates", "-o", "end", 1, text=SAVED) == "end\n2023-11-14 22:30:00\n"


def test_a_rollups_csv_has_the_same_columns_whatever_the_jobs(report):
    heads = {
        report("--group-by", "user", "--format", "csv", text=saved).splitlines()[0]
        for saved in (SAVED, text(line("1")), text())
    }
    assert len(heads) == 1


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
@pytest.mark.parametrize("view", [[], ["--group-by", "account"]])
def test_a_report_says_whose_jobs_it_covers_and_by_which_filters(report, form, view):
    options = ["-u", "alice", "-A", "physics", "--below", 90, "-S", "2023-11-01", "--format", form]
    shown = " ".join(report(*view, *options, text=SAVED).split())
    assert "jobs of alice; account physics; below 90 % busy; from 2023-11-01 00:00:00" in shown


def test_a_pipe_cuts_nothing_and_a_terminal_is_used_to_its_width(report):
    saved = text(job(1, 50, JobName="x" * 150))
    assert "x" * 150 in report(text=saved)
    assert max(map(len, report.on_a_terminal(120)(text=saved).splitlines())) == 120


def test_a_model_loses_its_brand_before_its_middle(report):
    one = gpu(process(), identity=identity()._replace(name="NVIDIA GeForce RTX 4090 Laptop"))
    shown = report.on_a_terminal(30)("--group-by", "model", "-o", "jobs", text=text(job(1, one)))
    assert "\nRTX 4090 Laptop " in shown


def test_energy_has_one_unit_in_its_column(report):
    shown = report(1, text=text(job(1, gpu(joules=72_000_000), gpu(index=1, joules=720_000))))
    assert [row.split(maxsplit=-1)[-2:] for row in shown.splitlines()[4:7]] == [
        ["20.0", "kWh"],
        ["0.2", "kWh"],
        ["20.2", "kWh"],
    ]


def test_the_help_has_sections_and_examples(report):
    titles = [row for row in report("--help").splitlines() if row.endswith(":") and len(row) < 20]
    assert titles == ["Which jobs:", "What to show:", "Now:", "Output:", "Other options:", "  Examples:"]


def test_a_user_who_has_left_is_not_named_to_sacct(report, host):
    refusing = sacct.PROGRAM.replace("numbers =", 'assert "user" not in options\nnumbers =', 1)
    sacct.install(host, job(1, 50, User="has-left"), job(2, 50))
    script = host.directory / "bin/sacct"
    script.write_text(script.read_text().replace(sacct.PROGRAM, refusing))
    assert report.jobs("-u", "has-left", "-S", "2023-11") == ["1"]


def test_a_window_that_slurmdbd_refuses_is_asked_for_in_pieces(report, host):
    days = [job(day, 50, start=START + day * 86400, end=END + (day + 3) * 86400) for day in range(1, 9)]
    sacct.install(host, *days)
    refusal = 'if end - start >= 2 * 86400: sys.exit("Too wide of a date range in query")\nfor line'
    script = host.directory / "bin/sacct"
    script.write_text(script.read_text().replace("for line", refusal, 1))
    script.with_name("sacctmgr").write_text("#!/bin/sh\necho 'MaxQueryTimeRange = 2-00:00:00'")
    script.with_name("sacctmgr").chmod(0o755)
    assert report.jobs("-a", "-S", "2023-11-10", "-E", "2023-11-30") == [str(day) for day in range(1, 9)]


def test_the_top_of_many_is_the_start_of_the_whole_list(report):
    lines = [job(number, number * 37 % 50, end=END + number % 3) for number in range(1, 1201)]
    lines += [job(f"5000_{task}", 90, JobIDRaw=5000 + task) for task in range(30)]
    for order in "idle", "+util", "name,idle":
        every = report("-n", "-o", "job", "--sort", order, text=text(*lines)).split()
        assert len(every) == 1201
        assert (
            report("-n", "-o", "job", "--sort", order, "--top", 40, text=text(*lines)).split() == every[:40]
        )
    assert every[0] == "5000_[x30]"
