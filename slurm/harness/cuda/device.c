/* Start-up, faults, and the device's identity. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

enum { COMPUTE_MODE = 20, RESERVED_PERCENT = 1 };

struct driver *state;
struct gpu *gpu;
int slice = WHOLE_GPU;
static pid_t initialized_in;

/* Not strtol or sscanf, which a recent glibc binds to versions that the older image lacks. */
double setting(const char *name, double otherwise)
{
    const char *text = getenv(name);
    return text ? strtod(text, NULL) : otherwise;
}

static int injected(const char *function)
{
    const char *fault = getenv("CUDA_STANDIN_FAIL");
    size_t length = strlen(function);
    if (!fault || strncmp(fault, function, length) != 0 || fault[length] != ':')
        return SUCCESS;
    int code = strtod(fault + length + 1, NULL);
    while (code == HANG)
        pause();
    return code;
}

/* As with the real library, a child cannot use what its parent initialised. */
int enter(const char *function) { return initialized_in == getpid() ? injected(function) : NOT_INITIALIZED; }

static const char *uuid_of(const struct gpu *card, int part)
{
    return part == WHOLE_GPU ? card->uuid : card->slices[part].uuid;
}

/* How many GPUs have a lower ordinal: the fastest come first. */
static uint32_t ordinal_of(uint32_t index)
{
    uint32_t ahead = 0, speed = state->gpus[index].speed;
    for (uint32_t i = 0; i < state->gpu_count; i++)
        ahead += state->gpus[i].speed > speed || (state->gpus[i].speed == speed && i < index);
    return ahead;
}

API int cuInit(unsigned flags)
{
    int code = flags ? INVALID_VALUE : injected(__func__);
    REQUIRE(code == SUCCESS, code);
    state = driver_attach();
    const char *visible = getenv("CUDA_VISIBLE_DEVICES") ?: "0";
    size_t length = strcspn(visible, ",");
    bool numbered = strspn(visible, "0123456789") == length;
    for (uint32_t i = 0; state && length && i < state->gpu_count; i++) {
        for (int part = WHOLE_GPU; part < (int)state->gpus[i].slice_count; part++) {
            if (numbered ? ordinal_of(i) != strtod(visible, NULL)
                         : strncmp(uuid_of(&state->gpus[i], part), visible, length) != 0)
                continue;
            gpu = &state->gpus[(i + (uint32_t)setting("CUDA_STANDIN_OTHER_GPU", 0)) % state->gpu_count];
            slice = part == WHOLE_GPU && gpu->slice_count ? 0 : part;
            REQUIRE(!gpu->lost, NO_DEVICE);
            initialized_in = getpid();
            return SUCCESS;
        }
    }
    return NO_DEVICE;
}

API int cuGetErrorName(int code, const char **name)
{
#define NAME(error) code == error ? "CUDA_ERROR_" #error:
    *name = NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NOT_INITIALIZED) NAME(DEVICE_UNAVAILABLE)
        NAME(NO_DEVICE) NAME(INVALID_DEVICE) NAME(INVALID_CONTEXT) NAME(INVALID_PTX) NAME(INVALID_HANDLE)
        NAME(NOT_FOUND) NAME(ILLEGAL_ADDRESS) NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

API int cuDriverGetVersion(int *version)
{
    *version = 12040;
    return SUCCESS;
}

API int cuDeviceGetCount(int *count)
{
    ENTER();
    *count = 1;
    return SUCCESS;
}

API int cuDeviceGet(int *device, int ordinal)
{
    ENTER();
    REQUIRE(ordinal == 0, INVALID_DEVICE);
    *device = DEVICE;
    return SUCCESS;
}

static int octets(unsigned char *out, int device, const char *uuid)
{
    static const char digits[] = "0123456789abcdef";
    REQUIRE(device == DEVICE, INVALID_DEVICE);
    int count = 0;
    for (const char *at = uuid + strlen("GPU-"); *at && count < 32; at++) {
        const char *digit = strchr(digits, *at);
        if (digit) {
            out[count / 2] = (count % 2 ? out[count / 2] << 4 : 0) | (digit - digits);
            count++;
        }
    }
    return SUCCESS;
}

/* Only the newer function knows of MIG. */
API int cuDeviceGetUuid(void *uuid, int device)
{
    ENTER();
    return octets(uuid, device, gpu->uuid);
}

API int cuDeviceGetUuid_v2(void *uuid, int device)
{
    ENTER();
    return octets(uuid, device, uuid_of(gpu, slice));
}

API int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    ENTER();
    REQUIRE(device == DEVICE, INVALID_DEVICE);
    REQUIRE(attribute == COMPUTE_MODE, INVALID_VALUE);
    *value = setting("CUDA_STANDIN_COMPUTE_MODE", 0);
    return SUCCESS;
}

/* A GPU for which NVML has no total shares the host's memory. */
uint64_t total_bytes(void)
{
    uint64_t total = slice == WHOLE_GPU ? gpu->memory_bytes : gpu->slices[slice].memory_bytes;
    return (total ?: 64ull << 30) / 100 * (100 - RESERVED_PERCENT);
}

API int cuDeviceTotalMem_v2(size_t *bytes, int device)
{
    ENTER();
    REQUIRE(device == DEVICE, INVALID_DEVICE);
    *bytes = total_bytes();
    return SUCCESS;
}
