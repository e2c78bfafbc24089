/* The items are laid end to end and cut into jobs of one size, so that many small arrays share a job and a
 * large one is shared among threads. */
#include "engine/fill.h"

#include "base/search.h"
#include "catalog/prefetch.h"
#include "gpu/gpu.h"

#include <sys/mman.h>
#include <unistd.h>

/* A job on a GPU ends with a wait, so it is long. */
enum {
    CPU_JOB_BYTES = 2 << 20,
    DOWNLOAD_JOB_BYTES = 4 << 20,
    UPLOAD_JOB_BYTES = 16 << 20,
    LEAST_JOB_BYTES = 256 << 10,
    WIDEST_ELEMENT_BYTES = 8,
};

struct filling {
    const struct engine *engine;
    struct gpu *target; /* or NULL for the host */
    const struct work_item *wholes;
    const uint64_t *ends; /* of each, rounded up so that no job ends inside an element */
    size_t count;
    uint64_t total_bytes, job_bytes;
};

/* Takes the items from `*offset` on, until `end` or until there is no more room. */
static size_t take_items(const struct filling *filling, uint64_t *offset, uint64_t end,
                         struct work_item items[ENGINE_BATCH_ITEMS])
{
    size_t count = 0;
    for (; *offset < end && count < ENGINE_BATCH_ITEMS; count++) {
        size_t i = find_end_after(filling->ends, filling->count, *offset);
        struct work_item item = filling->wholes[i];
        uint64_t start = i ? filling->ends[i - 1] : 0, stop = min_u64(filling->ends[i], end);
        size_t width = dtype_size(item.array->dtype);
        uint64_t done = (*offset - start) / width;
        item.first += done;
        item.count = min_u64(item.count, (stop - start) / width) - done;
        item.out = (char *)item.out + done * width;
        items[count] = item;
        *offset = stop;
    }
    return count;
}

static void prefetch_ahead(const struct filling *filling, uint64_t offset, uint64_t end,
                           struct read_ahead *ahead)
{
    struct work_item items[ENGINE_BATCH_ITEMS];
    CLEANUP(prefetch_send) struct prefetch prefetch = { 0 };
    if (!read_ahead_advance(ahead, &offset, &end, filling->total_bytes, filling->total_bytes))
        return;
    while (offset < end)
        for (size_t count = take_items(filling, &offset, end, items), i = 0; i < count; i++)
            prefetch_add(&prefetch, items[i].array, items[i].first, items[i].count);
}

static bool run_job(void *context, uint64_t job, struct sweep_worker *worker, struct error *error)
{
    const struct filling *filling = context;
    const struct engine *engine = filling->engine;
    uint64_t offset = job * filling->job_bytes,
             end = min_u64(offset + filling->job_bytes, filling->total_bytes);
    prefetch_ahead(filling, offset, end, &worker->ahead);
    while (offset < end) {
        struct work_item items[ENGINE_BATCH_ITEMS];
        size_t count = take_items(filling, &offset, end, items);
        if (!(filling->target ? gpu_write(filling->target, items, count, engine->settings.device, error)
                              : engine_run(engine, items, count, error)))
            return false;
    }
    return true;
}

static bool run_jobs(struct filling *filling, struct error *error)
{
    const struct engine *engine = filling->engine;
    uint64_t most = filling->target ? UPLOAD_JOB_BYTES : engine->gpu ? DOWNLOAD_JOB_BYTES : CPU_JOB_BYTES;
    uint64_t share =
        divide_up(filling->total_bytes / engine->settings.threads + 1, LEAST_JOB_BYTES) * LEAST_JOB_BYTES;
    filling->job_bytes = min_u64(most, share);
    return !filling->total_bytes ||
           engine_share(engine, divide_up(filling->total_bytes, filling->job_bytes), run_job, filling, error);
}

/* Faulting new memory in by small pages takes longer than filling it. */
static void ask_for_huge_pages(void *out, uint64_t size)
{
    enum { HUGE_PAGE_BYTES = 2 << 20 };
    size_t before = (uintptr_t)out % (size_t)getpagesize();
    if (size >= HUGE_PAGE_BYTES / 2)
        madvise((char *)out - before, before + size, MADV_HUGEPAGE);
}

bool engine_fill(const struct engine *engine, const struct work_item *items, size_t count, int place,
                 struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    uint64_t *ends = arena_array(&scratch, count, sizeof *ends, error);
    struct filling filling = { .engine = engine, .wholes = items, .ends = ends, .count = count };
    if (!ends)
        return false;
    for (size_t i = 0; i < count; i++) {
        uint64_t size = items[i].count * dtype_size(items[i].array->dtype);
        if (place == FILL_HOST)
            ask_for_huge_pages(items[i].out, size);
        ends[i] = filling.total_bytes += divide_up(size, WIDEST_ELEMENT_BYTES) * WIDEST_ELEMENT_BYTES;
    }
    if (place == FILL_HOST)
        return run_jobs(&filling, error);
    if (!(filling.target = engine_open_gpu(engine, (unsigned)place, error)))
        return false;
    bool is_done = gpu_prepare_writes(filling.target, items, count, error) && run_jobs(&filling, error);
    gpu_close(atomic_exchange(&engine->held_gpus[place % ENGINE_HELD_GPUS], filling.target));
    return is_done;
}
