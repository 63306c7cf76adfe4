"""A node image in a scratch directory, and `gpu-accounting install` run on it in this process."""

import os
import re
import stat
import textwrap

from gpu_accounting.cli import admin

CONFIG = "/etc/slurm/record_gpu_usage.conf"
HOOK = "/etc/gpu-accounting/record_gpu_usage"
IU_CONFIG = (
    "[CLUSTER]\nname = lab\n[DATABASE]\nhost = db\nuser = foo\npassword = s3cret\ndatabase = slurmDB\n"
)


def listing(directory):
    """Everything about a tree that a change would alter."""
    found = {}
    for parent, directories, files in os.walk(directory):
        for path in (os.path.join(parent, name) for name in [".", *directories, *files]):
            status = os.lstat(path)
            found[path] = (status.st_mode, status.st_uid, status.st_ino, status.st_mtime_ns)
    return found


def block(output, words):
    """The indented lines that follow some words of the output."""
    match = re.search(r"\s+".join(map(re.escape, words.split())) + r"\n((?: {4,}.*\n)+)", output)
    return textwrap.dedent(match[1]).splitlines() if match else []


class Image:
    def __init__(self, root, monkeypatch, capfd):
        self.root, self._monkeypatch, self._capfd = root, monkeypatch, capfd
        self.errors = ""
        self.add_package("/usr/bin")

    def __truediv__(self, path):
        return self.root / path.lstrip("/")

    def add_package(self, directory):
        for name in ("record_gpu_usage", "gpu-accounting-hook", "gpu-accounting", "gpu-accounting-watcher"):
            self.write(f"{directory}/{name}", "#!/bin/sh\n# GPU_ACCOUNTING_STARTED\n", 0o755)

    def write(self, path, text, mode=0o644):
        (self / path).parent.mkdir(0o755, parents=True, exist_ok=True)
        (self / path).write_bytes(text if isinstance(text, bytes) else text.encode())
        (self / path).chmod(mode)

    def mode(self, path):
        return stat.S_IMODE((self / path).stat().st_mode)

    def install(self, *options, expect=0):
        arguments = ["gpu-accounting", "install", "--root", self.root, *options]
        self._monkeypatch.setattr("sys.argv", list(map(str, arguments)))
        try:
            admin.main()
        except SystemExit as end:
            output, self.errors = self._capfd.readouterr()
            assert end.code == expect, output + self.errors
        return output
