#include "check/sources.h"

#include "base/search.h"

static bool visit_box(const struct source_walk *walk, const struct array *view, struct shape box,
                      uint64_t offset)
{
    const uint64_t *strides = view->view.layout->strides.dims;
    uint64_t span = 1;
    unsigned widest = 0;
    for (unsigned d = 0; d < box.rank; d++) {
        span += (box.dims[d] - 1) * strides[d];
        if (box.dims[widest] == 1 || (box.dims[d] > 1 && strides[d] > strides[widest]))
            widest = d;
    }
    uint64_t layers = box.dims[widest], layer_span = span - (layers - 1) * strides[widest];
    if (layers == 1 || strides[widest] <= layer_span + walk->slack_bytes / dtype_size(view->dtype))
        return sources_visit(walk, view->view.source, offset, span);
    box.dims[widest] = 1;
    for (uint64_t layer = 0; layer < layers; layer++)
        if (!visit_box(walk, view, box, offset + layer * strides[widest]))
            return false;
    return true;
}

static bool visit_view(const struct source_walk *walk, const struct array *view, uint64_t first,
                       uint64_t count)
{
    const struct view_layout *layout = view->view.layout;
    if (!layout)
        return sources_visit(walk, view->view.source, view->view.offset + first, count);
    struct shape box = layout->sizes;
    uint64_t inner = shape_strides(&box).dims[0], row = first / inner;
    box.dims[0] = divide_up(first + count, inner) - row;
    return visit_box(walk, view, box, view->view.offset + row * layout->strides.dims[0]);
}

static bool visit_concat(const struct source_walk *walk, const struct array *array, uint64_t first,
                         uint64_t count)
{
    const uint64_t *ends = array->concat.ends;
    uint64_t width = ends[array->concat.count - 1], row = first / width;
    uint64_t rows = divide_up(first + count, width) - row;
    uint64_t column = rows > 1 ? 0 : first % width, end = rows > 1 ? width : column + count;
    for (size_t part = find_end_after(ends, array->concat.count, column); column < end; part++) {
        uint64_t start = part ? ends[part - 1] : 0, step = min_u64(end, ends[part]) - column;
        if (!sources_visit(walk, array->concat.parts[part], row * (ends[part] - start) + column - start,
                           rows * step))
            return false;
        column += step;
    }
    return true;
}

static bool visit_whole(const struct source_walk *walk, const struct array *array)
{
    return !array || sources_visit(walk, array, 0, array->count);
}

bool sources_visit(const struct source_walk *walk, const struct array *array, uint64_t first, uint64_t count)
{
    size_t width = dtype_size(array->dtype);
    if (!count)
        return true;
    switch (array->kind) {
    case ARRAY_MEMORY:
        return true;
    case ARRAY_STORED:
        return walk->visit(walk->context, array->stored.blob, (array->stored.offset + first) * width,
                           count * width, walk->error);
    case ARRAY_DEFERRED:
        array = array->deferred.resolve(array, walk->error);
        return array && sources_visit(walk, array, first, count);
    case ARRAY_VIEW:
        return visit_view(walk, array, first, count);
    case ARRAY_CONCAT:
        return visit_concat(walk, array, first, count);
    case ARRAY_CAST:
    case ARRAY_PLUS_ONE:
    case ARRAY_FLIP:
        return sources_visit(walk, array->map.source, first, count);
    case ARRAY_MEAN:
        for (size_t i = 0; i < array->concat.count; i++)
            if (!sources_visit(walk, array->concat.parts[i], first, count))
                return false;
        return true;
    case ARRAY_FOLD:
        return sources_visit(walk, array->fold->base, first, count) &&
               visit_whole(walk, array->fold->update.down) && visit_whole(walk, array->fold->update.up) &&
               visit_whole(walk, array->fold->update.magnitudes);
    }
    __builtin_unreachable();
}
