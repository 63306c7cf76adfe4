"""The check of who can change what root runs and trusts."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

import gpu_accounting
from gpu_accounting.admin.doctor import slurm_checks
from gpu_accounting.admin.doctor.host import Host
from gpu_accounting.admin.doctor.results import Results, SkipError, critical, ok, unknown, warning
from gpu_accounting.slurm import hook_scripts
from gpu_accounting.spool import ASIDE, DELIVERED, WAITING

_LINK_LIMIT = 40


def permissions(host: Host) -> Results:
    own = host.config
    slurmd = {0, *_user(host, "SlurmdUser")}
    trusted = {*slurmd, *_user(host, "SlurmUser")}  # who can have slurmd run anything as it is
    guarded = {own.path: "the configuration"} if os.path.lexists(own.path) or host.has_spool else {}
    if host.is_node is not False:
        guarded.update(dict.fromkeys(_code(host), "the hooks' code"))
    if host.has_spool and not isinstance(own.unreadable, PermissionError):
        for folder in ("", WAITING, DELIVERED, ASIDE):
            path = os.path.normpath(os.path.join(own.state_dir, folder))
            if not folder or os.path.lexists(path):
                guarded[path] = "the spool"
    if not guarded:
        raise SkipError("root runs and reads none of gpu-accounting's files here")
    seen = set()
    for target, what in guarded.items():
        real = os.path.realpath(target)
        try:
            for path, status, shielded in _on_the_way(target):
                strict = what == "the spool" and path == real  # the hooks are, and refuse it
                if (path, shielded, strict) not in seen:
                    seen.add((path, shielded, strict))
                    yield from _guard(path, status, what, slurmd if strict else trusted, shielded, strict)
        except PermissionError:
            yield unknown(f"cannot look at {target}", "sudo gpu-accounting doctor")
    database = own.database
    if database and (database.password or re.search(r"//[^/]*:.*@", database.url or "")):
        status = os.stat(own.path)
        if status.st_mode & (0o044 if status.st_gid else 0o004):
            yield warning(
                f"other users can read the database's password in {own.path}",
                f"chmod 600 {quote(own.path)}  # and change the password",
            )
    yield ok(f"no other user can change {', '.join(dict.fromkeys(guarded.values()))}")


def _guard(
    path: str, status: os.stat_result, what: str, trusted: set[int], shielded: bool, strict: bool
) -> Results:
    # It may be somebody's home, or a file system that jobs write to.
    otherwise = (
        "  # or, if others need it, move gpu-accounting's files out of it"
        if stat.S_ISDIR(status.st_mode)
        else ""
    )
    chown = "chown -h" if stat.S_ISLNK(status.st_mode) else "chown"
    if status.st_uid not in trusted:
        yield critical(
            f"{path} belongs to {_name(status.st_uid)}, who can so change {what}",
            f"{chown} root {quote(path)}{otherwise}",
        )
    writable = status.st_mode & (0o022 if status.st_gid or strict else 0o002)
    if writable and not stat.S_ISLNK(status.st_mode) and not shielded:
        sticky = status.st_mode & stat.S_ISVTX  # such as /tmp, which must stay as it is
        yield critical(
            f"other users can write to {path}, and so change {what}",
            f"move gpu-accounting's files out of {quote(path)}"
            if sticky
            else f"chmod go-w {quote(path)}{otherwise}",
        )


def _on_the_way(target: str, links: int = _LINK_LIMIT) -> Iterator[tuple[str, os.stat_result, bool]]:
    """Each entry that decides what the path leads to, and whether a sticky bit shields the next one."""
    parts = Path(target).parts
    for count in range(1, len(parts) + 1):
        path = os.path.normpath(os.path.join(*parts[:count]))
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        following = count < len(parts) and os.path.lexists(os.path.join(path, parts[count]))
        yield path, status, bool(status.st_mode & stat.S_ISVTX) and following
        if stat.S_ISLNK(status.st_mode):
            if links:
                onward = os.path.join(os.path.dirname(path), os.readlink(path), *parts[count:])
                yield from _on_the_way(onward, links - 1)
            return


def _code(host: Host) -> Iterator[str]:
    """The hooks, and what ours starts."""
    yield from (
        script.path for hook in hook_scripts.HOOKS for script in hook_scripts.scripts(host.slurm, hook)
    )
    package = Path(gpu_accounting.__file__).resolve().parent
    for kind, path, _ in dict.fromkeys(hook_scripts.calls(host.slurm, *hook_scripts.HOOKS)):
        if kind in (hook_scripts.Kind.WRAPPER, hook_scripts.Kind.OURS):
            yield path
        if kind is hook_scripts.Kind.OURS and (program := slurm_checks.program_of(path)):
            yield from filter(None, [program, slurm_checks.interpreter_of(program)])
            if package.is_relative_to(Path(program).resolve().parents[1]):  # it is this installation
                yield from map(str, package.rglob("*.py*"))


def _user(host: Host, key: str) -> Iterator[int]:
    name = host.slurm.value(key).partition("(")[0]
    with contextlib.suppress(KeyError):
        yield int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
