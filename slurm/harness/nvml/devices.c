/* Finding GPUs and MIG slices, and what they are. */
#include <string.h>

#include "call.h"

static int text(char *out, uint32_t size, const char *value)
{
    if (!*value)
        return NOT_SUPPORTED;
    if (strlen(value) >= size)
        return INSUFFICIENT_SIZE;
    strcpy(out, value);
    return SUCCESS;
}

static uint32_t index_of(const struct call *call) { return call->gpu - call->driver->gpus; }

static handle find(const struct driver *driver, const char *uuid)
{
    for (uint32_t i = 0; driver && i < driver->gpu_count; i++) {
        const struct gpu *gpu = &driver->gpus[i];
        if (strcmp(gpu->uuid, uuid) == 0)
            return handle_of(i, WHOLE_GPU);
        for (uint32_t slice = 0; slice < gpu->slice_count; slice++)
            if (strcmp(gpu->slices[slice].uuid, uuid) == 0)
                return handle_of(i, slice);
    }
    return 0;
}

API int nvmlSystemGetDriverVersion(char *out, uint32_t size)
{
    BEGIN(SYSTEM, 0);
    return text(out, size, call.driver->version);
}

API int nvmlDeviceGetCount_v2(uint32_t *out)
{
    BEGIN_AS("nvmlDeviceGetCount", SYSTEM, 0);
    return ANSWER(out, call.driver->gpu_count);
}

API int nvmlDeviceGetHandleByIndex_v2(uint32_t index, handle *out)
{
    struct call call = call_begin("nvmlDeviceGetHandleByIndex", GPU, handle_of(index, WHOLE_GPU));
    call_end(&call);
    /* Only a handle from before the fall says that the GPU is lost. */
    if (call.gpu && call.gpu->lost)
        return UNKNOWN;
    return call.code == SUCCESS ? ANSWER(out, handle_of(index, WHOLE_GPU)) : call.code;
}

API int nvmlDeviceGetHandleByUUID(const char *uuid, handle *out)
{
    handle found = find(call_driver(), uuid);
    BEGIN(SYSTEM, found);
    /* The real search visits GPUs other than the one that it wants. */
    for (uint32_t i = 0; i < call.driver->gpu_count; i++)
        if (call.driver->gpus[i].lost)
            return GPU_IS_LOST;
    return found ? ANSWER(out, found) : NOT_FOUND;
}

API int nvmlDeviceGetUUID(handle device, char *out, uint32_t size)
{
    BEGIN(GPU_OR_SLICE, device);
    return text(out, size, call.slice ? call.slice->uuid : call.gpu->uuid);
}

API int nvmlDeviceGetName(handle device, char *out, uint32_t size)
{
    BEGIN(GPU_OR_SLICE, device);
    return text(out, size, call.slice ? call.slice->name : call.gpu->name);
}

API int nvmlDeviceGetSerial(handle device, char *out, uint32_t size)
{
    BEGIN(GPU, device);
    return text(out, size, call.gpu->serial);
}

API int nvmlDeviceGetIndex(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER(out, index_of(&call));
}

API int nvmlDeviceGetMinorNumber(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER(out, call.gpu->minor);
}

API int nvmlDeviceGetPersistenceMode(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER(out, call.gpu->persistence);
}

API int nvmlDeviceGetMigMode(handle device, uint32_t *current, uint32_t *pending)
{
    BEGIN(GPU, device);
    return ANSWER_IF(call.gpu->features & HAS_MIG, current, *pending = call.gpu->slice_count > 0);
}

API int nvmlDeviceIsMigDeviceHandle(handle device, uint32_t *out)
{
    BEGIN(GPU_OR_SLICE, device);
    return ANSWER(out, call.slice != NULL);
}

API int nvmlDeviceGetMaxMigDeviceCount(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER(out, call.gpu->features & HAS_MIG ? MAX_SLICES : 0);
}

API int nvmlDeviceGetMigDeviceHandleByIndex(handle device, uint32_t slice, handle *out)
{
    BEGIN(GPU, device);
    if (!(call.gpu->features & HAS_MIG))
        return NOT_SUPPORTED;
    if (slice >= MAX_SLICES)
        return INVALID_ARGUMENT;
    return slice < call.gpu->slice_count ? ANSWER(out, handle_of(index_of(&call), slice)) : NOT_FOUND;
}

API int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle device, handle *out)
{
    BEGIN(GPU_OR_SLICE, device);
    return call.slice ? ANSWER(out, handle_of(index_of(&call), WHOLE_GPU)) : INVALID_ARGUMENT;
}

API int nvmlDeviceGetGpuInstanceId(handle device, uint32_t *out)
{
    BEGIN(GPU_OR_SLICE, device);
    return ANSWER_IF(call.slice, out, gpu_instance(call.slice - call.gpu->slices));
}

API int nvmlDeviceGetComputeInstanceId(handle device, uint32_t *out)
{
    BEGIN(GPU_OR_SLICE, device);
    return ANSWER_IF(call.slice, out, 0);
}
