#include "check/spans.h"

#include "base/search.h"
#include "catalog/prefetch.h"

bool span_plan_add(struct span_plan *plan, uint64_t count, struct arena *arena, struct error *error)
{
    plan->total += divide_up(count, SPAN_ELEMENTS);
    return vector_push(arena, &plan->counts, count, error) &&
           vector_push(arena, &plan->ends, plan->total, error);
}

struct span_run {
    const struct span_plan *plan;
    span_job *job;
    void *context;
};

static bool run_span(void *context, uint64_t number, struct sweep_worker *worker, struct error *error)
{
    const struct span_run *run = context;
    const struct span_plan *plan = run->plan;
    size_t array = find_end_after(plan->ends.items, plan->ends.count, number);
    uint64_t first = (number - (array ? plan->ends.items[array - 1] : 0)) * SPAN_ELEMENTS;
    struct span span = { array, number, first, min_u64(first + SPAN_ELEMENTS, plan->counts.items[array]),
                         worker->buffer };
    return run->job(run->context, &span, error);
}

bool span_plan_run(const struct span_plan *plan, const struct engine *engine, span_job *job, void *context,
                   struct error *error)
{
    return engine_share(engine, plan->total, run_span, &(struct span_run){ plan, job, context }, error);
}

void span_prefetch(const struct span *span, const struct array *array)
{
    uint64_t first = span->first ? span->end : 0;
    CLEANUP(prefetch_send) struct prefetch prefetch = { 0 };

    prefetch_add(&prefetch, array, first, min_u64(span->end + SPAN_ELEMENTS, array->count) - first);
}

uint64_t block_elements(enum dtype dtype, enum dtype other)
{
    return BLOCK_BYTES / max_u64(dtype_size(dtype), dtype_size(other));
}
