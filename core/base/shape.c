#include "base/shape.h"

#include <stdio.h>
#include <string.h>

uint64_t shape_count(const struct shape *shape)
{
    uint64_t count = 1;
    for (unsigned d = 0; d < shape->rank; d++)
        if (__builtin_mul_overflow(count, shape->dims[d], &count) || count > MAX_ELEMENTS)
            count = MAX_ELEMENTS + 1;
    return count;
}

bool shape_equals(const struct shape *shape, const struct shape *other)
{
    return shape->rank == other->rank &&
           memcmp(shape->dims, other->dims, shape->rank * sizeof *shape->dims) == 0;
}

struct shape shape_strides(const struct shape *shape)
{
    struct shape strides = { .rank = shape->rank };
    uint64_t stride = 1;
    for (unsigned d = shape->rank; d-- > 0; stride *= shape->dims[d])
        strides.dims[d] = stride;
    return strides;
}

bool shape_append(struct shape *shape, int64_t size, struct error *error)
{
    if (shape->rank == MAX_DIMENSIONS)
        return error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d dimensions",
                         MAX_DIMENSIONS);
    if (size < 0 || (uint64_t)size > MAX_ELEMENTS)
        return error_set(error, ERROR_CORRUPT, "has an impossible size, offset or stride");
    shape->dims[shape->rank++] = (uint64_t)size;
    return true;
}

bool shape_view_fits(const struct shape *shape, const struct shape *strides, uint64_t offset,
                     uint64_t available)
{
    uint64_t count = shape_count(shape), last = offset, reach;
    if (count == 0)
        return true;
    if (count > MAX_ELEMENTS || strides->rank != shape->rank)
        return false;
    for (unsigned d = 0; d < shape->rank; d++)
        if (__builtin_mul_overflow(shape->dims[d] - 1, strides->dims[d], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    return last < available;
}

struct shape_text shape_text(const struct shape *shape)
{
    struct shape_text result = { "[" };
    size_t used = 1;
    for (unsigned d = 0; d < shape->rank; d++)
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s%" PRIu64, d ? ", " : "",
                                 shape->dims[d]);
    result.text[used] = ']';
    return result;
}
