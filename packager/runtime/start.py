"""Start a command from one release, which then stays whole for as long as the process lives.

Every hook passes through here, so it imports next to nothing.
"""

from __future__ import annotations

import fcntl
import os
import sys


def command(release: str, name: str) -> None:
    _enter(release)
    if sys.argv[1:] == ["--version"]:  # the hook takes no arguments, and would run as an Epilog
        _print_version(name)
        return
    with open(f"{release}/gpu_accounting_runtime/commands/{name}", "rb") as file:
        module, _, function = file.read().decode().partition(":")
    __import__(module)
    sys.exit(getattr(sys.modules[module], function)())


def python(release: str) -> None:
    """Stand in for the interpreter, so that the children of our commands are isolated as they are."""
    import runpy

    _enter(release)
    words = sys.argv[1:]
    while words and words[0].startswith("-") and words[0][1:] and not words[0][1:].strip("BEIPSs"):
        sys.dont_write_bytecode |= "B" in words.pop(0)  # the others are in force already
    if words == ["--version"]:
        _print_version("gpu-accounting-python")
    elif len(words) > 1 and words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif len(words) > 1 and words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    elif words and not words[0].startswith("-"):
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
    else:
        print("usage: gpu-accounting-python (-m MODULE | -c CODE | FILE) [ARGUMENT]...", file=sys.stderr)
        sys.exit(2)


def _enter(release: str) -> None:
    # As in a venv. Neither names a release, so they hold on a node that has another version.
    sys.executable, sys.prefix = "/usr/bin/gpu-accounting-python", "/usr"
    try:  # noqa: SIM105
        # Held until the process ends. An upgrade leaves a locked release alone.
        fcntl.flock(os.open(release, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        pass  # a file system without locks; the release before the current one is kept anyway


def _print_version(name: str) -> None:
    from gpu_accounting import __version__

    print(name, __version__)
