"""GPM's SM and tensor activity, which Hopper and later give between two samples."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import pynvml


class Meter:
    def __init__(self, handle: Any, instance: int | None = None) -> None:
        """For a GPU, or one of its MIG instances. With no handle it measures nothing."""
        self._handle = handle
        self._instance = instance
        self._samples: list[Any] = []
        self._taken = False
        self._due = 0.0
        self._last: tuple[float | None, float | None] = (None, None)
        with contextlib.suppress(AttributeError, pynvml.NVMLError):  # an older binding, driver or GPU
            if handle and pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
                self._query = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, 2)
                self._query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
                self._query.metrics[1].metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
                self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]

    def read(self) -> tuple[float | None, float | None]:
        """The percentages since the last reading. GPM gives none for samples within 100 ms of each other."""
        if self._samples and time.monotonic() >= self._due:
            self._last = self._measure()
            self._due = time.monotonic() + 0.11
        return self._last

    def _measure(self) -> tuple[float | None, float | None]:
        self._samples.reverse()
        self._query.sample1, self._query.sample2 = self._samples
        had_one, self._taken = self._taken, False
        with contextlib.suppress(pynvml.NVMLError):
            if self._instance is None:
                pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
            else:
                pynvml.nvmlGpmMigSampleGet(self._handle, self._instance, self._samples[1])
            self._taken = True
            if had_one:
                metrics = pynvml.nvmlGpmMetricsGet(self._query).metrics[:2]
                sm, tensor = (
                    min(m.value, 100) if not m.nvmlReturn and m.value >= 0 else None for m in metrics
                )
                return sm, tensor
        return None, None
