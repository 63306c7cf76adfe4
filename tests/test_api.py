import inspect
import re

import pytest

from gpu_accounting import api
from tests.support import sacct
from tests.support.samples import END, START, record
from tests.support.server import PROJECT
from tests.support.slurmdb import FIXTURES


@pytest.fixture
def slurm(host, monkeypatch, in_zone):
    sacct.install(host, sacct.job(1, 80), sacct.job(2, 40, 0, User="bob"), sacct.line("3", AllocTRES="cpu=1"))
    for key, value in host.environment.items():
        monkeypatch.setenv(key, value)


def test_a_comment_is_read_wherever_our_object_stands():
    for comment in (FIXTURES / "comments-v1.txt").read_text().splitlines():
        figures = api.read_comment(comment)
        assert (figures["gpu_count"], figures["busy_seconds"], figures["utilization"]) == (4, 800, 80)
    [gpu] = api.read_comment("held by ops " + sacct.comment_of())["gpus"]
    assert (gpu["node"], gpu["processes"][0]["utilization"]) == ("n1", 80)
    assert [api.read_comment(other) for other in (None, "", "[]", "JS1:Short")] == [None] * 4


def test_a_comment_that_cannot_be_read_raises():
    with pytest.raises(api.NewerFormatError):
        api.read_comment('{"gpu_accounting": {"v": 99}}')
    with pytest.raises(api.FormatError):
        api.read_comment('{"gpu_accounting": {"v": 1}}')


def test_runs_are_the_entries_of_the_json_report(slurm, report):
    assert api.query_runs([1, "2", 3]) == report.json("--job", "1,2,3")["jobs"]
    assert [run["utilization"] for run in api.query_runs(start=START)] == [80, 20]
    assert [run["job"] for run in api.query_runs(users="bob", start="2023-11-01")] == ["2"]
    assert api.query_runs() == api.query_runs([]) == []


def test_runs_come_from_the_database_that_a_file_names(host, db):
    db.add_job(1234, START, END)
    host.spool.add(record())
    host.flush()
    assert [run["utilization"] for run in api.query_runs(1234, config=host.config)] == [80]
    with pytest.raises(api.SourceError, match="cannot read"):
        api.query_runs(1234, config=host.directory / "absent.conf")


@pytest.mark.parametrize("wrong", [{"source": "-"}, {"jobs": "x"}, {"start": "soon"}, {"start": 9, "end": 8}])
def test_a_bad_argument_is_a_usage_error(slurm, wrong):
    with pytest.raises(api.UsageError):
        api.query_runs(**wrong)


def test_the_page_names_the_whole_surface_and_its_example_runs(slurm, capsys):
    page = (PROJECT / "docs/users/python.md").read_text()
    assert all(f"`{name}" in page for name in [*api.__all__, *inspect.signature(api.query_runs).parameters])
    [example] = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(example.replace("2025-03-01", "2023-11-01"))
    assert capsys.readouterr().out == "2 bob 20.0\n"
