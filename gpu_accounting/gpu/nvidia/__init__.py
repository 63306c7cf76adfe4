"""NVIDIA's GPUs, through NVML."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_accounting.gpu.nvidia.driver import NvidiaDriver


def load() -> NvidiaDriver:
    """Import the binding, and return the driver.

    pynvml imports find_library and never calls it. What that pulls in takes as long as pynvml itself, and
    every job would pay for it. So a module that loads the real one on demand stands in meanwhile.
    """
    deferred = type(sys)("ctypes.util")
    vars(deferred)["find_library"] = lambda name: import_module("ctypes.util").find_library(name)
    sys.modules.setdefault("ctypes.util", deferred)
    try:
        from gpu_accounting.gpu.nvidia.driver import NvidiaDriver
    finally:
        if sys.modules.get("ctypes.util") is deferred:
            del sys.modules["ctypes.util"]
    return NvidiaDriver()
