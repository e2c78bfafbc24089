#include "catalog/array.h"

/* The engine recurses with a buffer on the stack at each level. */
enum { MAX_DEPTH = 24 };
/* These bound the memory that one read of a fold needs. */
enum { MAX_FOLD_RANK = 8192, MAX_FOLD_MAGNITUDES = 1 << 20 };

static struct array *new_array(enum array_kind kind, enum dtype dtype, const struct shape *shape,
                               unsigned depth, struct arena *arena, struct error *error)
{
    struct array array = {
        .kind = kind, .dtype = dtype, .depth = depth, .count = shape_count(shape), .shape = *shape
    };
    if (array.count > MAX_ELEMENTS)
        return error_null(error, ERROR_CORRUPT, "has the impossible shape %s", shape_text(shape).text);
    if (depth > MAX_DEPTH)
        return error_null(error, ERROR_UNSUPPORTED, "is cut up more than %d times over", MAX_DEPTH);
    return arena_copy(arena, &array, sizeof array, error);
}

const struct array *array_memory(const void *bytes, size_t size, struct arena *arena, struct error *error)
{
    struct array *array = bytes ? new_array(ARRAY_MEMORY, DTYPE_U8, SHAPE(size), 0, arena, error) : NULL;
    if (array)
        array->memory = bytes;
    return array;
}

static const struct array *new_stored(struct blob *blob, enum dtype dtype, const struct shape *shape,
                                      uint64_t offset, struct arena *arena, struct error *error)
{
    struct array *array = blob ? new_array(ARRAY_STORED, dtype, shape, 0, arena, error) : NULL;
    if (array) {
        array->stored.blob = blob;
        array->stored.offset = offset;
    }
    return array;
}

const struct array *array_blob(const struct blob *blob, enum dtype dtype, struct arena *arena,
                               struct error *error)
{
    struct blob *copy = arena_copy(arena, blob, sizeof *blob, error);
    return new_stored(copy, dtype, SHAPE(blob->size / dtype_size(dtype)), 0, arena, error);
}

static const struct array *new_map(enum array_kind kind, const struct array *source, enum dtype dtype,
                                   uint64_t flipped_bits, struct arena *arena, struct error *error)
{
    struct array *array = new_array(kind, dtype, &source->shape, source->depth + 1, arena, error);
    if (array) {
        array->map.source = source;
        array->map.flipped_bits = flipped_bits;
    }
    return array;
}

const struct array *array_stored(const struct stored_tensor *tensor, struct arena *arena, struct error *error)
{
    struct shape row_major = shape_strides(&tensor->shape);
    const struct array *array;
    /* There may be millions, and nearly all need no array for their storage. */
    if (shape_count(&tensor->shape) && shape_equals(&tensor->strides, &row_major))
        array = stored_tensor_check(tensor, error)
                    ? new_stored(arena_copy(arena, &tensor->blob, sizeof tensor->blob, error), tensor->dtype,
                                 &tensor->shape, tensor->offset, arena, error)
                    : NULL;
    else
        array = array_view(array_blob(&tensor->blob, tensor->dtype, arena, error), &tensor->shape,
                           &tensor->strides, tensor->offset, arena, error);
    return array && tensor->flipped_bits
               ? new_map(ARRAY_FLIP, array, array->dtype, tensor->flipped_bits, arena, error)
               : array;
}

enum { DEPTH_OF_STORED_TENSOR = 3 };

static struct array *new_deferred(enum dtype dtype, const struct shape *shape, unsigned depth,
                                  array_resolver *resolve, void *context, struct arena *arena,
                                  struct error *error)
{
    struct array *array = new_array(ARRAY_DEFERRED, dtype, shape, depth, arena, error);
    if (array) {
        array->deferred.resolve = resolve;
        array->deferred.context = context;
    }
    return array;
}

const struct array *array_deferred(enum dtype dtype, const struct shape *shape, array_resolver *resolve,
                                   void *context, struct arena *arena, struct error *error)
{
    return new_deferred(dtype, shape, DEPTH_OF_STORED_TENSOR, resolve, context, arena, error);
}

const struct array *array_archived(const struct blob *archive, enum dtype dtype, const struct shape *shape,
                                   array_resolver *resolve, void *context, struct arena *arena,
                                   struct error *error)
{
    struct array *array = new_deferred(dtype, shape, DEPTH_OF_STORED_TENSOR, resolve, context, arena, error);
    if (array)
        array->deferred.archive = archive;
    return array;
}

const struct array *array_deferred_like(const struct array *like, enum dtype dtype, array_resolver *resolve,
                                        void *context, struct arena *arena, struct error *error)
{
    return new_deferred(dtype, &like->shape, like->depth + 1, resolve, context, arena, error);
}

static struct view_layout merge_dimensions(const struct shape *shape, const struct shape *strides)
{
    struct view_layout layout = { 0 };
    unsigned rank = 0;
    for (unsigned d = 0; d < shape->rank; d++) {
        if (shape->dims[d] == 1)
            continue;
        if (rank && layout.strides.dims[rank - 1] == shape->dims[d] * strides->dims[d])
            layout.sizes.dims[rank - 1] *= shape->dims[d];
        else
            layout.sizes.dims[rank++] = shape->dims[d];
        layout.strides.dims[rank - 1] = strides->dims[d];
    }
    layout.sizes.rank = layout.strides.rank = rank;
    return layout;
}

const struct array *array_view(const struct array *source, const struct shape *shape,
                               const struct shape *strides, uint64_t offset, struct arena *arena,
                               struct error *error)
{
    if (!source)
        return NULL;
    if (!shape_view_fits(shape, strides, offset, source->count))
        return error_null(error, ERROR_CORRUPT,
                          "its shape %s does not fit in the %" PRIu64 " elements saved for it",
                          shape_text(shape).text, source->count);
    if (shape_count(shape) == 0)
        return new_array(ARRAY_MEMORY, source->dtype, shape, 0, arena, error);

    struct view_layout layout = merge_dimensions(shape, strides);
    bool is_contiguous = layout.sizes.rank == 0 || (layout.sizes.rank == 1 && layout.strides.dims[0] == 1);
    if (is_contiguous && shape_equals(shape, &source->shape))
        return source;
    if (is_contiguous && source->kind == ARRAY_STORED)
        return new_stored(source->stored.blob, source->dtype, shape, source->stored.offset + offset, arena,
                          error);
    if (source->kind == ARRAY_VIEW && !source->view.layout) {
        offset += source->view.offset;
        source = source->view.source;
    }
    struct array *array = new_array(ARRAY_VIEW, source->dtype, shape, source->depth + 1, arena, error);
    if (!array ||
        (!is_contiguous && !(array->view.layout = arena_copy(arena, &layout, sizeof layout, error))))
        return NULL;
    array->view.source = source;
    array->view.offset = offset;
    return array;
}

const struct array *array_range(const struct array *source, uint64_t first, const struct shape *shape,
                                struct arena *arena, struct error *error)
{
    struct shape strides = shape_strides(shape);
    return array_view(source, shape, &strides, first, arena, error);
}

const struct array *array_slice(const struct array *source, unsigned dimension, uint64_t start, uint64_t size,
                                struct arena *arena, struct error *error)
{
    if (!source)
        return NULL;
    struct shape shape = source->shape, strides = shape_strides(&shape);
    if (dimension >= shape.rank || start > shape.dims[dimension] || size > shape.dims[dimension] - start)
        return error_null(error, ERROR_CORRUPT,
                          "its shape %s has no %" PRIu64 " entries from %" PRIu64 " in dimension %u",
                          shape_text(&shape).text, size, start, dimension);
    shape.dims[dimension] = size;
    return array_view(source, &shape, &strides, start * strides.dims[dimension], arena, error);
}

const struct array *array_entry(const struct array *stacked, uint64_t index, struct arena *arena,
                                struct error *error)
{
    if (!stacked)
        return NULL;
    struct shape shape = { 0 };
    while (shape.rank + 1 < stacked->shape.rank) {
        shape.dims[shape.rank] = stacked->shape.dims[shape.rank + 1];
        shape.rank++;
    }
    return array_range(stacked, index * shape_count(&shape), &shape, arena, error);
}

static bool check_joinable(const struct array *first, const struct array *part, unsigned dimension,
                           struct error *error)
{
    struct shape expected = first->shape;
    if (dimension < expected.rank)
        expected.dims[dimension] = part->shape.dims[dimension];
    return (dimension < expected.rank && part->dtype == first->dtype &&
            shape_equals(&part->shape, &expected)) ||
           error_set(error, ERROR_CORRUPT, "its pieces %s %s and %s %s do not join along dimension %u",
                     dtype_name(first->dtype, SPELLING_USER), shape_text(&first->shape).text,
                     dtype_name(part->dtype, SPELLING_USER), shape_text(&part->shape).text, dimension);
}

const struct array *array_concat(const struct array *const *parts, size_t count, unsigned dimension,
                                 struct arena *arena, struct error *error)
{
    if (!count)
        return error_null(error, ERROR_CORRUPT, "has no pieces");
    uint64_t size = 0;
    unsigned depth = 0;
    for (size_t i = 0; i < count; i++) {
        if (!parts[i] || !check_joinable(parts[0], parts[i], dimension, error))
            return NULL;
        size = min_u64(size + parts[i]->shape.dims[dimension], MAX_ELEMENTS + 1);
        depth = parts[i]->depth > depth ? parts[i]->depth : depth;
    }
    if (count == 1)
        return parts[0];

    struct shape shape = parts[0]->shape;
    shape.dims[dimension] = size;
    struct array *array = new_array(ARRAY_CONCAT, parts[0]->dtype, &shape, depth + 1, arena, error);
    uint64_t *ends = arena_array(arena, count, sizeof *ends, error);
    if (!array || !ends || !(array->concat.parts = arena_copy(arena, parts, count * sizeof *parts, error)))
        return NULL;
    uint64_t inner = shape_strides(&shape).dims[dimension];
    for (size_t i = 0; i < count; i++)
        ends[i] = (i ? ends[i - 1] : 0) + parts[i]->shape.dims[dimension] * inner;
    array->concat.count = count;
    array->concat.ends = ends;
    return array;
}

static const struct array *new_fold(const struct fold *fold, enum dtype dtype, unsigned depth,
                                    struct arena *arena, struct error *error)
{
    struct array *array = new_array(ARRAY_FOLD, dtype, &fold->base->shape, depth, arena, error);
    return array && (array->fold = arena_copy(arena, fold, sizeof *fold, error)) ? array : NULL;
}

const struct array *array_cast(const struct array *source, enum dtype dtype, struct arena *arena,
                               struct error *error)
{
    if (!source || source->dtype == dtype || !dtype_is_castable(source->dtype) || !dtype_is_castable(dtype))
        return source;
    /* A fold rounds its own tiles, since the blocks of a cast hold too few rows to multiply well. */
    if (source->kind == ARRAY_FOLD && source->dtype == DTYPE_F32)
        return new_fold(source->fold, dtype, source->depth, arena, error);
    return new_map(ARRAY_CAST, source, dtype, 0, arena, error);
}

static const struct array *widen(const struct array *source, struct arena *arena, struct error *error)
{
    if (source && !dtype_is_castable(source->dtype))
        return error_null(error, ERROR_UNSUPPORTED, "is %s, which ckptfs does not compute with",
                          dtype_name(source->dtype, SPELLING_USER));
    return array_cast(source, DTYPE_F32, arena, error);
}

const struct array *array_plus_one(const struct array *source, struct arena *arena, struct error *error)
{
    source = widen(source, arena, error);
    return source ? new_map(ARRAY_PLUS_ONE, source, DTYPE_F32, 0, arena, error) : NULL;
}

static bool measure_fold(struct fold *fold, struct error *error)
{
    const struct array *base = fold->base, *down = fold->update.down, *up = fold->update.up;
    const struct array *magnitudes = fold->update.magnitudes;
    bool are_matrices = base->shape.rank >= 2 && down->shape.rank >= 2 && up->shape.rank >= 2 &&
                        base->count && down->count && up->count;
    if (are_matrices) {
        fold->rows = base->shape.dims[0];
        fold->columns = base->count / fold->rows;
        fold->rank = down->shape.dims[0];
    }
    uint64_t inputs = fold->update.is_transposed ? fold->rows : fold->columns;
    uint64_t outputs = fold->update.is_transposed ? fold->columns : fold->rows;
    if (!are_matrices || down->count / fold->rank != inputs || up->shape.dims[0] != outputs ||
        up->count / outputs != fold->rank)
        return error_set(error, ERROR_UNSUPPORTED, "is %s, which the adapter's factors %s and %s do not fit",
                         shape_text(&base->shape).text, shape_text(&down->shape).text,
                         shape_text(&up->shape).text);
    if (magnitudes && magnitudes->count != outputs)
        return error_set(error, ERROR_CORRUPT, "has %" PRIu64 " outputs, but %" PRIu64 " DoRA magnitudes",
                         outputs, magnitudes->count);
    return (fold->rank <= MAX_FOLD_RANK && (!magnitudes || outputs <= MAX_FOLD_MAGNITUDES)) ||
           error_set(error, ERROR_UNSUPPORTED,
                     "its adapter passes the limit of rank %d, or of %d DoRA magnitudes", MAX_FOLD_RANK,
                     MAX_FOLD_MAGNITUDES);
}

const struct array *array_fold(const struct array *base, const struct low_rank_update *update,
                               struct arena *arena, struct error *error)
{
    static _Atomic uint64_t folds_made;
    struct fold fold = { .base = base, .update = *update, .serial = ++folds_made };
    if (!widen(base, arena, error) || !(fold.update.down = widen(update->down, arena, error)) ||
        !(fold.update.up = widen(update->up, arena, error)) || !measure_fold(&fold, error))
        return NULL;
    unsigned depth = (unsigned)max_u64(base->depth, max_u64(fold.update.down->depth, fold.update.up->depth));
    fold.update.magnitudes = NULL;
    const struct array *sum = new_fold(&fold, DTYPE_F32, depth + 1, arena, error);
    if (!sum || !update->magnitudes)
        return sum;
    fold.unscaled = sum;
    if (!(fold.update.magnitudes = widen(update->magnitudes, arena, error)))
        return NULL;
    depth = (unsigned)max_u64(sum->depth, fold.update.magnitudes->depth);
    return new_fold(&fold, DTYPE_F32, depth + 1, arena, error);
}

const struct array *array_mean(const struct array *const *terms, size_t count, struct arena *arena,
                               struct error *error)
{
    const struct array **wide = arena_array(arena, count, sizeof *wide, error);
    unsigned depth = 0;
    for (size_t i = 0; i < count; i++) {
        if (!wide || !(wide[i] = array_cast(terms[i], DTYPE_F32, arena, error)))
            return NULL;
        if (wide[i]->dtype != DTYPE_F32 || !shape_equals(&wide[i]->shape, &terms[0]->shape))
            return error_null(error, ERROR_UNSUPPORTED, "its type or shape differs between the checkpoints");
        depth = wide[i]->depth > depth ? wide[i]->depth : depth;
    }
    struct array *array = new_array(ARRAY_MEAN, DTYPE_F32, &terms[0]->shape, depth + 1, arena, error);
    if (array) {
        array->concat.count = count;
        array->concat.parts = wide;
    }
    return array;
}
