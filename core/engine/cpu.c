/* The CPU back end: evaluates an array by recursion, reading straight into the output where it can. */
#include "engine/cpu.h"

#include "engine/cast.h"
#include "engine/element.h"

#include <string.h>

bool cpu_convert(void *out, enum dtype to, const void *in, enum dtype from, size_t count, struct error *error)
{
    if (to == from) {
        memcpy(out, in, count * dtype_size(to));
        return true;
    }
    if (cast_elements(cast_best_kernels(), out, to, in, from, count))
        return true;
    error_set(error, ERROR_UNSUPPORTED, "has a value that is too large for fp16");
    return error_hint(error, "Use --dtype bf16 or --dtype fp32.");
}

HOLDS_BLOCK static bool read_cast(const struct array *array, uint64_t first, uint64_t count, char *out,
                                  struct error *error)
{
    CPU_BLOCK(block);
    const struct array *source = array->map.source;
    for (uint64_t done = 0, step; done < count; done += step) {
        step = min_u64(count - done, sizeof block / dtype_size(source->dtype));
        if (!cpu_read(source, first + done, step, block, error) ||
            !cpu_convert(out + done * dtype_size(array->dtype), array->dtype, block, source->dtype, step,
                         error))
            return false;
    }
    return true;
}

static bool read_flipped(const struct array *array, uint64_t first, uint64_t count, uint8_t *out,
                         struct error *error)
{
    size_t size = dtype_size(array->dtype);
    if (!cpu_read(array->map.source, first, count, out, error))
        return false;
    for (uint64_t i = 0; i < count * size; i++)
        out[i] ^= (uint8_t)(array->map.flipped_bits >> 8 * (i % size));
    return true;
}

static bool read_plus_one(const struct array *array, uint64_t first, uint64_t count, loose_u32 *out,
                          struct error *error)
{
    if (!cpu_read(array->map.source, first, count, out, error))
        return false;
    for (uint64_t i = 0; i < count; i++)
        out[i] = element_plus_one(out[i]);
    return true;
}

bool cpu_read(const struct array *array, uint64_t first, uint64_t count, void *out, struct error *error)
{
    size_t size = dtype_size(array->dtype);
    if (!count)
        return true;
    switch (array->kind) {
    case ARRAY_MEMORY:
        memcpy(out, (const char *)array->memory + first * size, count * size);
        return true;
    case ARRAY_STORED:
        return blob_read(array->stored.blob, (array->stored.offset + first) * size, count * size, out, error);
    case ARRAY_DEFERRED:
        array = array->deferred.resolve(array, error);
        return array && cpu_read(array, first, count, out, error);
    case ARRAY_VIEW:
        return cpu_read_view(array, first, count, out, error);
    case ARRAY_CONCAT:
        return cpu_read_concat(array, first, count, out, error);
    case ARRAY_CAST:
        return read_cast(array, first, count, out, error);
    case ARRAY_PLUS_ONE:
        return read_plus_one(array, first, count, out, error);
    case ARRAY_MEAN:
        return cpu_read_mean(array, first, count, out, error);
    case ARRAY_FLIP:
        return read_flipped(array, first, count, out, error);
    case ARRAY_FOLD:
        return cpu_read_fold(array, first, count, out, error);
    }
    __builtin_unreachable();
}
