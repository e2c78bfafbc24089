#include "catalog/origin.h"

#include "base/search.h"

/* Consecutive elements of another array. */
struct source_run {
    const struct array *array;
    uint64_t first, count;
};

static struct source_run follow_view(const struct array *array, uint64_t first, uint64_t count)
{
    const struct view_layout *layout = array->view.layout;
    if (!layout)
        return (struct source_run){ array->view.source, array->view.offset + first, count };
    unsigned last = layout->sizes.rank - 1;
    uint64_t row = layout->sizes.dims[last];
    struct source_run run = { array->view.source, array->view.offset,
                              layout->strides.dims[last] == 1 ? min_u64(count, row - first % row) : 1 };
    for (unsigned d = layout->sizes.rank; d-- > 0; first /= layout->sizes.dims[d])
        run.first += first % layout->sizes.dims[d] * layout->strides.dims[d];
    return run;
}

static struct source_run follow_concat(const struct array *array, uint64_t first, uint64_t count)
{
    const uint64_t *ends = array->concat.ends;
    uint64_t width = ends[array->concat.count - 1], column = first % width;
    size_t part = find_end_after(ends, array->concat.count, column);
    uint64_t start = part ? ends[part - 1] : 0;
    return (struct source_run){ array->concat.parts[part],
                                first / width * (ends[part] - start) + column - start,
                                min_u64(count, ends[part] - column) };
}

static struct source_run follow(const struct array *array, uint64_t first, uint64_t count)
{
    struct error ignored;
    switch (array->kind) {
    case ARRAY_DEFERRED:
        return (struct source_run){ array->deferred.resolve(array, &ignored), first, count };
    case ARRAY_VIEW:
        return follow_view(array, first, count);
    case ARRAY_CONCAT:
        return follow_concat(array, first, count);
    case ARRAY_CAST:
    case ARRAY_PLUS_ONE:
    case ARRAY_FLIP:
        return (struct source_run){ array->map.source, first, count };
    default:
        return (struct source_run){ NULL, first, count };
    }
}

void array_visit_origins(const struct array *array, uint64_t first, uint64_t count, origin_visitor *visit,
                         void *context)
{
    if (array->kind == ARRAY_STORED) {
        struct error ignored;
        struct blob_place place;
        size_t width = dtype_size(array->dtype);
        if (count &&
            blob_locate(array->stored.blob, (array->stored.offset + first) * width, &place, &ignored))
            visit(context, &place, count * width);
        return;
    }
    while (count) {
        struct source_run run = follow(array, first, count);
        if (run.array)
            array_visit_origins(run.array, run.first, run.count, visit, context);
        first += run.count;
        count -= run.count;
    }
}

const struct file *array_origin_file(const struct array *array, uint64_t index)
{
    struct source_run run = { index < array->count ? array : NULL, index, 1 };
    while (run.array && run.array->kind != ARRAY_STORED)
        run = follow(run.array, run.first, 1);
    return run.array ? run.array->stored.blob->file : NULL;
}

const char *array_origin_path(const struct array *array, uint64_t index)
{
    const struct file *file = array_origin_file(array, index);
    return file ? file->path : NULL;
}
