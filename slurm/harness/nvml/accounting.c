/* The accounting mode and the per-process records. */
#define _GNU_SOURCE
#include <string.h>
#include <unistd.h>

#include "call.h"

struct stats {
    uint32_t utilization, memory_utilization;
    uint64_t peak_bytes, milliseconds, start_us;
    uint32_t running, reserved[5];
};

struct stats_v2 {
    uint32_t pid, running, utilization, memory_utilization;
    uint64_t peak_bytes;
    uint32_t sample_count;
    uint64_t utilization_sum, memory_utilization_sum, milliseconds, start_us;
};

static bool has_accounting(const struct call *call) { return call->gpu->features & HAS_ACCOUNTING; }

static int may_change(const struct call *call)
{
    if (!has_accounting(call))
        return NOT_SUPPORTED;
    return call->driver->needs_root && geteuid() != 0 ? NO_PERMISSION : SUCCESS;
}

static bool in_host_pid_namespace(void)
{
    char link[32] = "";
    return readlink("/proc/self/ns/pid", link, sizeof link - 1) > 0 && strcmp(link, "pid:[4026531836]") == 0;
}

static uint32_t finished_in_sight(const struct call *call)
{
    return call->driver->hides_finished && !in_host_pid_namespace() ? 0 : call->gpu->finished_count;
}

static bool is_live_record(const struct process *process) { return process->kind != FREE && process->recorded; }

static struct stats stats_of(const struct process *process, bool running)
{
    return (struct stats){
        .utilization = process->utilization,
        .memory_utilization = process->memory_utilization,
        .peak_bytes = process->peak_bytes > process->memory_bytes ? process->peak_bytes : process->memory_bytes,
        .milliseconds = running ? 0 : process->lifetime_us / 1000,
        .start_us = process->start_us,
        .running = running,
    };
}

API int nvmlDeviceGetAccountingMode(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER_IF(has_accounting(&call), out, call.gpu->accounting);
}

API int nvmlDeviceGetAccountingBufferSize(handle device, uint32_t *out)
{
    BEGIN(GPU, device);
    return ANSWER_IF(has_accounting(&call), out, MAX_LIVE + MAX_FINISHED);
}

API int nvmlDeviceSetAccountingMode(handle device, uint32_t on)
{
    BEGIN(GPU, device);
    int code = on > 1 ? INVALID_ARGUMENT : may_change(&call);
    if (code != SUCCESS)
        return code;
    call.gpu->accounting = on;
    for (uint32_t i = 0; !on && i < call.gpu->live_count; i++)
        call.gpu->live[i].recorded = false;
    return SUCCESS;
}

API int nvmlDeviceClearAccountingPids(handle device)
{
    BEGIN(GPU, device);
    int code = may_change(&call);
    if (code == SUCCESS)
        call.gpu->finished_count = 0;
    return code;
}

API int nvmlDeviceGetAccountingPids(handle device, uint32_t *count, uint32_t *out)
{
    BEGIN(GPU, device);
    if (!has_accounting(&call))
        return NOT_SUPPORTED;
    uint32_t pids[MAX_FINISHED + MAX_LIVE], room = *count, found = finished_in_sight(&call);
    for (uint32_t i = 0; i < found; i++)
        pids[i] = call.gpu->finished[i].pid;
    for (uint32_t i = 0; i < call.gpu->live_count; i++)
        if (is_live_record(&call.gpu->live[i]))
            pids[found++] = call.gpu->live[i].pid;
    *count = found;
    if (found > room)
        return INSUFFICIENT_SIZE;
    if (found)
        memcpy(out, pids, found * sizeof *pids);
    return SUCCESS;
}

static const struct process *record_of(const struct call *call, uint32_t pid, struct stats *out)
{
    for (uint32_t i = finished_in_sight(call); i-- > 0;)
        if (call->gpu->finished[i].pid == pid) {
            *out = stats_of(&call->gpu->finished[i], false);
            if (call->gpu->features & LOSES_PEAKS)
                out->peak_bytes = 0;
            return &call->gpu->finished[i];
        }
    for (uint32_t i = 0; i < call->gpu->live_count; i++)
        if (is_live_record(&call->gpu->live[i]) && call->gpu->live[i].pid == pid) {
            *out = stats_of(&call->gpu->live[i], true);
            return &call->gpu->live[i];
        }
    return NULL;
}

API int nvmlDeviceGetAccountingStats(handle device, uint32_t pid, struct stats *out)
{
    BEGIN(GPU, device);
    if (!has_accounting(&call))
        return NOT_SUPPORTED;
    return record_of(&call, pid, out) ? SUCCESS : NOT_FOUND;
}

API int nvmlDeviceGetAccountingStats_v2(handle device, struct stats_v2 *out)
{
    BEGIN_AS("nvmlDeviceGetAccountingStats", GPU, device);
    if (call.driver->release < 610000)
        return FUNCTION_NOT_FOUND;
    if (!has_accounting(&call))
        return NOT_SUPPORTED;
    struct stats old;
    const struct process *process = record_of(&call, out->pid, &old);
    if (!process)
        return NOT_FOUND;
    uint64_t count = 1 + process->lifetime_us / SAMPLE_US;
    return ANSWER(out, ((struct stats_v2){
                           .pid = process->pid,
                           .running = old.running,
                           .utilization = old.utilization,
                           .memory_utilization = old.memory_utilization,
                           .peak_bytes = old.peak_bytes,
                           .sample_count = count,
                           .utilization_sum = count * (100ull * old.utilization + process->hundredths),
                           .memory_utilization_sum = count * 100 * old.memory_utilization,
                           .milliseconds = old.milliseconds,
                           .start_us = old.start_us,
                       }));
}
