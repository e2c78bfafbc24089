#include "device_memory.h"

#include "check.h"

#include <string.h>

enum { GUARD_BYTES = 256, GUARD = 0xA5 };

/* Copies the whole allocation to `image`, or from it. */
static void exchange(const struct device_memory *memory, char *image, bool is_upload)
{
    size_t size = memory->size + 2 * GUARD_BYTES;
    struct gpu_stream *stream;
    void *previous, *pinned;
    CHECK(!gpu_runtime.enter(memory->index, &previous));
    CHECK(!gpu_runtime.pin(size, &pinned) && !gpu_runtime.new_stream(&stream));
    if (is_upload)
        CHECK(!gpu_runtime.upload(stream, memory->whole, memcpy(pinned, image, size), size));
    else
        CHECK(!gpu_runtime.download(stream, pinned, memory->whole, size));
    CHECK(!gpu_runtime.wait_for_stream(stream));
    memcpy(image, pinned, size);
    gpu_runtime.free_stream(stream);
    gpu_runtime.unpin(pinned);
    gpu_runtime.leave(previous);
}

static char *guards_around(size_t size)
{
    char *image = malloc(size + 2 * GUARD_BYTES);
    CHECK(image);
    return memset(image, GUARD, size + 2 * GUARD_BYTES);
}

struct device_memory device_memory_new(unsigned index, size_t size, size_t shift)
{
    struct device_memory memory = { .index = index, .size = size };
    void *previous;
    CHECK(!gpu_runtime.enter(index, &previous));
    CHECK(!gpu_runtime.allocate(size + 2 * GUARD_BYTES, &memory.whole));
    gpu_runtime.leave(previous);
    memory.start =
        (void *)(uintptr_t)(memory.whole + GUARD_BYTES + shift); /* NOLINT(performance-no-int-to-ptr) */
    char *image = guards_around(size);
    exchange(&memory, image, true);
    free(image);
    return memory;
}

bool device_memory_equals(const struct device_memory *memory, const void *bytes)
{
    char *expected = guards_around(memory->size), *found = guards_around(memory->size);
    memcpy(expected + ((uintptr_t)memory->start - memory->whole), bytes, memory->size);
    exchange(memory, found, false);
    bool is_equal = memcmp(expected, found, memory->size + 2 * GUARD_BYTES) == 0;
    free(expected);
    free(found);
    return is_equal;
}

void device_memory_free(const struct device_memory *memory)
{
    void *previous;
    CHECK(!gpu_runtime.enter(memory->index, &previous));
    gpu_runtime.deallocate(memory->whole);
    gpu_runtime.leave(previous);
}
