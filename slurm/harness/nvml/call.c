#define _GNU_SOURCE
#include "call.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct driver *_Atomic driver;
static atomic_int clients;
static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER;

struct driver *call_driver(void) { return driver; }

static int injected(const char *function, int index)
{
    for (uint32_t i = driver->fault_count; i-- > 0;) {
        const struct fault *fault = &driver->faults[i];
        if (strcmp(fault->function, function) == 0 && (fault->gpu == ANY_GPU || fault->gpu == index))
            return fault->code;
    }
    return SUCCESS;
}

/* As near to uninterruptible sleep as user space gets: only SIGKILL or healing ends it. */
static int suffer(const char *function, int index)
{
    int code = injected(function, index);
    if (code == HANG) {
        sigset_t all, before;
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, &before);
        while ((code = injected(function, index)) == HANG)
            usleep(50000);
        sigprocmask(SIG_SETMASK, &before, NULL);
    }
    return code;
}

static int resolve(struct call *call, enum target target, handle device)
{
    uintptr_t index = (device >> 8) - 1, slice = device & 0xff;
    if (index >= call->driver->gpu_count || slice > call->driver->gpus[index].slice_count)
        return INVALID_ARGUMENT;
    call->gpu = &call->driver->gpus[index];
    call->slice = slice ? &call->gpu->slices[slice - 1] : NULL;
    if (call->gpu->lost)
        return GPU_IS_LOST;
    gpu_settle(call->gpu, call->lock);
    return call->slice && target == GPU ? NOT_SUPPORTED : SUCCESS;
}

struct call call_begin(const char *function, enum target target, handle device)
{
    struct call call = {.code = UNINITIALIZED, .lock = -1, .driver = driver};
    if (clients <= 0)
        return call;
    driver_log(function);
    if ((call.code = suffer(function, (int)(device >> 8) - 1)) != SUCCESS)
        return call;
    if ((call.lock = driver_lock()) < 0)
        call.code = DRIVER_NOT_LOADED;
    else if (target != SYSTEM)
        call.code = resolve(&call, target, device);
    return call;
}

void call_end(struct call *call)
{
    if (call->lock >= 0)
        driver_unlock(call->lock);
}

API int nvmlInit_v2(void)
{
    pthread_mutex_lock(&attaching);
    struct driver *attached = driver_attach();
    if (attached)
        driver = attached;
    pthread_mutex_unlock(&attaching);
    if (!attached)
        return DRIVER_NOT_LOADED;
    driver_log("nvmlInit");
    /* With this variable the real library lists MPS domains, and refuses nearly every call. */
    int code = getenv("NVML_MPS_DEVICE_ENUMERATION") ? NOT_SUPPORTED : suffer("nvmlInit", ANY_GPU);
    if (code == SUCCESS)
        clients++;
    return code;
}

API int nvmlInitWithFlags(uint32_t flags __attribute__((unused))) { return nvmlInit_v2(); }

API int nvmlShutdown(void)
{
    BEGIN(SYSTEM, 0);
    clients--;
    return SUCCESS;
}

/* nvidia-ml-py has its own words for the codes that matter. */
API const char *nvmlErrorString(int code) { return code == SUCCESS ? "Success" : "Unknown Error"; }
