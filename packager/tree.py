"""The one tree of files from which both packages are made."""

from __future__ import annotations

import gzip
import shutil
import sys
import tempfile
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from . import libraries
from .tools import BuildError, run, write

HERE = Path(__file__).parent
PROJECT = HERE.parent
SHIPPED = "usr/lib/gpu-accounting/shipped"
DATA = "usr/share/gpu-accounting"
DOCS = "usr/share/doc/gpu-accounting"
# Under /usr/share/doc, a system that installs no documentation would drop them.
LICENCES = "usr/share/licenses/gpu-accounting"

# Root runs this, so -I keeps out PYTHON* variables, the user's modules and the working directory, and -S
# the system's site-packages. It is the same in every version, since it is replaced before the code is.
_LAUNCHER = """\
#!/usr/bin/python3 -IS
import os
import sys

release = os.path.realpath("/usr/lib/gpu-accounting/current")
if not os.path.isdir(release):  # the package's scripts have not run
    release, sys.dont_write_bytecode = "/usr/lib/gpu-accounting/shipped", True
sys.path.append(release)
from gpu_accounting_runtime import start

start.{call}
"""


class Tree(NamedTuple):
    root: Path
    version: str
    summary: str
    bundled: dict[str, str]  # the version of each library


def stage(wheel: Path, root: Path, cache: Path) -> Tree:
    shipped = root / SHIPPED
    with tempfile.TemporaryDirectory() as unpacked:
        info = _unpack(wheel, Path(unpacked))
        bundled = libraries.unpack(shipped, cache)
        shutil.copytree(info.with_suffix(".data") / "scripts", root / "usr/bin")
        shutil.copytree(info.with_suffix(".data") / "data", root / "usr", dirs_exist_ok=True)
        shutil.rmtree(info.with_suffix(".data"))
        shutil.copytree(unpacked, shipped, dirs_exist_ok=True)
    product = PathDistribution(shipped / info.name)
    libraries.require(product, bundled)
    _add_commands(root, product)
    for example in (root / DATA).rglob("*"):
        if example.is_file():
            write(example, example.read_text("utf-8").replace("/opt/gpu-accounting/bin/", "/usr/bin/"))
    _add_licences(root, bundled)
    _add_documents(root)
    for path in root, *root.rglob("*"):
        path.chmod(0o755 if path.is_dir() or path.parent == root / "usr/bin" else 0o644)
    versions = {library.metadata["Name"]: library.version for library in bundled}
    return Tree(root, product.version, product.metadata["Summary"], versions)


def _unpack(wheel: Path, target: Path) -> Path:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
    except (OSError, zipfile.BadZipFile) as error:
        raise BuildError(f"cannot read the wheel {wheel}: {error}; make one with `make wheel`") from error
    for info in target.glob("gpu_accounting-*.dist-info"):
        return info
    raise BuildError(f"{wheel} is not a wheel of gpu-accounting; make one with `make wheel`")


def _add_commands(root: Path, product: PathDistribution) -> None:
    runtime = root / SHIPPED / "gpu_accounting_runtime"
    shutil.copytree(HERE / "runtime", runtime, ignore=shutil.ignore_patterns("__pycache__"))
    for script in product.entry_points:
        write(runtime / "commands" / script.name, script.value)
        write(root / "usr/bin" / script.name, _LAUNCHER.format(call=f'command(release, "{script.name}")'))
    write(root / "usr/bin/gpu-accounting-python", _LAUNCHER.format(call="python(release)"))


def _add_licences(root: Path, bundled: list[PathDistribution]) -> None:
    our_licence = (PROJECT / "LICENSE").read_text("utf-8")
    write(root / LICENCES / "LICENSE", our_licence)
    for library in bundled:
        name = f"{library.metadata['Name']}-{library.version}.txt"
        write(root / LICENCES / name, libraries.licence(library))
    # Where Debian's users look.
    write(root / DOCS / "copyright", f"{our_licence}\n{(HERE / 'copyright').read_text('utf-8')}")


def _add_documents(root: Path) -> None:
    shutil.copytree(PROJECT / "docs", root / DOCS / "docs")
    for name in "README.md", "CHANGELOG.md":
        shutil.copy(PROJECT / name, root / DOCS)
    # In a process that sees the staged commands and click, and not those of this Python.
    program = "import sys; sys.path += sys.argv[2:]; from packager import manuals; manuals.main(sys.argv[1])"
    run(sys.executable, "-ISB", "-c", program, root, root / SHIPPED, PROJECT)
    for page in list(root.glob("usr/share/man/*/*")):
        page.with_name(f"{page.name}.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()
