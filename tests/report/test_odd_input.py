"""Saved text as it really comes, and input that is damaged or far too large."""

import base64
import gzip
import subprocess

import pytest

from gpu_accounting.config import load_config, parse_config
from gpu_accounting.formats import jobstats
from gpu_accounting.slurm.surplus import FREE_TEXT
from tests.support.host import BIN
from tests.support.other_tools import array, entry
from tests.support.sacct import job, line, text
from tests.support.samples import END, START

LOCAL = {"Submit": "2023-11-14T22:13:19", "Start": "2023-11-14T22:13:20", "End": "2023-11-14T22:30:00"}


def total(report, saved):
    return report.json("--group-by", "user", text=saved)["total"]


def test_a_run_in_two_joined_files_counts_once_by_its_better_copy(report):
    running = line("2", end=0, State="RUNNING", ElapsedRaw=500)
    joined = text(job(1, 80), running, line("3")) + text(job(1, 80), job(2, 80), job(3, 80))
    assert [(run["job"], run["utilization"]) for run in report.json(text=joined)["jobs"]] == [
        (name, 80) for name in "123"
    ]
    assert total(report, joined)["gpu_hours"] == pytest.approx(3000 / 3600)


@pytest.mark.parametrize("odd", ["a100|h100", "a\nb", "x|y\nz|w"])
@pytest.mark.parametrize("field", [name for name in FREE_TEXT if name not in ("JobName", "AdminComment")])
def test_a_delimiter_or_newline_in_free_text_shifts_no_column(report, field, odd):
    columns = ["JobID", "JobName", "User", field, "State", "Start", "End", "AllocTRES", "AdminComment"]
    saved = text(job(1, 80, **{field: odd}), job(2, 80, **{field: ""}), columns=columns)
    assert [(run["user"], run["name"]) for run in report.json(text=saved)["jobs"]] == [("alice", "train")] * 2


def test_a_line_whose_user_is_in_doubt_is_skipped_with_the_cause(report):
    columns = ["JobID", "JobName", "User", "Constraints", "Start", "End", "AllocTRES", "AdminComment"]
    saved = text(job(1, 80, Constraints="a|b"), job(2, 80, Constraints="", User="bob"), columns=columns)
    assert report.jobs(text=saved) == ["2"]
    assert "leaves its User unclear" in report.errors


def test_suspended_time_is_taken_off_without_an_elapsed_column(report):
    one = {**job(1, 80), "End": str(END + 600), "Suspended": "00:10:00"}
    saved = text(
        one, columns=["JobID", "User", "State", "Start", "End", "Suspended", "AllocTRES", "AdminComment"]
    )
    assert total(report, saved)["gpu_hours"] == pytest.approx(1000 / 3600)


def test_times_from_another_zone_give_a_message_and_no_finding(report, in_zone):
    saved = text(job(1, 80, **LOCAL), line("2", AdminComment=array(entry()), **LOCAL))
    assert [run["utilization"] for run in report.json(text=saved)["jobs"]] == [80, 80]
    assert report.errors == ""
    in_zone("EST5")
    assert [run["findings"] for run in report.json(text=saved)["jobs"]] == [[], []]
    assert "another time zone" in report.errors
    assert "never reported" not in report(2, text=saved)


def test_a_comment_that_is_cut_off_blames_no_node(report):
    one = job(1, 80)
    shown = report(1, text=text({**one, "AdminComment": one["AdminComment"][:300]}))
    assert "comment is cut off" in shown


@pytest.mark.parametrize(
    "form",
    ["11/14/2023 22:{}", "14/11/23 22:{}", "14.11.2023 22:{}", "11/14/2023 10:{} PM", "2023/11/14 22:{}"],
)
def test_times_that_went_through_a_spreadsheet(report, form):
    one = job(1, 80, Submit=form.format(13), Start=form.format(13), End=form.format(30))
    [run] = report.json(text=text(one))["jobs"]
    assert (run["start"], run["elapsed_seconds"], run["utilization"]) == (START - 20, 1000, 80)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (text(job(1, 80, Submit="1/2/2023 10:00")), "whether the day or the month comes first"),
        (text(job(1, 80, Start="soon")), "no row of the input can be read: 'soon' is not a time"),
        ('{\n  "jobs": []}', "is JSON, as from sacct --json; give it the output of: sacct -a"),
        ("JobID|User|AdminComment\n" + "1;alice;[]\n" * 4000, "fewer than 3 columns with '|'"),
        (text(job("1.0", 80)), "every row of the input is a step"),
    ],
    ids=["ambiguous dates", "no times", "JSON", "wrong delimiter", "only steps"],
)
def test_input_of_which_no_row_can_be_read_is_refused_with_the_cause(report, saved, cause):
    assert (report(text=saved), report.status) == ("", 2)
    assert cause in report.errors
    assert len(report.errors.splitlines()) <= 6


def test_fixed_width_text_is_read_where_nothing_is_cut(report):
    one = job(1, 80)
    widths = {"JobID": 8, "User": 9, "Start": 19, "End": 19, "AllocTRES": 40, "AdminComment": 1000}
    rows = [{name: name for name in widths}, {name: "-" * width for name, width in widths.items()}, one]
    saved = "".join(
        " ".join(row[name].rjust(width) for name, width in widths.items()) + " \n" for row in rows
    )
    assert report.json(text=saved)["jobs"][0]["utilization"] == 80


def piped(host, data, *options):
    command = ["prlimit", f"--as={500 * 2**20}", BIN / "gpu-report", "--source", "-", *options]
    return subprocess.run(command, env={**host.environment, "PATH": "/usr/bin"}, capture_output=True, **data)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_text_from_powershell(host, encoding):
    done = piped(
        host, {"input": text(job(1, 80)).replace("\n", "\r\n").encode(encoding)}, "-nP", "-o", "util"
    )
    assert done.stdout == b"80.0\n"


def test_a_site_that_has_installed_nothing_gets_its_allocated_hours(report):
    found = total(report, text(line("1"), columns=["JobID", "User", "Start", "End", "AllocTRES"]))
    assert (found["gpu_hours"], found["utilization"]) == (pytest.approx(1000 / 3600), None)


def test_ius_text_without_times_has_busy_seconds_and_no_utilisation(report):
    [run] = report.json(text=f"alice|1|{array(entry(utilization=80, seconds=1000))}\n")["jobs"]
    assert (run["busy_seconds"], run["utilization"]) == (800, None)


def test_an_id_that_a_cpu_job_had_years_ago_brings_no_contradiction(report):
    old = line("1", start=START - 10**8, end=END - 10**8, AllocTRES="cpu=1")
    shown = report(1, text=text(old, job(1, 80)))
    assert "Job 1 had no GPUs" not in shown
    assert "The run of 2020-09-13 12:26:40 with the id 1 had no GPUs" in shown


def test_a_row_with_a_billion_gpus_costs_only_itself(report):
    assert report.jobs(
        text=text(line("1", AllocTRES="gres/gpu=999999999", AdminComment="[]"), job(2, 80))
    ) == ["2"]
    assert "more GPUs than the limit of 1,000,000" in report.errors


def test_a_line_without_an_end_is_refused(host):
    with open("/dev/zero", "rb") as endless:
        done = piped(host, {"stdin": endless})
    assert done.returncode == 2
    assert b"over the limit of 1,048,576 characters" in done.stderr


def test_a_configuration_without_an_end_is_refused():
    assert "over the limit of 1 megabyte" in load_config("/dev/zero").why_no_database


def test_a_configuration_of_junk_has_few_complaints(tmp_path):
    (tmp_path / "junk").write_text("junk\n" * 1000)
    problems = load_config(str(tmp_path / "junk")).problems
    assert (len(problems), "980 more faults" in str(problems[-1])) == (21, True)


def test_the_blobs_of_one_comment_share_one_limit():
    large = "JS1:" + base64.b64encode(gzip.compress(b"[" + b"0," * 1_500_000 + b"0]")).decode()
    good = jobstats.pack({"gpus": 1})
    assert jobstats.find(f"{large} {good}").content == {"gpus": 1}
    assert jobstats.find(f"{large} {large} {good}") is None


def test_a_run_that_was_running_in_one_file_and_resized_in_the_next_counts_once(report):
    running = line("1", end=0, State="RUNNING", ElapsedRaw=100, AdminComment="checked by hand")
    first = line("1", end=START + 400, State="RESIZING")
    second = line("1", start=START + 400, Submit=START + 400)
    assert total(report, text(running) + text(first, second))["gpu_hours"] == pytest.approx(1000 / 3600)


def test_names_in_a_configuration_may_have_quotes_or_a_comment_but_a_password_is_as_typed():
    config = parse_config(
        '[CLUSTER]\nname = "lab"  # ours\n[DATABASE]\nhost = db ; x\npassword = "a" #b\n', ""
    )
    assert (config.cluster, config.database.host, config.database.password) == ("lab", "db", '"a" #b')
