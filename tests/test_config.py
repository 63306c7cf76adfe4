import pytest

from gpu_accounting.config import Config, DatabaseConfig, load_config, locate_config, parse_config
from tests.support.server import PROJECT

CLEAN = (
    "[CLUSTER]\nname = lab\n[DATABASE]\nhost = db\nuser = u\npassword = a;b#c%d = e\n[NODE]\ndeadline = 2.5\n"
)


def load(tmp_path, text):
    path = tmp_path / "c.conf"
    path.write_bytes(text.encode())
    return load_config(str(path))._replace(path="")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace("[NODE]", "# why\n; not\n[ node ] ; here").replace("host =", "HOST:"),
        CLEAN.replace("user = u", "user = first\n[DATABASE]\nuser=u\nport ="),
    ],
)
def test_a_file_as_people_type_it_reads_as_a_clean_one(tmp_path, text):
    database = DatabaseConfig(host="db", user="u", password="a;b#c%d = e")
    assert load(tmp_path, text) == Config("", "lab", database, deadline=2.5)


@pytest.mark.parametrize(
    "line",
    [
        "deadline = 0",
        "deadline = -1",
        "deadline = nan",
        "deadline = 1e9",
        "deadline = 5 ; seconds",
        "state_dir = spool",
        "state_dir = /var/x ; local",
        "enable_accounting = sure",
        "deadlien = 3",
        "password = hunter2",
    ],
)
def test_a_bad_line_is_named_and_its_default_used(tmp_path, line):
    found = load(tmp_path, f"[NODE]\n{line}\n")
    [problem] = found.problems
    assert line.split()[0] in str(problem)
    assert "hunter2" not in str(problem)
    assert found._replace(problems=()) == Config("")


def test_neither_a_stray_line_nor_a_repr_gives_the_password_away(tmp_path):
    found = load(tmp_path, "[DATABASE]\npassword hunter2\npassword = hunter2\nhunter2=x\nport = 1 hunter2\n")
    assert "line 2" in found.problems[0].cause
    assert "hunter2" not in repr(found)


def test_the_example_file_is_valid_with_its_defaults_uncommented():
    text = (PROJECT / "etc/record_gpu_usage.conf").read_text()
    uncommented = "\n".join(line.removeprefix("# ") if " = " in line else line for line in text.splitlines())
    assert parse_config(uncommented, "") == parse_config(text, "")
    assert (parse_config(text, "").problems, parse_config(text, "").cluster) == ((), "mycluster")


def test_the_file_is_sought_by_name_then_beside_slurm_conf_then_in_etc(tmp_path):
    beside = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    assert locate_config(beside) == "/etc/slurm/record_gpu_usage.conf"
    (tmp_path / "record_gpu_usage.conf").touch()
    assert locate_config(beside) == str(tmp_path / "record_gpu_usage.conf")
    assert locate_config({**beside, "GPU_ACCOUNTING_CONFIG": "/x.conf"}) == "/x.conf"
