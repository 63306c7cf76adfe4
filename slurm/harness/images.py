"""The cached file systems: Debian with Slurm, and over it a venv with other programs from PyPI."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Callable, NamedTuple

from . import standin
from .process import run


class Release(NamedTuple):
    suite: str
    cgroup_plugin: str  # 22.05 has no "disabled", but never uses the plugin that it loads


RELEASES = {
    "22.05": Release("bookworm", "cgroup/v1"),
    "24.11": Release("trixie", "disabled"),
    "26.05": Release("forky", "disabled"),
}
PACKAGES = (
    "iproute2,mariadb-server,mount,munge,procps,python3,python3-venv,"
    "slurm-client,slurmctld,slurmd,slurmdbd,tini"
)
VENV = "/opt/extras"
SYSTEM_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"


def cache_dir() -> Path:
    return Path(os.environ.get("GPU_ACCOUNTING_HARNESS_CACHE", "/var/cache/gpu-accounting-harness")).resolve()


def cache_area(name: str) -> Path:
    """A directory of the cache. Only root may enter, since images hold setuid programs."""
    area = cache_dir() / name
    area.mkdir(mode=0o700, parents=True, exist_ok=True)
    return area


def image(slurm: str) -> Path:
    """The root file system for a Slurm release, built if need be."""
    suite = RELEASES[slurm].suite

    def bootstrap(target: Path) -> None:
        # However it ends, its mounts and processes go with these namespaces.
        isolated = ["unshare", "--mount-proc", "--pid", "--kill-child"]
        options = ["--variant=apt", f"--include={PACKAGES}", *_mirror_options()]
        run([*isolated, "mmdebstrap", *options, suite, target, *_mirror()])

    return _cached(suite, [PACKAGES], bootstrap)


def extras(base: Path, packages: Sequence[str]) -> Path:
    """A layer over `base` with a venv that has these packages."""
    wanted = sorted(packages)

    def install(target: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            (pip,) = (base / "usr/share/python-wheels").glob("pip-*.whl")
            # The image's Python chooses the wheels, with this machine's network and pip configuration.
            run([
                *("bwrap", "--unshare-pid", "--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev"),
                *("--ro-bind", base / "usr", "/usr", "--bind", downloads, downloads),
                *("--setenv", "TMPDIR", downloads, "/usr/bin/python3", "-I", pip / "pip", "download"),
                *("--no-cache-dir", "--only-binary=:all:", "--dest", downloads, *wanted),
            ])  # fmt: skip
            script = f"python3 -m venv {VENV} && {VENV}/bin/pip install --no-index /mnt/*.whl"
            add_layer([base], target, script, {"/mnt": Path(downloads)})

    return _cached("extras", [base.name, *wanted], install)


def standin_build() -> Path:
    """The stand-in, compiled from these very sources, whichever checkouts share the cache."""
    sources = [source.read_text() for source in sorted(standin.SOURCES.iterdir())]
    return _cached("standin", sources, standin.build)


def overlay(layers: Sequence[Path], upper: Path, scratch: Path) -> list[str | Path]:
    """The start of a bwrap command whose root is `layers`, lowest first, and whose writes go to `upper`."""
    for directory in upper, scratch:
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o755)
    return [
        "bwrap",
        *(word for layer in layers for word in ("--overlay-src", str(layer))),
        *("--overlay", upper, scratch, "/", "--chdir", "/", "--clearenv", "--setenv", "PATH", SYSTEM_PATH),
        *("--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-ipc"),
        *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/run", "--perms", "1777", "--tmpfs", "/tmp"),
    ]


def add_layer(layers: Sequence[Path], target: Path, script: str, inputs: dict[str, Path]) -> None:
    """Keep in `target` what a shell script, with no network, changes in `layers`."""
    binds = [word for inside, outside in inputs.items() for word in ("--ro-bind", str(outside), inside)]
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        run([*overlay(layers, target, Path(scratch)), *binds, "--die-with-parent", "sh", "-c", script])


def _cached(kind: str, key: Sequence[str], make: Callable[[Path], object]) -> Path:
    digest = hashlib.sha256("\n".join(key).encode()).hexdigest()[:12]
    target = cache_area("images") / f"{kind}-{digest}"
    partial = target.with_suffix(".partial")
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            try:
                make(partial)
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return target


def _mirror() -> list[str]:
    """The Debian mirror that this machine uses. With none, mmdebstrap has a default."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    return run(query).stdout.split()[:1]


def _mirror_options() -> list[str]:
    """Whether this machine's apt accepts an old index from its mirror. mmdebstrap does not read that itself.

    The index of Debian's testing suite expires in a week, so a mirror that is a snapshot needs the setting.
    """
    settings = run(["apt-config", "dump", "Acquire::Check-Valid-Until"]).stdout.splitlines()
    return [f"--aptopt={setting}" for setting in settings]
