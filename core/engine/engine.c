#include "engine/engine.h"

#include <stdatomic.h>
#include <string.h>

enum { AHEAD_BYTES = 16 << 20, AHEAD_STEP_BYTES = 4 << 20 };

static const struct extent *find_extent(const struct node *file, uint64_t offset)
{
    size_t low = 0, high = file->extents.count - 1;
    while (low < high) {
        size_t middle = high - (high - low) / 2;
        if (file->extents.items[middle].offset <= offset)
            low = middle;
        else
            high = middle - 1;
    }
    return &file->extents.items[low];
}

/* A range may start or end inside an element, which then passes through a buffer of its own. */
static bool read_array_bytes(const struct backend *backend, const struct array *array, uint64_t offset,
                             size_t size, char *out, struct error *error)
{
    size_t width = dtype_size(array->dtype);
    for (size_t step; size; offset += step, out += step, size -= step) {
        size_t skipped = offset % width;
        if (!skipped && size >= width) {
            step = size - size % width;
            if (!backend->run(array, offset / width, step / width, out, error))
                return false;
            continue;
        }
        char element[sizeof(uint64_t)];
        if (!backend->run(array, offset / width, 1, element, error))
            return false;
        step = min_u64(size, width - skipped);
        memcpy(out, element + skipped, step);
    }
    return true;
}

/* With `out` NULL, only prefetches. */
static bool read_extents(const struct engine *engine, const struct node *file, uint64_t offset, uint64_t end,
                         char *out, struct error *error)
{
    for (const struct extent *extent = find_extent(file, offset); offset < end; extent++) {
        const struct array *array = extent->array;
        uint64_t inside = offset - extent->offset, size = min_u64(end - offset, array_bytes(array) - inside);
        size_t width = dtype_size(array->dtype);
        if (!out)
            engine->backend->prefetch(array, inside / width, size / width);
        else if (read_array_bytes(engine->backend, array, inside, size, out, error))
            out += size;
        else
            return extent->tensor_name && error_prefix(error, "%s", extent->tensor_name);
        offset += size;
    }
    return true;
}

/* A tensor's pieces lie all over many files, so the kernel's own read-ahead cannot follow a reader of the
 * merged file. This asks for the sources of what a sequential reader will want next. */
static void look_ahead(const struct engine *engine, const struct node *file, uint64_t offset, uint64_t end,
                       struct read_ahead *ahead)
{
    uint64_t expected = atomic_exchange(&ahead->expected, end);
    /* The kernel's requests overtake one another, so near is as good as exact. */
    if (offset == 0 || offset > expected + AHEAD_STEP_BYTES || expected > offset + AHEAD_STEP_BYTES)
        return;
    uint64_t until = ahead->requested_until, wanted = min_u64(end + AHEAD_BYTES, file->size);
    uint64_t from = until >= end && until <= wanted + AHEAD_STEP_BYTES ? until : end;
    if (from < wanted && (wanted - from >= AHEAD_STEP_BYTES || wanted == file->size) &&
        atomic_compare_exchange_strong(&ahead->requested_until, &until, wanted))
        read_extents(engine, file, from, wanted, NULL, NULL);
}

bool engine_read(const struct engine *engine, const struct node *file, uint64_t offset, size_t size,
                 void *out, struct read_ahead *ahead, struct error *error)
{
    if (!size)
        return true;
    if (ahead)
        look_ahead(engine, file, offset, offset + size, ahead);
    return read_extents(engine, file, offset, offset + size, out, error);
}
