"""A scratch root to install a system package into: this machine's programs, under a layer in memory."""

import os
import subprocess
from pathlib import Path

import pytest

from .server import PROJECT

OLDEST_PYTHON = PROJECT / "build/python-3.9/bin/python3.9"

# The package databases start empty. dpkg's is told of Python, and rpm is told not to ask.
_PYTHON = "Package: python3\nStatus: install ok installed\nVersion: 3.9\nArchitecture: all\n"
_MANAGERS = {
    ".deb": {
        "install": "dpkg --install",
        "remove": "dpkg --purge gpu-accounting",
        "verify": "dpkg --verify gpu-accounting",
    },
    ".rpm": {
        "install": "rpm --dbpath=/var/lib/rpm --nodeps --upgrade --replacepkgs",
        "remove": "rpm --dbpath=/var/lib/rpm --nodeps --erase gpu-accounting",
        "verify": "rpm --dbpath=/var/lib/rpm --nodeps --verify gpu-accounting",
    },
}


class ScratchRoot:
    """Its /usr/bin/python3 is 3.9 for an .rpm, as on RHEL 9. Only `shared` is written through."""

    def __init__(self, package, shared):
        if package.suffix == ".rpm" and not OLDEST_PYTHON.exists():
            pytest.skip("there is no Python 3.9; tests/install-tools finds one")
        self.package = package
        self._manager = _MANAGERS[package.suffix]
        self._holder = subprocess.Popen(
            [
                *("bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--unshare-net"),
                *("--overlay-src", "/usr", "--tmp-overlay", "/usr", "--overlay-src", "/etc", "--tmp-overlay"),
                *("/etc", "--tmpfs", "/var", "--tmpfs", "/run", "--bind", shared, shared),
                *("sh", "-c", "echo $$; read -r _"),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        pid = int(self._holder.stdout.readline())
        self.enter = ["/usr/bin/nsenter", f"--target={pid}", "--mount", "--net", "--root", "--wd"]
        self._root = Path(f"/proc/{pid}/root")
        self.run("mkdir -p /var/tmp /var/log /var/lib/dpkg /etc/slurm; cat >/var/lib/dpkg/status", _PYTHON)
        # Distributions differ in whether they leave out documentation.
        self.run("rm -rf /etc/dpkg/dpkg.cfg.d")
        if package.suffix == ".rpm":
            self.run(f"ln -sf '{OLDEST_PYTHON.resolve()}' /usr/bin/python3")

    def run(self, script, input="", status=0, **variables):
        """Run a shell script, and return all that it printed."""
        done = subprocess.run(
            [*self.enter, "sh", "-ec", script],
            env={"PATH": f"/usr/sbin:{os.defpath}", "LANG": "C.UTF-8", "TMPDIR": "/var/tmp", **variables},
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=120,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def path(self, name):
        """A file that is not reached through an absolute symlink."""
        return self._root / name.lstrip("/")

    def install(self, package=None):
        """As a careful admin does, whose umask must not keep users from the commands."""
        return self.run(f"umask 077; {self._manager['install']} '{package or self.package}'")

    def remove(self):
        return self.run(self._manager["remove"])

    def verify(self):
        return self.run(self._manager["verify"])

    def close(self):
        self._holder.communicate()
