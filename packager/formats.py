"""The staged tree as a .deb and as an .rpm, with the same scripts."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from .tools import run, write
from .tree import DATA, DOCS, HERE, SHIPPED, Tree

_DESCRIPTION = """\
A Prolog and an Epilog read the NVIDIA driver's per-process accounting for each
job's GPUs, and store it in slurmdbd's job table, where gpu-report shows it.
Run "gpu-accounting install" to set up a node."""

# A site may have put IU's two scripts, which have the same names, where ours go.
_BEFORE_INSTALLATION = """\
for file in /usr/bin/record_gpu_usage /usr/bin/gpu2csv; do
    if [ -e $file ] && ! grep -q -e gpu-accounting-hook -e gpu_accounting_runtime $file; then
        cp -a --backup=numbered $file $file.orig
        echo "gpu-accounting: $file is replaced. The one that was there is kept as $file.orig." >&2
    fi
done"""
_ACTIVATE = f"/usr/bin/python3 -ISB /{SHIPPED}/gpu_accounting_runtime/activate.py"
# Only a refusal stops the removal: a package whose Python is broken must still be removable.
_BEFORE_REMOVAL = """\
status=0
/usr/bin/gpu-accounting-python -m gpu_accounting_runtime.removal || status=$?
[ $status != 75 ] || exit 1
[ $status = 0 ] || echo "gpu-accounting: make sure that slurm.conf no longer names record_gpu_usage." >&2"""
_AFTER_REMOVAL = "rm -rf /usr/lib/gpu-accounting"


def deb(tree: Tree, release: str, maintainer: str, directory: Path) -> Path:
    version = f"{_version(tree)}-{release}"
    target = directory / f"gpu-accounting_{version}_all.deb"
    files = sorted(path for path in tree.root.rglob("*") if path.is_file())
    fields = {
        "Package": "gpu-accounting",
        "Version": version,
        "Architecture": "all",
        "Maintainer": maintainer,
        "Installed-Size": sum(path.stat().st_size // 1024 + 1 for path in files),
        "Depends": "python3 (>= 3.9)",
        "Section": "admin",
        "Priority": "optional",
        "Description": f"{tree.summary}\n{_DESCRIPTION}".replace("\n", "\n "),
    }
    control = {
        "control": "".join(f"{key}: {value}\n" for key, value in fields.items()),
        "md5sums": "".join(f"{_md5(path)}  {path.relative_to(tree.root)}\n" for path in files),
        # A new Python needs new bytecode.
        "triggers": "interest-noawait /usr/bin/python3\n",
        "preinst": _script("install", _BEFORE_INSTALLATION),
        "postinst": _script("configure | triggered", _ACTIVATE),
        "prerm": _script("remove", _BEFORE_REMOVAL),
        "postrm": _script("remove | purge", _AFTER_REMOVAL),
    }
    with tempfile.TemporaryDirectory(dir=tree.root.parent) as scratch:
        root = shutil.copytree(tree.root, Path(scratch, "root"), copy_function=os.link)
        for name, text in control.items():
            write(root / "DEBIAN" / name, text)
        (root / "DEBIAN").chmod(0o755)
        command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build"]
        run(*command, root, target, remedy="install the package dpkg")
    return target


def rpm(tree: Tree, release: str, maintainer: str, directory: Path) -> Path:
    target = directory / f"gpu-accounting-{_version(tree)}-{release}.noarch.rpm"
    spec = (HERE / "gpu-accounting.spec").read_text().format(
        version=_version(tree),
        release=release,
        maintainer=maintainer.replace("%", "%%"),
        summary=tree.summary,
        description=_DESCRIPTION,
        provides="\n".join(
            f"Provides: bundled(python3dist({name.lower().replace('_', '-')})) = {version}"
            for name, version in tree.bundled.items()
        ),
        before_installation=_BEFORE_INSTALLATION,
        activate=_ACTIVATE,
        before_removal=_BEFORE_REMOVAL,
        after_removal=_AFTER_REMOVAL,
        data=DATA,
        docs=DOCS,
    )  # fmt: skip
    with tempfile.TemporaryDirectory(dir=tree.root.parent) as scratch:
        write(Path(scratch, "gpu-accounting.spec"), spec)
        macros = {
            "_topdir": scratch,
            "_tmppath": scratch,
            "_dbpath": f"{scratch}/db",
            "_rpmfilename": target.name,
            "staged": tree.root,
        }
        run(
            *("rpmbuild", "-bb", *(f"--define={name} {value}" for name, value in macros.items())),
            Path(scratch, "gpu-accounting.spec"),
            remedy="install the package rpm (Debian) or rpm-build (RHEL)",
        )
        shutil.copy(Path(scratch, "RPMS", target.name), target)
    return target


def _version(tree: Tree) -> str:
    """To dpkg and rpm, 1.0rc1 comes after 1.0, and 1.0~rc1 before it."""
    return re.sub(r"(?<=\d)\.?(a|b|rc|dev)(?=\d)", r"~\1", tree.version)


def _script(actions: str, body: str) -> str:
    return f"#!/bin/sh\nset -e\ncase $1 in {actions}) ;; *) exit 0 ;; esac\n{body}\n"


def _md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
