#include "catalog/origin.h"

#include "base/search.h"

struct element {
    const struct array *array; /* NULL if it has no single source */
    uint64_t index;
};

static struct element follow_view(const struct array *array, uint64_t index)
{
    const struct view_layout *layout = array->view.layout;
    struct element source = { array->view.source, array->view.offset + (layout ? 0 : index) };
    for (unsigned d = layout ? layout->sizes.rank : 0; d-- > 0; index /= layout->sizes.dims[d])
        source.index += index % layout->sizes.dims[d] * layout->strides.dims[d];
    return source;
}

static struct element follow_concat(const struct array *array, uint64_t index)
{
    const uint64_t *ends = array->concat.ends;
    uint64_t width = ends[array->concat.count - 1], column = index % width;
    size_t part = find_end_after(ends, array->concat.count, column);
    uint64_t start = part ? ends[part - 1] : 0;
    return (struct element){ array->concat.parts[part],
                             index / width * (ends[part] - start) + column - start };
}

static struct element follow(const struct array *array, uint64_t index)
{
    struct error ignored;
    switch (array->kind) {
    case ARRAY_DEFERRED:
        return (struct element){ array->deferred.resolve(array, &ignored), index };
    case ARRAY_VIEW:
        return follow_view(array, index);
    case ARRAY_CONCAT:
        return follow_concat(array, index);
    case ARRAY_CAST:
    case ARRAY_PLUS_ONE:
    case ARRAY_FLIP:
        return (struct element){ array->map.source, index };
    default:
        return (struct element){ NULL, index };
    }
}

const struct file *array_origin_file(const struct array *array, uint64_t index)
{
    struct element element = { index < array->count ? array : NULL, index };
    while (element.array && element.array->kind != ARRAY_STORED)
        element = follow(element.array, element.index);
    return element.array ? element.array->stored.blob->file : NULL;
}

const char *array_origin_path(const struct array *array, uint64_t index)
{
    const struct file *file = array_origin_file(array, index);
    return file ? file->path : NULL;
}
