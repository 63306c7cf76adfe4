"""Long work shows a count on a terminal, and only there."""

import sys

import pytest

from gpu_accounting.cli import admin, common
from tests.support.ledger import add_ledger
from tests.support.samples import END, START, record


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize(
    ("command", "count"),
    [("flush", "1 records tried"), ("repair --days 36500", "1 jobs read"), ("import", "1 jobs read")],
)
def test_progress(db, host, monkeypatch, capsys, command, count, is_terminal):
    add_ledger(db).add_job(1234, START, END)
    host.spool.add(record())
    for key, value in host.environment.items():
        monkeypatch.setenv(key, value)
    monkeypatch.setattr(common, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr("sys.argv", ["gpu-accounting", *command.split()])
    with pytest.raises(SystemExit):
        admin.main()
    assert (count in capsys.readouterr().err) is is_terminal
