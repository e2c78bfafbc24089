#include "transform/transform.h"

static enum dtype served_dtype(const struct tensor *tensor, struct precision precision)
{
    if (precision.kind == PRECISION_MASTER || !dtype_is_castable(tensor->values->dtype))
        return tensor->values->dtype;
    return precision.kind == PRECISION_FIXED ? precision.fixed : tensor->working_dtype;
}

bool precision_may_overflow(const struct catalog *catalog, struct precision precision)
{
    vector_each (tensor, &catalog->tensors)
        if (served_dtype(*tensor, precision) == DTYPE_F16 &&
            ((*tensor)->working_dtype != DTYPE_F16 || (*tensor)->values->kind == ARRAY_FOLD))
            return true;
    return false;
}

bool transform_precision(struct catalog *catalog, struct precision precision, struct error *error)
{
    if (catalog->masters_lost && precision.kind == PRECISION_MASTER) {
        error_set(error, ERROR_UNSUPPORTED, "%s", catalog->masters_lost);
        return error_hint(error,
                          "The model's 16-bit weights are whole: leave --dtype master out to get them.");
    }
    vector_each (each, &catalog->tensors) {
        struct tensor *tensor = *each;
        enum dtype dtype = served_dtype(tensor, precision);
        /* The working copy is what the live model held, and half the bytes to read. */
        bool has_copy = tensor->working_copy && tensor->working_copy->dtype == dtype &&
                        precision.kind != PRECISION_MASTER;
        if (!(tensor->values =
                  has_copy ? tensor->working_copy : array_cast(tensor->values, dtype, catalog->arena, error)))
            return false;
        tensor->working_copy = NULL;
        tensor->working_dtype = dtype;
    }
    return true;
}
