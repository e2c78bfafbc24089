#include "catalog/sample.h"

#include "catalog/prefetch.h"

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

static size_t count_runs(const struct array *array)
{
    return array_is_sampled_whole(array) ? divide_up(array->count, RUN_ELEMENTS) : RUNS;
}

struct run {
    uint64_t first, count;
};

static struct run run_at(const struct array *array, size_t index)
{
    uint64_t first = array_is_sampled_whole(array) ? index * RUN_ELEMENTS
                                                   : (array->count - RUN_ELEMENTS) * index / (RUNS - 1);
    return (struct run){ first, min_u64(RUN_ELEMENTS, array->count - first) };
}

static void prefetch_sample(struct prefetch *prefetch, const struct array *array)
{
    for (size_t i = 0; i < count_runs(array); i++)
        prefetch_add(prefetch, array, run_at(array, i).first, run_at(array, i).count);
}

static bool hash_sample(const struct array *array, array_reader *read, uint64_t *digest, struct error *error)
{
    uint64_t elements[RUN_ELEMENTS];
    *digest = array->count;
    for (size_t i = 0; i < count_runs(array); i++) {
        struct run run = run_at(array, i);
        if (!read(array, run.first, run.count, elements, error))
            return false;
        *digest = XXH3_64bits_withSeed(elements, run.count * dtype_size(array->dtype), *digest);
    }
    return true;
}

bool array_sample(const struct array *array, array_reader *read, uint64_t *digest, struct error *error)
{
    struct prefetch prefetch = { 0 };
    prefetch_sample(&prefetch, array);
    prefetch_send(&prefetch);
    return hash_sample(array, read, digest, error);
}

bool array_sample_start(const struct array *array, array_reader *read, uint64_t *digest, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    array = start_of(array, &scratch, error);
    return array && array_sample(array, read, digest, error);
}

/* Leaves the pair with just what is to be sampled, in one type, or else with no arrays. */
static bool prepare(struct array_pair *pair, enum sample_size size, struct arena *arena, struct error *error)
{
    if (size == SAMPLE_START && !((pair->array = start_of(pair->array, arena, error)) &&
                                  (pair->other = start_of(pair->other, arena, error))))
        return false;
    if (!(pair->array = array_cast(pair->array, pair->other->dtype, arena, error)))
        return false;
    if (pair->array->dtype != pair->other->dtype || pair->array->count != pair->other->count)
        pair->array = pair->other = NULL;
    return true;
}

bool array_pairs_compare(const array_pair_list *pairs, enum sample_size size, array_reader *read,
                         struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    array_pair_list sampled = { 0 };
    vector_each (pair, pairs)
        if (!vector_push(&scratch, &sampled, *pair, error) ||
            !prepare(&sampled.items[sampled.count - 1], size, &scratch, error))
            return false;
    struct prefetch prefetch = { 0 };
    vector_each (pair, &sampled)
        if (pair->array) {
            prefetch_sample(&prefetch, pair->array);
            prefetch_sample(&prefetch, pair->other);
        }
    prefetch_send(&prefetch);
    vector_each (pair, &sampled) {
        uint64_t digest = 0, other_digest = 0;
        if (pair->array && !(hash_sample(pair->array, read, &digest, error) &&
                             hash_sample(pair->other, read, &other_digest, error)))
            return false;
        pairs->items[pair - sampled.items].match = pair->array && digest == other_digest;
    }
    return true;
}

static bool compare_one(struct array_pair pair, enum sample_size size, array_reader *read, bool *match,
                        struct error *error)
{
    bool is_compared = array_pairs_compare(&(array_pair_list){ &pair, 1, 1 }, size, read, error);
    *match = pair.match;
    return is_compared;
}

bool array_samples_match(const struct array *array, const struct array *other, array_reader *read,
                         bool *match, struct error *error)
{
    return compare_one((struct array_pair){ .array = array, .other = other }, SAMPLE_SPREAD, read, match,
                       error);
}

bool array_starts_match(const struct array *array, const struct array *other, array_reader *read, bool *match,
                        struct error *error)
{
    return compare_one((struct array_pair){ .array = array, .other = other }, SAMPLE_START, read, match,
                       error);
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
