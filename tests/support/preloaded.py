"""Run a command in a process of its own that has its modules loaded already, which saves half a second."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_MODULES = {"gpu-accounting": "gpu_accounting.cli.admin", "gpu-report": "gpu_accounting.cli.report"}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        *_MODULES.values(),
        "gpu_accounting.cli.flush",
        "gpu_accounting.delivery.flush",
        "gpu_accounting.report.sources.from_database",
        "sqlalchemy.dialects.mysql",
        "mysql.connector",
    ]
)


def run(command, environment, directory, timeout):
    """Like subprocess.run, with the output captured as text."""
    with tempfile.TemporaryDirectory() as outputs:
        child = _CONTEXT.Process(target=_be_the_command, args=(command, environment, directory, outputs))
        child.start()
        child.join(timeout)
        if child.is_alive():
            child.kill()
            raise subprocess.TimeoutExpired(command, timeout)
        output, errors = (Path(outputs, name).read_text(encoding="utf-8") for name in ("1", "2"))
    return subprocess.CompletedProcess(command, child.exitcode, output, errors)


def _be_the_command(command, environment, directory, outputs):
    for stream in (1, 2):
        os.dup2(os.open(f"{outputs}/{stream}", os.O_WRONLY | os.O_CREAT), stream)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    os.chdir(directory)
    sys.argv = command
    importlib.import_module(_MODULES[command[0]]).main()
