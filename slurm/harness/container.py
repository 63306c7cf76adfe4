"""One host: a bubblewrap container. Its mounts and namespaces last exactly as long as its PID 1."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from . import images, process
from .process import CommandFailed, HarnessError

TOOLS = {
    "bwrap": "bubblewrap",
    "mmdebstrap": "mmdebstrap",
    "nsenter": "util-linux",
    "ip": "iproute2",
    "cc": "gcc",
}

# The container ends when its input does, so it cannot outlive its owner unless it was sent a line.
LIFELINE = "echo ready; read -r _ && exec sleep infinity"


def missing() -> str | None:
    """Why no cluster can run on this machine, or None if one can."""
    if os.geteuid() != 0:
        return "the harness needs root"
    for tool, package in TOOLS.items():
        if not shutil.which(tool):
            return f"the harness needs {tool}; install the package {package}"
    if "--overlay" not in process.run(["bwrap", "--help"]).stdout:
        return "the harness needs a bwrap that has --overlay; install bubblewrap 0.11 or newer"
    try:
        with tempfile.TemporaryDirectory(dir=images.cache_area("images")) as probe:
            Path(probe, "lower").mkdir()
            layers = ["--overlay-src", "lower", "--overlay", "upper", "scratch", "lower"]
            command = [word if word.startswith("--") else f"{probe}/{word}" for word in layers]
            for name in "upper", "scratch":
                Path(probe, name).mkdir()
            process.run(["bwrap", "--unshare-pid", "--unshare-net", "--bind", "/", "/", *command, "true"])
    except CommandFailed as error:
        return f"the harness cannot make a container in {images.cache_dir()}: {error.stderr.strip()}"
    except OSError as error:
        return f"the harness cannot use its cache: {error}; set GPU_ACCOUNTING_HARNESS_CACHE"
    return None


class Container:
    def __init__(self, directory: Path) -> None:
        self.name = directory.name
        self.directory = directory
        self._bwrap: subprocess.Popen[bytes] | None = None

    def start(self, layers: Sequence[Path], binds: dict[str, Path]) -> None:
        command = images.overlay(layers, self.directory / "upper", self.directory / "scratch")
        for inside, outside in binds.items():
            command += ["--bind", outside, inside]
        log, info = self.directory / "log", self.directory / "info"
        with log.open("w") as errors, info.open("w") as report:
            command += ["--hostname", self.name, "--info-fd", str(report.fileno())]
            self._bwrap = subprocess.Popen(
                [*command, "--as-pid-1", "tini", "--", "sh", "-c", LIFELINE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[report.fileno()],
                start_new_session=True,
                umask=0o022,
            )
        # bwrap reports the PID while its root may still be the real machine's, so wait for the shell.
        assert self._bwrap.stdout
        if not self._bwrap.stdout.readline():
            raise HarnessError(f"cannot start {self.name}: {log.read_text().strip()}")
        pid = json.loads(info.read_text())["child-pid"]
        partial = self.directory / "pid.partial"
        partial.write_text(f"{pid} {_birth(pid)}")
        partial.rename(self.directory / "pid")

    def detach(self) -> None:
        """Let the container outlive this process."""
        assert self._bwrap and self._bwrap.stdin
        self._bwrap.stdin.write(b"\n")
        self._bwrap.stdin.flush()

    def stop(self) -> None:
        if pid := self._living_pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            # PID 1 is the last of its namespace to go.
            process.wait_until(lambda: not self.running, f"{self.name} to end", pause=0.01)
        if self._bwrap:
            self._bwrap.communicate()
            self._bwrap = None

    @property
    def running(self) -> bool:
        return self._living_pid() is not None

    @property
    def died(self) -> bool:
        return (self.directory / "pid").exists() and not self.running

    @property
    def pid(self) -> int:
        """Its PID 1, as this machine numbers it."""
        if pid := self._living_pid():
            return pid
        raise HarnessError(f"{self.name} is not running; bring the cluster up first")

    @property
    def root(self) -> Path:
        return Path(f"/proc/{self.pid}/root")

    def enter(self, user: str) -> list[str]:
        """The words that run a command in here as `user`."""
        home = "/root" if user == "root" else f"/home/{user}"
        return [
            *("nsenter", f"--target={self.pid}", "--mount", "--uts", "--ipc", "--net", "--pid", "--root"),
            *("--wd", "/usr/bin/env", "--ignore-environment", "--chdir=/shared", "LANG=C.UTF-8"),
            *(f"PATH={images.SYSTEM_PATH}:{images.VENV}/bin", f"HOME={home}", f"USER={user}"),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"),
        ]  # fmt: skip

    def run(
        self,
        command: str | Sequence[str | Path],
        user: str = "root",
        input: str | None = None,
        check: bool = True,
        timeout: float = 120,
    ) -> subprocess.CompletedProcess[str]:
        words = ["sh", "-c", command] if isinstance(command, str) else [str(word) for word in command]
        # Timed from inside, since killing nsenter would leave the command running.
        timed = [*self.enter(user), "timeout", "--signal=KILL", str(timeout), *words]
        began = time.monotonic()
        result = process.run(timed, input=input, check=False, timeout=timeout + 5)
        result.args = words
        if result.returncode and time.monotonic() - began >= timeout:
            raise subprocess.TimeoutExpired(words, timeout, result.stdout, result.stderr)
        if check and result.returncode:
            raise CommandFailed(result.returncode, words, result.stdout, result.stderr)
        return result

    def _living_pid(self) -> int | None:
        try:
            pid, birth = (self.directory / "pid").read_text().split()
            return int(pid) if _birth(int(pid)) == birth else None
        except (OSError, ValueError):
            return None


def _birth(pid: int) -> str | None:
    """What tells a process from any other that has had, or will have, its PID. None for a zombie."""
    state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state == "Z" else f"{boot}/{fields[18]}"
