"""A correctly set up GPU node, in which a test plants one fault, and gpu-accounting doctor to find it."""

import getpass
import json
import os
import time
from pathlib import Path

from gpu_accounting.cli import admin

SLURM_CONF = """\
ClusterName=lab
SlurmctldHost=ctl
SlurmdUser={user}
AccountingStorageType=accounting_storage/slurmdbd
GresTypes=gpu
NodeName=n1 Gres={gres}
NodeName=cpu1
"""


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


class Doctor:
    def __init__(self, host, monkeypatch, capsys):
        self.host, self._monkeypatch, self._capsys = host, monkeypatch, capsys
        self.directory = host.directory
        self.slurm_conf = Path(host.environment["SLURM_CONF"])
        self.status, self.errors = None, ""
        # Slurm's commands and systemctl are the test's own, or absent.
        host.environment.update(PATH=str(self.directory / "path"), SLURMD_NODENAME="n1")
        host.front.with_name("gpu-accounting-hook").unlink()  # a link to files whose modes are not ours
        self.script("bin/gpu-accounting-hook", "")
        self.forward = self.directory / "forward"
        self.forward.mkdir(0o700)
        host.configure(node=f"forward_dir = {self.forward}")
        host.config.chmod(0o600)
        for path in self.directory, host.front.parent:
            path.chmod(0o755)
        self.slurm()

    def script(self, name, text):
        path = self.directory / name
        path.parent.mkdir(0o755, exist_ok=True)
        path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def slurm(self, *lines, gres="gpu:2", gres_conf="Name=gpu File=/dev/nvidia[0-1]", **settings):
        """A setting is a value, a list for several lines, or None for no line."""
        front = self.host.front
        usual = {
            "Prolog": front,
            "Epilog": front,
            "PrologFlags": "Alloc",
            "AccountingStorageTRES": "gres/gpu",
        }
        for key, values in {**usual, **settings}.items():
            lines += tuple(
                f"{key}={one}" for one in (values if isinstance(values, list) else [values]) if one
            )
        self.slurm_conf.write_text(SLURM_CONF.format(user=getpass.getuser(), gres=gres) + "\n".join(lines))
        self.slurm_conf.with_name("gres.conf").write_text(gres_conf)

    def on(self, node):
        self.host.environment["SLURMD_NODENAME"] = node

    def run(self, *arguments):
        """What it prints. Stand-in GPUs need a process of its own, which starts with their library's path."""
        if self.host.driver:
            done = self.host.run("gpu-accounting", "doctor", *arguments)
            self.status, self.errors = done.returncode, done.stderr
            return done.stdout
        with self._monkeypatch.context() as patch:
            for key, value in self.host.environment.items():
                patch.setenv(key, value)
            patch.setattr("sys.argv", ["gpu-accounting", "doctor", *map(str, arguments)])
            try:
                admin.main()
            except SystemExit as end:
                self.status = end.code
        output, self.errors = self._capsys.readouterr()
        return output

    def checks(self, only="", *arguments):
        output = self.run("--format", "json", *(["--only", only] if only else []), *arguments)
        return {check["check"]: check for check in json.loads(output)["checks"]}

    def finds(self, name, status, cause="", remedy=None, *arguments):
        """Run one check alone, and hold its first result and the exit status to these."""
        check = self.checks(name, *arguments)[name]
        expect(check, status, cause, remedy)
        assert self.status == {"ok": 0, "warning": 1, "critical": 2, "unknown": 3, "skipped": 3}[status]
        return check


def expect(check, status, cause="", remedy=None):
    result = check["results"][0]
    assert (check["status"], result["status"]) == (status, status), check
    assert cause in result["message"], check
    assert result["remedy"] is None if remedy is None else remedy in result["remedy"], check
