/* A tensor's sizes; also used for offsets and strides, which have one number per dimension too. */
#pragma once

#include "base/error.h"
#include "base/limits.h"

/* Far above any real tensor, and low enough that sums of counts and of byte sizes cannot overflow. */
#define MAX_ELEMENTS (UINT64_C(1) << 46)

struct shape {
    unsigned rank;
    uint64_t dims[MAX_DIMENSIONS];
};

#define SHAPE(...)                                                                                           \
    (&(struct shape){ sizeof((uint64_t[]){ __VA_ARGS__ }) / sizeof(uint64_t), { __VA_ARGS__ } })

/* The number of elements, or more than MAX_ELEMENTS if it would pass that. */
uint64_t shape_count(const struct shape *shape);
bool shape_equals(const struct shape *shape, const struct shape *other);
/* The row-major strides of `shape`. */
struct shape shape_strides(const struct shape *shape);
/* Adds a dimension that was read from a file. */
bool shape_append(struct shape *shape, int64_t size, struct error *error);
/* Whether every element of a strided view lies among the first `available`. */
bool shape_view_fits(const struct shape *shape, const struct shape *strides, uint64_t offset,
                     uint64_t available);

struct shape_text {
    char text[MAX_DIMENSIONS * 22 + 3];
};

/* For messages: `shape_text(shape).text` is "[3, 4]" until the end of the statement. */
struct shape_text shape_text(const struct shape *shape);

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t dividend, uint64_t divisor)
{
    return (dividend + divisor - 1) / divisor;
}
