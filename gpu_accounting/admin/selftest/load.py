"""A known load on one GPU, through libcuda alone. It prints one line of JSON that says what it did.

This file is a program of its own, which imports nothing of the package: a Slurm job carries its text.
"""

import ctypes
import json
import os
import signal
import sys
import time
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Optional

# One thread spins for `length` ns by the GPU's own clock, and stores when it began and ended. It stops
# after 0.1 s whatever it is asked, and after 2^24 turns if that clock stands still. Drivers compile PTX
# of any older version for any newer GPU, so the version and the target are as old as they can be.
PTX = """
.version 4.0
.target sm_30
.address_size 64

.visible .entry spin(.param .u64 length, .param .u64 span)
{
    .reg .pred %more;
    .reg .u64 %length, %span, %began, %now, %spent, %turns;

    ld.param.u64 %length, [length];
    ld.param.u64 %span, [span];
    min.u64 %length, %length, 100000000;
    mov.u64 %turns, 16777216;
    mov.u64 %began, %globaltimer;
again:
    mov.u64 %now, %globaltimer;
    sub.u64 %spent, %now, %began;
    sub.u64 %turns, %turns, 1;
    setp.lt.u64 %more, %spent, %length;
    setp.ne.and.u64 %more, %turns, 0, %more;
    @%more bra again;
    cvta.to.global.u64 %span, %span;
    st.global.u64 [%span], %began;
    st.global.u64 [%span+8], %now;
    ret;
}
"""

# cuda.h renames some functions by macro. The symbols without _v2 take 32-bit sizes and addresses.
SIGNATURES: "dict[str, list[Any]]" = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetUuid": [c_void_p, c_int],
    "cuDeviceGetUuid_v2": [c_void_p, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceTotalMem_v2": [POINTER(c_size_t), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
}
PERIOD_SECONDS = 0.02  # far below the driver's sample period, so that every sample sees the same duty
GRACE_SECONDS = 60  # for CUDA to start and stop
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3
_PR_SET_PDEATHSIG = 1
_SPAN_BYTES = 16
_MIB = 2**20
_NO_COMPILER = "install the driver's libnvidia-ptxjitcompiler.so.1, and unset CUDA_DISABLE_PTX_JIT"
_REMEDIES = {
    2: "free the GPU's memory",
    34: "take CUDA's stubs directory out of LD_LIBRARY_PATH",
    46: "check that nothing else holds the GPU, and its compute mode (nvidia-smi -q -d COMPUTE)",
    221: _NO_COMPILER,
    223: _NO_COMPILER,
    802: "start nvidia-fabricmanager",
    803: "the library and the kernel module differ in version, so reload the driver",
}


class CudaError(Exception):
    pass


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise CudaError(f"{error}; install the driver's CUDA library") from error
        self.call("cuInit", 0)

    def _function(self, name: str) -> Any:
        if not hasattr(self._library, name):
            raise CudaError(f"libcuda has no {name}; upgrade the driver")
        function = getattr(self._library, name)
        function.argtypes = SIGNATURES[name]
        return function

    def call(self, name: str, *arguments: object) -> None:
        code = self._function(name)(*arguments)
        if code:
            text = c_char_p()
            self._function("cuGetErrorName")(code, byref(text))
            remedy = _REMEDIES.get(code, "check that other CUDA programs run here")
            raise CudaError(f"{name}: {(text.value or b'error').decode()} (code {code}); {remedy}")

    def get(self, name: str, *arguments: object) -> Any:
        """Call a function whose first parameter is its result."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, byref(result), *arguments)
        return result.value

    def device(self, wanted: Optional[str]) -> "tuple[int, str]":
        """The device whose UUID is in NVML's name for it, or else the first; and that UUID."""
        # The older function gives a MIG slice its GPU's UUID, as NVML does on drivers that have no other.
        name = "cuDeviceGetUuid_v2" if hasattr(self._library, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        for ordinal in range(self.get("cuDeviceGetCount")):
            device, octets = self.get("cuDeviceGet", ordinal), ctypes.create_string_buffer(16)
            self.call(name, octets, device)
            digits = octets.raw.hex()
            uuid = "-".join([digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])
            if wanted is None or uuid in wanted.lower():
                return device, uuid
        raise CudaError(f"CUDA does not list {wanted or 'a GPU'}; check this user's access to /dev/nvidia*")


def work(
    percent: int, seconds: float, mib: int = 0, uuid: Optional[str] = None, company: bool = False
) -> None:
    """Be busy for `percent` of `seconds` while holding `mib`, report, and stay until standard input ends."""
    signal.alarm(int(seconds) + GRACE_SECONDS)  # its default action ends even a call that hangs
    launched = time.time()
    cuda = Cuda()
    device, found = cuda.device(uuid)
    if company and cuda.get("cuDeviceGetAttribute", _COMPUTE_MODE, device) == _EXCLUSIVE_PROCESS:
        return _say(declined="the GPU's compute mode allows only one process")
    cuda.call("cuCtxSetCurrent", cuda.get("cuDevicePrimaryCtxRetain", device))
    kernel = cuda.get("cuModuleGetFunction", cuda.get("cuModuleLoadData", PTX.encode()), b"spin")
    block = cuda.get("cuMemAlloc_v2", mib * _MIB) if mib else None
    began, ended, spans = _spin(cuda, kernel, percent, seconds)
    if block:  # a peak must outlast the memory that made it
        cuda.call("cuMemFree_v2", block)
    _say(
        pid=os.getpid(),
        uuid=found,
        cuda_version=cuda.get("cuDriverGetVersion"),
        memory_total_mib=cuda.get("cuDeviceTotalMem_v2", device) // _MIB,
        launched=launched,
        began=began,
        ended=ended,
        busy_seconds=sum(end - start for start, end in spans) / 1e9,
        spans=spans if company else [],
    )
    sys.stdin.read()


def _spin(
    cuda: Cuda, kernel: int, percent: int, seconds: float
) -> "tuple[float, float, list[tuple[int, int]]]":
    """When the work began and ended, and each kernel's span by the GPU's clock."""
    periods = max(1, round(seconds / PERIOD_SECONDS))
    table = cuda.get("cuMemAlloc_v2", periods * _SPAN_BYTES)
    length, span = c_uint64(round(PERIOD_SECONDS * 1e7 * percent)), c_uint64()
    parameters = (c_void_p * 2)(ctypes.addressof(length), ctypes.addressof(span))
    began, start, count = time.time(), time.monotonic(), 0
    while percent and count < periods and (not count or time.monotonic() < start + seconds):
        span.value = table + count * _SPAN_BYTES
        cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
        cuda.call("cuCtxSynchronize")  # so that a load that is killed leaves nothing queued
        count += 1
        time.sleep(max(0, start + min(seconds, count * PERIOD_SECONDS) - time.monotonic()))
    time.sleep(max(0, start + seconds - time.monotonic()))
    ended = time.time()
    times = (c_uint64 * (2 * count))()
    if count:
        cuda.call("cuMemcpyDtoH_v2", times, table, count * _SPAN_BYTES)
    spans = list(zip(times[::2], times[1::2]))
    if not 0.9 * count * length.value <= sum(b - a for a, b in spans) <= 1.1e9 * (time.monotonic() - start):
        raise CudaError("the kernels did not last as asked, by the GPU's clock; the load is not a known one")
    return began, ended, spans


def _say(**values: object) -> None:
    print(json.dumps(values), flush=True)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _attempt(order: "dict[str, Any]") -> int:
    _die_with_parent()
    try:
        work(**order)
    except CudaError as error:
        _say(error=str(error))
        return 1
    return 0


def main(order: "dict[str, Any]") -> int:
    """`order` holds the arguments of `work`, and in "repeat" how many processes do it, one after another."""
    # Under MPS the driver would charge the work to the server. With no pipes there, CUDA goes round it.
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = "/nonexistent"
    repeat = order.pop("repeat", 1)
    if repeat == 1:
        return _attempt(order)
    _die_with_parent()
    for _ in range(repeat):
        child = os.fork()  # safe only because this process never starts CUDA
        if not child:
            os._exit(_attempt(order))
        if os.waitpid(child, 0)[1]:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
