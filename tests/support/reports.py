"""gpu-report in this process, for tests in which starting it is not the point."""

import io
import json
import sys

from gpu_accounting.cli import report
from gpu_accounting.slurm import sacct_text


class Reporter:
    def __init__(self, host, monkeypatch, capsys):
        self.host, self._monkeypatch, self._capsys = host, monkeypatch, capsys
        self.status, self.errors = None, ""

    def on_a_terminal(self, columns=80):
        """From now on it prints to a terminal so wide, without colour."""
        self._monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        self._monkeypatch.setenv("COLUMNS", str(columns))
        self._monkeypatch.setenv("NO_COLOR", "1")
        return self

    def site(self, text):
        (self.host.directory / "gpu-report.conf").write_text(text)

    def __call__(self, *arguments, text=None):
        """What it prints. With `text`, that is its source."""
        for key, value in self.host.environment.items():
            self._monkeypatch.setenv(key, value)
        source = [] if text is None else ["--source", "-"]
        self._monkeypatch.setattr(sacct_text, "standard_input", lambda: io.StringIO(text))
        self._monkeypatch.setattr("sys.argv", ["gpu-report", *source, *map(str, arguments)])
        try:
            report.main()
        except SystemExit as end:
            self.status = end.code
        output, self.errors = self._capsys.readouterr()
        return output

    def json(self, *arguments, text=None):
        output = self(*arguments, "--format", "json", text=text)
        assert self.status in (0, 1), self.errors
        return json.loads(output)

    def jobs(self, *arguments, text=None):
        return [run["job"] for run in self.json(*arguments, text=text)["jobs"]]
