#include "catalog/sample.h"

#include "base/parallel.h"
#include "catalog/origin.h"
#include "io/advice.h"

#include <string.h>
#include <xxhash.h>

enum { SMALL_ELEMENTS = 1 << 20, RUN_ELEMENTS = 4096, RUNS = 64, START_ELEMENTS = 1024 };

bool array_is_sampled_whole(const struct array *array)
{
    return array->count <= SMALL_ELEMENTS;
}

static const struct array *start_of(const struct array *array, struct arena *arena, struct error *error)
{
    return array_range(array, 0, SHAPE(min_u64(array->count, START_ELEMENTS)), arena, error);
}

struct sampler {
    const struct array *array;
    array_reader *read;
    uint64_t digests[SMALL_ELEMENTS / RUN_ELEMENTS];
};

static bool sample_run(void *context, size_t index, struct error *error)
{
    struct sampler *sampler = context;
    const struct array *array = sampler->array;
    uint64_t run[RUN_ELEMENTS];
    uint64_t first = array_is_sampled_whole(array) ? index * RUN_ELEMENTS
                                                   : (array->count - RUN_ELEMENTS) * index / (RUNS - 1);
    uint64_t count = min_u64(RUN_ELEMENTS, array->count - first);
    if (!sampler->read(array, first, count, run, error))
        return false;
    sampler->digests[index] = XXH3_64bits(run, count * dtype_size(array->dtype));
    return true;
}

/* A compressed item can only be read from its start, so threads would each decode it again. */
static unsigned sampling_threads(const struct array *array, size_t runs)
{
    const struct file *file = runs > 1 && storage_is_slow() ? array_origin_file(array, 0) : NULL;
    return file && !file->set->decoders ? IO_THREADS : 1;
}

bool array_sample(const struct array *array, array_reader *read, uint64_t *digest, struct error *error)
{
    struct sampler sampler = { .array = array, .read = read };
    size_t runs = array_is_sampled_whole(array) ? divide_up(array->count, RUN_ELEMENTS) : RUNS;
    if (!parallel_run(runs, sampling_threads(array, runs), sample_run, &sampler, error))
        return false;
    *digest = XXH3_64bits_withSeed(sampler.digests, runs * sizeof *sampler.digests, array->count);
    return true;
}

bool array_sample_start(const struct array *array, array_reader *read, uint64_t *digest, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    array = start_of(array, &scratch, error);
    return array && array_sample(array, read, digest, error);
}

bool array_samples_match(const struct array *array, const struct array *other, array_reader *read,
                         bool *match, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    uint64_t digest, other_digest;
    *match = false;
    if (!(array = array_cast(array, other->dtype, &scratch, error)))
        return false;
    if (array->dtype != other->dtype || array->count != other->count)
        return true;
    if (!array_sample(array, read, &digest, error) || !array_sample(other, read, &other_digest, error))
        return false;
    *match = digest == other_digest;
    return true;
}

bool array_starts_match(const struct array *array, const struct array *other, array_reader *read, bool *match,
                        struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    array = start_of(array, &scratch, error);
    other = start_of(other, &scratch, error);
    return array && other && array_samples_match(array, other, read, match, error);
}

bool array_fingerprint(const struct array *array, array_reader *read, uint64_t *print, struct error *error)
{
    enum { MOST_ELEMENTS = 64, LEAST_CHANGES = 5 };
    uint8_t bytes[MOST_ELEMENTS * sizeof(uint64_t)];
    size_t count = min_u64(array->count, MOST_ELEMENTS), width = dtype_size(array->dtype), changes = 0;
    if (!read(array, (array->count - count) / 2, count, bytes, error))
        return false;
    for (size_t i = 1; i < count; i++)
        changes += memcmp(bytes + (i - 1) * width, bytes + i * width, width) != 0;
    *print = changes >= LEAST_CHANGES ? XXH3_64bits(bytes, count * width) : 0;
    return true;
}
