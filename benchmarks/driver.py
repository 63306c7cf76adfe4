"""Ask a real GPU what the docs assume of NVML, and save its raw answers. It changes no setting.

python benchmarks/driver.py readings.json

It takes about three minutes, and puts the selftest's load on GPU 0, which must be free.
"""

import json
import os
import statistics
import subprocess
import sys
import time

import pynvml

from gpu_accounting.admin.selftest import load

HEALTH_FIELDS = (3, 4, 5, 6, 29, 30, 31, 38, 45, 52, 59, 74, 75, 78, 94, 95, 138, 139, 142, 143, 144, 145)
HEALTH_FIELDS += (161, 162, 163, 197, 198, 230, 251, 252, 253, 269, 270, 271)
GPM_METRICS = {"graphics": 1, "sm": 2, "tensor": 5, "dram": 10}
TICK_SECONDS = 0.5

ANOTHER_CLIENT = """
import json, time, pynvml
began = time.perf_counter()
pynvml.nvmlInit()
started = time.perf_counter()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
opened = time.perf_counter()
print(json.dumps({"init_seconds": started - began, "open_seconds": opened - started, "at": time.time(),
    "millijoules": pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu),
    "milliwatts": pynvml.nvmlDeviceGetPowerUsage(gpu)}))
"""
# One kernel of 20 ms every three seconds.
BURSTS = """
import time
from gpu_accounting.admin.selftest import load
cuda = load.Cuda()
cuda.call("cuCtxSetCurrent", cuda.get("cuDevicePrimaryCtxRetain", cuda.device(None)[0]))
kernel = cuda.get("cuModuleGetFunction", cuda.get("cuModuleLoadData", load.PTX.encode()), b"spin")
for _ in range(5):
    time.sleep(3)
    print(load._spin(cuda, kernel, 100, 0.02)[:2], flush=True)
"""


def plain(value):
    """An answer of the binding as JSON can hold it."""
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "_fields_"):
        return {field[0]: plain(getattr(value, field[0])) for field in value._fields_}
    return value if isinstance(value, (int, float, str, type(None))) else repr(value)


def answer(name, *arguments):
    try:
        return plain(getattr(pynvml, name)(*arguments))
    except pynvml.NVMLError as error:
        return {"error": error.value}
    except pynvml.NVMLLibraryMismatchError:
        return {"error": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}


def timed(name, *arguments):
    seconds = []
    for _ in range(15):
        began = time.perf_counter(), time.thread_time()
        value = answer(name, *arguments)
        seconds.append((time.perf_counter() - began[0], time.thread_time() - began[1]))
        time.sleep(0.02)
    wall, cpu = (round(1e6 * statistics.median(column)) for column in zip(*seconds))
    return {"answer": value, "first_us": round(1e6 * seconds[0][0]), "median_us": wall, "cpu_us": cpu}


def calls(gpu):
    names = (
        "Name MinorNumber MigMode PersistenceMode ComputeMode AccountingMode AccountingBufferSize"
        " AccountingPids EnforcedPowerLimit PowerUsage TotalEnergyConsumption UtilizationRates MemoryInfo"
        " ComputeRunningProcesses MPSComputeRunningProcesses VirtualizationMode RemappedRows"
        " PcieReplayCounter CurrentClocksEventReasons PerformanceState"
    )
    found = {name: timed(f"nvmlDeviceGet{name}", gpu) for name in names.split()}
    found["MemoryInfo_v2"] = timed("nvmlDeviceGetMemoryInfo", gpu, pynvml.nvmlMemory_v2)
    found["AccountingStats"] = timed("nvmlDeviceGetAccountingStats", gpu, os.getpid())
    found["AccountingStats_v2"] = timed("nvmlDeviceGetAccountingStats_v2", gpu, os.getpid())
    found["TemperatureV"] = timed("nvmlDeviceGetTemperatureV", gpu, 0)
    found["GpmQueryDeviceSupport"] = timed("nvmlGpmQueryDeviceSupport", gpu)
    found["Samples"] = timed("nvmlDeviceGetSamples", gpu, pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0)
    found["Samples"]["answer"] = samples(gpu, 0)
    return found


def samples(gpu, since_us):
    try:
        _, found = pynvml.nvmlDeviceGetSamples(gpu, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since_us)
    except pynvml.NVMLError as error:
        return {"error": error.value}
    return [[sample.timeStamp, sample.sampleValue.uiVal] for sample in found]


def fields(gpu):
    began = time.perf_counter()
    values = pynvml.nvmlDeviceGetFieldValues(gpu, list(HEALTH_FIELDS))
    return {
        "seconds": time.perf_counter() - began,
        "columns": ["id", "return", "type", "latency_us", "value"],
        "rows": [[v.fieldId, v.nvmlReturn, v.valueType, v.latencyUsec, v.value.ullVal] for v in values],
    }


def energy_steps(gpu):
    """Each value that the counter takes in two seconds."""
    steps, until = [], time.time() + 2
    while time.time() < until:
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        if not steps or steps[-1][1] != millijoules:
            steps.append([round(time.time(), 4), millijoules])
    return steps


class Gpm:
    def __init__(self, gpu, metrics):
        self.gpu, self.metrics = gpu, metrics
        self.pair = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        self.first = answer("nvmlGpmSampleGet", gpu, self.pair[1])

    def read(self):
        self.pair.reverse()
        query = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(self.metrics))
        query.sample1, query.sample2 = self.pair
        for place, metric in enumerate(self.metrics):
            query.metrics[place].metricId = metric
        try:
            pynvml.nvmlGpmSampleGet(self.gpu, self.pair[1])
            found = pynvml.nvmlGpmMetricsGet(query).metrics[: len(self.metrics)]
        except pynvml.NVMLError as error:
            return {"error": error.value}
        return [{"error": one.nvmlReturn} if one.nvmlReturn else round(one.value, 5) for one in found]


def trace(gpu, commands, seconds_after=3):
    """Read the GPU twice a second while the commands run side by side, and for a while after."""
    gpm, ticks, seen_us = Gpm(gpu, list(GPM_METRICS.values())), [], int(time.time() * 1e6)
    children, until = None, None
    while until is None or time.time() < until:
        time.sleep(TICK_SECONDS)
        new = samples(gpu, seen_us)
        ticks.append(
            {
                "at": round(time.time(), 4),
                "millijoules": answer("nvmlDeviceGetTotalEnergyConsumption", gpu),
                "milliwatts": answer("nvmlDeviceGetPowerUsage", gpu),
                "rates": answer("nvmlDeviceGetUtilizationRates", gpu),
                "used_bytes": pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used,
                "processes": [
                    [p.pid, p.usedGpuMemory] for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                ],
                "process_utilization": answer("nvmlDeviceGetProcessUtilization", gpu, seen_us),
                "since_us": seen_us,
                "samples": new,
                "gpm": gpm.read(),
            }
        )
        if isinstance(new, list):
            seen_us = max([seen_us, *(at for at, _ in new)])
        if children is None and len(ticks) == 3:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
            children = [subprocess.Popen([sys.executable, *command], **pipes) for command in commands]
        if children is not None and until is None and all(child.poll() is not None for child in children):
            until = time.time() + seconds_after
    return {"pids": [c.pid for c in children], "said": [c.stdout.read() for c in children], "ticks": ticks}


def known(percent, seconds, mib=0):
    return [load.__file__, json.dumps({"percent": percent, "seconds": seconds, "mib": mib})]


def another_client():
    return json.loads(subprocess.check_output([sys.executable, "-c", ANOTHER_CLIENT]))


def main(path):
    readings = {"clients": [another_client()], "pid_namespace": os.readlink("/proc/self/ns/pid")}
    time.sleep(20)  # with no client of ours, so that a driver without persistence may unload
    readings["clients"] += [another_client() for _ in range(3)]
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    readings.update(driver=pynvml.nvmlSystemGetDriverVersion(), gpm_columns=list(GPM_METRICS))
    readings.update(calls=calls(gpu), fields=fields(gpu), energy_steps=energy_steps(gpu))
    raw = Gpm(gpu, [248, 249])
    time.sleep(0.2)
    readings["gpm_raw_counters"] = raw.read()
    readings["traces"] = {
        "context": trace(gpu, [known(0, 10, 1024)], seconds_after=8),
        "quarter": trace(gpu, [known(25, 10)]),
        "full": trace(gpu, [known(100, 10)]),
        "two": trace(gpu, [known(100, 8)] * 2),
        "four": trace(gpu, [known(100, 8)] * 4),
        "bursts": trace(gpu, [["-c", BURSTS]]),
        **{name: trace(gpu, [[name]], seconds_after=25) for name in sys.argv[2:]},
    }
    readings["fields_after"] = fields(gpu)
    with open(path, "w") as file:
        json.dump(readings, file, separators=(",", ":"))


if __name__ == "__main__":
    main(sys.argv[1])
