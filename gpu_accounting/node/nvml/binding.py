"""The quirks of nvidia-ml-py: its errors, its units, and its ways of saying that a value is not available."""

from __future__ import annotations

import ctypes
from typing import Any

import pynvml

MIB = 2**20
NOT_AVAILABLE = 2**64 - 1


def accounting_stats(handle: Any, pid: int) -> Any:
    try:
        return pynvml.nvmlDeviceGetAccountingStats(handle, pid)
    except TypeError:
        # The binding trips over "memory not available", and loses the other fields with it.
        stats = pynvml.c_nvmlAccountingStats_t()
        function = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetAccountingStats")
        pynvml._nvmlCheckReturn(function(handle, ctypes.c_uint(pid), ctypes.byref(stats)))
        return stats


def describe(error: Any) -> str:
    return f"{pynvml.NVMLError._errcode_to_string.get(error.value, 'error')} (code {error.value})"


def available(value: int | None) -> int | None:
    return None if value == NOT_AVAILABLE else value


def mib(size_bytes: int | None) -> int | None:
    return None if size_bytes is None or size_bytes == NOT_AVAILABLE else -(-size_bytes // MIB)


def watts(milliwatts: int | None) -> int | None:
    return round(milliwatts / 1000) if milliwatts and milliwatts != 2**32 - 1 else None
