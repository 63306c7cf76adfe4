/* The context: a real process in the stand-in NVML's state, whose figures follow from what it does. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

enum { CONTEXT_BYTES = 414 << 20, HEARTBEAT_US = 10000, TURN_NS = 2000000 };

static struct process *process;
static int keeper;
static __thread bool current;
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static uint64_t born_us, busy_ns, held_bytes, peak_bytes;

/* Nothing runs at SIGKILL, so the figures so far are always on file. */
static void publish(uint64_t more_busy_ns)
{
    pthread_mutex_lock(&writing);
    busy_ns += more_busy_ns;
    uint64_t now_us = monotonic_us(), lived_us = now_us - born_us + 1;
    uint32_t percent = setting("CUDA_STANDIN_BUSY_SCALE", 1) * busy_ns / 10 / lived_us;
    process->utilization = percent < 100 ? percent : 100;
    process->lifetime_us = lived_us;
    process->seen_us = now_us;
    double scale = setting("CUDA_STANDIN_MEMORY_SCALE", 1);
    process->peak_bytes = CONTEXT_BYTES + scale * peak_bytes;
    process->memory_bytes = CONTEXT_BYTES + scale * held_bytes;
    pthread_mutex_unlock(&writing);
}

static void *heartbeat(void *unused)
{
    for (;; usleep(HEARTBEAT_US))
        publish(0);
    return unused;
}

API int cuDevicePrimaryCtxRetain(void **context, int device)
{
    ENTER();
    REQUIRE(device == DEVICE, INVALID_DEVICE);
    if (!process) {
        keeper = driver_lock();
        gpu_settle(gpu, keeper);
        if (!gpu->live_count || setting("CUDA_STANDIN_COMPUTE_MODE", 0) != EXCLUSIVE_PROCESS)
            process = gpu_claim(gpu, keeper);
        if (process) {
            process->slice = slice;
            born_us = process->seen_us;
            publish(0);
        }
        flock(keeper, LOCK_UN); /* the descriptor stays open, and with it the slot's lock */
        REQUIRE(process, DEVICE_UNAVAILABLE);
        pthread_t thread;
        pthread_create(&thread, NULL, heartbeat, NULL);
    }
    *context = process;
    return SUCCESS;
}

API int cuCtxSetCurrent(void *context)
{
    ENTER();
    REQUIRE(!context || context == process, INVALID_CONTEXT);
    current = context;
    return SUCCESS;
}

bool context_is_current(void) { return current; }

uint64_t context_held(void) { return CONTEXT_BYTES + held_bytes; }

void context_hold(int64_t bytes)
{
    held_bytes += bytes;
    peak_bytes = held_bytes > peak_bytes ? held_bytes : peak_bytes;
    publish(0);
}

/* A process has a kernel on the GPU for as long as it locks the byte after the one that keeps it alive. */
static bool kernel_lock(const struct process *owner, int command, short type)
{
    struct flock lock = {.l_type = type, .l_start = (const char *)owner - (char *)state + 1, .l_len = 1};
    return fcntl(keeper, command, &lock) == 0 && lock.l_type != F_UNLCK;
}

static uint64_t now_ns(void) { return monotonic_us() * 1000; }

/* Kernels of different processes take turns, so each is charged its part of the time that really passed. */
void context_spin(uint64_t nanoseconds, uint64_t span[2])
{
    kernel_lock(process, F_OFD_SETLK, F_WRLCK);
    span[0] = span[1] = now_ns();
    while (span[1] - span[0] < nanoseconds) {
        uint64_t left = nanoseconds - (span[1] - span[0]), before = span[1];
        nanosleep(&(struct timespec){.tv_nsec = left < TURN_NS ? left : TURN_NS}, NULL);
        int sharing = 1;
        for (uint32_t i = 0; i < gpu->live_count; i++)
            sharing += gpu->live[i].slice == slice && kernel_lock(&gpu->live[i], F_OFD_GETLK, F_WRLCK);
        span[1] = now_ns();
        publish((span[1] - before) / sharing);
    }
    kernel_lock(process, F_OFD_SETLK, F_UNLCK);
}
