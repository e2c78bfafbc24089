/* The public interface to tensors. */
#include "ckptfs_tensors.h"

#include "engine/fill.h"
#include "handle.h"

#include <string.h>

_Static_assert((int)CKPTFS_MAX_DIMENSIONS == MAX_DIMENSIONS && (int)CKPTFS_HOST == FILL_HOST,
               "the public constants are the library's own");

static const struct catalog *served_by(const struct ckptfs *checkpoint, struct error *error)
{
    return checkpoint->model.served
               ? checkpoint->model.served
               : error_null(error, ERROR_USAGE, "a run that is served lazily has no tensors of its own");
}

static struct ckptfs_tensor describe(const struct tensor *tensor)
{
    const struct array *values = tensor->values;
    struct ckptfs_tensor described = { .name = tensor->name,
                                       .dtype = dtype_name(values->dtype, SPELLING_SAFETENSORS),
                                       .torch_dtype = dtype_name(values->dtype, SPELLING_TORCH),
                                       .tied_to = tensor->tied_to,
                                       .element_bytes = dtype_size(values->dtype),
                                       .rank = values->shape.rank };
    memcpy(described.shape, values->shape.dims, described.rank * sizeof *described.shape);
    return described;
}

struct ckptfs_tensor *ckptfs_list_tensors(const struct ckptfs *checkpoint, size_t *count,
                                          struct ckptfs_error *error)
{
    struct error failure = { 0 };
    const struct catalog *served = served_by(checkpoint, &failure);
    if (!served) {
        handle_publish(&failure, error);
        return NULL;
    }
    *count = served->tensors.count;
    struct ckptfs_tensor *list = handle_allocate(max_u64(*count, 1) * sizeof *list, error);
    for (size_t i = 0; list && i < *count; i++)
        list[i] = describe(served->tensors.items[i]);
    return list;
}

static const struct array *convert(const struct array *values, const char *name, struct arena *arena,
                                   struct error *error)
{
    enum dtype dtype = name ? dtype_parse(name, SPELLING_SAFETENSORS) : values->dtype;
    if (dtype == values->dtype)
        return values;
    if (!dtype_is_castable(dtype) || !dtype_is_castable(values->dtype))
        return error_null(error, ERROR_USAGE, "is %s, which cannot be read as %.40s",
                          dtype_name(values->dtype, SPELLING_SAFETENSORS), name);
    /* Widening changed no value, so it can be skipped. */
    bool was_widened = values->kind == ARRAY_CAST && values->dtype == DTYPE_F32;
    return array_cast(was_widened ? values->map.source : values, dtype, arena, error);
}

static const struct array *cut(const struct array *values, const struct ckptfs_slice *slice,
                               struct arena *arena, struct error *error)
{
    const struct shape whole = slice->is_flat ? *SHAPE(values->count) : values->shape;
    struct shape shape = whole, strides = shape_strides(&whole);
    uint64_t offset = 0;
    if (slice->range_count > whole.rank)
        return error_null(error, ERROR_USAGE, "its shape %s does not take %u ranges", shape_text(&whole).text,
                          slice->range_count);
    for (unsigned d = 0; d < slice->range_count; d++) {
        const struct ckptfs_range *range = &slice->ranges[d];
        uint64_t size = whole.dims[d], step = range->count > 1 && range->step ? range->step : 1;
        if (range->count ? range->start >= size || range->count - 1 > (size - 1 - range->start) / step
                         : range->start > size)
            return error_null(error, ERROR_USAGE,
                              "its shape %s has no %" PRIu64 " indices from %" PRIu64 ", %" PRIu64
                              " apart, in dimension %u",
                              shape_text(&whole).text, range->count, range->start, step, d);
        offset += range->start * strides.dims[d];
        shape.dims[d] = range->count;
        strides.dims[d] *= step;
    }
    return array_view(values, &shape, &strides, offset, arena, error);
}

static bool check_memory(const struct array *array, const struct ckptfs_slice *slice, struct error *error)
{
    if (array_bytes(array) != slice->out_bytes)
        return error_set(error, ERROR_USAGE, "the slice %s has %" PRIu64 " bytes, but its memory has %zu",
                         shape_text(&array->shape).text, array_bytes(array), slice->out_bytes);
    return !slice->out_bytes || (slice->out && (uintptr_t)slice->out % dtype_size(array->dtype) == 0) ||
           error_set(error, ERROR_USAGE, "the slice's memory is NULL, or is not aligned for its type");
}

static bool plan_fill(const struct catalog *served, const struct ckptfs_slice *slice, struct work_item *fill,
                      struct arena *arena, struct error *error)
{
    const struct tensor *tensor = slice->name ? catalog_find(served, slice->name) : NULL;
    if (!tensor)
        return error_set(error, ERROR_USAGE, "no tensor is named '%.300s'", slice->name ? slice->name : "");
    const struct array *array = convert(tensor->values, slice->dtype, arena, error);
    if (!array || !(array = cut(array, slice, arena, error)) || !check_memory(array, slice, error))
        return error_prefix(error, "%s", tensor->name);
    *fill = work_item_whole(array, tensor->name, slice->out);
    return true;
}

static bool read_slices(const struct ckptfs *checkpoint, const struct ckptfs_slice *slices, size_t count,
                        int place, struct error *error)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    const struct catalog *served = served_by(checkpoint, error);
    struct work_item *fills = served ? arena_array(&scratch, count, sizeof *fills, error) : NULL;
    if (!fills)
        return false;
    if (place < CKPTFS_HOST)
        return error_set(error, ERROR_USAGE, "no GPU has the index %d", place);
    for (size_t i = 0; i < count; i++)
        if (!plan_fill(served, &slices[i], &fills[i], &scratch, error))
            return false;
    return engine_fill(&checkpoint->model.engine, fills, count, place, error);
}

bool ckptfs_read_slices(const struct ckptfs *checkpoint, const struct ckptfs_slice *slices, size_t count,
                        int place, struct ckptfs_error *error)
{
    struct error failure = { 0 };
    return read_slices(checkpoint, slices, count, place, &failure) || handle_publish(&failure, error);
}
