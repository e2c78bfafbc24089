/* What the engine hands to the device that does the work. */
#pragma once

#include "catalog/array.h"

enum engine_device { ENGINE_AUTO, ENGINE_CPU, ENGINE_CUDA };

/* A run of an array's elements and the memory that they go to. Every back end gives the same bytes for it,
 * from any number of threads at once. */
struct work_item {
    const struct array *array;
    uint64_t first, count;
    void *out;
    const char *name; /* for messages, or NULL */
};

static inline struct work_item work_item_whole(const struct array *array, const char *name, void *out)
{
    return (struct work_item){ array, 0, array->count, out, name };
}

/* Says in the error whose it is, and returns false. */
static inline bool work_item_blame(const struct work_item *item, struct error *error)
{
    return item->name && error_prefix(error, "%s", item->name);
}

/* The CPU back end. gpu/gpu.h has the other. */
array_reader cpu_read;
