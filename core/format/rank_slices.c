#include "format/rank_slices.h"

#include "base/parallel.h"
#include "base/text.h"
#include "catalog/sample.h"
#include "container/torch_tensor.h"
#include "format/replicas.h"

#include <string.h>

/* Expert ranks repeat the whole of the dense model, and a few tensors vouch for a file. */
enum { COPIES_COMPARED_PER_FILE = 4 };

enum join join_for(const struct join_rule *rules, const char *name)
{
    while (rules->pattern && !text_match(name, rules->pattern, NULL))
        rules++;
    return rules->join;
}

void joiner_destroy(struct joiner *joiner)
{
    arena_destroy(&joiner->scratch);
}

const struct array *joiner_read_tensor(struct joiner *joiner, const char *name, const struct value *value)
{
    struct loader *loader = joiner->loader;

    if (!name)
        return error_null(loader->error, ERROR_CORRUPT, "a tensor's name is not text");
    const struct array *array = format_plain_tensor(loader, value);
    if (!array)
        error_prefix(loader->error, "%s", name);
    return array;
}

bool joiner_add(struct joiner *joiner, struct sliced_state *state, const char *name, struct rank_slice slice)
{
    struct arena *scratch = &joiner->scratch;
    struct error *error = joiner->loader->error;
    if (!name || !slice.values)
        return false;
    if (!format_check_pieces(++joiner->pieces, error))
        return false;
    struct sliced_tensor *tensor = map_get(&state->by_name, name);
    if (!tensor && (!(tensor = arena_new(scratch, struct sliced_tensor, error)) ||
                    !(tensor->name = arena_string(scratch, name, strlen(name), error)) ||
                    !map_put(&state->by_name, scratch, tensor->name, tensor, error) ||
                    !vector_push(scratch, &state->tensors, tensor, error)))
        return false;
    return vector_push(scratch, &tensor->slices, slice, error);
}

static bool keep_evidence(struct joiner *joiner, struct repeat repeat)
{
    return replicas_add(joiner->loader,
                        (struct replica){ repeat.name, repeat.first.values, repeat.second.values, false });
}

bool joiner_expect_equal(struct joiner *joiner, struct repeat repeat)
{
    return keep_evidence(joiner, repeat) &&
           vector_push(&joiner->scratch, &joiner->repeats, repeat, joiner->loader->error);
}

static bool expect_copy(struct joiner *joiner, struct repeat repeat)
{
    struct error *error = joiner->loader->error;
    unsigned *count =
        map_ensure(&joiner->comparisons, &joiner->scratch, repeat.second.path, sizeof *count, error);
    if (!count)
        return false;
    return (*count)++ < COPIES_COMPARED_PER_FILE ? joiner_expect_equal(joiner, repeat)
                                                 : keep_evidence(joiner, repeat);
}

/* Gives one slice for each rank, all of one shape. */
static const struct rank_slice *order_slices(struct joiner *joiner, const struct sliced_tensor *tensor,
                                             uint64_t ranks)
{
    struct error *error = joiner->loader->error;
    const struct rank_slice *first = tensor->slices.items;
    struct rank_slice *ordered = arena_array(&joiner->scratch, ranks, sizeof *ordered, error);
    if (!ordered)
        return NULL;
    vector_each (slice, &tensor->slices) {
        const struct array *values = slice->values;
        if (values->dtype != first->values->dtype || !shape_equals(&values->shape, &first->values->shape))
            return error_null(error, ERROR_CORRUPT, "has another shape or type in %s than in %s", slice->path,
                              first->path);
        if (!ordered[slice->rank].values)
            ordered[slice->rank] = *slice;
        else if (!expect_copy(joiner, (struct repeat){ tensor->name, ordered[slice->rank], *slice }))
            return NULL;
    }
    for (uint64_t rank = 0; rank < ranks; rank++)
        if (!ordered[rank].values)
            return error_null(error, ERROR_INCOMPLETE, "no file has slice %" PRIu64 " of its %" PRIu64, rank,
                              ranks);
    return ordered;
}

static const struct array *concatenate(struct joiner *joiner, const struct rank_slice *slices, enum join join,
                                       uint64_t ranks)
{
    struct loader *loader = joiner->loader;
    uint64_t halves = join == JOIN_GATED_ROWS ? 2 : 1, rows = slices[0].values->shape.dims[0];
    const struct array **parts = arena_array(&joiner->scratch, halves * ranks, sizeof *parts, loader->error);
    if (!parts)
        return NULL;
    if (rows % halves)
        return error_null(loader->error, ERROR_CORRUPT, "has an odd number of rows for a gate and its input");
    for (uint64_t half = 0; half < halves; half++)
        for (uint64_t rank = 0; rank < ranks; rank++)
            parts[half * ranks + rank] = array_slice(slices[rank].values, 0, half * rows / halves,
                                                     rows / halves, loader->arena, loader->error);
    return array_concat(parts, halves * ranks, join == JOIN_COLUMNS, loader->arena, loader->error);
}

const struct array *joiner_join(struct joiner *joiner, const struct sliced_tensor *tensor, enum join join,
                                uint64_t ranks)
{
    const struct rank_slice *slices = order_slices(joiner, tensor, ranks);
    if (!slices || ranks == 1)
        return slices ? slices[0].values : NULL;
    if (join == JOIN_UNKNOWN)
        return error_null(joiner->loader->error, ERROR_UNSUPPORTED,
                          "the files do not say how it was cut over %" PRIu64
                          " ranks, and ckptfs has no rule for its name",
                          ranks);
    if (join != JOIN_REPLICAS)
        return concatenate(joiner, slices, join, ranks);
    for (uint64_t rank = 1; rank < ranks; rank++)
        if (!joiner_expect_equal(joiner, (struct repeat){ tensor->name, slices[0], slices[rank] }))
            return NULL;
    return slices[0].values;
}

static bool check_repeat(void *context, size_t index, struct error *error)
{
    const struct joiner *joiner = context;
    const struct repeat *repeat = &joiner->repeats.items[index];
    const struct array *first = repeat->first.values, *second = repeat->second.values;
    bool is_equal = shape_equals(&first->shape, &second->shape);
    if (is_equal && !array_starts_match(first, second, joiner->loader->read, &is_equal, error))
        return false;
    if (is_equal)
        return true;
    error_set(error, ERROR_CORRUPT, "%s: its copy of %s differs from that in %s", repeat->second.path,
              repeat->name, repeat->first.path);
    return error_hint(error, "Check that both files are from the same run and step.");
}

bool joiner_check_repeats(struct joiner *joiner)
{
    return parallel_run(joiner->repeats.count, IO_THREADS, check_repeat, joiner, joiner->loader->error);
}
