#include "engine/fill.h"

struct filling {
    const struct engine *engine;
    const struct fill *fills;
    const uint64_t *ends; /* of each fill, in chunks */
    size_t count;
};

static bool fill_chunk(void *context, uint64_t chunk, struct sweep_worker *worker, struct error *error)
{
    const struct filling *filling = context;
    size_t low = 0, high = filling->count - 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (filling->ends[middle] > chunk)
            high = middle;
        else
            low = middle + 1;
    }
    const struct fill *fill = &filling->fills[low];
    uint64_t offset = (chunk - (low ? filling->ends[low - 1] : 0)) * SWEEP_BUFFER_BYTES;
    uint64_t size = min_u64(SWEEP_BUFFER_BYTES, array_bytes(fill->array) - offset);
    size_t width = dtype_size(fill->array->dtype);
    (void)worker;
    return filling->engine->backend->run(fill->array, offset / width, size / width,
                                         (char *)fill->out + offset, error) ||
           error_prefix(error, "%s", fill->name);
}

bool engine_fill(const struct engine *engine, const struct fill *fills, size_t count, int place,
                 struct error *error)
{
    if (place != FILL_HOST)
        return error_set(error, ERROR_UNSUPPORTED, "this ckptfs was built without CUDA");
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    uint64_t *ends = arena_array(&scratch, count, sizeof *ends, error), chunks = 0;
    if (!ends)
        return false;
    for (size_t i = 0; i < count; i++)
        ends[i] = chunks += divide_up(array_bytes(fills[i].array), SWEEP_BUFFER_BYTES);
    return !chunks ||
           engine_share(engine, chunks, fill_chunk, &(struct filling){ engine, fills, ends, count }, error);
}
