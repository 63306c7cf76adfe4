"""`--source -` and gpu2csv, on sacct's text as people save it."""

import csv
import io
import time

import pytest

from gpu_accounting.slurm.sacct import FIELDS
from tests.support.other_tools import array, blob, entry
from tests.support.sacct import job, line, text

JOBS = [
    job(1, 80, 40, kind="a100"),
    job("2_7", 10, JobIDRaw=9, User="bob"),
    line("3", AdminComment=array(entry())),
]
CLEAN = text(*JOBS)


def local(one):
    times = {key: time.strftime("%FT%T", time.gmtime(int(one[key]))) for key in ("Submit", "Start", "End")}
    return {**one, **times, "Elapsed": "00:16:40", "Timelimit": "Partition_Limit"}


def from_a_spreadsheet(**dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows(row.split("|") for row in CLEAN.splitlines())
    return output.getvalue()


VARIANTS = {
    "a spreadsheet's CSV": from_a_spreadsheet(),
    "every cell quoted": from_a_spreadsheet(delimiter=";", quoting=csv.QUOTE_ALL),
    "spaces in the header": CLEAN.replace("|", " | ", len(FIELDS) - 1),
    "-p": CLEAN.replace("\n", "|\n"),
    "reversed": text(*JOBS, columns=FIELDS[::-1]),
    "lower case": CLEAN.replace(CLEAN.split("\n")[0], CLEAN.split("\n")[0].lower()),
    **{f"delimiter {d!r}": text(*JOBS, delimiter=d) for d in (";", "\t", "^|^", ",")},
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "title and blank lines": "GPU jobs, by JobID, of March\n\n" + CLEAN.replace("\n", "\n\n"),
    "no last newline": CLEAN.rstrip(),
    "two files joined": text(*JOBS[:1]) + text(*JOBS[1:]),
    "steps and a pending range": CLEAN
    + text(
        line("1.batch", JobIDRaw="1.batch"), line("7700_[20-900%50]", start=0, end=0, State="PENDING")
    ).partition("\n")[2],
    "local times": text(
        *map(local, JOBS), columns=[*(f for f in FIELDS if f != "ElapsedRaw"), "Elapsed", "Timelimit"]
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_text_as_people_save_it_reads_as_clean_text(report, variant):
    for options in ([], ["--group-by", "user,day"]):
        wanted = report.json(*options, text=CLEAN)
        assert (report.json(*options, text=VARIANTS[variant]), report.errors) == (wanted, "")
    assert [run["utilization"] for run in report.json(text=CLEAN)["jobs"]] == [60, 80, 10]


def test_a_byte_order_mark_is_no_part_of_the_header(host):
    done = host.run(
        "gpu-report", "--source", "-", "-o", "job,cluster", "--format", "csv", input="\ufeff" + CLEAN
    )
    assert done.stdout == "job,cluster\n1,lab\n3,lab\n2_7,lab\n"


@pytest.mark.parametrize("name", ["a|b", "a\nb", "|\n|", "lr=1|bs=2"])
@pytest.mark.parametrize("columns", [FIELDS, FIELDS[::-1], ["JobID", "JobName", "AllocTRES", "AdminComment"]])
def test_a_name_with_a_pipe_or_a_newline_stays_whole(report, name, columns):
    runs = report.json(text=text({**JOBS[0], "JobName": name}, JOBS[1], columns=columns))["jobs"]
    assert {(run["name"], run["utilization"]) for run in runs} == {(name, 60), ("train", 10)}


def test_without_a_header_it_is_user_jobid_and_comment(report):
    memory = {"gpu_total_memory": {"0": 2**35}, "gpu_used_memory": {"0": 2**30}, "gpu_utilization": {"0": 25}}
    stats = blob({"nodes": {"n1": memory}, "gpus": 1, "total_time": 600})
    saved = f"root|4|\nalice|1|a|b {JOBS[0]['AdminComment']}\nbob|2_7|{array(entry())}\nbob|5+1|{stats}\n"
    runs = {run["job"]: run for run in report.json(text=saved)["jobs"]}
    figures = ("gpu_seconds", "utilization", "peak_memory_mib", "start", "notes")
    assert {label: [run[key] for key in figures] for label, run in runs.items()} == {
        "1": [2000, 60, 4096, None, []],
        "2_7": [None, None, 15511, None, ["legacy"]],  # nothing says how long it held its GPUs
        "5+1": [600, 25, 1024, None, ["legacy"]],
    }
    assert report.json("--group-by", "user", text=saved)["total"]["gpu_hours"] == pytest.approx(2600 / 3600)
    assert "Utilisation needs the job's length" in report("-j", "2_7", text=saved)


@pytest.mark.parametrize(
    ("saved", "options", "words"),
    [
        (
            'JobID     User AdminComment\n------ ------- ------------\n1        alice {"gpu_accou+\n',
            "",
            "run sacct with -P",
        ),
        ("alice   1   [{\n", "", "run sacct with -P"),
        ("JobID|User\n1|alice\n", "", "no AdminComment column"),
        ("alice|1|[]\n", "--group-by account", "no Account column"),
        ("alice|1|[]\n", "-S today", "no Start column"),
    ],
)
def test_text_that_cannot_answer_is_refused_with_what_to_add(report, saved, options, words):
    assert (report(*options.split(), text=saved), report.status) == ("", 2)
    assert words in report.errors


@pytest.mark.parametrize("options", [[], ["--group-by", "user"]])
def test_a_bad_row_costs_that_row_and_a_warning(report, options):
    rows = text({**JOBS[0], "Start": "soon"}, {**JOBS[0], "JobID": "x"}).partition("\n")[2]
    head, _, rest = CLEAN.partition("\n")
    wanted = report.json(*options, text=CLEAN)
    assert report.json(*options, text=f"{head}\nlab|8|alice\n{rows}{rest}lab|9") == wanted
    assert report.errors.count("is skipped") == 4


def test_local_times_in_the_hour_that_repeats_are_mended_by_the_elapsed_time(report, in_zone):
    in_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    odd = {**line(), "Start": "2023-10-29T02:30:00", "End": "2023-10-29T02:10:00", "ElapsedRaw": "2400"}
    assert report.json(text=text(odd))["jobs"][0]["gpu_seconds"] == 2400


def test_gpu2csv_gives_old_records_and_ours_in_the_iu_tools_columns(host):
    old = array(entry(begins=None)) + array(entry("b'7'", 5, seconds=3))
    saved = f'root|1|\nalice|918|note{old}[{{"serial": "1\n=bob|2_7|{job(2, 38)["AdminComment"]}\n'
    assert host.run("gpu2csv", "--stdin", input=saved).stdout == (
        "user,jobid,pid,time,gpuUtilization,serial,maxMemoryUsage,memoryUtilization\n"
        "alice,918,7,1000000,80,0323818055410,15511.0,41\n"
        "alice,918,7,3000,5,b'7',15511.0,41\n"
        "'=bob,2_7,100,1000000,38,0323800001000,4096.0,10\n"
    )
