"""A running cluster, as tests use it."""

from __future__ import annotations

import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from uuid import uuid4

from . import images, site
from .container import missing
from .hosts import Hosts
from .process import CommandFailed, HarnessError, run, wait_until
from .services import DAEMONS, Service
from .site import DATABASE, HOSTS, NODES, WRITER_PASSWORD
from .standin import StandIn

__all__ = ["HOSTS", "NODES", "WRITER_PASSWORD", "Cluster", "CommandFailed", "HarnessError", "missing"]

_BATCH_ESCAPES = {"0": "\0", "n": "\n", "t": "\t", "\\": "\\"}


class Cluster:
    """Hosts ctl, n1 and n2. They end with this process at the latest, unless they are detached."""

    def __init__(
        self,
        slurm: str = "24.11",
        *,
        deb: Path | None = None,
        wheel: Path | None = None,
        bare: bool = False,
        name: str = "lab",
        instance: str | None = None,
        slurm_conf: Sequence[str] = (),
        slurmdbd_conf: Sequence[str] = (),
        mariadb_conf: Sequence[str] = (),
        files: Mapping[str, str] | None = None,
        packages: Sequence[str] = (),
    ) -> None:
        if slurm not in images.RELEASES:
            raise HarnessError(f"there is no image of Slurm {slurm}; choose {' or '.join(images.RELEASES)}")
        if not (bare or deb or wheel):
            raise HarnessError("a cluster needs the deb or the wheel to install, unless it is bare")
        self.slurm = slurm
        self.deb = deb
        self.wheel = wheel
        self.bare = bare
        self.name = name
        self.instance = instance or uuid4().hex[:12]
        self._slurm_conf = slurm_conf
        self._slurmdbd_conf = slurmdbd_conf
        self._mariadb_conf = mariadb_conf
        self._files = files or {}
        self._packages = packages
        self._hosts = Hosts(self.instance)
        self._standins: dict[str, StandIn] = {}

    def __enter__(self) -> Cluster:
        self.up()
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def up(self) -> None:
        """Start everything, and return once both nodes take jobs."""
        if reason := missing():
            raise HarnessError(reason)
        base = images.image(self.slurm)
        layers = [base, images.extras(base, self._packages)] if self._packages else [base]
        self._hosts.claim()
        try:
            site.write_etc(
                self._hosts.etc,
                slurm=self.slurm,
                name=self.name,
                bare=self.bare,
                slurm_conf=self._slurm_conf,
                slurmdbd_conf=self._slurmdbd_conf,
                files=self._files,
            )
            self._standins = {host: StandIn(self._hosts.state_dir(host), site.gpus(host)) for host in HOSTS}
            self._hosts.start(layers, None if self.bare else self.deb or self._make_deb())
            self._start_services()
        except BaseException:
            self.down()
            raise

    def detach(self) -> None:
        """Leave the cluster running after this process, until `python3 -m harness down`."""
        self._hosts.detach()

    def down(self) -> None:
        self._hosts.remove()

    def run(
        self,
        host: str,
        command: str | Sequence[str | Path],
        user: str = "root",
        input: str | None = None,
        check: bool = True,
        timeout: float = 120,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command, or a string for sh, in /shared."""
        return self._hosts[host].run(command, user, input, check, timeout)

    def path(self, host: str, path: str) -> Path:
        """Where this process can reach a host's file."""
        # Followed from out here, an absolute symlink would lead to the real machine's file.
        resolved = self.run(host, ["realpath", "--canonicalize-missing", path]).stdout.rstrip("\n")
        return self._hosts[host].root / resolved.lstrip("/")

    def standin(self, node: str) -> StandIn:
        return self._standins[node]

    def sql(
        self, statement: str, user: str | None = None, password: str | None = None
    ) -> list[tuple[str | None, ...]]:
        """Rows of text, with None for NULL: as the database's root, or as `user` over the network."""
        client = ["mariadb", "--batch", "--skip-column-names", "--default-character-set=utf8mb4", DATABASE]
        if user:
            client += ["--host=ctl", f"--user={user}", f"--password={password or ''}"]
        lines = self.run("ctl", client, input=statement).stdout.split("\n")[:-1]
        return [tuple(_sql_value(cell) for cell in line.split("\t")) for line in lines]

    def add_ledger(self) -> None:
        """Make the ledger's tables with slurmdbd's own login, and let the writer use them."""
        login = (
            f"unix_socket = /run/mysqld/mysqld.sock\nuser = slurm\npassword = slurm\ndatabase = {DATABASE}"
        )
        self.run("ctl", "umask 077; cat >/root/init-db.conf", input=f"[DATABASE]\n{login}\n")
        self.run("ctl", ["gpu-accounting", "init-db", "--config", "/root/init-db.conf"])
        self.sql(site.project_file("sql/grant-ledger.sql", self.name.lower()))

    def sbatch(self, *options: str, script: str, user: str = "alice") -> int:
        """Submit a script, which is for sh unless it says otherwise, and return the job's id."""
        text = script if script.startswith("#!") else f"#!/bin/sh\n{script}\n"
        return int(self.run("ctl", ["sbatch", "--parsable", *options], user, text).stdout)

    def states(self, job: int | str) -> list[str]:
        """The states of a job's unfinished parts, such as RUNNING. A node's Epilog counts as COMPLETING."""
        listing = self.run("ctl", ["squeue", "--noheader", "--array", "--Format=JobID,JobArrayID,State"])
        rows = [line.split() for line in listing.stdout.splitlines()]
        return [
            state
            for *ids, state in rows
            if any(re.fullmatch(rf"{re.escape(str(job))}([_+].*)?", id) for id in ids)
        ]

    def wait(self, job: int | str, state: str | None = None, timeout: float = 120) -> None:
        """Wait until all of a job is in `state`, or else until it has ended and its Epilogs have run."""
        wanted = {state} if state else set()
        what = f"job {job} to {f'be {state}' if state else 'end'}"
        wait_until(lambda: set(self.states(job)) == wanted, what, timeout, pause=0.1)

    def requeue(self, job: int | str) -> None:
        """Requeue a running job, without the two minutes for which Slurm would hold it back."""
        self.run("ctl", ["scontrol", "requeue", str(job)])
        self.wait(job, "PENDING")
        # slurmd fails a launch that is dated the same second as the kill: "already killed".
        time.sleep(1.1)
        self.run("ctl", ["scontrol", "update", f"JobId={job}", "StartTime=now"])

    def output(self, job: int | str) -> str:
        """What a job, or an array task such as `12_3`, has printed so far."""
        file = self._hosts.shared / f"slurm-{job}.out"
        return file.read_text(errors="replace") if file.exists() else ""

    def start(self, service: str) -> None:
        self._service(service).start()

    def stop(self, service: str, signal: str = "TERM") -> None:
        self._service(service).stop(signal)

    def freeze(self, service: str) -> None:
        self._service(service).signal("STOP")

    def thaw(self, service: str) -> None:
        self._service(service).signal("CONT")

    def pid(self, service: str) -> int | None:
        """Its PID on its own host, or None if it is not running."""
        return self._service(service).pid()

    def alive(self, service: str) -> bool:
        return self.pid(service) is not None

    def log(self, service: str) -> str:
        return self._service(service).log()

    def cut(self, host: str) -> None:
        """Unplug a host from the network. `run`, `path` and /shared still work."""
        self._hosts.set_link(host, "down")

    def mend(self, host: str) -> None:
        self._hosts.set_link(host, "up")

    def _make_deb(self) -> Path:
        packager = ["env", f"PYTHONPATH={site.PROJECT}", sys.executable, "-m", "packager", "deb"]
        made = run([*packager, f"--wheel={self.wheel}", "--outdir", self._hosts.directory])
        return Path(made.stdout.strip())

    def _service(self, service: str) -> Service:
        """`mariadb` is on ctl, `slurmd@n1` on n1."""
        name, _, host = service.partition("@")
        if name not in DAEMONS:
            raise HarnessError(f"there is no service {name}; choose from {', '.join(DAEMONS)}")
        return Service(name, self._hosts[host or "ctl"])

    def _start_services(self) -> None:
        for host in HOSTS:
            self.start(f"munge@{host}")
        settings = site.extended("mariadb.cnf", self._mariadb_conf)
        self.run("ctl", "cat >/etc/mysql/mariadb.conf.d/90-harness.cnf", input=settings)
        self.start("mariadb")
        self.run("ctl", ["mariadb"], input=(site.CONF / "slurmdbd.sql").read_text())
        self.start("slurmdbd")
        self.run("ctl", ["sh", "-s", self.name], input=(site.CONF / "accounts.sh").read_text())
        if not self.bare:
            self.sql(site.project_file("sql/grant-writer.sql", self.name.lower()))
        self.start("slurmctld")
        for node in NODES:
            self.start(f"slurmd@{node}")
        sinfo = ["sinfo", "--noheader", "--format=%T"]
        wait_until(lambda: self.run("ctl", sinfo).stdout.split() == ["idle"], "the nodes to be idle")


def _sql_value(cell: str) -> str | None:
    return None if cell == "NULL" else re.sub(r"\\(.)", lambda match: _BATCH_ESCAPES[match[1]], cell)
