/* Memory, modules and kernels. Every handle, name and address is checked. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { MAX_BLOCKS = 16, PAGE_BYTES = 2 << 20, PARAMETERS = 2 };

#define ENTER_CONTEXT()                                                                                     \
    ENTER();                                                                                                \
    REQUIRE(context_is_current(), INVALID_CONTEXT)

/* Addresses lie far above 32 bits, so that one that was cut short names nothing. */
static const uint64_t FIRST_ADDRESS = 0x7f00ull << 32, STRIDE = 1ull << 40;

static struct block {
    char *data; /* untouched pages cost nothing */
    uint64_t bytes;
} blocks[MAX_BLOCKS];

static struct module {
    char entry[TEXT];
} module;
static char function; /* its address is the handle */
static struct launch {
    bool queued;
    uint64_t nanoseconds, address;
} launch;
static int sticky_error;

static uint64_t in_pages(uint64_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

static char *resolve(uint64_t address, uint64_t bytes)
{
    uint64_t place = (address - FIRST_ADDRESS) / STRIDE, offset = (address - FIRST_ADDRESS) % STRIDE;
    return place < MAX_BLOCKS && offset + bytes <= blocks[place].bytes ? blocks[place].data + offset : NULL;
}

/* A kernel runs only when something waits for it, so a caller that never does gets no work done. */
static int drain(void)
{
    if (launch.queued && !sticky_error) {
        uint64_t span[2];
        char *out = resolve(launch.address, sizeof span);
        context_spin(launch.nanoseconds, span);
        if (out && launch.address % sizeof *span == 0)
            memcpy(out, span, sizeof span);
        else
            sticky_error = ILLEGAL_ADDRESS;
    }
    launch.queued = false;
    return sticky_error;
}

API int cuMemAlloc_v2(uint64_t *address, size_t bytes)
{
    ENTER_CONTEXT();
    REQUIRE(address && bytes, INVALID_VALUE);
    REQUIRE(context_held() + bytes <= total_bytes(), OUT_OF_MEMORY);
    for (int place = 0; place < MAX_BLOCKS; place++) {
        if (blocks[place].data)
            continue;
        REQUIRE(blocks[place].data = calloc(bytes, 1), OUT_OF_MEMORY);
        blocks[place].bytes = bytes;
        context_hold(in_pages(bytes));
        *address = FIRST_ADDRESS + place * STRIDE;
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

API int cuMemFree_v2(uint64_t address)
{
    ENTER_CONTEXT();
    REQUIRE(resolve(address, 1) && (address - FIRST_ADDRESS) % STRIDE == 0, INVALID_VALUE);
    int code = drain();
    struct block *block = &blocks[(address - FIRST_ADDRESS) / STRIDE];
    context_hold(-(int64_t)in_pages(block->bytes));
    free(block->data);
    *block = (struct block){NULL, 0};
    return code;
}

API int cuMemcpyDtoH_v2(void *host, uint64_t address, size_t bytes)
{
    ENTER_CONTEXT();
    REQUIRE(host && resolve(address, bytes), INVALID_VALUE);
    REQUIRE(drain() == SUCCESS, sticky_error);
    memcpy(host, resolve(address, bytes), bytes);
    return SUCCESS;
}

API int cuModuleLoadData(void **out, const void *image)
{
    ENTER_CONTEXT();
    REQUIRE(out && image, INVALID_VALUE);
    const char *text = image, *name = strstr(text, ".entry ");
    REQUIRE(strncmp(text + strspn(text, " \n"), ".version ", strlen(".version ")) == 0, INVALID_PTX);
    REQUIRE(name && strstr(text, ".target sm_") && strstr(text, ".address_size 64"), INVALID_PTX);
    name += strlen(".entry ");
    size_t length = strcspn(name, "( \n");
    int parameters = 0;
    for (const char *at = name; (at = strstr(at + 1, ".param .u64 ")) && at < strchr(name, ')');)
        parameters++;
    REQUIRE(length < TEXT && parameters == PARAMETERS, INVALID_PTX);
    module = (struct module){""};
    memcpy(module.entry, name, length);
    *out = &module;
    return SUCCESS;
}

API int cuModuleGetFunction(void **out, void *from, const char *name)
{
    ENTER_CONTEXT();
    REQUIRE(out && name, INVALID_VALUE);
    REQUIRE(from == &module, INVALID_HANDLE);
    REQUIRE(strcmp(name, module.entry) == 0, NOT_FOUND);
    *out = &function;
    return SUCCESS;
}

API int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                       unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,
                       void **parameters, void **extra)
{
    ENTER_CONTEXT();
    REQUIRE(kernel == &function && !stream, INVALID_HANDLE);
    REQUIRE(grid_x && grid_y && grid_z && block_x && block_y && block_z, INVALID_VALUE);
    REQUIRE((uint64_t)block_x * block_y * block_z <= 1024 && shared_bytes <= 48 << 10, INVALID_VALUE);
    REQUIRE(parameters && parameters[0] && parameters[1] && !extra, INVALID_VALUE);
    REQUIRE(drain() == SUCCESS, sticky_error);
    launch = (struct launch){true, *(uint64_t *)parameters[0], *(uint64_t *)parameters[1]};
    return SUCCESS;
}

API int cuCtxSynchronize(void)
{
    ENTER_CONTEXT();
    return drain();
}
