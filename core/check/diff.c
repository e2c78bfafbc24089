/* Pairs two models' tensors by name, and measures each pair. */
#include "check/comparison.h"

#include "check/elements.h"
#include "check/spans.h"
#include "container/json.h"
#include "gpu/gpu.h"
#include "handle.h"

struct comparison {
    const struct model *first, *second;
    struct arena *arena;
    pair_list pairs;
    struct change *changes; /* one for each span, so that they add up in a fixed order */
    struct progress progress;
};

static bool list_pairs(struct comparison *comparison, struct error *error)
{
    const struct catalog *first = comparison->first->served, *second = comparison->second->served;
    vector_each (tensor, &first->tensors) {
        const struct tensor *other = catalog_find(second, (*tensor)->name);
        struct pair pair = { .name = (*tensor)->name,
                             .first = (*tensor)->values,
                             .second = other ? other->values : NULL };
        pair.is_measured = other && shape_equals(&pair.first->shape, &pair.second->shape) &&
                           elements_parts(pair.first->dtype) == elements_parts(pair.second->dtype);
        if (!vector_push(comparison->arena, &comparison->pairs, pair, error))
            return false;
    }
    vector_each (tensor, &second->tensors) {
        struct pair pair = { .name = (*tensor)->name, .second = (*tensor)->values };
        if (!catalog_find(first, pair.name) &&
            !vector_push(comparison->arena, &comparison->pairs, pair, error))
            return false;
    }
    return true;
}

static bool measure_on_cpu(const struct pair *pair, uint64_t at, uint64_t end, char *buffer,
                           struct change *change, struct error *error)
{
    struct operand a = { pair->first->dtype, buffer }, b = { pair->second->dtype, buffer + BLOCK_BYTES };
    for (uint64_t count; at < end; at += count) {
        count = min_u64(block_elements(a.dtype, b.dtype), end - at);
        if (!cpu_read(pair->first, at, count, buffer, error) ||
            !cpu_read(pair->second, at, count, buffer + BLOCK_BYTES, error))
            return error_prefix(error, "%s", pair->name);
        change_measure(change, a, b, count);
    }
    return true;
}

_Static_assert(SPAN_ELEMENTS / TILE_ELEMENTS * sizeof(struct tile_sums) <=
                   SWEEP_BUFFER_BYTES - 2 * BLOCK_BYTES,
               "a span's sums fit beside two blocks");

/* A GPU sums the whole tiles. The CPU takes those that fp32 cannot hold, and whatever is left. */
static bool measure_span(void *context, const struct span *span, struct error *error)
{
    struct comparison *comparison = context;
    const struct pair *pair = &comparison->pairs.items[span->array];
    const struct engine *engine = &comparison->first->engine;
    struct tile_sums *sums = (struct tile_sums *)(span->buffer + 2 * BLOCK_BYTES);
    uint64_t at = span->first, tiles = (span->end - at) / TILE_ELEMENTS;
    struct change change = { 0 };
    span_prefetch(span, pair->first);
    span_prefetch(span, pair->second);
    if (engine->gpu && tiles &&
        gpu_sum_tiles(engine->gpu, (const struct array *[]){ pair->first, pair->second }, at, tiles, sums))
        for (uint64_t i = 0; i < tiles; i++, at += TILE_ELEMENTS)
            if (!change_add_tile(&change, &sums[i]) &&
                !measure_on_cpu(pair, at, at + TILE_ELEMENTS, span->buffer, &change, error))
                return false;
    if (!measure_on_cpu(pair, at, span->end, span->buffer, &change, error))
        return false;
    progress_advance(&comparison->progress, (span->end - span->first) * (dtype_size(pair->first->dtype) +
                                                                         dtype_size(pair->second->dtype)));
    comparison->changes[span->number] = change;
    return true;
}

static bool measure_pairs(struct comparison *comparison, struct error *error)
{
    struct span_plan plan = { 0 };
    vector_each (pair, &comparison->pairs) {
        if (pair->is_measured)
            comparison->progress.total_bytes += array_bytes(pair->first) + array_bytes(pair->second);
        if (!span_plan_add(&plan, pair->is_measured ? pair->first->count : 0, comparison->arena, error))
            return false;
    }
    if (!(comparison->changes = arena_array(comparison->arena, plan.total, sizeof(struct change), error)) ||
        !span_plan_run(&plan, &comparison->first->engine, measure_span, comparison, error))
        return false;
    uint64_t span = 0;
    for (size_t i = 0; i < plan.ends.count; i++)
        for (; span < plan.ends.items[i]; span++)
            change_add(&comparison->pairs.items[i].change, &comparison->changes[span]);
    return true;
}

char *ckptfs_diff(struct ckptfs *first, struct ckptfs *second, struct ckptfs_error *error)
{
    CLEANUP(arena_destroy) struct arena arena = { 0 };
    CLEANUP(json_free) cJSON *report = cJSON_CreateObject();
    struct error failure = { 0 };
    struct comparison comparison = {
        .first = &first->model,
        .second = &second->model,
        .arena = &arena,
        .progress = { .listener = first->options.on_progress, .context = first->options.progress_context },
    };
    bool is_done = ((comparison.first->served && comparison.second->served) ||
                    error_set(&failure, ERROR_USAGE, "a run that is served lazily cannot be compared")) &&
                   list_pairs(&comparison, &failure) && measure_pairs(&comparison, &failure) &&
                   diff_report(&comparison.pairs, report, &failure);
    return handle_publish_json(is_done ? report : NULL, &failure, error);
}
