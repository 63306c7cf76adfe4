"""Run by the package after it is unpacked: make the shipped code the current release, in one step.

dpkg and rpm replace files one by one, and our processes import modules late. So nothing runs from the
shipped files. It runs from hard links to them, which keep the old contents through an upgrade.
"""

from __future__ import annotations

import compileall
import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
from pathlib import Path


def activate(home: Path) -> None:
    os.umask(0o022)
    releases, current, link = home / "releases", home / "current", home / "current.new"
    releases.mkdir(exist_ok=True)
    previous = current.resolve()
    release = Path(tempfile.mkdtemp(dir=releases, prefix=""))
    try:
        shutil.copytree(home / "shipped", release, copy_function=os.link, dirs_exist_ok=True)
        if not compileall.compile_dir(release, quiet=1):
            raise OSError("not every module could be compiled")
        link.unlink(missing_ok=True)
        link.symlink_to(release.relative_to(home))
        link.replace(current)
    except OSError:
        shutil.rmtree(release)
        raise
    # A process may have chosen the previous one and not locked it yet.
    for old in set(releases.resolve().iterdir()) - {release.resolve(), previous}:
        _remove_unless_in_use(old)


def _remove_unless_in_use(release: Path) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(release, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(release)


if __name__ == "__main__":
    try:
        activate(Path("/usr/lib/gpu-accounting"))
    except OSError as error:
        sys.exit(
            f"gpu-accounting: cannot prepare the new version in /usr/lib/gpu-accounting: {str(error)[:300]}."
            " Any earlier one stays in use. Make room there, and install the package again."
        )
