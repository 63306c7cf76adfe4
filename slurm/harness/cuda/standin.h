/* A stand-in libcuda: as much of the driver API as the selftest calls, on the stand-in NVML's GPUs.
 * It runs no PTX. Every kernel is taken to spin for its first parameter's nanoseconds, and to store its
 * start and end at its second.
 *
 * These variables make it misbehave:
 *   CUDA_STANDIN_FAIL=function:code   the function answers that code, or with -1 never returns
 *   CUDA_STANDIN_BUSY_SCALE=0.5       NVML is told of that much of the real busy time
 *   CUDA_STANDIN_MEMORY_SCALE=2       and of that much of the real allocations
 *   CUDA_STANDIN_COMPUTE_MODE=3       the GPU takes one process at a time
 *   CUDA_STANDIN_OTHER_GPU=1          CUDA_VISIBLE_DEVICES is taken to name the next GPU */
#ifndef STANDIN_H
#define STANDIN_H

#include <stddef.h>

#include "driver.h"

#define API __attribute__((visibility("default")))

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
};
enum { EXCLUSIVE_PROCESS = 3, DEVICE = 0 };

/* The one device that a process sees: the first that CUDA_VISIBLE_DEVICES names. */
extern struct gpu *gpu;
extern struct driver *state;
extern int slice;

double setting(const char *name, double otherwise);
uint64_t total_bytes(void);

/* The injected fault, or NOT_INITIALIZED, or SUCCESS. */
int enter(const char *function);

#define REQUIRE(condition, code)                                                                            \
    do {                                                                                                    \
        if (!(condition))                                                                                   \
            return code;                                                                                    \
    } while (0)
#define ENTER()                                                                                             \
    int entered = enter(__func__);                                                                          \
    REQUIRE(entered == SUCCESS, entered)

/* context.c */
bool context_is_current(void);
void context_hold(int64_t bytes);
uint64_t context_held(void);
void context_spin(uint64_t nanoseconds, uint64_t span[2]);

#endif
