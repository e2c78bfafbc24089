#include "transform/transform.h"

#include "catalog/sample.h"

/* A counter or a mask has no mean, and is the last checkpoint's. Any other type may be a weight, perhaps a
 * quantized one, and passes only if it never changed. */
static bool keep_last(const struct array *const *terms, size_t count, array_reader *read, struct error *error)
{
    enum dtype dtype = terms[count - 1]->dtype;
    bool is_kept = true;
    for (size_t i = 0;
         is_kept && i + 1 < count && dtype != DTYPE_BOOL && dtype != DTYPE_I64 && dtype != DTYPE_I32; i++)
        if (!array_samples_match(terms[i], terms[count - 1], read, &is_kept, error))
            return false;
    return is_kept || error_set(error, ERROR_UNSUPPORTED, "is %s, which ckptfs does not compute with",
                                dtype_name(dtype, SPELLING_USER));
}

static bool average_tensor(struct tensor *tensor, struct catalog *const *earlier, size_t count,
                           array_reader *read, struct arena *arena, struct error *error)
{
    const struct array **terms = arena_array(arena, count + 1, sizeof *terms, error);
    bool is_from_base = tensor->is_from_base;
    if (!terms)
        return false;
    for (size_t i = 0; i < count; i++) {
        const struct tensor *other = catalog_find(earlier[i], tensor->name);
        if (!other || !shape_equals(&other->values->shape, &tensor->values->shape) ||
            !other->tied_to != !tensor->tied_to)
            return error_set(error, ERROR_UNSUPPORTED,
                             "is missing, or has another shape or tie, in an earlier checkpoint");
        terms[i] = other->values;
        is_from_base &= other->is_from_base;
    }
    terms[count] = tensor->values;
    if (is_from_base || tensor->tied_to)
        return true;
    if (!dtype_is_castable(tensor->values->dtype))
        return keep_last(terms, count + 1, read, error);
    tensor->working_copy = NULL;
    return (tensor->values = array_mean(terms, count + 1, arena, error)) != NULL;
}

bool transform_average(struct catalog *catalog, struct catalog *const *earlier, size_t count,
                       array_reader *read, struct error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (earlier[i]->tensors.count != catalog->tensors.count)
            return error_set(error, ERROR_UNSUPPORTED, "has %zu tensors, but an earlier checkpoint has %zu",
                             catalog->tensors.count, earlier[i]->tensors.count);
        catalog->masters_lost = catalog->masters_lost ? catalog->masters_lost : earlier[i]->masters_lost;
    }
    vector_each (tensor, &catalog->tensors)
        if (count && !average_tensor(*tensor, earlier, count, read, catalog->arena, error))
            return error_prefix(error, "cannot be averaged: %s", (*tensor)->name);
    catalog_refresh_ties(catalog);
    return true;
}
