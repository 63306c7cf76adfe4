#define _GNU_SOURCE
#include "driver.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static struct driver *driver;
static char state_path[PATH_MAX], calls_path[PATH_MAX];

static uint64_t clock_us(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000ull + now.tv_nsec / 1000;
}

uint64_t monotonic_us(void) { return clock_us(CLOCK_MONOTONIC); }

struct driver *driver_attach(void)
{
    const char *directory = getenv("NVML_STANDIN_DIR");
    if (!directory)
        directory = DEFAULT_STATE_DIR;
    snprintf(state_path, sizeof state_path, "%s/state", directory);
    snprintf(calls_path, sizeof calls_path, "%s/calls", directory);

    int fd = open(state_path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    void *mapping = MAP_FAILED;
    if (lseek(fd, 0, SEEK_END) == sizeof *driver)
        mapping = mmap(NULL, sizeof *driver, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (mapping == MAP_FAILED)
        return NULL;
    /* An earlier mapping is left in place, since a hung thread may still be reading it. */
    return driver = mapping;
}

int driver_lock(void)
{
    int lock = open(state_path, O_RDWR | O_CLOEXEC);
    while (lock >= 0 && flock(lock, LOCK_EX) != 0)
        continue; /* interrupted by a signal */
    return lock;
}

void driver_unlock(int lock)
{
    /* Closing is not enough: another thread may have forked meanwhile. */
    flock(lock, LOCK_UN);
    close(lock);
}

void driver_log(const char *function)
{
    int fd = driver->logs_calls ? open(calls_path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
    if (fd >= 0) {
        dprintf(fd, "%s\n", function);
        close(fd);
    }
}

static struct flock slot_lock(const struct process *slot)
{
    return (struct flock){.l_type = F_WRLCK, .l_start = (const char *)slot - (char *)driver, .l_len = 1};
}

/* The kernel drops a slot's lock however its process dies, and a lock is seen from any PID namespace. */
static bool has_ended(const struct process *process, int lock)
{
    if (process->kind != REAL)
        return process->kind == ENDED;
    struct flock probe = slot_lock(process);
    return fcntl(lock, F_OFD_GETLK, &probe) == 0 && probe.l_type == F_UNLCK;
}

static uint64_t load_mw(const struct gpu *gpu, const struct process *process)
{
    if (process->utilization > 100 || gpu->limit_mw < gpu->idle_mw)
        return 0;
    return (uint64_t)(gpu->limit_mw - gpu->idle_mw) * (100 * process->utilization + process->hundredths) / 10000;
}

static uint64_t load_mj(const struct gpu *gpu, const struct process *process)
{
    uint64_t lifetime_us = process->lifetime_us;
    if (process->kind == RUNNING)
        lifetime_us += monotonic_us() - process->seen_us;
    return load_mw(gpu, process) * (lifetime_us / 1000) / 1000;
}

static void add_work(struct work *work, const struct process *process, uint64_t until_us)
{
    work->sm += process->sm_activity * (until_us - process->began_us);
    if (process->utilization <= 100)
        work->busy += (100 * process->utilization + process->hundredths) * (until_us - process->began_us) / 100;
    work->tensor += process->tensor_activity * (until_us - process->began_us);
}

/* A sample may have seen it alive after its last heartbeat, and a counter never goes back. */
static void keep_work(struct gpu *gpu, const struct process *process)
{
    uint64_t until_us = process->seen_us > gpu->sampled_us ? process->seen_us : gpu->sampled_us;
    add_work(&gpu->work[0], process, until_us);
    if (process->slice >= 0 && process->slice < MAX_SLICES)
        add_work(&gpu->work[process->slice + 1], process, until_us);
}

static void drop_record(struct gpu *gpu, uint32_t position)
{
    struct process *record = &gpu->finished[position];
    memmove(record, record + 1, (--gpu->finished_count - position) * sizeof *record);
}

static void keep_record(struct gpu *gpu, const struct process *process)
{
    for (uint32_t i = gpu->finished_count; i-- > 0;)
        if (gpu->finished[i].pid == process->pid)
            drop_record(gpu, i);
    if (gpu->finished_count == MAX_FINISHED)
        drop_record(gpu, 0);
    gpu->finished[gpu->finished_count++] = *process;
}

static int by_exit(const void *a, const void *b)
{
    const struct process *left = *(struct process *const *)a, *right = *(struct process *const *)b;
    return (left->seen_us > right->seen_us) - (left->seen_us < right->seen_us);
}

void gpu_settle(struct gpu *gpu, int lock)
{
    struct process *ended[MAX_LIVE];
    size_t count = 0;
    for (uint32_t i = 0; i < gpu->live_count; i++)
        if (has_ended(&gpu->live[i], lock))
            ended[count++] = &gpu->live[i];
    qsort(ended, count, sizeof *ended, by_exit);

    for (size_t i = 0; i < count; i++) {
        if (!gpu->energy_frozen)
            gpu->energy_mj += load_mj(gpu, ended[i]);
        keep_work(gpu, ended[i]);
        if (ended[i]->recorded && ended[i]->seen_us > gpu->cleared_us)
            keep_record(gpu, ended[i]);
        ended[i]->kind = FREE;
    }
    while (gpu->live_count && gpu->live[gpu->live_count - 1].kind == FREE)
        gpu->live_count--;
}

struct process *gpu_claim(struct gpu *gpu, int keeper)
{
    for (uint32_t i = 0; i < MAX_LIVE; i++) {
        struct process *slot = &gpu->live[i];
        struct flock claim = slot_lock(slot);
        if (slot->kind != FREE || fcntl(keeper, F_OFD_SETLK, &claim) != 0)
            continue;
        if (i >= gpu->live_count)
            gpu->live_count = i + 1;
        *slot = (struct process){
            .kind = REAL,
            .pid = getpid(),
            .recorded = gpu->accounting,
            .start_us = clock_us(CLOCK_REALTIME),
            .seen_us = monotonic_us(),
        };
        slot->began_us = slot->seen_us;
        return slot;
    }
    return NULL;
}

uint32_t gpu_power_mw(const struct gpu *gpu)
{
    uint64_t power = gpu->idle_mw;
    for (uint32_t i = 0; i < gpu->live_count; i++)
        if (gpu->live[i].kind != FREE)
            power += load_mw(gpu, &gpu->live[i]);
    return power;
}

uint64_t gpu_energy_mj(const struct gpu *gpu)
{
    uint64_t energy = gpu->energy_mj;
    if (gpu->energy_frozen)
        return energy;
    energy += gpu->idle_mw * ((monotonic_us() - gpu->since_us) / 1000) / 1000;
    for (uint32_t i = 0; i < gpu->live_count; i++)
        if (gpu->live[i].kind != FREE)
            energy += load_mj(gpu, &gpu->live[i]);
    return energy;
}

struct work gpu_work(struct gpu *gpu, int slice, uint64_t now_us)
{
    struct work work = gpu->work[slice + 1];
    for (uint32_t i = 0; i < gpu->live_count; i++)
        if (gpu->live[i].kind != FREE && (slice == WHOLE_GPU || gpu->live[i].slice == slice))
            add_work(&work, &gpu->live[i], now_us);
    gpu->sampled_us = now_us;
    return work;
}
