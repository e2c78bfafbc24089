/* Reads every subject: seeks NaN and Inf in it, and compares its copies with it. */
#include "check/verification.h"

#include "catalog/origin.h"
#include "check/elements.h"
#include "check/spans.h"
#include "engine/cast.h"
#include "gpu/gpu.h"

#include <math.h>
#include <string.h>

struct block {
    uint64_t first, count;
    char *values, *copy, *rounded;
};

static void tally_one(struct tally *tally, uint64_t index)
{
    if (!tally->count++)
        tally->first = index;
}

static void tally_merge(struct verification *verification, struct tally *total, struct tally part)
{
    pthread_mutex_lock(&verification->tally_lock);
    if (part.count)
        total->first = total->count ? min_u64(total->first, part.first) : part.first;
    total->count += part.count;
    pthread_mutex_unlock(&verification->tally_lock);
}

static void scan_block(struct verification *verification, struct subject *subject, const struct block *block)
{
    enum dtype dtype = subject->values->dtype;
    struct tally nans = { 0 }, infinities = { 0 };
    unsigned parts = elements_parts(dtype);
    if (!elements_may_be_special(dtype, block->values, block->count))
        return;
    for (size_t i = 0; i < block->count * parts; i++) {
        double value = elements_value(dtype, block->values, i);
        if (!isfinite(value))
            tally_one(isnan(value) ? &nans : &infinities, block->first + i / parts);
    }
    tally_merge(verification, &subject->nans, nans);
    tally_merge(verification, &subject->infinities, infinities);
}

/* Devices round a NaN to different bits, and the scan reports it anyway. */
static bool are_both_nan(enum dtype dtype, const char *bytes, const char *other)
{
    return isnan(elements_value(dtype, bytes, 0)) && isnan(elements_value(dtype, other, 0));
}

static struct tally compare_block(enum dtype from, enum dtype to, const struct block *block)
{
    const char *expected = from == to ? block->values : block->rounded;
    size_t width = dtype_size(to);
    struct tally differing = { 0 };
    if (from != to && !(dtype_is_castable(from) && dtype_is_castable(to)))
        return (struct tally){ block->count, block->first };
    if (from != to)
        cast_elements(cast_best_kernels(), block->rounded, to, block->values, from, block->count);
    if (memcmp(expected, block->copy, block->count * width) == 0)
        return differing;
    for (size_t i = 0; i < block->count; i++)
        if (memcmp(expected + i * width, block->copy + i * width, width) != 0 &&
            !are_both_nan(to, expected + i * width, block->copy + i * width))
            tally_one(&differing, block->first + i);
    return differing;
}

static bool read_block(struct verification *verification, const char *name, const struct array *array,
                       const struct block *block, char *out)
{
    struct error error = { 0 };
    bool is_read = cpu_read(array, block->first, block->count, out, &error);
    if (!is_read)
        findings_add_error(&verification->findings, &error, array_origin_path(array, block->first), name);
    progress_advance(&verification->progress, block->count * dtype_size(array->dtype));
    return is_read;
}

static bool check_block(struct verification *verification, struct subject *subject, const struct block *block)
{
    if (!read_block(verification, subject->name, subject->values, block, block->values))
        return false;
    if (subject->is_scanned)
        scan_block(verification, subject, block);
    vector_each (copy, &subject->copies) {
        if (!read_block(verification, copy->name, copy->values, block, block->copy))
            return false;
        struct tally differing = compare_block(subject->values->dtype, copy->values->dtype, block);
        if (differing.count)
            tally_merge(verification, &copy->differing, differing);
    }
    return true;
}

/* A GPU only tells that a span has nothing to report, as nearly all have. The CPU describes the others. */
static bool is_confirmed_by_gpu(struct verification *verification, const struct subject *subject,
                                const struct span *span)
{
    struct gpu *gpu = verification->model->engine.gpu;
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct error ignored;
    size_t count = subject->copies.count, element_bytes = dtype_size(subject->values->dtype);
    const struct array **copies = gpu ? arena_array(&scratch, count, sizeof *copies, &ignored) : NULL;
    if (!copies)
        return false;
    for (size_t i = 0; i < count; i++) {
        copies[i] = subject->copies.items[i].values;
        element_bytes += dtype_size(copies[i]->dtype);
    }
    struct gpu_survey survey = { subject->values, subject->is_scanned, copies, count };
    if (!gpu_confirm(gpu, &survey, span->first, span->end - span->first))
        return false;
    progress_advance(&verification->progress, (span->end - span->first) * element_bytes);
    return true;
}

static bool check_span(void *context, const struct span *span, struct error *error)
{
    struct verification *verification = context;
    struct subject *subject = verification->subjects.items[span->array];
    struct block block = { span->first, 0, span->buffer, span->buffer + BLOCK_BYTES,
                           span->buffer + 2 * BLOCK_BYTES };
    uint64_t room = block_elements(subject->values->dtype, subject->values->dtype);
    (void)error;
    span_prefetch(span, subject->values);
    vector_each (copy, &subject->copies) {
        span_prefetch(span, copy->values);
        room = min_u64(room, block_elements(subject->values->dtype, copy->values->dtype));
    }
    struct blob_watcher watcher = { checksums_see, &verification->checksums };
    blob_watch(&watcher);
    bool goes_on = !is_confirmed_by_gpu(verification, subject, span);
    for (; goes_on && block.first < span->end; block.first += block.count) {
        block.count = min_u64(room, span->end - block.first);
        goes_on = check_block(verification, subject, &block);
    }
    blob_watch(NULL);
    return true;
}

static const char *path_of(const struct array *array, uint64_t index)
{
    const char *path = array_origin_path(array, index);
    return path ? path : "the checkpoint";
}

static struct shape_text position_of(const struct array *array, uint64_t index)
{
    struct shape position = array->shape;
    for (unsigned d = position.rank; d-- > 0; index /= array->shape.dims[d])
        position.dims[d] = index % array->shape.dims[d];
    return shape_text(&position);
}

static void report_special(struct findings *findings, const struct subject *subject, bool is_nan)
{
    struct tally tally = is_nan ? subject->nans : subject->infinities;
    if (!tally.count)
        return;
    bool is_warning = !is_nan && subject->may_be_infinite;
    struct finding finding = { is_warning ? SEVERITY_WARNING : SEVERITY_FINDING, is_nan ? "nan" : "inf",
                               path_of(subject->values, tally.first), subject->name, NULL };
    findings_add(findings, finding, "%s: %s%s%s is %s in %" PRIu64 " of %" PRIu64 " values, first at %s%s",
                 finding.file, subject->moment ? subject->moment : "", subject->moment ? " of " : "",
                 subject->name, is_nan ? "NaN" : "infinite", tally.count, subject->values->count,
                 position_of(subject->values, tally.first).text,
                 is_warning ? "; a buffer such as a mask may be so by design" : "");
}

static void report_copy(struct findings *findings, const struct subject *subject, const struct copy *copy)
{
    static const struct {
        const char *kind, *relation;
    } wordings[COPY_KIND_COUNT] = {
        [COPY_WORKING] = { "working-copy", "the rounded master of" },
        [COPY_REPLICA] = { "replica", "the replica of" },
        [COPY_TIE] = { "tie", "its apparent tie" },
    };
    struct tally tally = copy->differing;
    if (!tally.count)
        return;
    struct finding finding = { copy->severity, wordings[copy->kind].kind, path_of(copy->values, tally.first),
                               copy->name, NULL };
    findings_add(findings, finding, "%s: %s differs in %" PRIu64 " of %" PRIu64 " values from %s %s in %s%s",
                 finding.file, copy->name, tally.count, copy->values->count, wordings[copy->kind].relation,
                 subject->name, path_of(subject->values, tally.first),
                 copy->severity == SEVERITY_WARNING ? "; a buffer may do so by design" : "");
}

bool verification_check_values(struct verification *verification, struct error *error)
{
    struct span_plan plan = { 0 };
    uint64_t bytes = 0;
    vector_each (subject, &verification->subjects) {
        bytes += array_bytes((*subject)->values);
        vector_each (copy, &(*subject)->copies)
            bytes += array_bytes(copy->values);
        if (!span_plan_add(&plan, (*subject)->values->count, &verification->arena, error))
            return false;
    }
    verification->progress.total_bytes = max_u64(bytes, verification->checksums.pending_bytes);
    if (!span_plan_run(&plan, &verification->model->engine, check_span, verification, error))
        return false;
    vector_each (subject, &verification->subjects) {
        report_special(&verification->findings, *subject, true);
        report_special(&verification->findings, *subject, false);
        vector_each (copy, &(*subject)->copies)
            report_copy(&verification->findings, *subject, copy);
    }
    return true;
}
