"""The utilisation samples that the driver keeps of its own accord, several a second."""

from __future__ import annotations

import time
from typing import Any

import pynvml

from gpu_accounting.gpu.nvidia.binding import ABSENT

_FRESH_SECONDS = 1  # the longest of the driver's sample periods


class History:
    def __init__(self, handle: Any) -> None:
        """With no handle it gives nothing."""
        self._handle = handle
        self._seen_us = 0
        self._mean: float | None = None
        self._fresh_until = 0.0

    def read(self) -> float | None:
        """The mean since the last reading, or the last mean if that is too recent for a new sample.

        None if the driver's buffer no longer reaches back to the last reading.
        """
        seen_us, samples = self._seen_us, self._samples()
        self._seen_us = max(samples, default=0)
        if seen_us not in samples:
            self._mean = None
        elif self._seen_us > seen_us:
            times = sorted(at for at in samples if at >= seen_us)
            weighted = sum(samples[at] * (at - before) for before, at in zip(times, times[1:]))
            self._mean = min(100, weighted / (self._seen_us - seen_us))
            self._fresh_until = time.monotonic() + _FRESH_SECONDS
        return self._mean if time.monotonic() < self._fresh_until else None

    def _samples(self) -> dict[int, int]:
        """By their time, from the last one that was seen."""
        if not self._handle:
            return {}
        try:
            _, samples = pynvml.nvmlDeviceGetSamples(
                self._handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, max(0, self._seen_us - 1)
            )
        except pynvml.NVMLError as error:
            if error.value in ABSENT:
                self._handle = None
            return {}
        return {sample.timeStamp: sample.sampleValue.uiVal for sample in samples if sample.timeStamp}
