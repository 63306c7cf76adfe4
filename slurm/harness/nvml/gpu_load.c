/* gpu-load: a real process that keeps stand-in GPUs busy, and prints the truth about what it did. */
#define _GNU_SOURCE
#include <err.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

enum { MAX_DEVICES = MAX_GPUS * MAX_SLICES, HEARTBEAT_US = 20000 };

static const char USAGE[] = "usage: gpu-load --seconds S --utilization PCT --memory MIB\n"
                            "                [--memory-utilization PCT] [--gpu N]... [--all]\n"
                            "                [--sm-activity PCT] [--tensor-activity PCT] [--count N]\n";

struct request {
    double seconds, utilization, memory_mib, memory_utilization, sm_activity, tensor_activity, count;
    bool all, some, wanted[MAX_DEVICES];
};

struct device {
    struct gpu *gpu;
    int slice;
    struct process *process;
};

/* Not strtol or sscanf, which a recent glibc binds to versions that the older image lacks. */
static double number(const char *option, const char *text, double most)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= 0 && value <= most))
        errx(2, "--%s takes a number from 0 to %.0f, not '%s'", option, most, text);
    return value;
}

static struct request parse(int argc, char **argv)
{
    static const struct option options[] = {
        {"seconds", required_argument, NULL, 's'}, {"utilization", required_argument, NULL, 'u'},
        {"memory", required_argument, NULL, 'm'},  {"memory-utilization", required_argument, NULL, 'b'},
        {"gpu", required_argument, NULL, 'g'},     {"all", no_argument, NULL, 'a'},
        {"count", required_argument, NULL, 'c'},   {"sm-activity", required_argument, NULL, 'f'},
        {"help", no_argument, NULL, 'h'},          {"tensor-activity", required_argument, NULL, 't'},
        {NULL, 0, NULL, 0},
    };
    struct request request = {.seconds = -1, .utilization = -1, .memory_mib = -1, .sm_activity = -1, .count = -1};
    for (int key, at = 0; (key = getopt_long(argc, argv, "", options, &at)) != -1;) {
        const char *name = options[at].name;
        switch (key) {
        case 's': request.seconds = number(name, optarg, 1e7); break;
        case 'u': request.utilization = number(name, optarg, 100); break;
        case 'm': request.memory_mib = number(name, optarg, 1e7); break;
        case 'b': request.memory_utilization = number(name, optarg, 100); break;
        case 'g': request.some = request.wanted[(int)number(name, optarg, MAX_DEVICES - 1)] = true; break;
        case 'f': request.sm_activity = number(name, optarg, 100); break;
        case 't': request.tensor_activity = number(name, optarg, 100); break;
        case 'c': request.count = number(name, optarg, 1e7); break;
        case 'a': request.all = true; break;
        case 'h': fputs(USAGE, stdout); exit(0);
        default: fputs(USAGE, stderr); exit(2);
        }
    }
    if (optind < argc || request.seconds < 0 || request.utilization < 0 || request.memory_mib < 0) {
        fputs(USAGE, stderr);
        exit(2);
    }
    if (request.sm_activity < 0)
        request.sm_activity = request.utilization;
    request.wanted[0] |= !request.some;
    return request;
}

static const char *uuid_of(struct device device)
{
    return device.slice == WHOLE_GPU ? device.gpu->uuid : device.gpu->slices[device.slice].uuid;
}

/* CUDA's ordinals: the fastest model first, then PCI order. A GPU under MIG gives its first slice. */
static int enumerate(struct driver *driver, struct device *out)
{
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_speed = !order || strcmp(order, "PCI_BUS_ID") != 0;
    for (uint32_t i = 0; i < driver->gpu_count; i++) {
        struct gpu *gpu = &driver->gpus[i];
        uint32_t at = i;
        for (; by_speed && at > 0 && out[at - 1].gpu->speed < gpu->speed; at--)
            out[at] = out[at - 1];
        out[at] = (struct device){gpu, gpu->slice_count ? 0 : WHOLE_GPU, NULL};
    }
    return driver->gpu_count;
}

/* An ordinal, or the start of exactly one UUID. */
static bool lookup(const char *word, const struct device *ordinals, int count, struct device *out)
{
    if (*word && strspn(word, "0123456789") == strlen(word)) {
        double ordinal = strtod(word, NULL);
        if (ordinal < count)
            *out = ordinals[(int)ordinal];
        return ordinal < count;
    }
    int matches = 0;
    for (int i = 0; i < count; i++) {
        for (int slice = WHOLE_GPU; slice < (int)ordinals[i].gpu->slice_count; slice++) {
            struct device device = {ordinals[i].gpu, slice, NULL};
            if (strlen(word) > strlen("GPU-") && strncmp(uuid_of(device), word, strlen(word)) == 0) {
                *out = slice == WHOLE_GPU ? ordinals[i] : device;
                matches++;
            }
        }
    }
    return matches == 1;
}

/* As in CUDA, the list ends at the first entry that names no device. */
static int visible(struct driver *driver, struct device *out)
{
    char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list)
        return enumerate(driver, out);
    struct device ordinals[MAX_GPUS];
    int known = enumerate(driver, ordinals), count = 0;
    while (list && count < MAX_DEVICES && lookup(strsep(&list, ","), ordinals, known, &out[count]))
        count++;
    return count;
}

static int choose(const struct request *request, struct driver *driver, struct device *out)
{
    struct device devices[MAX_DEVICES];
    int count = visible(driver, devices), chosen = 0;
    for (int i = 0; i < MAX_DEVICES; i++) {
        if (request->wanted[i] && i >= count)
            errx(1, "no GPU %d: %d visible", i, count);
        if (!request->wanted[i] && !(request->all && i < count))
            continue;
        if (devices[i].gpu->lost)
            errx(1, "GPU %d is lost", i);
        out[chosen++] = devices[i];
    }
    return chosen;
}

static void print(struct device device, bool ended)
{
    const struct process *process = device.process;
    printf("{\"pid\": %u, \"uuid\": \"%s\", \"start_us\": %" PRIu64 ", \"utilization\": %u, "
           "\"memory_utilization\": %u, \"peak_memory_mib\": %" PRIu64 ", \"milliseconds\": ",
           process->pid, uuid_of(device), process->start_us, process->utilization,
           process->memory_utilization, process->memory_bytes >> 20);
    if (ended)
        printf("%" PRIu64 "}\n", process->lifetime_us / 1000);
    else
        puts("null}");
    fflush(stdout);
}

/* Nothing runs at SIGKILL, so the lifetime so far is always on file. It is written without the lock, so
 * that a suspended job cannot hold up the driver. */
static void stay_busy(const struct device *devices, int count, uint64_t duration_us)
{
    uint64_t began_us = monotonic_us();
    for (uint64_t lived_us = 0; lived_us < duration_us;) {
        usleep(duration_us - lived_us < HEARTBEAT_US ? duration_us - lived_us : HEARTBEAT_US);
        lived_us = monotonic_us() - began_us;
        for (int i = 0; i < count; i++) {
            __atomic_store_n(&devices[i].process->lifetime_us, lived_us, __ATOMIC_RELAXED);
            __atomic_store_n(&devices[i].process->seen_us, began_us + lived_us, __ATOMIC_RELAXED);
        }
    }
}

static int load(struct request request, struct driver *driver)
{
    int keeper = driver ? driver_lock() : -1;
    if (keeper < 0)
        errx(1, "no stand-in GPUs here; set NVML_STANDIN_DIR to their state directory");

    struct device devices[MAX_DEVICES];
    int count = choose(&request, driver, devices);
    for (int i = 0; i < count; i++)
        gpu_settle(devices[i].gpu, keeper); /* before any claim: a descriptor cannot see its own locks */
    for (int i = 0; i < count; i++) {
        struct process *process = devices[i].process = gpu_claim(devices[i].gpu, keeper);
        if (!process)
            errx(1, "%s has too many processes", uuid_of(devices[i]));
        process->slice = devices[i].slice;
        process->utilization = request.utilization;
        process->memory_utilization = request.memory_utilization;
        process->sm_activity = request.sm_activity;
        process->tensor_activity = request.tensor_activity;
        process->memory_bytes = (uint64_t)request.memory_mib << 20;
    }
    flock(keeper, LOCK_UN); /* the descriptor stays open, and with it the slots' locks */

    for (int i = 0; i < count; i++)
        print(devices[i], false);
    uint64_t asked_us = request.seconds * 1e6;
    stay_busy(devices, count, asked_us);
    /* A busy machine wakes it late. Its record has what was asked for, so that tests can be exact. */
    for (int i = 0; i < count; i++)
        __atomic_store_n(&devices[i].process->lifetime_us, asked_us, __ATOMIC_RELAXED);
    for (int i = 0; i < count; i++)
        print(devices[i], true);
    return 0;
}

int main(int argc, char **argv)
{
    struct request request = parse(argc, argv);
    struct driver *driver = driver_attach();
    if (request.count < 0)
        return load(request, driver);
    for (int i = 0, status; i < request.count; i++) {
        pid_t child = fork();
        if (child == 0)
            return load(request, driver);
        if (child < 0 || waitpid(child, &status, 0) < 0)
            err(1, "cannot run process %d", i + 1);
        if (status != 0)
            return 1;
    }
    return 0;
}
