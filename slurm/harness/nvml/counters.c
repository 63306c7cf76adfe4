/* What a GPU is doing now, and the energy that it has used. */
#include "call.h"

struct memory {
    uint64_t total, free, used;
};

struct utilization {
    uint32_t gpu, memory;
};

struct temperature {
    uint32_t version, sensor;
    int32_t celsius;
};

struct process_info {
    uint32_t pid;
    uint64_t memory_bytes;
    uint32_t gpu_instance, compute_instance;
};

static bool runs_on(const struct call *call, const struct process *process)
{
    return process->kind != FREE && (!call->slice || process->slice == call->slice - call->gpu->slices);
}

static uint32_t add_percent(uint32_t sum, uint32_t percent)
{
    if (percent == UINT32_MAX)
        return sum;
    return sum + percent < 100 ? sum + percent : 100;
}

API int nvmlDeviceGetMemoryInfo(handle device, struct memory *out)
{
    BEGIN(GPU_OR_SLICE, device);
    uint64_t total = call.slice ? call.slice->memory_bytes : call.gpu->memory_bytes, used = 0;
    for (uint32_t i = 0; i < call.gpu->live_count; i++)
        if (runs_on(&call, &call.gpu->live[i]) && call.gpu->live[i].memory_bytes != UINT64_MAX)
            used += call.gpu->live[i].memory_bytes;
    used = used < total ? used : total;
    return ANSWER_IF(total, out, ((struct memory){total, total - used, used}));
}

API int nvmlDeviceGetUtilizationRates(handle device, struct utilization *out)
{
    BEGIN(GPU, device);
    struct utilization sum = {0, 0};
    for (uint32_t i = 0; i < call.gpu->live_count; i++) {
        const struct process *process = &call.gpu->live[i];
        if (runs_on(&call, process)) {
            sum.gpu = add_percent(sum.gpu, process->utilization);
            sum.memory = add_percent(sum.memory, process->memory_utilization);
        }
    }
    return ANSWER_IF(!call.gpu->slice_count, out, sum);
}

API int nvmlDeviceGetComputeRunningProcesses_v3(handle device, uint32_t *count, struct process_info *out)
{
    BEGIN_AS("nvmlDeviceGetComputeRunningProcesses", GPU_OR_SLICE, device);
    uint32_t room = *count, found = 0;
    for (uint32_t i = 0; i < call.gpu->live_count; i++) {
        const struct process *process = &call.gpu->live[i];
        if (!runs_on(&call, process) || found++ >= room)
            continue;
        bool whole = process->slice == WHOLE_GPU;
        out[found - 1] = (struct process_info){
            .pid = process->pid,
            .memory_bytes = process->memory_bytes,
            .gpu_instance = whole ? UINT32_MAX : gpu_instance(process->slice),
            .compute_instance = whole ? UINT32_MAX : 0,
        };
    }
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

API int nvmlDeviceGetComputeRunningProcesses_v2(handle device, uint32_t *count, struct process_info *out)
{
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, out);
}

API int nvmlDeviceGetTotalEnergyConsumption(handle device, uint64_t *out)
{
    BEGIN(GPU, device);
    return ANSWER_IF(call.gpu->features & HAS_ENERGY, out, gpu_energy_mj(call.gpu));
}

API int nvmlDeviceGetPowerUsage(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER(out, gpu_power_mw(call.gpu));
}

API int nvmlDeviceGetEnforcedPowerLimit(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER_IF(call.gpu->limit_mw, out, call.gpu->limit_mw);
}

API int nvmlDeviceGetPowerManagementLimit(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER_IF(call.gpu->limit_mw, out, call.gpu->limit_mw);
}

/* 30 degrees, and one more for every 10 W. */
static uint32_t celsius(const struct gpu *gpu) { return 30 + gpu_power_mw(gpu) / 10000; }

API int nvmlDeviceGetTemperature(handle device, uint32_t sensor, uint32_t *out)
{
    BEGIN(GPU, device);
    return sensor ? INVALID_ARGUMENT : ANSWER(out, celsius(call.gpu));
}

API int nvmlDeviceGetTemperatureV(handle device, struct temperature *out)
{
    BEGIN(GPU, device);
    return out->sensor ? INVALID_ARGUMENT : ANSWER(&out->celsius, celsius(call.gpu));
}
