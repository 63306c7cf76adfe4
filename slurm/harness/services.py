"""The daemons of a host. Their PIDs are the host's own, and signals are sent from inside it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from .container import Container
from .process import HarnessError, wait_until


class Daemon(NamedTuple):
    user: str
    command: str  # stays in the foreground, and logs to its standard error
    listens_on: int | str  # a TCP port or a socket's path


DAEMONS = {
    "munge": Daemon("munge", "munged --foreground", "/run/munge/munge.socket.2"),
    "mariadb": Daemon("root", "mariadbd --user=mysql", 3306),
    "slurmdbd": Daemon("slurm", "slurmdbd -D", 6819),
    "slurmctld": Daemon("slurm", "slurmctld -D", 6817),
    "slurmd": Daemon("root", "slurmd -D", 6818),
}


class Service:
    def __init__(self, name: str, host: Container) -> None:
        self._title = f"{name} on {host.name}"
        self._daemon = DAEMONS[name]
        self._host = host
        self._pid_file = f"/run/harness/{name}.pid"
        self._log_file = f"/var/log/harness/{name}.log"

    def start(self) -> None:
        """Start it unless it runs, and wait until it listens."""
        if self.pid() is None:
            # sh has a background command ignore SIGINT, which jobs and hooks would inherit.
            launch = f"setsid env --default-signal {self._daemon.command} >>{self._log_file} 2>&1 &"
            self._host.run(f"{launch} echo $! >{self._pid_file}", user=self._daemon.user)
        wait_until(self._listening, f"{self._title} to listen")

    def stop(self, signal: str = "TERM") -> None:
        if pid := self.pid():
            # A frozen process has to run again to act on the signal.
            self._host.run(f"kill -s {signal} {pid}; kill -s CONT {pid}", check=False)
            wait_until(lambda: self.pid() is None, f"{self._title} to stop")
        self._file(self._pid_file).unlink(missing_ok=True)

    def signal(self, name: str) -> None:
        pid = self.pid()
        if pid is None:
            raise HarnessError(f"{self._title} is not running")
        self._host.run(["kill", "-s", name, str(pid)])

    def pid(self) -> int | None:
        try:
            pid = int(self._file(self._pid_file).read_text())
        except FileNotFoundError:
            return None
        return pid if self._file(f"/proc/{pid}").exists() else None

    def log(self) -> str:
        return self._file(self._log_file).read_text(errors="replace")

    def _listening(self) -> bool:
        if self.pid() is None:
            raise HarnessError(f"{self._title} has exited:\n{self.log()[-2000:]}")
        # No trial connection: MariaDB blocks a host whose handshakes are aborted.
        address = self._daemon.listens_on
        if isinstance(address, str):
            return address in self._file("/proc/1/net/unix").read_text()
        return f":{address:04X} 00000000:0000 0A" in self._file("/proc/1/net/tcp").read_text()

    def _file(self, path: str) -> Path:
        return self._host.root / path.lstrip("/")
