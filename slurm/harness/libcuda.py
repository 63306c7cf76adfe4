"""Build the stand-in libcuda.so.1, whose processes appear on the stand-in NVML's GPUs."""

from __future__ import annotations

import subprocess
from pathlib import Path

from .standin import DEFAULT_STATE_DIR
from .standin import SOURCES as NVML_SOURCES

SOURCES = Path(__file__).with_name("cuda")
LIBRARY = "libcuda.so.1"


def build(directory: Path) -> Path:
    """Compile the library into `directory`, and return its path. cuda/standin.h says how to steer it."""
    target = directory / LIBRARY
    options = ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
    options += [f'-DDEFAULT_STATE_DIR="{DEFAULT_STATE_DIR}"', f"-I{NVML_SOURCES}", f"-Wl,-soname,{LIBRARY}"]
    sources = [NVML_SOURCES / "driver.c", *sorted(SOURCES.glob("*.c"))]
    subprocess.run(["cc", *options, *sources, "-o", target], check=True)
    return target
