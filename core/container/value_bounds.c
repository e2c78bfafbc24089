#include "container/value_bounds.h"

#include <float.h>
#include <string.h>

/* A weight is roughly the nanoseconds that a reader may spend on a value and all that is in it. */
enum { NUMBER_WEIGHT = 1, TEXT_BYTE_WEIGHT = 4, CONTAINER_WEIGHT = 32 };
/* Among real pickles, those weigh the most whose tensors all share a mesh of many ranks. */
enum { FREE_WEIGHT = 1 << 28, WEIGHT_PER_PICKLE_BYTE = 128 };

/* A value keeps the upper half of its weight's bits, which is exact enough and takes no room. */
static float remember(struct value *value, float weight)
{
    uint32_t bits;
    memcpy(&bits, &weight, sizeof bits);
    value->weight = bits >> 16;
    return weight;
}

static float recall(const struct value *value)
{
    uint32_t bits = (uint32_t)value->weight << 16;
    float weight;
    memcpy(&weight, &bits, sizeof weight);
    return weight;
}

static float weigh_container(struct value *value, unsigned depth, bool *is_too_deep);

static inline float weigh(struct value *value, unsigned depth, bool *is_too_deep)
{
    if (!value)
        return 0;
    if (value->kind != VALUE_LIST && value->kind != VALUE_DICT && value->kind != VALUE_OBJECT)
        return NUMBER_WEIGHT + TEXT_BYTE_WEIGHT * (float)value->count;
    return value->weight ? recall(value) : weigh_container(value, depth, is_too_deep);
}

static float weigh_container(struct value *value, unsigned depth, bool *is_too_deep)
{
    double weight = remember(value, CONTAINER_WEIGHT); /* which is all that a cycle back to it adds */
    if ((*is_too_deep |= depth > MAX_PICKLE_NESTING))
        return 0;
    if (value->kind == VALUE_OBJECT) {
        weight += weigh(value->object->arguments, depth + 1, is_too_deep);
        weight += weigh(value->object->items, depth, is_too_deep); /* a subclass's items are its own */
        weight += weigh(value->object->state, depth + 1, is_too_deep);
    }
    for (uint32_t i = 0; i < value->count; i++)
        weight += weigh(value->items[i], depth + 1, is_too_deep);
    return remember(value, weight < FLT_MAX ? (float)weight : FLT_MAX);
}

bool value_bounds_too_deep(struct error *error)
{
    return error_set(error, ERROR_UNSUPPORTED, "nests deeper than the limit of %d", MAX_PICKLE_NESTING);
}

bool value_bounds_check(struct value *root, size_t pickle_bytes, struct error *error)
{
    float most = (float)FREE_WEIGHT + WEIGHT_PER_PICKLE_BYTE * (float)pickle_bytes;
    bool is_too_deep = false;
    float weight = weigh(root, 1, &is_too_deep);
    if (is_too_deep)
        return value_bounds_too_deep(error);
    return weight <= most ||
           error_set(error, ERROR_UNSUPPORTED,
                     "its pickle of %zu bytes repeats its values far more often than any checkpoint does",
                     pickle_bytes);
}
