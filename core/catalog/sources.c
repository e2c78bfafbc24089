#include "catalog/sources.h"

#include "catalog/pieces.h"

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
    if (!view->view.layout)
        return sources_visit(walk, view->view.source, view->view.offset + first, count);
    for (uint64_t done = 0; done < count;) {
        struct view_box box = view_next_box(view, first + done, count - done);
        if (!visit_box(walk, view, box.sizes, box.offset))
            return false;
        done += shape_count(&box.sizes);
    }
    return true;
}

static bool visit_piece(void *walk, const struct concat_piece *piece)
{
    return sources_visit(walk, piece->part, piece->first, piece->rows * piece->width);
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
        if (walk->visit_archived && array->deferred.archive)
            return walk->visit_archived(walk->context, array, first, count);
        array = array->deferred.resolve(array, walk->error);
        return array && sources_visit(walk, array, first, count);
    case ARRAY_VIEW:
        return visit_view(walk, array, first, count);
    case ARRAY_CONCAT:
        return concat_visit(array, first, count, visit_piece, (void *)walk);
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
