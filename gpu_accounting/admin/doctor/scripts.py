"""Which programs Slurm runs as Prolog and Epilog, in which order, and what they call in turn."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

from gpu_accounting.admin.doctor.host import Slurm

FRONT = "record_gpu_usage"
PROGRAM = "gpu-accounting-hook"
HOOKS = ("Prolog", "Epilog")
_PLACES = "/opt/gpu-accounting/bin:/usr/local/bin:/usr/bin"  # where the front looks, after its own directory
_SHELL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"  # a hook has no PATH, so the shell's own
_DEPTH = 4
_HEAD_BYTES = 2**18
_CALLED = re.compile(rf"""'(/[^']+)'|(?<![\w$}})"'./-])["']?(/[\w./*?+@-]+)|({FRONT})(?![\w.])""")
_CLEARING = "-caa|--clear-accounted-apps|-r|--gpu-reset|(-am|--accounting-mode)[ =](0|DISABLED)"
_CLEARS = re.compile(rf"nvidia-smi\b[^;&|]*\s({_CLEARING})(?![\w-])|ClearAccountingPids")
_HOLDS_SCRIPTS = re.compile(r"(\.d|(pro|epi)log\w*)/?(\*[^/]*)?$", re.IGNORECASE)


class Kind(Enum):
    OURS = "ours"
    WRAPPER = "calls ours"
    IU = "Indiana University's script"
    CLEARS = "clears the driver's records"
    MISSING = "does not exist"
    NOT_EXECUTABLE = "is not executable"
    NO_INTERPRETER = "starts with a #! line that names no program"
    UNREADABLE = "cannot be read"


class Call(NamedTuple):
    kind: Kind
    path: str


class Script(NamedTuple):
    """One program that Slurm itself runs."""

    path: str
    pattern: str  # as slurm.conf names it
    calls: tuple[Call, ...]  # what matters of it and of the programs that it names, in order

    def has(self, kind: Kind) -> bool:
        return any(call.kind is kind for call in self.calls)


@cache
def scripts(slurm: Slurm, hook: str) -> list[Script]:
    patterns = slurm.all(hook)
    if len(patterns) > 1 and slurm.is_before(24, 5):
        patterns = patterns[-1:]
    found = []
    for pattern in filter(None, patterns):
        whole = os.path.join(os.path.dirname(slurm.path), pattern)
        for path in sorted(glob.glob(whole), reverse=True) or [whole]:
            found.append(Script(path, pattern, tuple(_calls(path, _DEPTH))))
    return found


def calls(slurm: Slurm, *hooks: str) -> list[Call]:
    return [call for hook in hooks for script in scripts(slurm, hook) for call in script.calls]


def program_of(front: str) -> str | None:
    """The Python program that this front would start."""
    places = [os.path.dirname(front), os.path.dirname(os.path.realpath(front)), _PLACES]
    return shutil.which(PROGRAM, path=":".join(places))


def interpreter_of(program: str) -> str | None:
    return _interpreter(_head(program)) or None


def _interpreter(text: str) -> str:
    """To the kernel, the CR of a CRLF is part of the name."""
    match = re.match(r"#![ \t]*([^ \t\n\0]+)", text)
    return match[1] if match else ""


def _head(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read(_HEAD_BYTES))


def _calls(path: str, depth: int) -> Iterator[Call]:
    try:
        if not os.stat(path).st_mode & 0o111 or not os.path.isfile(path):
            yield Call(Kind.NOT_EXECUTABLE, path)
        text = _head(path) if os.path.isfile(path) else ""
    except PermissionError:
        yield Call(Kind.UNREADABLE, path)
        return
    except OSError:
        yield Call(Kind.MISSING, path)
        return
    if not text.startswith("#!"):
        return
    if not os.path.exists(_interpreter(text)):
        yield Call(Kind.NO_INTERPRETER, path)
    # The IU script has our name, so they are told apart by what they hold.
    if "GPU_ACCOUNTING_STARTED" in text:
        yield Call(Kind.OURS, path)
    elif "nvmlDeviceGetAccountingPids" in text and "admin_comment" in text:
        yield Call(Kind.IU, path)
    else:
        lines = (re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
        inner = [call for line in lines for call in _calls_in(line, path, depth)]
        if any(call.kind is Kind.OURS for call in inner):
            yield Call(Kind.WRAPPER, path)
        yield from inner


def _calls_in(line: str, script: str, depth: int) -> Iterator[Call]:
    """A site's script is not run, only searched for the programs that it names."""
    if _CLEARS.search(line):
        yield Call(Kind.CLEARS, script)
    for quoted, plain, bare in _CALLED.findall(line) if depth else ():
        named = quoted or plain
        if bare:  # on PATH, or after a variable
            places = f"{os.path.dirname(script)}:{_SHELL_PATH}:{_PLACES}"
            paths = list(filter(None, [shutil.which(FRONT, path=places)]))
        elif os.path.basename(named) == FRONT:
            paths = [named]
        else:
            paths = list(filter(_is_program, _members(named)))
        for path in paths:
            if path != script:
                yield from _calls(path, depth - 1)


def _members(named: str) -> list[str]:
    """Only a directory of hooks is listed. Scripts also name others, such as a /scratch/* to delete."""
    if _HOLDS_SCRIPTS.search(named) and not os.path.isfile(named):
        return sorted(glob.glob(named if "*" in named else os.path.join(named, "*")))
    return [named]


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and bool(os.stat(path).st_mode & 0o111)
