#include "engine/engine.h"

#include "catalog/prefetch.h"
#include "engine/prebuild.h"
#include "gpu/gpu.h"
#include "io/advice.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    AHEAD_BYTES = 32 << 20,
    AHEAD_STEP_BYTES = 4 << 20,
    SEQUENTIAL_BYTES = 1 << 20,
    SCATTERED_READ_BYTES = 64 << 10,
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

struct file_part file_part_at(const struct node *file, uint64_t offset, uint64_t end)
{
    const struct extent *extent = find_extent(file, offset);
    uint64_t start = offset - extent->offset,
             stop = min_u64(end - extent->offset, array_bytes(extent->array));
    size_t width = dtype_size(extent->array->dtype);
    struct work_item item = { extent->array, start / width, divide_up(stop, width) - start / width, NULL,
                              extent->tensor_name };
    return (struct file_part){ item, start % width, stop - start };
}

static bool is_mere_copy(const struct work_item *items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (items[i].array->kind != ARRAY_MEMORY && items[i].array->kind != ARRAY_STORED)
            return false;
    return true;
}

bool engine_run(const struct engine *engine, const struct work_item *items, size_t count, struct error *error)
{
    if (engine->gpu && !is_mere_copy(items, count) && gpu_read(engine->gpu, items, count))
        return true;
    for (const struct work_item *item = items; item < items + count; item++)
        if (!cpu_read(item->array, item->first, item->count, item->out, error))
            return work_item_blame(item, error);
    return true;
}

/* A range may start or end inside an element, which then passes through a buffer of its own. */
static bool read_part_of_element(const struct file_part *part, void *out, struct error *error)
{
    char element[sizeof(uint64_t)];
    if (!cpu_read(part->item.array, part->item.first, 1, element, error))
        return work_item_blame(&part->item, error);
    memcpy(out, element + part->skipped, part->size);
    return true;
}

static bool read_extents(const struct engine *engine, const struct node *file, uint64_t offset, uint64_t end,
                         char *out, struct error *error)
{
    struct work_item items[ENGINE_BATCH_ITEMS];
    size_t count = 0;
    while (offset < end) {
        struct file_part part = file_part_at(file, offset, end);
        size_t width = dtype_size(part.item.array->dtype);
        if (part.skipped || part.size < width) {
            part.size = min_u64(part.size, width - part.skipped);
            if (!read_part_of_element(&part, out, error))
                return false;
        } else {
            part.item.count = part.size / width;
            part.item.out = out;
            part.size = part.item.count * width;
            items[count++] = part.item;
        }
        out += part.size;
        offset += part.size;
        if (count == COUNT_OF(items) || offset == end) {
            if (!engine_run(engine, items, count, error))
                return false;
            count = 0;
        }
    }
    return true;
}

static void prefetch_extents(const struct node *file, uint64_t offset, uint64_t end)
{
    CLEANUP(prefetch_send) struct prefetch prefetch = { 0 };
    for (struct file_part part; offset < end; offset += part.size) {
        part = file_part_at(file, offset, end);
        prefetch_add(&prefetch, part.item.array, part.item.first, part.item.count);
    }
}

static bool build_range(const void *engine, const struct node *file, uint64_t offset, size_t size, void *out,
                        struct error *error)
{
    return read_extents(engine, file, offset, offset + size, out, error);
}

bool engine_start(struct engine *engine, const struct engine_settings *settings, struct error *error)
{
    *engine = (struct engine){ .settings = *settings,
                               .held_gpus = calloc(ENGINE_HELD_GPUS, sizeof *engine->held_gpus),
                               .prebuilder = prebuilder_new(build_range, engine, settings->threads, error) };
    if (!engine->held_gpus || !engine->prebuilder)
        return error_no_memory(error);
    return settings->device != ENGINE_CUDA ||
           (engine->gpu = engine_open_gpu(engine, settings->cuda_index, error));
}

void engine_stop(struct engine *engine)
{
    prebuilder_free(engine->prebuilder);
    gpu_close(engine->gpu);
    for (size_t i = 0; engine->held_gpus && i < ENGINE_HELD_GPUS; i++)
        gpu_close(engine->held_gpus[i]);
    free(engine->held_gpus);
}

struct gpu *engine_open_gpu(const struct engine *engine, unsigned index, struct error *error)
{
    return gpu_open(
        &(struct gpu_settings){ index, engine->settings.threads, engine->settings.gpu_memory_bytes }, error);
}

const char *engine_device_name(const struct engine *engine)
{
    return engine->gpu ? gpu_name(engine->gpu) : "cpu";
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

bool read_ahead_advance(struct read_ahead *ahead, uint64_t *start, uint64_t *end, uint64_t window,
                        uint64_t limit)
{
    window = min_u64(window, AHEAD_BYTES);
    uint64_t until = ahead->requested_until, wanted = min_u64(*end + window, limit);
    bool goes_on = until >= *start && until <= wanted + AHEAD_STEP_BYTES;
    /* Few large steps let more pieces be joined. */
    if (!storage_is_slow() || (goes_on && until >= min_u64(*end + window / 2, limit)))
        return false;
    *start = goes_on ? until : *start;
    *end = wanted;
    return atomic_compare_exchange_strong(&ahead->requested_until, &until, wanted);
}

bool engine_read(const struct engine *engine, const struct node *file, uint64_t offset, size_t size,
                 void *out, struct read_ahead *ahead, struct error *error)
{
    uint64_t end = offset + size;
    bool is_small = size <= SMALL_READ_BYTES;
    bool is_in_run = size && ahead && is_sequential(ahead, offset, size);
    if (is_in_run && is_small && !ahead->has_large_reads)
        prebuilder_request(engine->prebuilder, file, end);
    /* The longer the run, the further it will go. A lone read's own pieces are still fetched side by side. */
    uint64_t from = offset, to = end;
    if (is_in_run ? read_ahead_advance(ahead, &from, &to, 4 * ahead->run_bytes, file->size)
                  : size >= SCATTERED_READ_BYTES)
        prefetch_extents(file, from, to);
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
