"""NVIDIA's GPUs, through NVML."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_accounting.gpu.nvidia.driver import NvidiaDriver


def load() -> NvidiaDriver:
    """Import the binding, and return the driver.

    pynvml imports find_library and never calls it. What that pulls in takes as long as pynvml itself, and
    every job would pay for it. So a module that loads the real one on demand stands in meanwhile.
    """

    def find_library(name: str) -> str | None:
        import ctypes.util

        return ctypes.util.find_library(name)

    deferred = type(sys)("ctypes.util")
    vars(deferred)["find_library"] = find_library
    sys.modules.setdefault("ctypes.util", deferred)
    try:
        from gpu_accounting.gpu.nvidia.driver import NvidiaDriver
    finally:
        if sys.modules.get("ctypes.util") is deferred:
            del sys.modules["ctypes.util"]
    return NvidiaDriver()
