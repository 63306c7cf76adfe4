"""Start NVML, and open its GPUs."""

from __future__ import annotations

import os

import pynvml

from gpu_accounting.errors import Code, SourceError
from gpu_accounting.gpu.nvidia.binding import LOST, describe, driver_version
from gpu_accounting.gpu.nvidia.device import NvidiaDevice

_NO_DRIVER = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


class NvidiaDriver:
    name = "NVML"

    def start(self) -> int:
        driver_version.cache_clear()
        # With this variable NVML lists MPS domains in place of GPUs. A command that we run may still need it.
        enumeration = os.environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)
        try:
            pynvml.nvmlInit()
            return int(pynvml.nvmlDeviceGetCount())
        except pynvml.NVMLError as error:
            code = Code.NO_DRIVER if error.value in _NO_DRIVER else None
            raise SourceError(f"cannot start NVML: {describe(error)}", code=code) from error
        finally:
            if enumeration is not None:
                os.environ["NVML_MPS_DEVICE_ENUMERATION"] = enumeration

    def version(self) -> str | None:
        return driver_version()

    def open(self, index: int) -> NvidiaDevice:
        """Open by index, which fails only for a lost GPU itself. By UUID it can fail when any GPU is lost."""
        try:
            return NvidiaDevice(pynvml.nvmlDeviceGetHandleByIndex(index), index)
        except pynvml.NVMLError as error:
            # Opening a GPU that has fallen off the bus often gives only "Unknown Error".
            code = Code.GPU_LOST if error.value in (*LOST, pynvml.NVML_ERROR_UNKNOWN) else None
            raise SourceError(f"cannot open GPU {index}: {describe(error)}", code=code) from error
