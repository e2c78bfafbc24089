/* The seam between the engine and the device that does the work. */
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

/* Says in the error whose it is, and returns false. */
static inline bool work_item_blame(const struct work_item *item, struct error *error)
{
    return item->name && error_prefix(error, "%s", item->name);
}

/* The CPU's, which takes one item at a time. gpu/gpu.h has the other. */
struct backend {
    const char *(*instruction_set)(void);
    array_reader *run;
};

extern const struct backend cpu_backend;
