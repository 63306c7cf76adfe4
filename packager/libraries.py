"""The libraries that the packages carry, and their licences."""

from __future__ import annotations

import hashlib
import re
import sys
import tempfile
import zipfile
from contextlib import suppress
from importlib.metadata import PathDistribution
from pathlib import Path

from .tools import BuildError, run

PINS = Path(__file__).with_name("bundled.txt")


def unpack(target: Path, cache: Path) -> list[PathDistribution]:
    for wheel in _download(cache).glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target, [name for name in archive.namelist() if not name.endswith(".so")])
    return [PathDistribution(path) for path in sorted(target.glob("*.dist-info"))]


def require(product: PathDistribution, bundled: list[PathDistribution]) -> None:
    """A library that is imported late would otherwise be missed only on a node."""
    names = {_name(library.metadata["Name"]) for library in bundled}
    for requirement in product.requires or ():
        if "extra ==" not in requirement and _name(requirement) not in names:
            raise BuildError(f"the wheel needs {requirement}, which is not bundled; add it to {PINS}")


def licence(library: PathDistribution) -> str:
    files = library.files or []
    if texts := [file.read_text("utf-8") for file in files if file.name.startswith("LICENSE")]:
        return "\n".join(texts)
    # nvidia-ml-py has its licence only at the head of its module.
    for file in files:
        if file.suffix == ".py" and (head := re.match(r"(#.*\n)*# Copyright.*\n(#.*\n)*", file.read_text())):
            return re.sub(r"(?m)^#+ ?", "", head[0]).strip() + "\n"
    raise BuildError(f"{library.metadata['Name']} has no licence text to pass on; take it out of {PINS}")


def _download(cache: Path) -> Path:
    wheels = cache / hashlib.sha256(PINS.read_bytes()).hexdigest()[:12]
    if not wheels.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            run(
                *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
                *("--python-version=3.9", "--implementation=cp", "--platform=manylinux2014_x86_64"),
                *("--require-hashes", "--requirement", PINS, "--dest", Path(scratch, "wheels")),
            )
            with suppress(OSError):  # another build was quicker
                Path(scratch, "wheels").rename(wheels)
    return wheels


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
