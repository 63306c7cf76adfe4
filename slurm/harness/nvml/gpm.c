/* GPM: how full the SMs and the tensor cores were between two samples. */
#include <math.h>
#include <stdlib.h>

#include "call.h"

enum { SM_UTIL = 2, ANY_TENSOR_UTIL = 5, SHORTEST_US = 100000, MEMORY = 20 };

struct sample {
    handle device; /* 0 until it is taken */
    int slice;
    uint64_t at_us;
    struct work work;
};

struct support {
    uint32_t version, supported;
};

struct metrics {
    uint32_t version, count;
    const struct sample *first, *second;
    struct metric {
        uint32_t id, code;
        double value;
        const char *info[3];
    } wanted[];
};

static int take(struct call *call, handle device, int slice, struct sample *out)
{
    uint64_t now_us = monotonic_us();
    return ANSWER_IF(call->gpu->features & HAS_GPM, out,
                     ((struct sample){device, slice, now_us, gpu_work(call->gpu, slice, now_us)}));
}

static double percent(uint64_t before, uint64_t after, int64_t between_us)
{
    if (between_us < SHORTEST_US)
        return NAN;
    double mean = after > before ? (double)(after - before) / between_us : 0;
    return mean < 100 ? mean : 100;
}

API int nvmlGpmQueryDeviceSupport(handle device, struct support *out)
{
    BEGIN(GPU_OR_SLICE, device);
    return ANSWER(&out->supported, (call.gpu->features & HAS_GPM) != 0);
}

API int nvmlGpmSampleAlloc(struct sample **out)
{
    BEGIN(SYSTEM, 0);
    return (*out = calloc(1, sizeof **out)) ? SUCCESS : MEMORY;
}

API int nvmlGpmSampleFree(struct sample *sample)
{
    BEGIN(SYSTEM, 0);
    free(sample);
    return SUCCESS;
}

API int nvmlGpmSampleGet(handle device, struct sample *out)
{
    BEGIN(GPU, device);
    return take(&call, device, WHOLE_GPU, out);
}

/* It takes the parent's handle, and not the slice's. */
API int nvmlGpmMigSampleGet(handle device, uint32_t instance, struct sample *out)
{
    BEGIN(GPU, device);
    for (uint32_t slice = 0; slice < call.gpu->slice_count; slice++)
        if (gpu_instance(slice) == instance)
            return take(&call, device, slice, out);
    return INVALID_ARGUMENT;
}

API int nvmlGpmMetricsGet(struct metrics *ask)
{
    const struct sample *first = ask->first, *second = ask->second;
    BEGIN(GPU, first ? first->device : 0);
    if (ask->version != 1 || !second || second->device != first->device || second->slice != first->slice)
        return INVALID_ARGUMENT;
    int64_t between_us = second->at_us - first->at_us;
    for (struct metric *metric = ask->wanted; metric < ask->wanted + ask->count; metric++) {
        metric->code = SUCCESS;
        if (metric->id == SM_UTIL)
            metric->value = percent(first->work.sm, second->work.sm, between_us);
        else if (metric->id == ANY_TENSOR_UTIL)
            metric->value = percent(first->work.tensor, second->work.tensor, between_us);
        else
            metric->code = NOT_SUPPORTED;
    }
    return SUCCESS;
}
