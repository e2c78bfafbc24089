#include "engine/engine.h"

#include "engine/prebuild.h"

#include <stdatomic.h>
#include <string.h>

enum {
    AHEAD_BYTES = 16 << 20,
    AHEAD_STEP_BYTES = 4 << 20,
    SEQUENTIAL_BYTES = 1 << 20,
    SMALL_READ_BYTES = 256 << 10
};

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

static bool build_range(const void *engine, const struct node *file, uint64_t offset, size_t size, void *out,
                        struct error *error)
{
    return read_extents(engine, file, offset, offset + size, out, error);
}

bool engine_start(struct engine *engine, const struct engine_settings *settings, struct error *error)
{
    unsigned threads = settings->threads;
    *engine = (struct engine){ .backend = &cpu_backend,
                               .threads = threads,
                               .prebuilder = prebuilder_new(build_range, engine, threads, error) };
    return engine->prebuilder != NULL;
}

void engine_stop(struct engine *engine)
{
    prebuilder_free(engine->prebuilder);
}

/* A reader has shown itself sequential after a few requests that follow one another. The kernel's requests
 * overtake each other, so near is as good as exact. */
static bool is_sequential(struct read_ahead *ahead, uint64_t offset, size_t size)
{
    uint64_t expected = atomic_exchange(&ahead->expected, offset + size),
             slack = min_u64(8 * size, AHEAD_STEP_BYTES);
    if (offset <= expected + slack && expected <= offset + slack)
        return atomic_fetch_add(&ahead->run_bytes, size) + size > SEQUENTIAL_BYTES;
    ahead->run_bytes = 0;
    return false;
}

/* A tensor's pieces lie all over many files, so the kernel's own read-ahead cannot follow a reader of the
 * merged file. This asks for the sources of what comes after `end`, the further the longer the run. */
static void prefetch_sources(const struct engine *engine, const struct node *file, uint64_t end,
                             struct read_ahead *ahead)
{
    uint64_t window = min_u64(2 * ahead->run_bytes, AHEAD_BYTES), until = ahead->requested_until;
    uint64_t wanted = min_u64(end + window, file->size);
    uint64_t from = until >= end && until <= wanted + AHEAD_STEP_BYTES ? until : end;
    if (from < wanted && (wanted - from >= window / 4 || wanted == file->size) &&
        atomic_compare_exchange_strong(&ahead->requested_until, &until, wanted))
        read_extents(engine, file, from, wanted, NULL, NULL);
}

bool engine_read(const struct engine *engine, const struct node *file, uint64_t offset, size_t size,
                 void *out, struct read_ahead *ahead, struct error *error)
{
    uint64_t end = offset + size;
    bool is_small = size <= SMALL_READ_BYTES;
    if (size && ahead && is_sequential(ahead, offset, size)) {
        if (is_small && !ahead->has_large_reads)
            prebuilder_request(engine->prebuilder, file, end);
        prefetch_sources(engine, file, end, ahead);
    }
    if (ahead && !is_small)
        ahead->has_large_reads = true;
    if (!is_small)
        return read_extents(engine, file, offset, end, out, error);
    for (size_t step; offset < end; offset += step, out = (char *)out + step) {
        step = min_u64(end - offset, PREBUILD_CHUNK_BYTES - offset % PREBUILD_CHUNK_BYTES);
        if (!prebuilder_take(engine->prebuilder, file, offset, step, out) &&
            !read_extents(engine, file, offset, offset + step, out, error))
            return false;
    }
    return true;
}
