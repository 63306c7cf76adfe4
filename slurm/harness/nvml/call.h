/* What every NVML function does first: the call log, injected faults, the handle and the lock. */
#ifndef CALL_H
#define CALL_H

#include <stddef.h>

#include "driver.h"

#define API __attribute__((visibility("default")))

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    FUNCTION_NOT_FOUND = 13,
    GPU_IS_LOST = 15,
    UNKNOWN = 999,
};

/* Opaque to the caller, and never 0. */
typedef uintptr_t handle;
static inline handle handle_of(uint32_t index, int slice) { return ((handle)index + 1) << 8 | (slice + 1); }

static inline uint32_t gpu_instance(int slice) { return slice + 1; }

struct call {
    int code, lock;
    struct driver *driver;
    struct gpu *gpu;     /* for a slice, its parent */
    struct slice *slice; /* NULL for a whole GPU */
};

enum target { SYSTEM, GPU, GPU_OR_SLICE };

/* NULL before the first init. */
struct driver *call_driver(void);

struct call call_begin(const char *function, enum target target, handle device);
void call_end(struct call *call);

/* Declares `call`, which holds the lock until the function returns, or returns the error. */
#define BEGIN_AS(function, target, device)                                                  \
    __attribute__((cleanup(call_end))) struct call call = call_begin(function, target, device); \
    if (call.code != SUCCESS)                                                               \
    return call.code
#define BEGIN(target, device) BEGIN_AS(__func__, target, device)

#define ANSWER(out, value) (*(out) = (value), SUCCESS)
#define ANSWER_IF(supported, out, value) ((supported) ? ANSWER(out, value) : NOT_SUPPORTED)

#endif
